"""Runs a sweep on this machine: one run after another, or several side by side."""

import logging
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from harness.core.errors import STOP_SIGNALS, Interrupted, UserError
from harness.distributed.visible_gpus import list_visible_gpus
from harness.settings.aggregate import Settings
from harness.storage.atomic import is_locked
from harness.sweeps.launchers.fork_server import ForkServer
from harness.sweeps.launchers.spawn import (
    POLL_SECONDS,
    RankProcesses,
    count_processes,
    forward_signals,
    start_fork_server,
    uses_gpus,
)
from harness.sweeps.launchers.worker import WorkerTask, record_first_failure
from harness.sweeps.manifest import LOCAL, ManifestEntry, SweepManifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchRequest:
    """A run that is ready to be started locally or submitted to SLURM."""

    entry: ManifestEntry
    settings: Settings
    task: WorkerTask
    launched: float
    """The time of this launch."""
    waits_for: Sequence[ManifestEntry] = ()
    """Its parents that have yet to finish."""
    code: dict[str, list[str]] = field(default_factory=dict)
    """The versions of the user's code that it will have run on."""

    @property
    def gpu_fraction(self) -> Fraction:
        """The part of each of its GPUs that it takes."""
        return Fraction(1, self.settings.cluster.count_runs_on_gpu())

    def mark_launched(self, job: str) -> None:
        """Records the launch in the run's manifest entry."""
        self.entry.job = job
        self.entry.launched = self.launched
        self.entry.code = self.code
        if all(len(versions) == 1 for versions in self.code.values()):
            self.entry.accepted_code = {}


class LocalLauncher:
    """Starts runs in their order as GPUs become free. A failed run stops only its descendants."""

    def __init__(self, manifest: SweepManifest, requests: Sequence[LaunchRequest], code: Path) -> None:
        self._manifest = manifest
        self._code = code
        self._gpus = list_visible_gpus()
        self._total = len(requests)
        self._pending = deque(requests)
        self._running: dict[RankProcesses, tuple[LaunchRequest, list[str]]] = {}
        """The request and the GPUs of each run in progress."""
        self._server: ForkServer | None = None

    def run(self) -> None:
        """Returns once all runs have ended. After a stop signal, it starts no more and raises `Interrupted`."""
        for request in self._pending:
            request.mark_launched(LOCAL)
        self._manifest.driver = {"host": socket.gethostname(), "pid": os.getpid()}
        self._manifest.save()
        with forward_signals(lambda: list(self._running)) as signals, self._serve_forks(signals):
            while self._running or (self._pending and not signals):
                while self._pending and not signals and self._is_ready(self._pending[0]):
                    self._start_unless_blocked(self._pending.popleft())
                time.sleep(POLL_SECONDS)
                self._collect_ended()
        self._manifest.driver = None
        self._manifest.save()
        if signals:
            raise Interrupted(signals[0], "The sweep was stopped. Run the same command again to continue it.")

    @contextmanager
    def _serve_forks(self, signals: Sequence[int]) -> Iterator[None]:
        """Imports the training code once for all runs, if there are several. A stop signal ends the wait for that."""
        if self._total > 1:
            first = self._pending[0]
            size = count_processes(first.settings, self._gpus)
            self._server = start_fork_server(size, self._code, self._get_max_parallel(first))
        with closing(self._server) if self._server else nullcontext():
            while self._server and self._server.is_starting() and not signals:
                time.sleep(POLL_SECONDS)
            yield

    def _count_gpus_needed(self, request: LaunchRequest) -> int:
        settings = request.settings
        if not uses_gpus(settings.engine, self._gpus):
            return 0
        return count_processes(settings, self._gpus) + settings.sampler.reserved_gpus

    def _get_free_gpus(self, request: LaunchRequest) -> list[str]:
        """Returns the GPUs whose memory has room for this run's part, the emptiest first."""
        used = dict.fromkeys(self._gpus, Fraction(0))
        for running, gpus in self._running.values():
            for gpu in gpus:
                used[gpu] += running.gpu_fraction
        return [gpu for gpu in sorted(used, key=used.__getitem__) if used[gpu] + request.gpu_fraction <= 1]

    def _get_max_parallel(self, request: LaunchRequest) -> int:
        """Returns how many runs like this one may be in progress at once."""
        limit = request.settings.cluster.max_parallel
        if needed := self._count_gpus_needed(request):
            room = int(len(self._gpus) / request.gpu_fraction) // needed
            return min(limit or room, room)
        return limit or 1

    def _is_ready(self, request: LaunchRequest) -> bool:
        """Returns whether there is room for the run, and its parents have ended. They were all started before it."""
        return (
            len(self._running) < self._get_max_parallel(request)
            and self._count_gpus_needed(request) <= len(self._get_free_gpus(request))
            and not any(running.entry in request.waits_for for running, _ in self._running.values())
        )

    def _start_unless_blocked(self, request: LaunchRequest) -> None:
        for parent in map(self._manifest.run, request.waits_for):
            if not parent.holds_run() or parent.read_record()["status"] != "finished":
                log.info("%s cannot start, as %s did not finish.", request.entry.name, parent.path.name)
                return
        self._start(request)

    def _start(self, request: LaunchRequest) -> None:
        gpus = self._get_free_gpus(request)[: self._count_gpus_needed(request)]
        size = count_processes(request.settings, self._gpus)
        log_file = self._manifest.job_log(request.entry)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        max_parallel = self._get_max_parallel(request)
        is_parallel = max_parallel > 1 and self._total > 1  # their output would be interleaved
        destination = f", logging to {log_file}" if is_parallel else ""
        number = self._total - len(self._pending)
        log.info("Run %d of %d: %s%s", number, self._total, request.entry.name, destination)
        with log_file.open("a") if is_parallel else nullcontext() as output:
            processes = RankProcesses(request.task, size, self._code, gpus, output, max_parallel, self._server)
        self._running[processes] = (request, gpus)

    def _collect_ended(self) -> None:
        for group, (request, _) in list(self._running.items()):
            entry = request.entry
            status = group.poll()
            if status is None:
                continue
            del self._running[group]
            if status and status - 128 not in STOP_SIGNALS:
                cause = f"killed by signal {status - 128}" if status > 128 else f"ended with status {status}"
                log.warning("%s %s.", entry.name, cause)
                record_first_failure(self._manifest.failure_file(entry, entry.launched), cause)


def check_has_gpus(runs: Sequence[Settings]) -> None:
    """Rejects runs that need more GPUs than this machine has."""
    gpus = list_visible_gpus() if runs else []
    if any(uses_gpus(run.engine, gpus) and count_processes(run, gpus) > len(gpus) for run in runs):
        raise UserError(f"engine.processes is more than the {len(gpus)} GPUs of this machine. Lower it.")


def is_running(manifest: SweepManifest) -> bool:
    """Returns whether a local launcher is running the sweep."""
    return manifest.driver is not None and is_locked(manifest.lock_file)


def cancel(manifest: SweepManifest) -> None:
    """Stops the sweep's local launcher, if there is one."""
    # The lock shows that the process is still the launcher, and not another that has been given its id.
    if manifest.driver is None or not is_running(manifest):
        return
    if manifest.driver["host"] != socket.gethostname():
        raise UserError(f"The sweep runs on {manifest.driver['host']}. Cancel it there.")
    os.kill(manifest.driver["pid"], signal.SIGTERM)
