"""Process group set-up, and the object through which a process talks to the others of its run."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from harness.core.errors import RunError, UserError
from harness.distributed.devices import DeviceSpec, get_device_memory, select_device
from harness.distributed.env import DistEnv, read_dist_env
from harness.distributed.mesh import COLLECTIVE_TIMEOUT, CPU_GROUP_TIMEOUT, Mesh, RankGroup, build_mesh

T = TypeVar("T")

RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class DistContext:
    """A process's device and its place among the processes of a run. The defaults describe a single process.

    `rank`, `world_size` and the methods concern all processes, and every process must make the same calls.
    Which examples a process works on is a separate matter, which `dp` decides.
    """

    device: torch.device
    world: RankGroup = field(default_factory=RankGroup)
    mesh: Mesh = field(default_factory=Mesh)
    local_rank: int = 0
    local_world_size: int = 1
    runs_per_gpu: int = 1
    """How many runs divide the memory of this process's GPU among them."""
    store: Any = None
    """The rendezvous store, which still works while a collective hangs. The type stub of torch lacks its `clone`."""

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def dp(self) -> RankGroup:
        """The data-parallel group: which share of the data this process has, and how many shares there are."""
        return self.mesh.dp

    def describe_devices(self) -> DeviceSpec:
        """Returns the run's devices, as if all were like the smallest. All processes must call it."""
        own = (get_device_memory(self.device, self.local_world_size) // self.runs_per_gpu, self.local_world_size)
        memory, per_node = map(min, zip(*self.gather(own), strict=True))
        return DeviceSpec(self.world_size, memory, self.device.type != "cpu", per_node)

    def sharing_gpu(self, runs: int) -> "DistContext":
        """Limits this process to its part of a GPU that so many runs use, and returns the context that knows it."""
        if runs == 1 or self.device.type != "cuda":
            return self
        # Otherwise the blocks that one run keeps cached would leave the others without memory.
        torch.cuda.set_per_process_memory_fraction(1 / runs, self.device)
        return replace(self, runs_per_gpu=runs)

    def with_context_parallel(self, size: int) -> "DistContext":
        """Returns the context in which groups of this many processes share their examples. All must call it."""
        return replace(self, mesh=build_mesh(self.world, size))

    def ensure_process_group(self) -> None:
        """Creates a default process group for an engine that uses collectives even in a single process."""
        if not distributed.is_initialized():
            backend = _choose_backend(self.device)
            distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)

    def gather(self, value: T) -> list[T]:
        """Returns every process's value, in rank order."""
        return self.world.gather(value)

    def broadcast(self, source_rank: int, value: T) -> T:
        """Returns the value of the process with that rank."""
        return self.world.broadcast(source_rank, value)

    def barrier(self) -> None:
        """Waits until every process has arrived here."""
        self.gather(None)

    def broadcast_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites these CPU tensors with those of rank 0."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0, group=self.world.cpu_group)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0 only. Every process gets its result, or raises its `UserError` or `RunError`."""
        outcome: T | UserError | RunError | None = None
        if self.is_main:
            try:
                outcome = work()
            except (UserError, RunError) as error:
                outcome = error
        received = self.gather(outcome)[0]
        if not self.is_main:  # rank 0 keeps the original, since a pickled error loses its cause
            outcome = received
        if isinstance(outcome, UserError | RunError):
            outcome.on_all_ranks = True
            raise outcome
        return cast(T, outcome)

    def main_process_first(self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0, which fills the caches, and then on the other processes, which read them."""
        results: list[T] = []
        self.run_on_main(lambda: results.append(work()))
        result = results[0] if self.is_main else work()
        self.barrier()
        return result


@contextmanager
def init_distributed(device_type: str | None, processes: int | None = None) -> Iterator[DistContext]:
    """Selects this process's device, and joins the other processes that were launched with it, if there are any.

    The arguments are the values of `engine.device` and `engine.processes`.
    """
    env = read_dist_env() or DistEnv()
    if processes not in (None, env.local_world_size):
        raise UserError(f"engine.processes={processes}, but {env.local_world_size} were started here. Remove it.")
    device = select_device(device_type, env.local_rank)
    yield _join_processes(env, device) if env.world_size > 1 else DistContext(device, local_rank=env.local_rank)
    # This is skipped after an error, because the other processes may never get here.
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _join_processes(env: DistEnv, device: torch.device) -> DistContext:
    store = _rendezvous(env)
    distributed.init_process_group(
        _choose_backend(device), store=store, rank=env.rank, world_size=env.world_size, timeout=COLLECTIVE_TIMEOUT
    )
    world = RankGroup(env.rank, env.world_size, distributed.new_group(backend="gloo", timeout=CPU_GROUP_TIMEOUT))
    return DistContext(device, world, build_mesh(world), env.local_rank, env.local_world_size, store=store)


def _choose_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _rendezvous(env: DistEnv) -> distributed.Store:
    """Connects to the store where the processes meet. torchrun hosts it if it launched them, and otherwise rank 0."""
    is_host = env.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if is_host and env.address.startswith("127."):  # by itself, torch would listen on every interface
        listener = socket.create_server((env.address, env.port)).detach()
    store = distributed.TCPStore(
        env.address, env.port, env.world_size, is_host, RENDEZVOUS_TIMEOUT, master_listen_fd=listener
    )
    return distributed.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
