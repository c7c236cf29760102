"""Compiles small functions into one kernel each on a GPU, where every separate operation is a pass over its memory."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec

import torch
from torch import Tensor

from harness.core.errors import first_line

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
COMPILED_DEVICES = ("cuda",)
"""On a CPU, these functions are a small part of a step, and compiling them takes longer than it saves."""
TRIAL_TOKENS = 37
KERNEL_TOLERANCE = 0.02  # relative; rounding in bf16 is a fifth of this


class GpuKernel(Generic[Arguments]):
    """A pure function without a gradient, which is compiled on a GPU if that works and gives the same results.

    Its first argument is a tensor. The first dimension of each tensor that has several counts tokens.
    """

    def __init__(self, plain: Callable[Arguments, Tensor]) -> None:
        self.plain = plain
        self.failure: str | None = None
        """Why the plain function runs on a GPU too."""
        self._checked: set[tuple[object, ...]] = set()

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        first = arguments[0]
        assert isinstance(first, Tensor)
        if first.device.type in COMPILED_DEVICES and self._may_compile():
            try:
                with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
                    self._check(arguments)
                    return self._run_compiled(arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler that is missing or broken may raise anything
                self.failure = first_line(error)[:100]
                log.info("%s is not compiled, so steps are slower: %s", self.plain.__name__, self.failure)
        return self.plain(*arguments, **options)

    def _may_compile(self) -> bool:
        """The compiler chooses the order of a sum by timing it, so two runs may round differently."""
        return not (torch.compiler.is_compiling() or self.failure or torch.are_deterministic_algorithms_enabled())

    @functools.cached_property
    def _compiled(self) -> Callable[..., Tensor]:
        return torch.compile(self.plain)

    def _run_compiled(self, arguments: Sequence[object]) -> Tensor:
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        for each in detached:
            if isinstance(each, Tensor) and each.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return self._compiled(*detached)

    def _check(self, arguments: Sequence[object]) -> None:
        """Compares the two forms on random tensors, the first time that arguments of this kind occur."""
        kind = tuple(
            (each.dtype, each.shape[1:], each.stride()) if isinstance(each, Tensor) else each for each in arguments
        )
        if kind not in self._checked:
            generator = torch.Generator().manual_seed(0)  # torch's global generator belongs to the run
            trial = [_make_trial(each, generator) if isinstance(each, Tensor) else each for each in arguments]
            expected = self.plain(*trial).float()  # type: ignore[call-arg, arg-type]
            error = float((self._run_compiled(trial) - expected).norm() / expected.norm())
            if not error <= KERNEL_TOLERANCE:
                raise ArithmeticError(f"its results are {error:.2g} off")
            self._checked.add(kind)


def _make_trial(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Returns random values in the tensor's own layout, so that the same compiled code serves both."""
    shape = (TRIAL_TOKENS, *tensor.shape[1:]) if tensor.ndim > 1 else tensor.shape
    trial = tensor.new_empty_strided(shape, tensor.stride())
    return trial.copy_(torch.randn(shape, generator=generator))


def with_contiguous_tokens(tensor: Tensor) -> Tensor:
    """Returns the tensor with its tokens outermost in memory, so that its strides do not depend on their number."""
    strides = tensor.stride()
    return tensor if strides[-1] == 1 and strides[0] == max(strides) else tensor.contiguous()
