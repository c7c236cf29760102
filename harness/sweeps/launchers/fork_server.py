"""A process that imports the training code once, and forks a worker for each rank of each run of a local sweep.

It never trains and imports no plug-in, so every worker starts as a new interpreter would after its imports.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO

from harness.sweeps.launchers.worker import run_worker
from harness.tracking.console import setup_logging

PRELOADED = (
    "harness.training.run",
    "harness.training.memory.fit",
    "matplotlib.figure",
    "pandas",
    "torch._inductor.compile_fx",
)
"""bitsandbytes is not among them, since importing it initialises CUDA. Most of that import is torch's compiler."""
READY = b"ready"
POLL_SECONDS = 0.05
MAX_REQUEST_BYTES = 2**16
GPU_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")
"""CUDA, ROCm or WSL opens one when it is initialised, after which a forked process cannot use a GPU."""


class ForkedWorker:
    """A worker of the server, with the members of `subprocess.Popen` that the launcher uses."""

    def __init__(self, stdin: IO[str], reports: int) -> None:
        """The server writes two lines to the pipe `reports`: the worker's process id, and later its exit status."""
        self.stdin = stdin
        self._reports = os.fdopen(reports, "rb", buffering=0)
        self.pid = int(self._reports.readline() or 0)
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and select.select([self._reports], [], [], 0)[0]:
            with self._reports:
                # Without a status, the server itself was killed. The worker follows when its input is closed.
                self._status = int(self._reports.readline() or -signal.SIGKILL)
        return self._status

    def send_signal(self, number: int) -> None:
        if self._status is None and self.pid:  # a signal handler calls this, so it must not read the pipe
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """The launcher's handle on the server, which it starts. The server ends when the launcher does."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._is_ready: bool | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "harness.sweeps.launchers.fork_server"],
                env=environment,
                stdin=theirs.fileno(),
                start_new_session=True,
            )

    def is_starting(self) -> bool:
        """Returns whether it is still importing."""
        if self._is_ready is None and select.select([self._connection], [], [], 0)[0]:
            self._is_ready = self._connection.recv(len(READY)) == READY
        return self._is_ready is None

    def can_fork(self) -> bool:
        return bool(self._is_ready) and self._process.poll() is None

    def fork(self, variables: Mapping[str, str], output: IO[str] | None) -> ForkedWorker:
        """Starts a worker with these further environment variables. Without `output`, it prints where we do."""
        their_input, our_input = os.pipe()
        our_reports, their_reports = os.pipe()
        descriptors = [their_reports, their_input, *([output.fileno()] * 2 if output else [])]
        socket.send_fds(self._connection, [json.dumps(variables).encode()], descriptors)
        os.close(their_reports)
        os.close(their_input)
        return ForkedWorker(os.fdopen(our_input, "w"), our_reports)

    def close(self) -> None:
        self._connection.close()
        self._process.terminate()
        self._process.wait()


def _preload() -> bool:
    """Imports the training code, and returns whether this process may still be forked."""
    setup_logging(muted=True)
    before = dict(os.environ)
    # With this, torch can tell a library whether there is a GPU without initialising CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in PRELOADED:
        import_module(name)
    if "PYTORCH_NVML_BASED_CUDA_CHECK" not in before:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()  # or each worker would walk, and so copy, all that the libraries hold
    return not any(os.path.realpath(link) in GPU_DRIVER_FILES for link in Path("/proc/self/fd").iterdir())


def _serve(connection: socket.socket) -> bool:
    """Forks a worker for each request. It returns True in a worker, and False in the server once the launcher ends."""
    reports: dict[int, int] = {}
    while True:
        if select.select([connection], [], [], POLL_SECONDS)[0]:
            request, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 4)
            if not request:
                return False
            report, *streams = descriptors
            if not (pid := os.fork()):
                _become_worker(json.loads(request), streams, unneeded=[report, *reports.values()])
                return True
            for descriptor in streams:
                os.close(descriptor)
            reports[pid] = report
            os.write(report, b"%d\n" % pid)
        _report_ended(reports)


def _become_worker(variables: Mapping[str, str], streams: list[int], unneeded: list[int]) -> None:
    os.setsid()
    os.environ.update(variables)
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
    for descriptor in (*streams, *unneeded):
        os.close(descriptor)


def _report_ended(reports: dict[int, int]) -> None:
    for pid in list(reports):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with suppress(BrokenPipeError), os.fdopen(reports.pop(pid), "wb", buffering=0) as pipe:
                pipe.write(b"%d\n" % os.waitstatus_to_exitcode(status))


def main() -> int:
    with socket.socket(fileno=os.dup(0)) as connection:
        if not _preload():
            return 0
        with suppress(ConnectionError):
            connection.send(READY)
        is_worker = _serve(connection)
    return run_worker() if is_worker else 0


if __name__ == "__main__":
    sys.exit(main())
