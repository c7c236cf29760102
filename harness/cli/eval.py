"""`harness eval`"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.cli.parser import shown
from harness.cli.stored import HERE, StoredParser, inheriting, stored_config
from harness.cli.tables import print_table
from harness.config.data import HELD_OUT_PLACES, PLACES, DataSettings, Reading
from harness.config.launch import Launch, current_launch
from harness.config.overrides import Override
from harness.config.settings import Settings, is_incidental
from harness.errors import UserError
from harness.reporting.loose import open_folder
from harness.storage.run_folder import RunFolder
from harness.studies import states
from harness.studies.ledger import OUTDATED
from harness.studies.single import run_here
from harness.tracking.console import exit_status_of

WORK = "harness.results.evaluating:evaluate"
STEERING_KEYS = ("monitor", "mode", "patience", "min_delta", "keep")
SPLITTING_KEYS = ("eval_fraction", "split_seed", "split_by", "hold_out")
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
    folders, keys = _finished_runs(options.run), [override.key for override in overrides]
    configs = [_for_evaluating(stored_config(folder, options.trust_remote_code), keys) for folder in folders]
    statuses = []
    for folder, settings in zip(folders, [composer.changed(config, overrides) for config in configs], strict=True):
        work = partial(_evaluate, folder, settings, options.name, options.overrides)
        statuses.append(exit_status_of(work))  # one failure stops no other run
        if statuses[-1] > 128:  # but a signal does
            break
    return max(statuses)


def _evaluate(folder: RunFolder, settings: Settings, label: str | None, overrides: Sequence[str]) -> int:
    status = run_here(settings.changed("run", dir=str(folder.path)), WORK, label=label, overrides=overrides)
    if not status and not (current_launch() or Launch()).rank:
        _print_latest(folder)
    return status


def _check_keys(overrides: Sequence[Override]) -> None:
    for key in (override.key for override in overrides):
        group, name = key.partition(".")[0], key.rpartition(".")[2]
        if group == "data" and name in SPLITTING_KEYS:
            raise UserError(f"{key} would hold out rows that the run has trained on. Give data.test_path.")
        is_about_where = is_incidental(key) and group not in HERE
        is_about_what = group == "data" or (group == "eval" and name not in STEERING_KEYS)
        if not (is_about_what or is_about_where or key in OTHER_KEYS):
            raise UserError(f"{key} is a matter of training. An evaluation takes data, eval and engine keys.")


def _for_evaluating(config: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Tasks take long, so they run only when they are named."""
    dropped = (*STEERING_KEYS, "lm_eval", *(() if "eval.lm_eval" in keys else ("lm_eval_shots", "lm_eval_chat")))
    evaluation = {key: value for key, value in config.get("eval", {}).items() if key not in dropped}
    has_new_files = not {"data.eval_path", "data.test_path", "data.eval_source.path"}.isdisjoint(keys)
    data = _only_training_rows(config["data"]) if has_new_files else inheriting(config["data"], keys)
    return config | {"eval": evaluation, "data": data}


def _only_training_rows(data: dict[str, Any]) -> dict[str, Any]:
    """As sources, which keep their own way of being read, so that the overrides are for the new files alone."""
    sources = data["sources"] or {"train": {key: data[key] for key in Reading.model_fields}}
    sources = {name: source | Reading.defaults(*HELD_OUT_PLACES, "split_by") for name, source in sources.items()}
    unsplit = DataSettings.defaults(*PLACES, *SPLITTING_KEYS) | {"eval_fraction": 0.0, "eval_source": {}}
    return data | unsplit | {"sources": sources}


def _finished_runs(path: Path) -> list[RunFolder]:
    ledger = open_folder(path)
    standings = states.standings(ledger, {}).values()
    if finished := [
        ledger.run(each.entry) for each in standings if each.state == states.FINISHED and each.entry.launch != OUTDATED
    ]:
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
