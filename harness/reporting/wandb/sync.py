"""Uploads what W&B is missing of a sweep. It reads only the run folders, so it does not matter how the runs logged."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import wandb
from wandb.apis.public import Run as RemoteRun

from harness.core.errors import UserError, first_line
from harness.reporting.groups import format_value, is_number
from harness.reporting.records import Record, get_difference_records, get_group_records
from harness.reporting.report import Report
from harness.storage.run_folder import RunFolder, read_jsonl
from harness.sweeps import states
from harness.sweeps.manifest import TUNING
from harness.tracking.wandb_logger import FINISH_VARIABLE, LEFT_OUT, get_project, log_samples, start_run
from harness.tracking.wandb_timeouts import call_with_timeout, read_timeout

log = logging.getLogger(__name__)

REPORT_TABLE = "report"
DIFFERENCES_TABLE = "differences"
# The outcomes for a run.
UPLOADED = "uploaded"
UP_TO_DATE = "up to date"
FAILED = "failed"

IDS_PER_QUERY = 200
"""The whole filter is sent again for every page of the response, so it must stay short."""
ROWS_PER_PAGE = 1000
TIMEOUT_SECONDS = 300
"""This is longer than a training run waits, since no job's time is running out, and a whole history may be due."""

T = TypeVar("T")


@dataclass(frozen=True)
class WandbTarget:
    """The place in W&B to which a sweep is uploaded."""

    entity: str | None
    project: str
    group: str


@dataclass(frozen=True)
class WandbUpload:
    """A run to upload, with the labels to add to its config."""

    folder: RunFolder
    record: states.RunRecord
    labels: dict[str, object]


def resolve_target(report: Report, entity: str | None, project: str | None) -> WandbTarget:
    """Returns the given entity and project, which default to those of the sweep's first run."""
    first = next((member for member in report.members if "id" in member.record), None)
    logger = report.manifest.run(first.entry).read_config()["logger"] if first else {}
    return WandbTarget(
        entity or logger.get("entity"), project or get_project(logger), logger.get("group") or report.name
    )


def upload_tables(report: Report, target: WandbTarget, run_id: str) -> WandbTarget:
    """Logs the result tables in a run of their own, which also creates the project. Returns the target's full name."""
    config = {"logger": vars(target), "stage": {"name": "report"}}
    tables = {REPORT_TABLE: get_group_records(report), DIFFERENCES_TABLE: get_difference_records(report)}
    with _open_run(run_id, "report", config, exit_code=0) as run:
        _call_with_timeout(partial(run.log, {name: _to_table(records) for name, records in tables.items() if records}))
        return replace(target, entity=run.entity)


def _to_table(records: Sequence[Record]) -> wandb.Table:
    rows = [
        [value if value is None or is_number(value) else format_value(value) for value in record.values()]
        for record in records
    ]
    return wandb.Table(list(records[0]), rows, allow_mixed_types=True)


def upload_runs(report: Report, target: WandbTarget) -> Counter[str]:
    """Brings every run up to date in W&B, and counts the outcomes. A run that was deleted in W&B fails."""
    uploads = list(_list_uploads(report))
    remote_runs = _fetch_remote_runs(target, [upload.record["id"] for upload in uploads])
    outcomes: Counter[str] = Counter()
    for upload in uploads:
        try:
            outcomes[_upload_run(upload, remote_runs.get(upload.record["id"]), target)] += 1
        except (wandb.Error, UserError) as error:
            wandb.Api()  # raises if the server is gone, which saves waiting for each remaining run
            log.warning("%s was not uploaded: %s", upload.folder.path.name, first_line(error))
            outcomes[FAILED] += 1
    return outcomes


def _list_uploads(report: Report) -> Iterator[WandbUpload]:
    """Yields every run that has started, apart from the active ones, which are still writing to W&B themselves."""
    for member in (*report.members, *report.outdated):
        if "id" in member.record and member.state not in states.ACTIVE:
            is_left_out = member.state != states.FINISHED or member in report.outdated or member.entry.role == TUNING
            labels = {**member.entry.labels, LEFT_OUT: is_left_out}
            yield WandbUpload(report.manifest.run(member.entry), member.record, labels)
    for folder in map(RunFolder, sorted(report.manifest.replaced_dir.glob("*/"))):
        with suppress(UserError):
            yield WandbUpload(folder, folder.read_record(), {LEFT_OUT: True})


def _fetch_remote_runs(target: WandbTarget, ids: Sequence[str]) -> dict[str, RemoteRun]:
    api = wandb.Api()
    runs = {}
    for start in range(0, len(ids), IDS_PER_QUERY):
        query = {"name": {"$in": ids[start : start + IDS_PER_QUERY]}}
        for run in api.runs(f"{target.entity}/{target.project}", filters=query, lazy=False):
            runs[run.id] = run
    return runs


def _upload_run(upload: WandbUpload, remote: RemoteRun | None, target: WandbTarget) -> str:
    """Uploads the steps that the remote run lacks, with the summary and the labels. Returns the outcome."""
    folder = upload.folder
    remote_steps = _fetch_steps(remote) if remote else set()
    missing = [line for line in folder.read_metrics() if line["step"] not in remote_steps]
    config = folder.read_config()
    summary = upload.record["metrics"]
    labels = config["logger"].get("labels", {}) | upload.labels
    if remote and not missing and _contains(remote.summary_metrics, summary) and _contains(remote.config, labels):
        return UP_TO_DATE
    log.info("Uploading %s: %s steps.", folder.path.name, f"{len(missing):,}")
    config["logger"] |= vars(target) | {"labels": labels}
    samples = _read_samples(folder)
    exit_code = 0 if upload.record["status"] in states.COMPLETED else 1
    with _open_run(upload.record["id"], folder.path.name, config, exit_code) as run:
        for line in missing:
            for split, rows in samples.get(line["step"], {}).items():
                _call_with_timeout(partial(log_samples, run, int(line["step"]), split, rows))
            _call_with_timeout(partial(run.log, line))
        _call_with_timeout(partial(run.summary.update, summary))
    return UPLOADED


def _fetch_steps(remote: RemoteRun) -> set[float]:
    """Returns the steps that a run has on the server. Each page has its own timeout, so any length can be read."""
    scan = _call_with_timeout(partial(remote.scan_history, keys=["step"], page_size=ROWS_PER_PAGE, use_cache=False))
    unread = (row.get("step") for row in scan)  # the scan itself would start again for every slice
    steps: set[float] = set()
    while page := _call_with_timeout(lambda: list(islice(unread, ROWS_PER_PAGE))):
        steps.update(page)
    return steps


def _call_with_timeout(call: Callable[[], T]) -> T:
    """Raises `TimeoutError` where W&B's client would wait for its server indefinitely."""
    return call_with_timeout(read_timeout(FINISH_VARIABLE, TIMEOUT_SECONDS), call)


def _contains(remote: Mapping[str, object], expected: Mapping[str, object]) -> bool:
    return all(remote.get(key) == value for key, value in expected.items())


def _read_samples(folder: RunFolder) -> dict[float, dict[str, list[Record]]]:
    """Returns a run's generated samples by step and split."""
    samples: dict[float, dict[str, list[Record]]] = {}
    for line in read_jsonl(folder.samples_file):
        samples.setdefault(line.pop("step"), {}).setdefault(line.pop("split"), []).append(line)
    return samples


@contextmanager
def _open_run(run_id: str, name: str, config: Mapping[str, object], exit_code: int) -> Iterator[wandb.Run]:
    """Starts or resumes an online run, and finishes it with `exit_code`, or with 1 after an error."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = start_run("online", run_id, name, config, Path(folder))
        try:
            yield run
        except (TimeoutError, KeyboardInterrupt):
            raise  # there is no time to finish the run
        except BaseException:
            _call_with_timeout(partial(run.finish, exit_code=1))
            raise
        _call_with_timeout(partial(run.finish, exit_code=exit_code))
