"""Records what the routers of a mixture of experts decide in a forward pass."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.models.subclassing import wrap_forward

PROBABILITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": lambda logits: nn.functional.logsigmoid(logits).softmax(dim=-1),  # the sigmoids over their sum
}
"""For each function by which a router may score the experts, how its logits become probabilities."""


class Routing(NamedTuple):
    """One router's decision, with a row for each token of the flattened input."""

    logits: Tensor
    chosen: Tensor
    """The indices of the experts that the token went to, after any bias and any limit on groups."""


_recorded: ContextVar[list[Routing] | None] = ContextVar("recorded_routing", default=None)


def get_routers(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost routers below a module."""
    routers = []
    for child in module.children():
        is_router = type(child).__name__.endswith(("Router", "TopKGating"))
        routers += [child] if is_router else get_routers(child)
    return routers


def prepare_routers(routers: Sequence[nn.Module]) -> None:
    """Has these routers report to `record_routing`."""
    for router in routers:
        wrap_forward(router, _run_router)


@contextmanager
def record_routing() -> Iterator[list[Routing]]:
    """Lists the decisions of the prepared routers that run inside this context."""
    recorded: list[Routing] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def _run_router(forward: Callable[..., object], router: nn.Module, *arguments: object, **options: object) -> object:
    output = forward(router, *arguments, **options)
    _record(output, getattr(router, "top_k", None))
    return output


@torch.compiler.disable
def _record(output: object, top_k: int | None) -> None:
    """Most routers return their logits, weights and indices. Some return no indices, and then their logits last."""
    recorded = _recorded.get()
    if recorded is None:
        return
    returned = output if isinstance(output, tuple) else (output,)
    matrices = [each.flatten(0, -2) for each in returned if isinstance(each, Tensor) and each.ndim > 1]
    indices = [matrix for matrix in matrices if not matrix.is_floating_point()]
    if not indices and not top_k:
        return
    logits = matrices[0 if indices else -1]
    chosen = indices[0] if indices else logits.detach().topk(top_k or 1).indices
    if logits.shape[1] > chosen.shape[1]:  # or it has returned only the logits of the chosen experts
        recorded.append(Routing(logits, chosen))


class _CalledFunctions(TorchFunctionMode):
    """Lists the names of the torch functions that are called."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.names.append(getattr(function, "__name__", ""))
        return function(*args, **kwargs or {})


@torch.no_grad()
def find_score_function(router: nn.Module) -> str | None:
    """Returns the key of `PROBABILITIES` that a router applies, or None if it does not show. This needs no weights."""
    try:
        probe = copy.deepcopy(router).to_empty(device="cpu").float().eval()
        for tensor in probe.state_dict().values():
            tensor.zero_()
        width = next(parameter.shape[1] for parameter in probe.parameters() if parameter.ndim == 2)
        with torch.random.fork_rng([]), _CalledFunctions() as called, record_routing() as recorded:
            probe(torch.zeros(2, width, device="cpu"))
    except Exception:  # it needs more than the hidden states, and a model's own code may raise anything
        return None
    return next((name for name in called.names if name in PROBABILITIES), None) if recorded else None
