"""The sampler of `sampler=vllm`. All ranks write the weights and check the server, and rank 0 alone talks to it."""

import asyncio
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from harness.core.sampler import Sample, SampleRequest, SamplingSpec, ServerSampler
from harness.core.settings.sampler import VllmSettings
from harness.core.types import State, Stateful
from harness.distributed.visible_gpus import check_gpus_suffice, list_visible_gpus
from harness.execution.executor import Executor
from harness.execution.vllm import probe
from harness.execution.vllm.process import ServerOptions, ServerProcess
from harness.execution.vllm.session import CLEAN_UP_SECONDS, ServedModel, ServerSession
from harness.execution.vllm.weight_files import WeightFiles
from harness.storage.atomic import wrap_write_errors
from harness.storage.cache import hash_json

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class SamplingJob:
    """What a command will ask of the sampler."""

    name: str
    """It differs from that of any other job that may run at the same time, and stays the same after a restart."""
    max_length: int
    """The most tokens in a prompt with its completion."""
    training: SamplingSpec | None
    """How the completions that are trained on are sampled."""
    cache: Path
    log_file: Path | None = None


class VllmSampler(ServerSampler, Stateful):
    """A `ServerSampler` on vLLM. It contacts the server, or starts one, at the first sync."""

    def __init__(self, settings: VllmSettings, executor: Executor, job: SamplingJob) -> None:
        self.lag = settings.lag
        self.correction = settings.get_correction()
        self._settings = settings
        self._executor = executor
        self._ranks = executor.ranks
        self._job = job
        self._owner = f"harness-{hash_json(job.name)[:12]}"
        self._probe = probe.ServerProbe(executor, job.training, settings.tolerance)
        self._files: WeightFiles | None = None
        self._synced_version: int | None = None
        self._ahead: Future[bytes] | None = None
        # Only rank 0 has these.
        self._folder: Path | None = None
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._session: ServerSession | None = None

    def sync_weights(self) -> None:
        is_frozen = not self._executor.engine.policy.ever_trainable_names()
        version = 0 if is_frozen else self._executor.weights_version
        if version == self._synced_version:
            return
        if self._ahead:
            wait([self._ahead])
        if self._files is None:
            self._files = WeightFiles(self._executor.engine, self._ranks.run_on_main(self._make_folder), self._owner)
        files = self._files
        weights = files.write()

        def load() -> list[Sample]:
            session = self._session or self._open_session(files.lora_rank)
            samples = self._schedule(session.load(weights, self._probe.requests)).result()
            files.remove_others(weights)
            return samples

        self._probe.check(self._ranks.run_on_main(load))
        self._synced_version = version

    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Sample]]:
        def sample_all() -> list[list[Sample]]:
            futures = [list(map(self.submit, _split(request))) for request in requests]
            return [[future.result() for future in group] for group in futures]

        if self._synced_version is None:
            self.sync_weights()
        return self._ranks.run_on_main(sample_all)

    def submit(self, request: SampleRequest) -> Future[Sample]:
        assert self._session and request.n == 1 and not request.params.stop_strings
        return self._schedule(self._session.sample(request))

    def run_ahead(self, work: Callable[[], bytes]) -> None:
        if not self._ranks.is_main:
            return
        future: Future[bytes] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:  # the thread that takes the result raises it
                future.set_exception(error)

        self._ahead = future
        threading.Thread(target=run, daemon=True).start()

    def take_ahead(self) -> bytes | None:
        content = self._ranks.run_on_main(self._wait_for_ahead)
        self._ahead = None
        return content

    def state(self) -> State:
        """The next step's rollouts come from weights that a resumed run no longer has, so they are saved."""
        content = self._ranks.run_on_main(self._wait_for_ahead)
        return {"ahead": torch.frombuffer(bytearray(content), dtype=torch.uint8)} if content else {}

    def restore(self, state: State) -> None:
        if "ahead" in state:
            self._ahead = Future()
            self._ahead.set_result(state["ahead"].numpy().tobytes())

    def close(self) -> None:
        session, self._session = self._session, None
        if session and self._event_loop:
            self._schedule(session.close()).result()
            if self._ahead:  # its requests have been cancelled, and it is closing its environments
                wait([self._ahead], CLEAN_UP_SECONDS)
            self._event_loop.call_soon_threadsafe(self._event_loop.stop)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _wait_for_ahead(self) -> bytes | None:
        return self._ahead.result() if self._ahead else None

    def _schedule(self, work: Coroutine[None, None, T]) -> Future[T]:
        assert self._event_loop
        return asyncio.run_coroutine_threadsafe(work, self._event_loop)

    def _make_folder(self) -> Path:
        """The user's server may run on another machine and as another user, and our own runs beside rank 0."""
        settings = self._settings
        parent = Path(settings.weights_dir or (self._job.cache / "sampler" if settings.url else tempfile.gettempdir()))
        with wrap_write_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            self._folder = parent / self._owner if settings.url else Path(tempfile.mkdtemp("", "harness-vllm-", parent))
            self._folder.mkdir(exist_ok=True)
        return self._folder.absolute()

    def _open_session(self, lora_rank: int | None) -> ServerSession:
        assert self._folder
        policy = self._executor.engine.policy
        max_length = max(self._job.max_length, probe.LENGTH)
        process = None
        if not self._settings.url:
            dtype = str(self._executor.engine.precision.compute).removeprefix("torch.")
            options = ServerOptions(dtype, max_length, lora_rank, policy.source.trust_remote_code, self._choose_gpus())
            process = ServerProcess(self._settings, options, self._folder, self._job.log_file or self._folder / "log")
        model = ServedModel(policy.source.base.folder, policy.config.vocab_size, max_length, self._owner)

        async def create() -> ServerSession:
            return ServerSession(self._settings, model, process)

        self._event_loop = asyncio.new_event_loop()
        threading.Thread(target=self._event_loop.run_forever, daemon=True).start()
        self._session = self._schedule(create()).result()
        return self._session

    def _choose_gpus(self) -> list[str]:
        """The ranks take a node's first GPUs, so the server takes the last."""
        ranks = self._ranks
        count = self._settings.gpus
        visible = list_visible_gpus() if ranks.device.type == "cuda" else []
        if not visible or not count:
            return visible[:1]
        check_gpus_suffice(count, ranks.local_world_size, len(visible))
        if ranks.world_size > ranks.local_world_size:
            log.warning("vLLM runs on the first node, so each other node has %d idle GPUs. See sampler.url.", count)
        return visible[-count:]


def _split(request: SampleRequest) -> list[SampleRequest]:
    """Returns a request for each completion. The server reads their prompt once, through its prefix cache."""
    seeds = (request.seed.advance(index * request.max_new_tokens) for index in range(request.n))
    return [replace(request, n=1, seed=seed) for seed in seeds]
