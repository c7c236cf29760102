"""An optimizer whose parameter groups may each use another algorithm, or update in a subspace."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.core.method import Subspace
from harness.optim.optimizers import ParamGroup
from harness.optim.settings import OptimizerSettings

ParamState = dict[str, Any]
"""One parameter's optimizer state, as torch types it."""

# Checkpoints store these keys of a parameter's state.
SUBSPACE_PREFIX = "subspace."
UPDATE_COUNT_KEY = "subspace_updates"


class FullUpdate(NamedTuple):
    """A parameter to update, with its unsharded weight and gradient."""

    parameter: Tensor
    weight: Tensor
    gradient: Tensor


class CompositeOptimizer(Optimizer):
    """Updates each group with the optimizer that its `optimizer` settings name, as its `plan` says.

    It holds all the state itself, and hands a part of it to an inner optimizer for each update.
    """

    def __init__(self, groups: list[ParamGroup]) -> None:
        super().__init__(groups, {})
        self._groups_by_parameter = {parameter: group for group in self.param_groups for parameter in group["params"]}
        all_settings: set[OptimizerSettings] = {group["optimizer"] for group in groups}
        self._inner_optimizers = {each: each.build([{"params": [torch.zeros(1, 1)]}]) for each in all_settings}
        self._delegated: set[Tensor] = set()
        self._iterate_delegated: Callable[[], Iterable[FullUpdate]] = tuple

    def needs_owner(self, group: ParamGroup, is_sharded: bool) -> bool:
        """Returns whether one rank must update each of the group's parameters, as a whole tensor."""
        return bool(group["plan"].subspace) or (is_sharded and group["optimizer"].is_composite)

    def delegate(self, parameters: set[Tensor], iterate_updates: Callable[[], Iterable[FullUpdate]]) -> None:
        """Lets an engine decide which rank updates these parameters. `iterate_updates` yields this rank's share."""
        self._delegated = parameters
        self._iterate_delegated = iterate_updates

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter, weight, gradient in self._iterate_delegated():
            self.update(parameter, weight, gradient)
        for group in self.param_groups:
            ready = [tensor for tensor in group["params"] if tensor.grad is not None and tensor not in self._delegated]
            if group["plan"].subspace:
                for parameter in ready:
                    self.update(parameter, parameter, parameter.grad)
            elif ready:
                self._step_inner(group, {parameter: self.state[parameter] for parameter in ready})

    @torch.no_grad()
    def update(self, parameter: Tensor, weight: Tensor, gradient: Tensor) -> None:
        """Updates `weight` in place, with the state and the settings of `parameter`."""
        group = self._groups_by_parameter[parameter]
        state = self.state[parameter]
        if subspace := group["plan"].subspace:
            self._update_in_subspace(subspace, group, weight, gradient, state)
        else:
            weight = weight.detach()
            weight.grad = gradient
            self._step_inner(group, {weight: state})

    def _update_in_subspace(
        self, subspace: Subspace, group: ParamGroup, weight: Tensor, gradient: Tensor, state: ParamState
    ) -> None:
        # The subspace's own entries are taken out, so that the inner optimizer sees only its state.
        count = state.pop(UPDATE_COUNT_KEY, 0)
        memory_keys = [key for key in state if key.startswith(SUBSPACE_PREFIX)]
        memory = {key.removeprefix(SUBSPACE_PREFIX): state.pop(key) for key in memory_keys}
        if subspace.restarts(count):
            state.clear()
        projected = subspace.project(gradient, memory, count).contiguous()
        change = torch.zeros_like(projected)
        change.grad = projected
        self._step_inner(group | {"weight_decay": 0.0}, {change: state}, epsilon_before_correction=True)
        subspace.apply(change, weight, memory)
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        state.update({SUBSPACE_PREFIX + key: value for key, value in memory.items()})
        state[UPDATE_COUNT_KEY] = count + 1

    def _step_inner(
        self, group: ParamGroup, states: dict[Tensor, ParamState], epsilon_before_correction: bool = False
    ) -> None:
        """Steps the group's inner optimizer on these tensors, whose states it updates in place."""
        inner = self._inner_optimizers[group["optimizer"]]
        options = {"params": list(states), "lr": group["lr"], "weight_decay": group["weight_decay"]}
        if isinstance(inner, torch.optim.AdamW):
            options["eps"] = inner.defaults["eps"]
            if epsilon_before_correction:
                # GaLore and BAdam add epsilon before Adam's bias correction, and torch adds it after.
                step = int(next(iter(states.values())).get("step", 0)) + 1
                options["eps"] /= math.sqrt(1 - inner.defaults["betas"][1] ** step)
        inner.param_groups[0] |= options
        inner.state = states
        inner.step()
        inner.param_groups[0]["params"] = []
        inner.state = {}
