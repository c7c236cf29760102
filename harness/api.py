"""What plug-ins and notebooks import. Importing it needs no torch."""

import importlib
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.core.callback import Callback, CallbackContext
from harness.core.environment import Environment, StepResult, Trajectory
from harness.core.errors import RunError, UserError
from harness.core.logger import RunIdentity, RunLogger
from harness.core.method import Course, Method, ParameterPlan, Phase, Subspace, Thaw, Unfreezer
from harness.core.requirements import RowView, StageRequirements
from harness.core.sampler import Sample, SamplingSpec
from harness.core.settings.base import Location
from harness.core.settings.capabilities import (
    EVERY_WEIGHT,
    FROZEN_BASE,
    ONE_PROCESS,
    PHASES,
    UNSCALED_LOSS,
    WHOLE_GRADIENTS,
)
from harness.core.settings.method import MethodSettings
from harness.core.settings.registry import register
from harness.core.settings.stage import ReferenceSettings, StageSettings
from harness.core.stage import Stage
from harness.core.types import Example, Logits, Outputs, Terms, Tokens, Update, Wants
from harness.inference.run_reader import Run
from harness.methods.lora.settings import LoraSettings
from harness.stages.preference.loss_registry import preference_loss
from harness.stages.preference.settings import DpoSettings
from harness.stages.rl.settings import GroupRolloutSettings, RolloutSettings
from harness.tracking.settings import LoggerSettings

if TYPE_CHECKING:
    import pandas
    import torch
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from harness.data.io.in_memory import Rows
    from harness.methods.lora.method import Lora
    from harness.reporting.render.notebook import ReportView
    from harness.settings.composition.composer import Composer
    from harness.stages.rl.rollouts import RolloutStage

__all__ = [
    "EVERY_WEIGHT",
    "FROZEN_BASE",
    "ONE_PROCESS",
    "PHASES",
    "UNSCALED_LOSS",
    "WHOLE_GRADIENTS",
    "Callback",
    "CallbackContext",
    "Course",
    "DpoSettings",
    "Environment",
    "Example",
    "GroupRolloutSettings",
    "Location",
    "LoggerSettings",
    "Logits",
    "Lora",
    "LoraSettings",
    "Method",
    "MethodSettings",
    "Outputs",
    "ParameterPlan",
    "Phase",
    "ReferenceSettings",
    "RolloutSettings",
    "RolloutStage",
    "RowView",
    "Run",
    "RunError",
    "RunIdentity",
    "RunLogger",
    "Sample",
    "SamplingSpec",
    "Stage",
    "StageRequirements",
    "StageSettings",
    "StepResult",
    "Subspace",
    "Terms",
    "Thaw",
    "Tokens",
    "Trajectory",
    "Unfreezer",
    "Update",
    "UserError",
    "Wants",
    "load",
    "preference_loss",
    "register",
    "report",
    "results",
    "sweep",
    "train",
]

_NEEDING_TORCH = {"Lora": "harness.methods.lora.method", "RolloutStage": "harness.stages.rl.rollouts"}
"""The module of each name that is imported only on first use, because it imports torch."""

Overrides = str | Sequence[str] | Mapping[str, object]
"""`"optimizer.lr=1e-4"`, as on the command line, or `{"optimizer.lr": 1e-4}`."""
Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def __getattr__(name: str) -> object:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module 'harness.api' has no attribute '{name}'")
    return getattr(importlib.import_module(_NEEDING_TORCH[name]), name)


def load(
    run: str | PathLike[str],
    *,
    device: "str | torch.device | None" = None,
    trust_remote_code: bool = False,
    config_dirs: Paths = (),
) -> "tuple[torch.nn.Module, PreTrainedTokenizerBase | ProcessorMixin]":
    """Returns the model and the tokenizer of a run, a checkpoint or an export, ready to use.

    A VLM comes with its processor in place of a tokenizer, and an embedding model is a `SentenceTransformer`.
    `trust_remote_code` allows the base model's Python files to run. If a plug-in's method saved the adapter in a format
    of its own, `config_dirs` must hold that plug-in.
    """
    from harness.core.library_variables import prevent_kernel_downloads
    from harness.inference.trained_model import TrainedModel, unwrap_model

    prevent_kernel_downloads()
    trained = TrainedModel.open(fspath(run), trust_remote_code, config_dirs=_to_folders(config_dirs))
    policy = trained.load_on_device(str(device).removesuffix(":0") if device else None)
    return unwrap_model(policy), policy.tiler.processor(policy.tokenizer) if policy.tiler else policy.tokenizer


def train(
    *overrides: Overrides,
    data: "Rows | None" = None,
    eval_data: "Rows | None" = None,
    test_data: "Rows | None" = None,
    config: str | PathLike[str] = "config",
    config_dirs: Paths = (),
) -> Run:
    """Runs `harness train` on this machine, in subprocesses, and returns the finished `Run`.

    `data`, `eval_data` and `test_data` each take a `datasets.Dataset`, a pandas `DataFrame` or a list of dicts, in
    place of `data.path`, `data.eval_path` and `data.test_path`. It raises `UserError` for a mistake in the settings or
    the data, and `RunError` if the run fails.
    """
    from harness.sweeps.launchers.single import train_in_subprocess

    composer = _make_composer(config, config_dirs)
    texts = _format_overrides(overrides)
    texts += _save_rows(composer, texts, {"data": data, "eval_data": eval_data, "test_data": test_data})
    return Run(train_in_subprocess(composer.settings(composer.parse_single(texts))))


def sweep(
    name: str | PathLike[str],
    *overrides: Overrides,
    config: str | PathLike[str] = "config",
    config_dirs: Paths = (),
    changed_code: Literal["rerun", "keep"] | None = None,
) -> Path:
    """Runs `harness sweep` on the sweep file that `name` names, and returns the sweep directory.

    A run that fails raises no error, and is listed by `results`. `changed_code` says what happens to runs whose plug-in
    or reward function has changed, as `--changed-code` does.
    """
    from harness.sweeps.grid import load_grids
    from harness.sweeps.polling import finish_sweep
    from harness.sweeps.sweep import Sweep

    if changed_code not in (None, "rerun", "keep"):
        raise UserError(f"changed_code={changed_code!r}: give 'rerun' or 'keep'.")
    composer = _make_composer(config, config_dirs)
    grids = load_grids(composer, fspath(name), _format_overrides(overrides))
    launched = Sweep(grids, composer, fspath(config), [], changed_code)
    plan = launched.launch()
    if plan.is_blocking:
        finish_sweep(launched, plan)
    return plan.manifest.root


def results(root: str | PathLike[str], *, by: Literal["member", "cell"] = "member") -> "pandas.DataFrame":
    """Returns the results of a sweep directory, or of any folder of runs, as a table.

    The table has a row for each run. With `by="cell"`, it has a row for each seed group, which is a set of runs that
    differ only in their seed.
    """
    import pandas

    from harness.reporting.records import get_group_records, get_member_records
    from harness.reporting.report import read_report

    if by not in (makers := {"member": get_member_records, "cell": get_group_records}):
        raise UserError(f"by={by!r}: give 'member' or 'cell'.")
    return pandas.DataFrame(makers[by](read_report(Path(root))))


def report(root: str | PathLike[str], *, metric: str | None = None, arms: str | None = None) -> "ReportView":
    """Returns the report of a sweep directory, or of any folder of runs, which a notebook displays. It writes no file.

    `metric` and `arms` are as `--metric` and `--arms` of `harness report`.
    """
    from harness.reporting.render.notebook import ReportView
    from harness.reporting.report import read_report

    return ReportView(read_report(Path(root), metric, arms_key=arms))


def _save_rows(composer: "Composer", overrides: Sequence[str], given: Mapping[str, "Rows | None"]) -> list[str]:
    """Saves the rows of each argument in the cache, and returns the overrides that name those files."""
    from harness.core.settings.override_text import as_override
    from harness.data.io.in_memory import save_rows
    from harness.storage.cache import get_cache_root

    values = {override.key: override.value for override in composer.parse_single(overrides)}
    texts = []
    for argument, rows in given.items():
        key = f"data.{argument.removesuffix('data')}path"
        if rows is not None and key in values:
            raise UserError(f"{argument} and {key} are both given. Keep one.")
        if rows is not None:
            file = save_rows(rows, argument, get_cache_root(values.get("data.cache_dir")).expanduser().absolute())
            texts.append(as_override(key, str(file)))
    return texts


def _make_composer(config: str | PathLike[str], config_dirs: Paths) -> "Composer":
    from harness.settings.composition.composer import Composer

    return Composer(fspath(config), _to_folders(config_dirs))


def _to_folders(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))


def _format_overrides(overrides: Sequence[Overrides]) -> list[str]:
    from harness.core.settings.override_text import as_override

    texts: list[str] = []
    for given in overrides:
        if isinstance(given, Mapping):
            texts += [as_override(key, value) for key, value in given.items()]
        else:
            texts += [given] if isinstance(given, str) else given
    return texts
