"""The device mesh, which says what share of the data each process works on."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

from torch import distributed
from torch.distributed import ProcessGroup

from harness.core.errors import UserError

T = TypeVar("T")

# One rank may tokenize or save for hours while the others wait. NCCL would give up after ten minutes.
CPU_GROUP_TIMEOUT = timedelta(days=2)
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class RankGroup:
    """A group of processes, and this process's rank in it. Every process of the group must make the same calls."""

    rank: int = 0
    size: int = 1
    cpu_group: ProcessGroup | None = None
    """The gloo group that carries Python objects and CPU tensors. A group of one process needs none."""
    device_group: ProcessGroup | None = None
    """The group that carries tensors on the device. Only a context-parallel group has one."""

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.cpu_group)
        return values

    def broadcast(self, source_rank: int, value: T) -> T:
        """Returns the value of `source_rank`, which is a rank in this group, on every rank."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, group=self.cpu_group, group_src=source_rank)
        return values[0]


@dataclass(frozen=True)
class Mesh:
    """The processes of a run, arranged in a grid of `dp.size` by `cp.size`.

    Code that divides examples or collects their results uses `dp`, and never the process's own rank.
    """

    dp: RankGroup = RankGroup()
    """The data-parallel group, whose processes work on different examples."""
    cp: RankGroup = RankGroup()
    """The context-parallel group, whose processes work on the same examples."""


def build_mesh(world: RankGroup, cp_size: int = 1) -> Mesh:
    """Arranges all processes in a mesh. All of them must call it.

    A context-parallel group has consecutive ranks, so that it stays on one node where it can.
    """
    if world.size % cp_size:
        raise UserError(
            f"engine.context_parallel={cp_size} does not divide the run's number of processes, which is {world.size}. "
            "Lower it, or change engine.processes."
        )
    if cp_size == 1:
        return Mesh(dp=world)
    ranks = list(range(world.size))
    dp_groups = [ranks[offset::cp_size] for offset in range(cp_size)]
    cp_groups = [ranks[start : start + cp_size] for start in range(0, world.size, cp_size)]
    device_group, _ = distributed.new_subgroups_by_enumeration(cp_groups, timeout=COLLECTIVE_TIMEOUT)
    return Mesh(dp=_join_own_group(dp_groups), cp=replace(_join_own_group(cp_groups), device_group=device_group))


def _join_own_group(groups: list[list[int]]) -> RankGroup:
    """Creates all the groups, as torch requires of every process, and returns the one that holds this process."""
    own, _ = distributed.new_subgroups_by_enumeration(groups, timeout=CPU_GROUP_TIMEOUT, backend="gloo")
    return RankGroup(own.rank(), own.size(), own)
