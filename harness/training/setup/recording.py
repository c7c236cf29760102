"""Takes over a run folder for a new or resumed run, and opens its recorder."""

import re
import uuid
from pathlib import Path

from harness.core.logger import RunIdentity
from harness.settings.aggregate import Settings
from harness.storage.atomic import remove, remove_temp_files
from harness.storage.checkpoint import Checkpoint
from harness.storage.run_folder import JsonObject, RunFolder, read_jsonl, write_jsonl
from harness.tracking.chosen_loggers import ChosenLoggers
from harness.tracking.console import ProgressLogger
from harness.tracking.metrics import JsonlLogger
from harness.training.callbacks.run_recorder import RunRecorder, utc_now
from harness.training.setup.resume import ResumeState

ENDING_FIELDS = ("error", "diverged", "ended", "model_step")
"""The fields of `run.json` that describe how one attempt ended. A resumed run drops them."""
PREDICTIONS_NAME = re.compile(r"(eval|test|lm_eval)-(step|evaluation)-\d+")


def open_recorder(settings: Settings, description: JsonObject, resumed: ResumeState | None) -> RunRecorder:
    """Writes the record and the config, and rewinds the folder to the checkpoint. `description` goes in the record."""
    folder = settings.run.folder
    config = settings.to_dict()
    record = _create_record(description, resumed, folder)
    record["last_logged_step"] = _find_last_logged_step(record, folder)
    folder.write_record(record)
    folder.write_config(config)
    checkpoint = resumed.checkpoint if resumed else None
    _rewind_folder(folder, checkpoint, keeps_evaluations="evaluations" in record)
    progress = ProgressLogger(checkpoint.step if checkpoint else 0, record["total_steps"], settings.shown_metrics())
    return RunRecorder(
        folder,
        record,
        local_loggers=[JsonlLogger(folder), progress],
        tracker=ChosenLoggers(
            settings.logger, RunIdentity(record["id"], folder.path, config, record["last_logged_step"])
        ),
        eval_settings=settings.eval,
        headline_metric=settings.stage.headline_metric,
        keeps_checkpoints=settings.train.keep_checkpoints != 0,
    )


def _create_record(description: JsonObject, resumed: ResumeState | None, folder: RunFolder) -> JsonObject:
    record: JsonObject = {
        "status": "running",
        "id": uuid.uuid4().hex[:16],
        "started": utc_now(),
        "schedule_changes": [],
    }
    if folder.holds_run():
        record |= {key: value for key, value in folder.read_record().items() if key not in ENDING_FIELDS}
    elif resumed:
        record["branched_from"] = str(resumed.path)
    total_steps = description["total_steps"]
    if resumed and resumed.record["total_steps"] != total_steps:
        change = {"step": resumed.step, "from_steps": resumed.record["total_steps"], "to_steps": total_steps}
        record.pop("evaluations", None)  # they stay with the earlier result
        record.pop("rebuilt_from_format_1", None)
        record["schedule_changes"] = [*record["schedule_changes"], change]
    elif resumed and resumed.damage and "fingerprints" not in resumed.record:  # format 2 added that field
        record["rebuilt_from_format_1"] = True
    code = list(dict.fromkeys([*record.get("code", ()), *description["code"]]))
    return record | dict(description) | {"status": "running", "code": code, "metrics": {}}


def _find_last_logged_step(record: JsonObject, folder: RunFolder) -> int:
    """Returns the highest step that any earlier attempt logged, or -1.

    A resume cuts metrics.jsonl back to its checkpoint, so only the record remembers the attempts before the last one.
    """
    steps = [int(line["step"]) for line in folder.read_metrics()]
    return max([int(record.get("last_logged_step", -1)), *steps])


def _rewind_folder(folder: RunFolder, checkpoint: Checkpoint | None, *, keeps_evaluations: bool) -> None:
    """Removes what was written after the checkpoint, since those steps will be trained again."""
    step = 0
    last_logged = -1
    lines = []
    samples = []
    if checkpoint:
        step = checkpoint.step
        last_logged = step if checkpoint.parts["position"]["unlogged"] is None else step - 1
        history = folder if folder.read_metrics() else RunFolder(checkpoint.folder.parents[1])
        lines = [line for line in history.read_metrics() if line["step"] <= last_logged]
        samples = [
            line
            for line in read_jsonl(history.samples_file)
            if line["step"] <= (step if line["split"] == "train" else last_logged)
        ]
    write_jsonl(folder.metrics_file, lines)
    if samples or folder.samples_file.exists():
        write_jsonl(folder.samples_file, samples)
    for file in (*folder.predictions.glob("*.jsonl"), *folder.examples.glob("*.jsonl")):
        if _are_predictions_stale(file, last_logged, keeps_evaluations):
            remove(file)
    if not keeps_evaluations:
        for subfolder in folder.examples.glob("evaluation-*/"):
            remove(subfolder)
    for checkpoint_step in folder.checkpoint_steps():
        if checkpoint_step > step:  # it is damaged, or the run would have resumed from it
            remove(folder.checkpoint(checkpoint_step))
    remove_temp_files(folder.path)
    remove_temp_files(folder.checkpoint_root)


def _are_predictions_stale(file: Path, last_logged: int, keeps_evaluations: bool) -> bool:
    """Returns whether we wrote the file for a model that is now being replaced."""
    if not PREDICTIONS_NAME.fullmatch(file.stem):
        return False
    kind, _, number = file.stem.rpartition("-")
    if kind.endswith("-evaluation"):
        return not keeps_evaluations
    return kind != "eval-step" or int(number) > last_logged
