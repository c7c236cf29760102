"""`harness eval` evaluates finished runs or any other model, and records the metrics."""

import argparse
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from harness.cli.eval_data import SPLITTING_KEYS, resolve_eval_data, resolve_model_data
from harness.cli.eval_jobs import EVAL_ENTRY_POINT, submit_evaluations
from harness.cli.output import display_path, print_table
from harness.cli.run_args import RunArgsParser, load_run_config
from harness.core.errors import UserError
from harness.core.settings.override_text import quote
from harness.distributed.env import DistEnv, read_dist_env
from harness.distributed.settings import SlurmSettings
from harness.models.io.sources import ADAPTER_CONFIG, CUSTOM_ADAPTER_CONFIG
from harness.reporting.discover import open_folder
from harness.settings.aggregate import Settings, is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.storage.run_folder import CHECKPOINT_MANIFEST, RunFolder
from harness.sweeps import states
from harness.sweeps.launchers.single import run_locally
from harness.sweeps.manifest import OUTDATED
from harness.tracking.console import run_with_exit_status

MODEL_FILES = ("config.json", ADAPTER_CONFIG, CUSTOM_ADAPTER_CONFIG, CHECKPOINT_MANIFEST, "modules.json")
EARLY_STOPPING_KEYS = ("monitor", "mode", "patience", "min_delta", "keep", "at_start", "test")
"""The keys under `eval` that control training, and have no meaning afterwards."""
OTHER_ALLOWED_KEYS = ("train.precision", "train.batch_size", "model.fast_path")


def run(arguments: Sequence[str]) -> int:
    parser = RunArgsParser("eval", "Evaluate a run or a model, as in: harness eval RUN data.test_path=test.jsonl")
    parser.add_argument("--name", metavar="LABEL", help="record the metrics under this label, as in test/LABEL/loss")
    run_help = "a finished run, a sweep directory to evaluate all of its finished runs, or any other model"
    options, composer, overrides = parser.read(arguments, run_help)
    if options.name is not None and not re.fullmatch(r"[\w.-]+", options.name):
        parser.error("--name takes letters, digits, and . _ -")
    model = _get_model_name(options.run)
    _check_keys(overrides, is_run=model is None)
    if model:
        all_settings = [_build_model_settings(model, options, composer, overrides)]
    else:
        all_settings = [
            _build_settings(each, options, composer, overrides) for each in _find_finished_runs(options.run)
        ]
    job = {"label": options.name, "overrides": options.overrides, "bases": options.base, "model": model}
    if isinstance(all_settings[0].cluster, SlurmSettings):
        return submit_evaluations(all_settings[0].run.folder.path if model else options.run, all_settings, job)
    statuses = []
    for settings in all_settings:
        status = run_with_exit_status(partial(_evaluate, settings, job))
        statuses.append(status)
        if status > 128:  # a signal stops the remaining evaluations, but a failure does not
            break
    return max(statuses)


def _get_model_name(path: Path) -> str | None:
    """Returns the name of a model, or None for a run, a sweep or a folder of runs."""
    if not path.is_dir():
        return str(path)
    is_model = any((path / name).exists() for name in MODEL_FILES) and not RunFolder(path).holds_run()
    return str(path.absolute()) if is_model else None


def _evaluate(settings: Settings, job: Mapping[str, object]) -> int:
    status = run_locally(settings, EVAL_ENTRY_POINT, **job)
    rank = (read_dist_env() or DistEnv()).rank
    if status == 0 and rank == 0:
        _print_latest_evaluation(settings.run.folder)
    return status


def _check_keys(overrides: Sequence[Override], *, is_run: bool) -> None:
    """Rejects overrides that an evaluation would ignore, or that would evaluate on training data."""
    for override in overrides:
        key = override.key
        group = key.partition(".")[0]
        name = key.rpartition(".")[2]
        if group == "data" and name in SPLITTING_KEYS:
            raise UserError(f"{key} would hold out examples that the run has trained on. Give data.test_path.")
        sets_execution = (is_hash_exempt(key) and group not in ("logger", "run")) or key == "sampler"
        sets_evaluation = group == "data" or (group == "eval" and name not in EARLY_STOPPING_KEYS)
        describes_model = not is_run and (group == "stage" or key in ("run.dir", "seed"))
        if not (sets_evaluation or sets_execution or describes_model or key in OTHER_ALLOWED_KEYS):
            raise UserError(
                f"{key} applies only to training. An evaluation takes data, eval, engine, sampler and cluster keys."
            )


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
    changed = config | {"eval": evaluation, "data": data, "sampler": {"name": "local"}}
    return composer.changed(changed, overrides).changed("run", dir=str(folder.path))


def _build_model_settings(
    model: str, options: argparse.Namespace, composer: Composer, overrides: Sequence[Override]
) -> Settings:
    """A model without a run is evaluated as `stage=sft` would do it, unless another stage is named."""
    own = [f"model.name={quote(model)}", "logger=none", "method=full", "train.max_steps=0"]
    own += ["model.trust_remote_code=true"] if options.trust_remote_code else []
    stage_overrides = [each for each in overrides if each.key.partition(".")[0] == "stage"]
    config = composer.settings([*composer.parse_single(own), *stage_overrides]).to_dict()
    others = [each for each in overrides if each not in stage_overrides]
    data, others = resolve_model_data(config["data"], others)
    settings = composer.changed(config | {"data": data}, others)
    if read_dist_env() and not settings.run.dir:
        raise UserError("Ranks started by torchrun or srun need a common folder. Set run.dir.")
    if not settings.run.dir:
        name = re.sub(r"[^\w.-]", "_", Path(model).name)
        settings = settings.changed("run", dir=str(Path.cwd() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-eval-{name}"))
    folder = settings.run.folder
    is_taken = (
        folder.read_record().get("evaluated_model") != model
        if folder.holds_run()
        else folder.find_conflicting_entries()
    )
    if is_taken or folder.path.is_file():
        raise UserError(f"run.dir={folder.path} holds something else than evaluations of {model}. Name a new folder.")
    return settings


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
