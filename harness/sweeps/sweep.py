"""Plans and launches a sweep: it works out the runs, and starts or submits those that have not finished."""

import logging
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from harness.core.errors import RunError, UserError
from harness.distributed.settings import SlurmSettings
from harness.settings.aggregate import Settings
from harness.settings.composition.composer import Composer
from harness.settings.plugins import imported_files
from harness.storage.atomic import file_lock
from harness.storage.cache import hash_file
from harness.storage.code_snapshot import get_snapshot_folder, snapshot_code, snapshot_plugins
from harness.sweeps import changed_code, preflight, states
from harness.sweeps.changed_code import CodeChange, Decision
from harness.sweeps.grid import SweepGrid
from harness.sweeps.launchers import local, slurm
from harness.sweeps.launchers.local import LaunchRequest, LocalLauncher
from harness.sweeps.launchers.worker import WorkerTask
from harness.sweeps.manifest import LOCAL, ManifestEntry, SweepManifest
from harness.sweeps.members import Member, get_default_root
from harness.sweeps.pipeline import build_members, resolve_parent_paths, sort_steps
from harness.sweeps.prefetch import Prefetcher
from harness.sweeps.reconcile import reconcile_earlier_members
from harness.sweeps.schema import SelectSettings
from harness.sweeps.search.pruning import Trial, register_trials
from harness.sweeps.waves.points import GridRuns
from harness.sweeps.waves.stored_launch import save_launch
from harness.tracking.settings import GroupedLoggerSettings

log = logging.getLogger(__name__)

# What a launch does with a run, as --dry-run prints it.
START = "start"
RESUME = "resume"
RETRY = "retry"
RERUN = "rerun"
SKIP_FINISHED = "skip (finished)"
SKIP_ACTIVE = "skip (under way)"
SKIP_PRUNED = "skip (pruned)"
SKIP_DIVERGED = "skip (diverged)"
SKIP_EARLIER_WAVE = "skip (launched before)"
LAUNCHING_ACTIONS = (START, RESUME, RETRY, RERUN)
ACTION_BY_STATE = {
    states.FINISHED: SKIP_FINISHED,
    states.PRUNED: SKIP_PRUNED,
    states.RUNNING: SKIP_ACTIVE,
    states.QUEUED: SKIP_ACTIVE,
    states.INTERRUPTED: RESUME,
    states.FAILED: RETRY,
    states.NOT_STARTED: START,
    states.BLOCKED: START,
}


@dataclass(frozen=True)
class LaunchPlan:
    """What a launch will do with each run of a sweep."""

    manifest: SweepManifest
    members: list[Member]
    actions: dict[str, str]
    """The action for each run, by its identity."""
    prefetcher: Prefetcher
    pruning: dict[str, SelectSettings]
    """The selection metric of each step whose search prunes."""
    resumed: set[str]
    """The identities of the runs that continue from a checkpoint."""
    undecided: list[CodeChange]
    """The runs whose code has changed, if the user has not said what to do with them."""
    has_waves: bool = False

    @property
    def to_launch(self) -> list[Member]:
        """The runs to start, locally or on SLURM."""
        return [member for member in self.members if self.actions[member.identity] in LAUNCHING_ACTIONS]

    @property
    def to_submit(self) -> list[Member]:
        """The runs to submit to SLURM."""
        return [member for member in self.to_launch if _uses_slurm(member)]

    def batch_scripts(self) -> list[tuple[SlurmSettings, str]]:
        """Returns a batch script for each distinct resource request that a launch would submit."""
        if not self.to_submit:
            return []
        code = get_snapshot_folder(self.manifest.snapshots_dir)
        wave_request = self.manifest.launches_dir / "REQUEST" if self.has_waves else None
        return slurm.render_scripts(self.manifest, self.to_submit, code, wave_request)

    @property
    def is_blocking(self) -> bool:
        """Whether the command returns only when the runs have ended."""
        return all(member.settings.cluster.waits_for_jobs for member in self.members)


class Sweep:
    """A sweep whose settings have been validated. It has one grid for each step of a pipeline."""

    def __init__(
        self,
        grids: Sequence[SweepGrid],
        composer: Composer,
        config_name: str,
        rerun: Sequence[str],
        changed_code: Decision | None = None,
    ) -> None:
        self._rerun_patterns = rerun
        self._decision = changed_code
        self._composer = composer
        self._grids = [GridRuns(grid, composer) for grid in grids]
        self._steps = sort_steps([each.first_wave for each in self._grids])
        self.has_waves = grids[0].has_waves  # a pipeline has none
        roots = {settings.run.dir for _, points in self._steps for _, settings in points}
        if len(roots) > 1:
            raise UserError(
                "run.dir or hydra.sweep.dir is the sweep directory, and must be the same for all runs. "
                "hydra.sweep.subdir names the folder of each run."
            )
        self.root = Path(roots.pop() or get_default_root(grids[0], config_name))
        self.length: dict[str, float] = {}
        """A new value of `train.max_steps` or `train.epochs`, to which this launch makes every run longer."""

    def describe_size(self) -> str | None:
        """Returns how many runs the sweep may take, if it is a comparison."""
        return self._grids[0].describe_size()

    def plan(self, *, runs_locally: bool | None = None) -> LaunchPlan:
        """Works out what a launch would do. It changes nothing on disk but caches."""
        manifest = SweepManifest.open(self.root, may_be_new=True)
        manifest.length = self.length or manifest.length
        prefetcher = Prefetcher(manifest.pins, manifest.first_code)
        members, statuses = self._register_members(manifest, prefetcher, runs_locally)
        pruning = self._get_pruning()
        reconcile_earlier_members(manifest, members, statuses)
        reruns = self._match_rerun_patterns(members)
        actions = _choose_actions(members, statuses, reruns, pruning)

        all_changes = changed_code.find_changes(manifest, members, statuses, self._decision)
        changes = {identity: change for identity, change in all_changes.items() if actions.get(identity) != RERUN}
        more_reruns, undecided = changed_code.apply_decision(manifest, changes, self._decision, actions)
        if more_reruns:
            actions = _choose_actions(members, statuses, reruns | more_reruns, pruning)

        resumed = {
            identity
            for identity, action in actions.items()
            if action in (START, RESUME, RETRY) and changed_code.has_progress(manifest, statuses[identity])
        }
        return LaunchPlan(manifest, members, actions, prefetcher, pruning, resumed, undecided, self.has_waves)

    def _register_members(
        self, manifest: SweepManifest, prefetcher: Prefetcher, runs_locally: bool | None
    ) -> tuple[list[Member], dict[str, states.MemberStatus]]:
        """Adds the runs that are known so far to the manifest. Returns them, and the status of all its runs."""
        queue = states.query_slurm(manifest)
        steps = self._steps
        if self.has_waves:
            known = states.get_statuses(manifest, queue, runs_locally=runs_locally)
            steps = [self._grids[0].list_so_far(manifest, known, prefetcher)]
        members = build_members(steps, manifest, prefetcher)
        for grid, _ in steps:
            if grid.select:
                manifest.selections[grid.step or ""] = grid.select.model_dump()
            if grid.tune:
                manifest.tuned_key = grid.tune.key
        return members, states.get_statuses(manifest, queue, runs_locally=runs_locally)

    def _get_pruning(self) -> dict[str, SelectSettings]:
        grids = [grid for grid, _ in self._steps if grid.search and grid.search.prune]
        return {grid.step or "": grid.select or SelectSettings() for grid in grids}

    def launch(self) -> LaunchPlan:
        """Submits the runs for SLURM, and runs the local ones to their end. Returns the plan that it followed."""
        plan = self.plan()  # first without the lock, so that a mistake leaves no folder behind
        check_can_launch(plan, is_dry_run=False)
        with ExitStack() as stack:
            _acquire_lock(plan.manifest, stack)
            stored_version = SweepManifest.open(self.root, may_be_new=True).version
            if stored_version != plan.manifest.version or plan.manifest.driver:
                plan = self.plan(runs_locally=False)  # another launch came in between
                _check_no_undecided_changes(plan)
            self._execute(plan)
        return plan

    def launch_next_wave(self, request: Path | None = None) -> LaunchPlan:
        """Launches only the runs that are new. A job gives the stored `request` that it follows."""
        with ExitStack() as stack:
            _acquire_lock(SweepManifest.open(self.root), stack)
            manifest = SweepManifest.open(self.root)
            known = set(manifest.members)
            prefetcher = Prefetcher(manifest.pins, manifest.first_code)
            members, statuses = self._register_members(manifest, prefetcher, runs_locally=False)
            if known.isdisjoint(member.identity for member in members):
                raise RunError("The model or the data has changed since the sweep was launched. Launch it again.")
            changes = changed_code.find_changes(manifest, members, statuses, None)
            actions = {member.identity: _choose_next_wave_action(statuses[member.identity]) for member in members}
            _, undecided = changed_code.apply_decision(manifest, changes, None, actions)
            plan = LaunchPlan(manifest, members, actions, prefetcher, self._get_pruning(), set(), undecided, True)
            if plan.to_launch:
                _check_no_undecided_changes(plan)
                plan.prefetcher.download()
                self._execute(plan, request)
        return plan

    def _execute(self, plan: LaunchPlan, wave_request: Path | None = None) -> None:
        manifest = plan.manifest
        manifest.driver = None
        log.info("%s: %s of %s runs to launch.", manifest.root, f"{len(plan.to_launch):,}", f"{len(plan.members):,}")
        plugins = snapshot_plugins(manifest.state_dir / "plugins", imported_files())
        stored = wave_request or save_launch(manifest, [each.grid for each in self._grids], self._composer, plugins)
        manifest.last_launch = stored.name
        if manifest.length:
            log.info("This sweep has been made longer: %s", *(f"train.{key}={n}" for key, n in manifest.length.items()))
        if plan.to_launch:
            _start_runs(plan, plugins, stored if self.has_waves else None)
        else:
            manifest.save()

    def _match_rerun_patterns(self, members: Sequence[Member]) -> set[str]:
        identities = set()
        for pattern in self._rerun_patterns:
            matches = {member.identity for member in members if fnmatchcase(member.entry.name, pattern)}
            if not matches:
                raise UserError(f"--rerun {pattern} matches no run's name. --dry-run lists them; * is a wildcard.")
            identities |= matches
        return identities


def _uses_slurm(run: Member | LaunchRequest) -> bool:
    return isinstance(run.settings.cluster, SlurmSettings)


def _choose_actions(
    members: Sequence[Member],
    statuses: Mapping[str, states.MemberStatus],
    reruns: Collection[str],
    pruning_steps: Collection[str],
) -> dict[str, str]:
    """Returns what a launch does with each run."""
    actions: dict[str, str] = {}
    for member in members:  # parents come first
        actions[member.identity] = _choose_action(
            statuses[member.identity],
            parent_actions=[actions[parent] for parent in member.entry.parents],
            rerun=member.identity in reruns,
            is_pruning=member.entry.step in pruning_steps,
        )
    return actions


def _choose_action(status: states.MemberStatus, *, parent_actions: Sequence[str], rerun: bool, is_pruning: bool) -> str:
    if SKIP_PRUNED in parent_actions:
        return SKIP_PRUNED
    has_new_parent = RERUN in parent_actions
    if status.state in states.ACTIVE and (rerun or has_new_parent):
        raise UserError(f"{status.entry.name} would be repeated, but is queued or running. Wait for it, or cancel it.")
    if rerun or (has_new_parent and status.record):
        return RERUN
    if status.state == states.PRUNED and not (is_pruning and status.record):
        return RESUME if status.record else START
    if status.is_diverged_tuning_run:
        return SKIP_DIVERGED
    return ACTION_BY_STATE[status.state]


def _choose_next_wave_action(status: states.MemberStatus) -> str:
    """A run that failed or was cancelled is left for the user to launch again."""
    return START if status.state == states.NOT_STARTED and status.entry.job is None else SKIP_EARLIER_WAVE


def check_can_launch(plan: LaunchPlan, *, is_dry_run: bool) -> None:
    """Makes the checks that come before any run starts, and downloads the inputs. A dry run downloads no weights."""
    manifest = plan.manifest
    if local.is_running(manifest):
        raise _make_busy_error(manifest)
    _check_no_undecided_changes(plan)
    preflight.check_writable(manifest.state_dir)
    if plan.to_submit:
        slurm.check_can_submit(manifest)
    local.check_has_gpus([member.settings for member in plan.to_launch if not _uses_slurm(member)])
    _check_parents_share_the_cluster(plan)
    preflight.check_no_test_leakage(plan.members, plan.to_launch, manifest.selections)
    plan.prefetcher.download(hub_weights=not is_dry_run)
    if plan.to_launch:
        preflight.check_disk_space(manifest.root, plan.to_launch)


def _check_no_undecided_changes(plan: LaunchPlan) -> None:
    if plan.undecided:
        raise UserError(changed_code.describe_changes(plan.undecided))


def _make_busy_error(manifest: SweepManifest) -> UserError:
    return UserError(f"Another process is running {manifest.root}. See `harness status`.")


def _check_parents_share_the_cluster(plan: LaunchPlan) -> None:
    """Rejects a local run that would wait for a SLURM job, and the reverse."""
    for member in plan.to_launch:
        for step, parent in member.parents.items():
            action = plan.actions[parent.identity]
            if action == SKIP_FINISHED:
                continue
            parent_uses_slurm = parent.entry.job not in (None, LOCAL) if action == SKIP_ACTIVE else _uses_slurm(parent)
            if parent_uses_slurm != _uses_slurm(member):
                raise UserError(f"The step {member.entry.step} cannot wait for {step} on another cluster. Use one.")


def _acquire_lock(manifest: SweepManifest, stack: ExitStack) -> None:
    try:
        # Another submission releases the lock soon, but a local sweep holds it until it ends.
        stack.enter_context(file_lock(manifest.lock_file, wait=manifest.driver is None))
    except BlockingIOError:
        raise _make_busy_error(manifest) from None
    except RunError as error:
        raise UserError(f"run.dir: {error} Name a folder that you can write to.") from None


def _start_runs(plan: LaunchPlan, plugins: list[str], wave_request: Path | None) -> None:
    manifest = plan.manifest
    members = plan.to_launch
    code = snapshot_code(manifest.snapshots_dir)
    launched = time.time()
    trials = _assign_trials(plan)
    requests = [_make_request(plan, member, launched, plugins, trials.get(member.identity)) for member in members]
    slurm_requests = [request for request in requests if _uses_slurm(request)]
    local_requests = [request for request in requests if not _uses_slurm(request)]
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
    if _uses_slurm(member) and not settings.cluster.has_gpus and not settings.engine.device:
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
