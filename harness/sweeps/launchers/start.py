"""Follows a plan: it makes a request for each run, and hands it to the local launcher or to SLURM."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.settings.aggregate import Settings
from harness.storage.cache import hash_file
from harness.storage.code_snapshot import snapshot_code
from harness.sweeps import changed_code
from harness.sweeps.launchers import slurm
from harness.sweeps.launchers.local import LaunchRequest, LocalLauncher
from harness.sweeps.launchers.worker import WorkerTask
from harness.sweeps.manifest import ManifestEntry, SweepManifest
from harness.sweeps.members import Member
from harness.sweeps.pipeline import resolve_parent_paths
from harness.sweeps.planning.actions import RERUN, SKIP_FINISHED
from harness.sweeps.planning.plan import LaunchPlan, uses_slurm
from harness.sweeps.search.pruning import Trial, register_trials
from harness.tracking.settings import GroupedLoggerSettings


def start_runs(plan: LaunchPlan, plugins: list[str], wave_request: Path | None) -> None:
    """Submits the runs for SLURM, and then runs the local ones to their end."""
    manifest = plan.manifest
    members = plan.to_launch
    code = snapshot_code(manifest.snapshots_dir)
    launched = time.time()
    trials = _assign_trials(plan)
    requests = [_make_request(plan, member, launched, plugins, trials.get(member.identity)) for member in members]
    slurm_requests = [request for request in requests if uses_slurm(request)]
    local_requests = [request for request in requests if not uses_slurm(request)]
    launcher = LocalLauncher(manifest, local_requests, code)
    with ExitStack() as stack:
        for member in members:
            if plan.actions[member.identity] == RERUN:
                stack.enter_context(_replace_folder(manifest, member.entry, launched))
        if slurm_requests:
            slurm.submit(manifest, slurm_requests, code, wave_request)
        if local_requests:
            launcher.run()


def _assign_trials(plan: LaunchPlan) -> dict[str, Trial]:
    """Returns the trial of each run that may be pruned. Each arm is a study, and a repeated run is never pruned."""
    members_by_arm: dict[tuple[str, ...], list[Member]] = {}
    for member in plan.members:
        if member.entry.step in plan.pruning:
            members_by_arm.setdefault((member.entry.step, *member.entry.arms[:1]), []).append(member)
    journal = plan.manifest.state_dir / "search.log"
    trials: dict[str, Trial] = {}
    for (step, *_), members in members_by_arm.items():
        by_cell = register_trials(journal, [member.entry.cell for member in members], plan.pruning[step])
        for member in members:
            if plan.actions[member.identity] != RERUN:
                trials[member.identity] = by_cell[member.entry.cell]
    return trials


def _make_request(
    plan: LaunchPlan, member: Member, launched: float, plugins: list[str], trial: Trial | None
) -> LaunchRequest:
    settings = _finalize_settings(member, plan.manifest)
    task = WorkerTask(
        # A child's defaults are left out, since some follow from its parent, such as the rank of a continued adapter.
        config=settings.to_dict(defaults=not member.parents),
        files=member.inputs.files,
        failure_file=str(plan.manifest.failure_file(member.entry, launched)),
        plugins=plugins,
        arguments={"trial": vars(trial)} if trial else {},
        images=member.inputs.images,
    )
    waits_for = [parent.entry for parent in member.parents.values() if plan.actions[parent.identity] != SKIP_FINISHED]
    earlier_code = member.entry.code if member.identity in plan.resumed else None
    code = changed_code.add_versions(earlier_code or {}, member.inputs.code)
    return LaunchRequest(member.entry, settings, task, launched, waits_for, code)


def _finalize_settings(member: Member, manifest: SweepManifest) -> Settings:
    """Returns a run's settings with its folder, its parents' folders, its logger's labels and its template's copy."""
    settings = resolve_parent_paths(member, manifest).changed("run", dir=str(manifest.run(member.entry).path))
    if manifest.length:
        settings = settings.changed("train", **{"max_steps": None, **manifest.length})
    logger = settings.logger
    if isinstance(logger, GroupedLoggerSettings):
        labels = member.entry.labels | logger.labels
        settings = settings.changed("logger", group=logger.group or manifest.root.name, labels=labels)
    if template := settings.model.template_file:
        settings = settings.changed("model", chat_template=str(_snapshot_template(manifest, template)))
    if uses_slurm(member) and not settings.cluster.has_gpus and not settings.engine.device:
        settings = settings.changed("engine", device="cpu")  # some sites do not hide the GPUs that were not requested
    return settings


def _snapshot_template(manifest: SweepManifest, template: Path) -> Path:
    copy = manifest.state_dir / f"{hash_file(template)[:16]}.jinja"
    if not copy.exists():
        shutil.copyfile(template, copy)
    return copy


@contextmanager
def _replace_folder(manifest: SweepManifest, entry: ManifestEntry, launched: float) -> Iterator[None]:
    """Moves a run's old folder to `replaced/`, and moves it back if the run is not launched after all."""
    folder = manifest.run(entry).path
    backup = manifest.replaced_dir / f"{entry.name}-{time.strftime('%Y%m%d-%H%M%S', time.localtime(launched))}"
    if folder.exists():
        backup.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(backup)
    try:
        yield
    finally:
        if entry.launched != launched and backup.exists():
            backup.rename(folder)
