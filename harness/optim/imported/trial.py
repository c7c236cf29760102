"""Tries an imported optimizer on a few small tensors, so that one which would be wrong is refused before training."""

import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from harness.core.errors import UserError, describe_error
from harness.core.settings.field_types import ParameterRole
from harness.optim.composite import FullUpdate
from harness.optim.imported.optimizer import ImportedOptimizer
from harness.optim.imported.settings import TARGET_KEY, ImportedOptimizerSettings

SHAPES: list[tuple[ParameterRole, tuple[int, ...]]] = [("matrix", (12, 8)), ("matrix", (6, 10)), ("other", (6,))]
STEPS = 6
TOLERANCE = 1e-3
"""The share of the weights' whole change by which two ways of stepping may differ."""


class _Trial:
    """An optimizer on random tensors, with random gradients that depend only on the step."""

    def __init__(self, settings: ImportedOptimizerSettings, pieces: int = 1) -> None:
        """Each tensor is cut into `pieces` along its first dimension, as FSDP cuts it."""
        self._pieces = pieces
        self.weights = [[nn.Parameter(piece.clone()) for piece in whole.chunk(pieces)] for whole in _draw(0)]
        groups: dict[ParameterRole, dict] = {}
        for (role, _), weights in zip(SHAPES, self.weights, strict=True):
            entries = {"params": [], "weight_decay": settings.weight_decay, **settings.for_role(role).group_options}
            groups.setdefault(role, entries)["params"] += weights
        self.optimizer = ImportedOptimizer(settings, list(groups.values()))
        self.parameters = [parameter for weights in self.weights for parameter in weights]

    def run(self, steps: range) -> Tensor:
        """Takes the steps, and returns all the weights as one vector."""
        for step in steps:
            for weights, gradient in zip(self.weights, _draw(1 + step), strict=True):
                for weight, piece in zip(weights, gradient.chunk(self._pieces), strict=True):
                    weight.grad = piece.clone()
            self.optimizer.step()
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def iterate_updates(self) -> Iterator[FullUpdate]:
        return (FullUpdate(each, each.data, each.grad) for each in self.parameters if each.grad is not None)

    def restore_from(self, other: "_Trial") -> None:
        """Takes the other's weights, and its state by way of the form that a checkpoint has."""
        codec = self.optimizer.codec

        def reload(slots: Mapping[str, object]) -> dict[str, object]:
            flat = codec.flatten(slots)
            return codec.unflatten(
                {
                    key: each.clone() if isinstance(each, Tensor) else json.loads(json.dumps(each))
                    for key, each in flat.items()
                }
            )

        for own, theirs in zip(self.parameters, other.parameters, strict=True):
            own.data.copy_(theirs.data)
            self.optimizer.state[own].update(reload(other.optimizer.state[theirs]))
        self.optimizer.restore_shared_state(reload(other.optimizer.get_shared_state()))


def _draw(seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _, shape in SHAPES]


def check_optimizer(settings: ImportedOptimizerSettings) -> None:
    """Raises `UserError` unless the optimizer steps, resumes exactly, and has the `update_scope` that is claimed."""
    problem = f"optimizer.{TARGET_KEY}: {settings.display_name}"
    settings = settings.model_copy(update={"lr": max(settings.lr or 0.0, 1e-2)})  # so that rounding hides nothing
    try:
        expected = _Trial(settings).run(range(STEPS))
        resumed = _run_with_resume(settings)
    except UserError:
        raise
    except Exception as error:  # an optimizer that needs a closure or a Hessian may raise anything
        raise UserError(f"{problem} cannot step on gradients alone ({describe_error(error)}).") from None
    if not torch.allclose(resumed, expected, rtol=0, atol=0, equal_nan=True):
        raise UserError(
            f"{problem} would not resume exactly. Keep its state in `self.state` or in its parameter groups."
        )
    if settings.update_scope != "model" and not _has_claimed_scope(settings, expected):
        wider = "tensor" if settings.update_scope == "element" else "model"
        raise UserError(
            f"{problem} would be wrong under sharding with optimizer.update_scope={settings.update_scope}. "
            f"Set optimizer.update_scope={wider}."
        )


def _run_with_resume(settings: ImportedOptimizerSettings) -> Tensor:
    first = _Trial(settings)
    first.run(range(STEPS // 2))
    second = _Trial(settings)
    second.restore_from(first)
    return second.run(range(STEPS // 2, STEPS))


def _has_claimed_scope(settings: ImportedOptimizerSettings, expected: Tensor) -> bool:
    """Steps on one tensor at a time, or on one half of a tensor at a time, and compares the weights."""
    try:
        trial = _Trial(settings, pieces=2 if settings.update_scope == "element" else 1)
        if settings.update_scope == "tensor" and trial.optimizer.averages_weights:
            return False  # its weights are switched on the shards
        start = trial.run(range(0))
        trial.optimizer.delegate(set(trial.parameters), trial.iterate_updates)
        actual = trial.run(range(STEPS))
    except Exception:  # it needs all of its tensors at once
        return False
    return bool((actual - expected).norm() <= TOLERANCE * (expected - start).norm())


@functools.cache
def count_state(settings: ImportedOptimizerSettings, shape: Sequence[int]) -> int:
    """Returns the number of elements in the state of one parameter, after two steps."""
    try:
        return _count_state_on("meta", settings, shape)
    except (NotImplementedError, RuntimeError):  # its steps depend on the values
        return _count_state_on("cpu", settings, shape)


def _count_state_on(device: str, settings: ImportedOptimizerSettings, shape: Sequence[int]) -> int:
    weight = nn.Parameter(torch.ones(shape, device=device))
    optimizer = ImportedOptimizer(settings, [{"params": [weight], **copy.deepcopy(settings.group_options)}])
    for _ in range(2):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return sum(
        value.numel()
        for value in optimizer.codec.flatten(optimizer.state[weight]).values()
        if isinstance(value, Tensor)
    )
