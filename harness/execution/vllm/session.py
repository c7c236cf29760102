"""Rank 0's use of a vLLM server: it loads weights, samples, and recovers from failures. It runs on one event loop."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness.core.errors import RunError, UserError
from harness.core.sampler import Sample, SampleRequest
from harness.core.settings.sampler import VllmSettings
from harness.execution.vllm.client import INITIAL_VERSION, ModelCard, ServerError, Target, VllmClient
from harness.execution.vllm.probe import are_alike
from harness.execution.vllm.process import ServerProcess

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_PAUSE_SECONDS = 1.0
POLL_SECONDS = 0.25
CLEAN_UP_SECONDS = 30


class ServedWeights(NamedTuple):
    """The folders of the weights that the server is to sample with. Each folder's name is used only once."""

    model: Path | None = None
    """None stands for the files of the policy's base model."""
    adapter: Path | None = None


class ServedModel(NamedTuple):
    """What the session knows of the policy."""

    base_folder: Path
    vocab_size: int
    max_length: int
    owner: str
    """The start of the names of this run's weights, by which another run's are told apart."""


class ServerSession:
    """Never returns a completion from other weights than those of the last `load`."""

    def __init__(self, settings: VllmSettings, model: ServedModel, process: ServerProcess | None) -> None:
        self._settings = settings
        self._model = model
        self._process = process
        self._client = self._connect()
        self._weights = ServedWeights()
        self._base: ModelCard | None = None
        self._cache_salt = uuid.uuid4().hex
        """It changes whenever weights are loaded, and whenever the server may have been restarted."""
        self._probe: list[tuple[SampleRequest, Sample]] = []
        self._slots = asyncio.Semaphore(settings.max_requests)
        self._recovering = asyncio.Lock()
        self._has_failed = False

    async def load(self, weights: ServedWeights, probe: Sequence[SampleRequest]) -> list[Sample]:
        """Has the server sample with these weights from now on, and returns its completions of the probe."""
        former = self._weights
        self._weights = weights
        self._probe = []
        samples = await self._with_retries(lambda: self._prepare(probe))
        self._probe = list(zip(probe, samples, strict=True))
        if former.adapter and former.adapter != weights.adapter:
            with suppress(ServerError):  # a restart has unloaded it already
                await self._client.unload_adapter(former.adapter.name)
        return samples

    async def sample(self, request: SampleRequest) -> Sample:
        async with self._slots:
            return await self._with_retries(lambda: self._sample_once(request))

    async def close(self) -> None:
        """Cancels all requests. The user's server is left as it was found, as far as it answers."""
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        if self._process:
            self._process.stop()
        elif self._base:
            with suppress(ServerError, TimeoutError):
                await asyncio.wait_for(self._restore(self._base), CLEAN_UP_SECONDS)
        await self._client.close()

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retries = self._settings.retries
        for number in range(retries + 1):
            salt = self._cache_salt
            try:
                return await attempt()
            except ServerError as error:
                if not error.is_transient or number == retries:
                    raise self._fail(f"failed on try {number + 1}: {error}") from None
                if salt == self._cache_salt and not self._has_failed:  # the others in flight need not say so too
                    log.warning("The vLLM server failed (%s). Trying again.", error)
                    self._has_failed = True
            await asyncio.sleep(FIRST_PAUSE_SECONDS * 2**number)
        raise AssertionError

    async def _sample_once(self, request: SampleRequest) -> Sample:
        while True:
            async with self._recovering:
                if self._has_failed:
                    await self._recover()
            target = self._get_target()
            sample = await self._client.complete(request, target)
            if target == self._get_target():  # or else the weights were loaded again while it was in flight
                return sample

    async def _recover(self) -> None:
        """A server that has come back may have another model or other options, so it must answer the probe again."""
        samples = await self._prepare([request for request, _ in self._probe])
        if not are_alike([sample for _, sample in self._probe], samples, self._settings.tolerance):
            raise self._fail("now gives other log-probabilities for the same weights than before")

    async def _prepare(self, probe: Sequence[SampleRequest]) -> list[Sample]:
        """Waits for the server, gives it those of the weights that it lacks, and samples the probe."""
        await self._wait_until_healthy()
        cards = await self._client.list_models()
        self._base = cards[0]
        self._check_length(cards[0])
        model, adapter = self._weights
        if model:
            await self._load_whole_weights(model)
        if adapter and adapter.name not in {card.id for card in cards}:
            self._cache_salt = uuid.uuid4().hex
            await self._client.load_adapter(adapter)
        samples = await asyncio.gather(*(self._client.complete(request, self._get_target()) for request in probe))
        self._has_failed = False
        return samples

    async def _load_whole_weights(self, folder: Path) -> None:
        """The server labels each completion with its weights' version, which shows a restart or another run's use."""
        client = self._client
        version = await client.get_version()
        if version == folder.name:
            return
        self._check_is_ours(version)
        self._cache_salt = uuid.uuid4().hex
        await client.set_version(f"{folder.name}-loading")
        await client.reload_weights(str(folder))
        self._check_is_ours(await client.get_version())
        await client.set_version(folder.name)

    def _check_is_ours(self, version: str) -> None:
        if version != INITIAL_VERSION and not version.startswith(self._model.owner):
            raise self._fail(f"holds the weights '{version}' of another run. Only one can send it whole weights")

    def _check_length(self, base: ModelCard) -> None:
        if base.max_model_len and base.max_model_len < self._model.max_length:
            raise UserError(
                f"The vLLM server takes {base.max_model_len:,} tokens, and a prompt with its completion may reach "
                f"{self._model.max_length:,}. Raise its --max-model-len."
            )

    def _get_target(self) -> Target:
        assert self._base
        model, adapter = self._weights
        name = adapter.name if adapter else self._base.id
        return Target(name, model.name if model else INITIAL_VERSION, self._cache_salt, self._model.vocab_size)

    async def _wait_until_healthy(self) -> None:
        process = self._process
        if process and not (process.is_running and await self._is_healthy()):
            await self._start(process)
        deadline = time.monotonic() + self._settings.start_timeout
        has_said_so = process is not None
        while not await self._is_healthy():
            if process and not process.is_running:
                raise self._fail(f"did not start: {process.describe_end()}")
            if time.monotonic() > deadline:
                raise self._fail(f"is not ready after sampler.start_timeout={self._settings.start_timeout:g} seconds")
            if not has_said_so:
                log.warning("The vLLM server at %s does not answer. Waiting for it.", self._client.url)
                has_said_so = True
            await asyncio.sleep(POLL_SECONDS)

    async def _is_healthy(self) -> bool:
        try:
            await asyncio.wait_for(self._client.check_health(), min(CLEAN_UP_SECONDS, self._settings.start_timeout))
        except (ServerError, TimeoutError):
            return False
        return True

    async def _start(self, process: ServerProcess) -> None:
        log.info("Starting vLLM.")
        process.start(self._weights.model or self._model.base_folder)
        self._cache_salt = uuid.uuid4().hex
        self._client.url = process.url

    def _connect(self) -> VllmClient:
        key = self._process.api_key if self._process else os.environ.get("VLLM_API_KEY")
        return VllmClient(self._settings.url or "", key, self._settings.timeout)

    async def _restore(self, base: ModelCard) -> None:
        model, adapter = self._weights
        if adapter:
            await self._client.unload_adapter(adapter.name)
        if model and base.root and (await self._client.get_version()).startswith(self._model.owner):
            await self._client.reload_weights(base.root)
            await self._client.set_version(INITIAL_VERSION)

    def _fail(self, what: str) -> RunError:
        place = f" at {self._settings.url}" if self._settings.url else ""
        return RunError(f"The vLLM server{place} {what}.")
