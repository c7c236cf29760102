"""Changes what a module computes by giving it a subclass. Its weights and their names stay as they are.

With a `forward` set on each instance, torch would compile every layer separately, and give up after eight.
"""

import functools
from collections.abc import Callable

from torch import nn

Wrapper = Callable[..., object]
"""Takes the `forward` of the module's former class, the module, and the arguments of the call."""


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Has the wrapper run in place of the module's `forward`, unless it does so already."""
    if wrapper not in getattr(module, "_forward_wrappers", ()):
        base: type = type(module)
        module.__class__ = _make_subclass(base, wrapper)


@functools.cache
def _make_subclass(base: type[nn.Module], wrapper: Wrapper) -> type[nn.Module]:
    def forward(module: nn.Module, *arguments: object, **options: object) -> object:
        return wrapper(base.forward, module, *arguments, **options)

    wrappers = (*getattr(base, "_forward_wrappers", ()), wrapper)
    return type(base.__name__, (base,), {"forward": forward, "_forward_wrappers": wrappers})
