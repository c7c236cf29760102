"""`harness eval`"""

import re
from collections.abc import Sequence
from pathlib import Path

from harness.cli.parser import shown
from harness.cli.stored import StoredParser, stored_settings
from harness.cli.tables import print_table
from harness.config.evaluation import EvalSettings
from harness.config.launch import Launch, current_launch
from harness.config.overrides import Override
from harness.config.settings import is_incidental
from harness.errors import UserError
from harness.reporting.loose import open_folder
from harness.storage.run_folder import RunFolder
from harness.studies.single import run_here

WORK = "harness.results.evaluating:evaluate"
STEERING_KEYS = ("monitor", "mode", "patience", "min_delta", "keep")
OTHER_KEYS = ("train.precision", "train.batch_size", "model.fast_path")


def run(arguments: Sequence[str]) -> int:
    parser = StoredParser("eval", "Evaluate a finished run, as in: harness eval RUN data.test_path=test.jsonl")
    parser.add_argument("--name", metavar="LABEL", help="record the figures as test/LABEL/loss, and so on")
    options, composer, overrides = parser.read(
        arguments, "a finished run, or a sweep's root for all that have finished"
    )
    if options.name is not None and not re.fullmatch(r"[\w.-]+", options.name):
        parser.error("--name takes letters, digits, and . _ -")
    _check_keys(overrides)
    unsteered = {key: EvalSettings.model_fields[key].default for key in STEERING_KEYS}
    folders = _finished_runs(options.run)
    all_settings = [stored_settings(folder, composer, overrides, options.trust_remote_code) for folder in folders]
    for folder, settings in zip(folders, all_settings, strict=True):
        settings = settings.changed("run", dir=str(folder.path)).changed("eval", **unsteered)
        if status := run_here(settings, WORK, label=options.name, overrides=options.overrides):
            return status
        if not (current_launch() or Launch()).rank:
            _print_latest(folder)
    return 0


def _check_keys(overrides: Sequence[Override]) -> None:
    for override in overrides:
        group, _, name = override.key.partition(".")
        is_about_where = is_incidental(override.key) and group not in ("run", "cluster", "logger")
        if not (
            group == "data"
            or (group == "eval" and name not in STEERING_KEYS)
            or is_about_where
            or override.key in OTHER_KEYS
        ):
            raise UserError(f"{override.key} is a matter of training. An evaluation takes data, eval and engine keys.")


def _finished_runs(path: Path) -> list[RunFolder]:
    ledger = open_folder(path)
    runs = [run for run in map(ledger.run, ledger.members.values()) if run.holds_run()]
    if finished := [run for run in runs if run.read_record()["status"] == "finished"]:
        return finished
    raise UserError(f"{path} holds no run that has finished. Finish it first.")


def _print_latest(folder: RunFolder) -> None:
    record = folder.read_record()
    metrics, logged = record["evaluations"][-1]["metrics"], {name for line in folder.read_metrics() for name in line}
    rows = [
        (name, f"{value:.4f}", f"{record['metrics'][name]:.4f}, from training" if name in logged else "this")
        for name, value in metrics.items()
    ]
    print(f"\n{shown(folder.path)}")
    print_table(["metric", "value", "reports use"], rows)
