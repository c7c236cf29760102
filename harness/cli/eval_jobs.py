"""Submits evaluations to SLURM, as one job array with a job for each run."""

import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.cli.output import display_path, format_command
from harness.data.sources.split_sources import resolve_split_sources
from harness.distributed.settings import SlurmSettings
from harness.settings.aggregate import Settings
from harness.settings.plugins import imported_files
from harness.storage.code_snapshot import snapshot_code, snapshot_plugins
from harness.sweeps import polling
from harness.sweeps.launchers import slurm
from harness.sweeps.launchers.batch_script import get_job_name
from harness.sweeps.launchers.local import LaunchRequest
from harness.sweeps.launchers.worker import WorkerTask
from harness.sweeps.manifest import ManifestEntry, SweepManifest
from harness.training.evaluation.lm_eval_tasks import load_tasks
from harness.training.setup.resolve import resolve_sources

log = logging.getLogger(__name__)

EVAL_ENTRY_POINT = "harness.inference.run_eval:evaluate"
JOBS_FOLDER = "evaluation-jobs"


def submit_evaluations(root: Path, all_settings: Sequence[Settings], job: Mapping[str, object]) -> int:
    """Returns the exit status. The jobs have a manifest and a name of their own, so a sweep's launch leaves them be."""
    name = f"eval-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    manifest = SweepManifest(root.resolve() / JOBS_FOLDER / name)
    slurm.check_can_submit(manifest)
    _download_inputs(all_settings, is_new_model=bool(job["model"]))
    plugins = snapshot_plugins(manifest.state_dir / "plugins", imported_files())
    requests = [_make_request(manifest, settings, job, plugins) for settings in all_settings]
    before = [_count_evaluations(settings) for settings in all_settings]
    slurm.submit(manifest, requests, snapshot_code(manifest.snapshots_dir))
    print(f"Submitted {len(requests):,} evaluations. Their logs go to {display_path(manifest.jobs_dir)}.")
    print(f"  Stop them:   scancel --name={get_job_name(manifest)}")
    print(f"  See results: {format_command('report', [display_path(root.absolute())])}", flush=True)
    return _wait(manifest, requests, before) if all_settings[0].cluster.waits_for_jobs else 0


def _download_inputs(all_settings: Sequence[Settings], *, is_new_model: bool) -> None:
    """A node may have no network. A run's own model was downloaded when it trained."""
    first = all_settings[0]
    if is_new_model:
        resolve_sources(first, to_train=False).model.fetch_weights()
    for settings in {repr(each.data): each for each in all_settings}.values():
        resolve_split_sources(settings.data, to_train=False)
    if first.eval.lm_eval:
        load_tasks(first.eval)


def _make_request(
    manifest: SweepManifest, settings: Settings, job: Mapping[str, object], plugins: list[str]
) -> LaunchRequest:
    assert isinstance(settings.cluster, SlurmSettings)
    if not settings.cluster.has_gpus and not settings.engine.device:
        settings = settings.changed("engine", device="cpu")
    entry = ManifestEntry(f"{len(manifest.members)}-{settings.run.folder.path.name}", [], "", {})
    manifest.members[entry.name] = entry
    launched = time.time()
    failure_file = str(manifest.failure_file(entry, launched))
    task = WorkerTask(settings.to_dict(defaults=False), {}, failure_file, plugins, EVAL_ENTRY_POINT, dict(job))
    return LaunchRequest(entry, settings, task, launched)


def _wait(manifest: SweepManifest, requests: Sequence[LaunchRequest], before: Sequence[int]) -> int:
    """An evaluation has succeeded if its run records one more than `before`."""
    while any(state not in slurm.FINAL_STATES for state, _ in slurm.read_queue(manifest).values()):
        time.sleep(polling.WAIT_SECONDS)
    failed = [each for each, count in zip(requests, before, strict=True) if _count_evaluations(each.settings) <= count]
    for request in failed:
        log.warning("%s was not evaluated. See %s", request.settings.run.dir, manifest.job_log(request.entry))
    return 1 if failed else 0


def _count_evaluations(settings: Settings) -> int:
    folder = settings.run.folder
    return len(folder.read_record().get("evaluations", ())) if folder.holds_run() else 0
