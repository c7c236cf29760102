"""Spawns the ranks of a run on this machine, and monitors them."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from harness.core.errors import STOP_SIGNALS
from harness.distributed.ports import reserve_port
from harness.distributed.visible_gpus import check_gpus_suffice
from harness.engines.settings import EngineSettings
from harness.settings.aggregate import Settings
from harness.storage.code_snapshot import PACKAGE
from harness.sweeps.launchers.fork_server import ForkedWorker, ForkServer
from harness.sweeps.launchers.worker import WorkerTask

POLL_SECONDS = 0.1
GRACE_SECONDS = 90
"""How long rank 0 may go on after another rank has failed. It needs time to record the failure and to close W&B."""


def uses_gpus(engine: EngineSettings, gpus: Sequence[str]) -> bool:
    """Returns whether a run would train on these GPUs rather than on the CPU."""
    return bool(gpus) and engine.device in (None, "cuda")


def count_processes(settings: Settings, gpus: Sequence[str]) -> int:
    """Returns a run's number of ranks on this machine, which by default is one for each GPU that the sampler leaves."""
    engine = settings.engine
    if not uses_gpus(engine, gpus):
        return engine.processes or 1
    if reserved := settings.sampler.reserved_gpus:
        check_gpus_suffice(reserved, engine.processes or 1, len(gpus))
    return engine.processes or len(gpus) - reserved


class RankProcesses:
    """The worker processes of one run, which are started when the group is created.

    `code` is the folder from which they import the harness, and `output` receives what they print. The CPU cores are
    divided among the ranks of `parallel_runs` such runs. They are forked from the `server` if its environment suits
    them, and are otherwise new interpreters.
    """

    def __init__(
        self,
        task: WorkerTask,
        size: int,
        code: Path = PACKAGE.parent,
        gpus: Sequence[str] = (),
        output: IO[str] | None = None,
        parallel_runs: int = 1,
        server: ForkServer | None = None,
    ) -> None:
        environment = _build_environment(size, code, parallel_runs)
        if server and not (server.can_fork() and server.environment == environment):
            server = None
        self._reservation = ExitStack()
        port = self._reservation.enter_context(reserve_port())
        self._processes: list[ForkedWorker | subprocess.Popen[str]] = [
            server.fork(variables, output) if server else _start(environment | variables, output)
            for variables in _list_rank_variables(size, gpus, port)
        ]
        for process in self._processes:
            with suppress(BrokenPipeError):  # it has ended already, which `poll` reports
                print(json.dumps(vars(task)), file=process.stdin, flush=True)
        self._status = 0
        self._deadline: float | None = None

    def send(self, number: int) -> None:
        """Sends a signal to every rank."""
        for process in self._processes:
            process.send_signal(number)

    def poll(self) -> int | None:
        """Returns None while any rank is running, and then the exit status of the first that failed, or 0."""
        statuses = [process.poll() for process in self._processes]
        failures = [status for status in statuses if status]
        if failures and not self._status:
            self._status = failures[0] if failures[0] > 0 else 128 - failures[0]
            self._deadline = time.monotonic() + GRACE_SECONDS
        # Once rank 0 has ended, nothing is left to record, so the others need no grace period.
        if self._deadline and (statuses[0] is not None or time.monotonic() > self._deadline):
            self.send(signal.SIGKILL)
        if None in statuses:
            return None
        self._reservation.close()
        for process in self._processes:
            if process.stdin:
                with suppress(BrokenPipeError):
                    process.stdin.close()
        return self._status


def run_ranks(
    task: WorkerTask, size: int, output: IO[str] | None = None, on_poll: Callable[[], None] = lambda: None
) -> int:
    """Runs a task on `size` ranks, waits for them, and returns the exit status. It calls `on_poll` meanwhile."""
    group = RankProcesses(task, size, output=output)
    with forward_signals(lambda: [group]):
        while (status := group.poll()) is None:
            on_poll()
            time.sleep(POLL_SECONDS)
    on_poll()
    return status


@contextmanager
def forward_signals(get_groups: Callable[[], Iterable[RankProcesses]]) -> Iterator[list[int]]:
    """Passes stop signals on to the ranks. Yields a list to which each signal is appended as it arrives."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for group in get_groups():
            group.send(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def start_fork_server(size: int, code: Path, parallel_runs: int) -> ForkServer | None:
    """Starts a server for runs with these arguments of `RankProcesses`. Only on Linux is forking safe."""
    return ForkServer(_build_environment(size, code, parallel_runs)) if sys.platform == "linux" else None


def _build_environment(size: int, code: Path, parallel_runs: int) -> dict[str, str]:
    """Returns the environment variables that are read while the libraries are imported."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    processes = size * parallel_runs
    if processes > 1:  # each would start a thread for every core, and all would be several times slower
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // processes))
    python_path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    return defaults | dict(os.environ) | {"PYTHONPATH": python_path}


def _list_rank_variables(size: int, gpus: Sequence[str], port: int) -> list[dict[str, str]]:
    """Returns the environment variables that give each rank its place in the run."""
    common = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if gpus:
        common["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _start(environment: dict[str, str], output: IO[str] | None) -> subprocess.Popen[str]:
    return subprocess.Popen(
        # Without -P, a checkout in the working directory would be imported instead of the snapshot.
        [sys.executable, "-P", "-m", "harness.sweeps.launchers.worker"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        text=True,
        start_new_session=True,  # or Ctrl-C would arrive twice: from the terminal, and forwarded by the launcher
    )
