"""How a layer tells the start-up probe that it cannot run on packed sequences."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_reasons: ContextVar[list[str] | None] = ContextVar("unsupported_reasons", default=None)


@contextmanager
def collect_unsupported() -> Iterator[list[str]]:
    """Lists why the packed pass inside this context is wrong, instead of raising an error.

    An error would leave a sharded engine half way through a forward pass.
    """
    reasons: list[str] = []
    token = _reasons.set(reasons)
    try:
        yield reasons
    finally:
        _reasons.reset(token)


def is_probing() -> bool:
    """Returns whether the start-up probe is running a packed pass."""
    return _reasons.get() is not None


def report_unsupported(reason: str) -> None:
    """Gives the reason to the start-up probe. Outside the probe, it is an error."""
    reasons = _reasons.get()
    if reasons is None:
        raise NotImplementedError(f"This model cannot run packed: {reason}.")
    reasons.append(reason)
