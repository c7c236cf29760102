"""The routes of a vLLM server, as of its release 0.36, and the checks on what they return."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import aiohttp
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from harness.core.errors import first_line
from harness.core.sampler import Sample, SampleRequest

R = TypeVar("R", bound=BaseModel)
INITIAL_VERSION = "default"
"""The label of the weights that a server starts with."""
TRANSIENT_STATUSES = (404, 408, 429)
"""After a restart, an adapter's name is not found."""
ROUTE_NEEDS = {
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora, and must see sampler.weights_dir",
    "/weight_info": "VLLM_SERVER_DEV_MODE=1, and vLLM 0.36 or later, to take whole weights",
}
MAX_LOG_PROB = 1e-3
"""Rounding may put a certain token slightly above 0."""


class ServerError(Exception):
    """A request failed, or its response is not what was asked for."""

    def __init__(self, message: str, *, is_transient: bool = True) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class ModelCard(BaseModel):
    """A model or an adapter that the server has."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(BaseModel):
    """The response of `/v1/models`."""

    data: list[ModelCard] = Field(min_length=1)


class _WeightInfo(BaseModel):
    """The response of `/weight_info`."""

    weight_version: str


class _VersionSpan(BaseModel):
    """The label of the weights that sampled a stretch of a completion."""

    version: str


class _LogProbs(BaseModel):
    """The log-probabilities of a completion's tokens."""

    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    """One completion."""

    token_ids: list[NonNegativeInt] = Field(min_length=1)
    prompt_token_ids: list[int]
    logprobs: _LogProbs
    finish_reason: Literal["stop", "length"]
    weight_versions: list[_VersionSpan] | None = None


class _Completions(BaseModel):
    """The response of `/v1/completions`."""

    model: str
    choices: list[_Choice] = Field(min_length=1, max_length=1)


class Target(NamedTuple):
    """The weights that are to sample a completion."""

    model: str
    version: str
    cache_salt: str
    """The server reuses the keys and values of a prefix only among requests with the same salt."""
    vocab_size: int


class VllmClient:
    """Calls a server from one event loop. Every failure is a `ServerError`."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
            # The server closes an idle connection after 5 seconds, which would fail a request that was just sent.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        )

    async def close(self) -> None:
        await self._session.close()

    async def check_health(self) -> None:
        await self._request("/health")

    async def list_models(self) -> list[ModelCard]:
        """Returns the base model, and then the adapters."""
        return _parse(_ModelList, await self._request("/v1/models")).data

    async def load_adapter(self, folder: Path) -> None:
        await self._request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._request("/v1/unload_lora_adapter", {"lora_name": name})

    async def get_version(self) -> str:
        return _parse(_WeightInfo, await self._request("/weight_info")).weight_version

    async def set_version(self, version: str) -> None:
        await self._request("/update_weight_version", {"new_version": version})

    async def reload_weights(self, path: str) -> None:
        await self._request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        await self._request("/reset_prefix_cache", {})

    async def complete(self, request: SampleRequest, target: Target) -> Sample:
        """Samples one completion."""
        response = _parse(_Completions, await self._request("/v1/completions", _build_body(request, target)))
        (choice,) = response.choices
        if response.model != target.model:
            raise ServerError(f"it answered from {response.model}, and not from {target.model}")
        if fault := _find_fault(choice, request, target):
            raise ServerError(fault)
        reason = "stop" if choice.token_ids[-1] in request.params.stop_token_ids else choice.finish_reason
        return Sample(
            np.array(choice.token_ids, np.int32), np.array(choice.logprobs.token_logprobs, np.float32), reason
        )

    async def _request(self, route: str, body: Mapping[str, object] | None = None) -> bytes:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self.url + route, json=body, allow_redirects=False) as response:
                content = await response.read()
        except TimeoutError:
            raise ServerError(f"{route} took longer than sampler.timeout") from None
        except aiohttp.ClientError as error:
            raise ServerError(first_line(error)) from None
        if response.status != 200:
            raise _describe_status(route, response.status, content)
        return content


def _describe_status(route: str, status: int, content: bytes) -> ServerError:
    message = f"{route} gave HTTP {status}: {' '.join(content[:400].decode(errors='replace').split())}"
    if status == 401:
        return ServerError(f"{message}. Put its key in the variable VLLM_API_KEY", is_transient=False)
    if route in ROUTE_NEEDS and status < 500:
        return ServerError(f"{message}. It needs {ROUTE_NEEDS[route]}", is_transient=False)
    return ServerError(message, is_transient=status >= 500 or status in TRANSIENT_STATUSES)


def _parse(kind: type[R], content: bytes) -> R:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its response"
        raise ServerError(f"its response is not vLLM's ({place}: {problem['msg']})") from None


def _build_body(request: SampleRequest, target: Target) -> dict[str, object]:
    """Every sampling field is sent, since the server takes a missing one from the model's generation config."""
    params = request.params
    is_greedy = params.top_k == 1
    return {
        "model": target.model,
        "prompt": request.prompt_ids.tolist(),
        "max_tokens": request.max_new_tokens,
        "n": 1,
        "seed": request.seed.to_int(),
        "temperature": 0.0 if is_greedy else params.temperature,
        "top_k": 0 if is_greedy else params.top_k,
        "top_p": params.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "stop_token_ids": list(params.stop_token_ids),
        "ignore_eos": True,  # only our stop tokens end a completion
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
        "cache_salt": target.cache_salt,
    }


def _find_fault(choice: _Choice, request: SampleRequest, target: Target) -> str | None:
    """Says how a completion differs from what was asked for, if it does."""
    ids = choice.token_ids
    log_probs = choice.logprobs.token_logprobs
    stop_ids = set(request.params.stop_token_ids)
    versions = {span.version for span in choice.weight_versions or ()} or {INITIAL_VERSION}
    if versions != {target.version}:
        return f"it sampled with the weights '{min(versions - {target.version})}', and not with '{target.version}'"
    if choice.prompt_token_ids != request.prompt_ids.tolist():
        return "it changed the prompt"
    if len(log_probs) != len(ids) or max(log_probs) > MAX_LOG_PROB:
        return "it did not give a log-probability for each token"
    if max(ids) >= target.vocab_size:
        return f"it gave the token {max(ids)}, which the policy does not have"
    if len(ids) > request.max_new_tokens or stop_ids.intersection(ids[:-1]):
        return "it went on after a stop token or the length limit"
    if stop_ids and ids[-1] not in stop_ids and len(ids) < request.max_new_tokens:
        return "it ended a completion without a stop token"
    return None
