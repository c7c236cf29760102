"""`harness eval` evaluates finished runs, and records the metrics in them."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harness.cli.eval_data import SPLITTING_KEYS, resolve_eval_data
from harness.cli.output import display_path, print_table
from harness.cli.run_args import LOCAL_CONFIG, RunArgsParser, load_run_config
from harness.core.errors import UserError
from harness.distributed.env import DistEnv, read_dist_env
from harness.reporting.discover import open_folder
from harness.settings.aggregate import Settings, is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.storage.run_folder import RunFolder
from harness.sweeps import states
from harness.sweeps.launchers.single import run_locally
from harness.sweeps.manifest import OUTDATED
from harness.tracking.console import run_with_exit_status

ENTRY_POINT = "harness.inference.run_eval:evaluate"
EARLY_STOPPING_KEYS = ("monitor", "mode", "patience", "min_delta", "keep", "at_start", "test")
"""The keys under `eval` that control training, and have no meaning afterwards."""
OTHER_ALLOWED_KEYS = ("train.precision", "train.batch_size", "model.fast_path")


def run(arguments: Sequence[str]) -> int:
    parser = RunArgsParser("eval", "Evaluate a finished run, as in: harness eval RUN data.test_path=test.jsonl")
    parser.add_argument("--name", metavar="LABEL", help="record the metrics under this label, as in test/LABEL/loss")
    run_help = "a finished run, or a sweep directory to evaluate all of its finished runs"
    options, composer, overrides = parser.read(arguments, run_help)
    if options.name is not None and not re.fullmatch(r"[\w.-]+", options.name):
        parser.error("--name takes letters, digits, and . _ -")
    _check_keys(overrides)
    folders = _find_finished_runs(options.run)
    all_settings = [_build_settings(folder, options, composer, overrides) for folder in folders]
    statuses = []
    for folder, settings in zip(folders, all_settings, strict=True):
        status = run_with_exit_status(partial(_evaluate, folder, settings, options))
        statuses.append(status)
        if status > 128:  # a signal stops the remaining evaluations, but a failure does not
            break
    return max(statuses)


def _evaluate(folder: RunFolder, settings: Settings, options: argparse.Namespace) -> int:
    settings = settings.changed("run", dir=str(folder.path))
    status = run_locally(settings, ENTRY_POINT, label=options.name, overrides=options.overrides, bases=options.base)
    rank = (read_dist_env() or DistEnv()).rank
    if status == 0 and rank == 0:
        _print_latest_evaluation(folder)
    return status


def _check_keys(overrides: Sequence[Override]) -> None:
    """Rejects overrides that an evaluation would ignore, or that would evaluate on training data."""
    for override in overrides:
        key = override.key
        group = key.partition(".")[0]
        name = key.rpartition(".")[2]
        if group == "data" and name in SPLITTING_KEYS:
            raise UserError(f"{key} would hold out examples that the run has trained on. Give data.test_path.")
        sets_execution = (is_hash_exempt(key) and group not in LOCAL_CONFIG) or key == "sampler"
        sets_evaluation = group == "data" or (group == "eval" and name not in EARLY_STOPPING_KEYS)
        if not (sets_evaluation or sets_execution or key in OTHER_ALLOWED_KEYS):
            raise UserError(f"{key} applies only to training. An evaluation takes data, eval, engine and sampler keys.")


def _build_settings(
    folder: RunFolder, options: argparse.Namespace, composer: Composer, overrides: Sequence[Override]
) -> Settings:
    """Returns a run's settings with the overrides applied. lm-eval tasks are slow, so they run only if named again."""
    config = load_run_config(folder, options)
    dropped = [*EARLY_STOPPING_KEYS, "lm_eval"]
    if not any(override.key == "eval.lm_eval" for override in overrides):
        dropped += ["lm_eval_shots", "lm_eval_chat"]
    evaluation = {key: value for key, value in config.get("eval", {}).items() if key not in dropped}
    data, overrides = resolve_eval_data(config["data"], folder, overrides)
    return composer.changed(config | {"eval": evaluation, "data": data, "sampler": {"name": "local"}}, overrides)


def _find_finished_runs(path: Path) -> list[RunFolder]:
    manifest = open_folder(path)
    members = states.ignore_model_damage(states.get_statuses(manifest, {}).values())
    finished = [member for member in members if member.state == states.FINISHED and member.entry.launch != OUTDATED]
    if not finished:
        raise UserError(f"{path} holds no run that has finished. Finish it first.")
    return [manifest.run(member.entry) for member in finished]


def _print_latest_evaluation(folder: RunFolder) -> None:
    """Prints the new metrics. Where training logged the same metric, reports keep using that value."""
    record = folder.read_record()
    logged = {name for line in folder.read_metrics() for name in line}
    rows = []
    for name, value in record["evaluations"][-1]["metrics"].items():
        reported = f"{record['metrics'][name]:.4f}, from training" if name in logged else "this"
        rows.append((name, f"{value:.4f}", reported))
    print(f"\n{display_path(folder.path)}")
    print_table(["metric", "value", "reports use"], rows)
