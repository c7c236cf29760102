"""This process's place among those of a run, and the small messages between them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from harness.errors import UserError

T = TypeVar("T")

# One rank may tokenise or save for hours while the others wait. NCCL would give up after ten minutes.
PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    messages: Any = None
    """A gloo group with a long timeout."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.messages)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work. All get its result, or its `UserError`."""
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def leader_first(self, work: Callable[[], T]) -> T:
        """The leader fills the caches, and then the others read them."""
        results: list[T] = []
        self.from_leader(lambda: results.append(work()))
        result = results[0] if results else work()
        self.gather(None)
        return result


@contextmanager
def joined(device_type: str | None) -> Iterator[Ranks]:
    """Join the other processes that torchrun's variables describe, if there are any."""
    rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    device = _claim_device(device_type, local_rank)
    yield Ranks(device)


def _claim_device(device_type: str | None, local_rank: int) -> torch.device:
    device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_type == "cpu":
        return torch.device("cpu")
    try:
        available = torch.get_device_module(device_type).device_count()
    except RuntimeError:
        raise UserError(f"engine.device={device_type} is no kind of device. Use cuda or cpu.") from None
    if not available:
        raise UserError(f"engine.device={device_type}: there is none here. Use cpu.")
    # Where SLURM binds a GPU to each task, every process sees only its own.
    device = torch.device(device_type, local_rank if available > 1 else 0)
    if device_type == "cuda":
        torch.cuda.set_device(device)
    return device
