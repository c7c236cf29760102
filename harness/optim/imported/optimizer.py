"""Runs an optimizer that `_target_` names, so that every engine can step it, save it and evaluate its weights."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.core.errors import UserError, did_you_mean, first_line
from harness.core.user_code import load_named
from harness.optim.composite import FullUpdate
from harness.optim.imported.settings import TARGET_KEY, ImportedOptimizerSettings
from harness.optim.nested_state import StateCodec
from harness.optim.optimizers import ParamGroup

SCHEDULED_ENTRIES = ("params", "lr", "weight_decay")
"""The entries of a group that the harness sets, and that are therefore not state."""


class ImportedOptimizer(Optimizer):
    """Wraps the user's optimizer, and shares its groups and its state."""

    def __init__(self, settings: ImportedOptimizerSettings, groups: list[ParamGroup]) -> None:
        super().__init__([dict(group) for group in groups], {})
        self.settings = settings
        self._inner = _instantiate(settings, groups)
        self.param_groups = self._inner.param_groups
        self.state = self._inner.state
        self.defaults = self._inner.defaults
        self.codec = StateCodec(type(self._inner).__module__)
        self._updates = 0
        self._iterate_delegated: Callable[[], Iterable[FullUpdate]] | None = None
        self._has_finished = False
        if self.averages_weights:
            self._switch("train")

    @property
    def averages_weights(self) -> bool:
        """Whether it trains on other weights than those that it means to be used, as a schedule-free one does."""
        return all(callable(getattr(self._inner, mode, None)) for mode in ("train", "eval"))

    def needs_owner(self, group: ParamGroup, is_sharded: bool) -> bool:
        return is_sharded and self.settings.update_scope == "tensor"

    def delegate(self, parameters: set[Tensor], iterate_updates: Callable[[], Iterable[FullUpdate]]) -> None:
        """Has this rank update only the whole tensors that `iterate_updates` yields."""
        if not parameters:
            return
        self._iterate_delegated = iterate_updates
        for slots in self.state.values():  # some optimizers create their state with the parameter's sharding
            slots.update({slot: value.full_tensor() for slot, value in slots.items() if isinstance(value, DTensor)})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        device = self.param_groups[0]["params"][0].device
        # Each rank has its own random numbers, and replicas would drift apart if the optimizer drew from those.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self._updates)
            if self._iterate_delegated:
                self._step_each(self._iterate_delegated())
            else:
                self._inner.step()
        self._updates += 1

    def _step_each(self, updates: Iterable[FullUpdate]) -> None:
        """Steps on one whole tensor at a time. Counters that the groups hold advance once, in a last, empty step."""
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        try:
            for parameter, weight, gradient in updates:
                weight = weight.detach()
                weight.grad = gradient
                self._inner.param_groups = [groups[parameter] | {"params": [weight]}]
                self._inner.state = {weight: self.state[parameter]}  # type: ignore[assignment]
                self._inner.step()
            emptied = self._inner.param_groups = [group | {"params": []} for group in self.param_groups]
            self._inner.step()
        finally:
            self._inner.param_groups = self.param_groups
            self._inner.state = self.state
        for group, advanced in zip(self.param_groups, emptied, strict=True):
            group.update(advanced | {"params": group["params"]})

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Puts the weights that are meant for use in the parameters, and then the training weights back."""
        if self._has_finished or not self.averages_weights:
            yield
            return
        # Switching back would round them. The copies take the memory that the gradients have just freed.
        copies = {weight: weight.detach().clone() for group in self.param_groups for weight in group["params"]}
        self._switch("eval")
        try:
            yield
        finally:
            self._switch("train")
            with torch.no_grad():
                for weight, copy in copies.items():
                    weight.copy_(copy)

    def finish(self) -> None:
        """Leaves the weights that are meant for use in the parameters. No step may follow."""
        if self.averages_weights and not self._has_finished:
            self._switch("eval")
        self._has_finished = True

    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        getattr(self._inner, mode)()

    def get_shared_state(self) -> dict[str, object]:
        """Returns the state that belongs to no one parameter: that of the groups, and of the optimizer itself."""
        groups = [
            {key: value for key, value in group.items() if key not in SCHEDULED_ENTRIES and self.codec.can_store(value)}
            for group in self.param_groups
        ]
        attributes = {key: value for key, value in vars(self._inner).items() if isinstance(value, int | float | Tensor)}
        named = {key: value for key, value in self.state.items() if isinstance(key, str)}
        return {"updates": self._updates, "groups": groups, "attributes": attributes, "named": named}

    def restore_shared_state(self, state: Mapping) -> None:
        self._updates = state["updates"]
        for group, stored in zip(self.param_groups, state["groups"], strict=True):
            group.update(stored)
        vars(self._inner).update({key: value for key, value in state["attributes"].items() if key in vars(self._inner)})
        self.state.update(state["named"])


def _instantiate(settings: ImportedOptimizerSettings, groups: list[ParamGroup]) -> Optimizer:
    key = f"optimizer.{TARGET_KEY}"
    optimizer_class = load_named(key, settings.target)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise UserError(f"{key}: {settings.display_name} is not a subclass of torch.optim.Optimizer. Name one that is.")
    accepted = _list_arguments(optimizer_class)
    for name in [
        *settings.arguments,
        *(["weight_decay"] if settings.weight_decay or settings.final_weight_decay else []),
    ]:
        if name not in accepted:
            raise UserError(
                f"optimizer.{name}: {settings.display_name} has no such argument.{did_you_mean(name, accepted)} "
                f"It takes {', '.join(accepted)}."
            )
    own = {
        name: value
        for name, value in (("lr", settings.lr), ("weight_decay", settings.weight_decay))
        if name in accepted
    }
    build: Callable[..., Optimizer] = optimizer_class
    try:
        optimizer = build([group | {"lr": settings.lr} for group in groups], **own, **settings.arguments)
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        raise UserError(f"{key}: {settings.display_name} rejects its arguments: {first_line(error)}") from None
    if [len(group["params"]) for group in optimizer.param_groups] != [len(group["params"]) for group in groups]:
        raise UserError(
            f"{key}: {settings.display_name} regroups the parameters, so no schedule could set their learning rates."
        )
    return optimizer


def _list_arguments(optimizer_class: type[Optimizer]) -> list[str]:
    """Returns the named arguments. Many optimizers also take `**kwargs`, and would ignore a mistyped one."""
    names: list[str] = []
    for base in optimizer_class.__mro__[: optimizer_class.__mro__.index(Optimizer)]:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names += [each.name for each in parameters[1:] if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
            if all(each.kind != each.VAR_KEYWORD for each in parameters):
                break
    return list(dict.fromkeys(names))
