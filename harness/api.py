"""What plug-ins and notebooks import. Importing it needs no torch."""

from os import PathLike, fspath
from typing import Any

from harness.config.features import ONE_PROCESS, PHASES, UNSCALED_LOSS, WHOLE_GRADIENTS
from harness.config.losses import preference_loss
from harness.config.methods import MethodSettings
from harness.config.registry import register
from harness.config.stages import DpoSettings, ReferenceSettings, RowView, StageSettings
from harness.contracts import (
    Example,
    Method,
    Outputs,
    ParameterPlan,
    Phase,
    Stage,
    Subspace,
    Terms,
    Tokens,
    Update,
    Wants,
)
from harness.errors import UserError

__all__ = [
    "ONE_PROCESS",
    "PHASES",
    "UNSCALED_LOSS",
    "WHOLE_GRADIENTS",
    "DpoSettings",
    "Example",
    "Method",
    "MethodSettings",
    "Outputs",
    "ParameterPlan",
    "Phase",
    "ReferenceSettings",
    "RowView",
    "Stage",
    "StageSettings",
    "Subspace",
    "Terms",
    "Tokens",
    "Update",
    "UserError",
    "Wants",
    "load",
    "preference_loss",
    "register",
]


def load(run: str | PathLike[str], *, device: Any = None, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """The model and the tokenizer of a run, a checkpoint or an export, ready to use."""
    from harness.results.trained import Trained, plain_model

    policy = Trained.open(fspath(run), trust_remote_code).on_device(device and getattr(device, "type", device))
    return plain_model(policy), policy.tokenizer
