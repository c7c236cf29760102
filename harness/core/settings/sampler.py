"""The settings of the `sampler` group, which says where completions are generated."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from harness.core.sampler import MismatchCorrection
from harness.core.settings.base import LocalPath, RegisteredSettings, SettingsContext, as_list
from harness.core.settings.registry import register

OWN_SERVER_KEYS = ("python", "gpus", "args")
RESERVED_ARGUMENT = re.compile(r"--(host|port|uds|api.key|hf.token|served.model.name|logprobs.mode)(=|$)")
CORRECTIONS: dict[str, tuple[Literal["token", "sequence"], Literal["cap", "mask"]]] = {
    "token_cap": ("token", "cap"),
    "token_mask": ("token", "mask"),
    "sequence_cap": ("sequence", "cap"),
    "sequence_mask": ("sequence", "mask"),
}


class SamplerSettings(RegisteredSettings):
    """The base class of the samplers' settings."""

    group_name = "sampler"
    default_choice = "local"
    hash_exempt = frozenset(
        {"url", *OWN_SERVER_KEYS, "weights_dir", "timeout", "start_timeout", "retries", "max_requests", "tolerance"}
    )

    @property
    def reserved_gpus(self) -> int:
        """The number of the job's GPUs that do not train."""
        return 0


@register("local")
class LocalSamplerSettings(SamplerSettings):
    """The settings for sampling in the training process."""

    name: str = "local"  # with a default, it is left out of a run's hash


@register("vllm")
class VllmSettings(SamplerSettings):
    """The settings for sampling on a vLLM server."""

    url: str | None = None
    """The address of your own vLLM server, such as `http://node7:8000`. Null starts a server for the run."""
    python: str | None = None
    """The Python interpreter of the environment in which vLLM is installed. Null uses the run's own."""
    gpus: NonNegativeInt = 1
    """The number of the job's GPUs that the server gets to itself. With 0, it shares the GPU of rank 0."""
    args: Annotated[list[str], BeforeValidator(as_list)] = []
    """The further arguments of `vllm serve`, such as `[--enforce-eager]`."""
    lag: Annotated[int, Field(ge=0, le=1)] = 0
    """The number of steps by which sampling runs ahead of training. With 1, the two overlap."""
    correction: Literal["token_cap", "token_mask", "sequence_cap", "sequence_mask", "none"] = "token_cap"
    """How the policy loss is weighted by the ratio of the policy's probability to the server's: for each token or each
    completion, and with a weight above `sampler.correction_bound` capped or set to 0.
    """
    correction_bound: Annotated[float, Field(gt=1)] = 3.0
    """The highest weight that `sampler.correction` gives."""
    tolerance: PositiveFloat = 0.1
    """The mean difference between the server's log-probabilities and the policy's at which the run stops."""
    weights_dir: LocalPath | None = None
    """The folder through which weights reach the server. Null is the cache for `sampler.url`, and else `$TMPDIR`."""
    max_requests: PositiveInt = 512
    """The number of completions that are requested from the server at the same time."""
    timeout: PositiveFloat = 1800.0
    """The number of seconds to wait for one completion, or for weights to load."""
    start_timeout: PositiveFloat = 1200.0
    """The number of seconds to wait for the server to start, or to come back after a restart."""
    retries: NonNegativeInt = 3
    """The number of retries when a request to the server fails."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[^@\s]+", parts.netloc) or parts.query:
            raise ValueError("must have the form http://HOST:PORT. A key goes in the variable VLLM_API_KEY")
        return url.rstrip("/").removesuffix("/v1")

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.url and (unused := self.changed_keys(*OWN_SERVER_KEYS)):
            raise ValueError(f"sampler.{unused[0]} is for a server that the run starts. Remove it, or sampler.url")
        if reserved := next(filter(None, map(RESERVED_ARGUMENT.match, self.args)), None):
            raise ValueError(f"sampler.args cannot set --{reserved[1]}. Remove it, or start your own server")
        return self

    @property
    def reserved_gpus(self) -> int:
        return 0 if self.url else self.gpus

    def get_correction(self) -> MismatchCorrection | None:
        if self.correction == "none":
            return None
        return MismatchCorrection(*CORRECTIONS[self.correction], self.correction_bound)

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        if self.correction == "none" and self.changed_keys("correction_bound"):
            yield "sampler.correction_bound does nothing with sampler.correction=none."
