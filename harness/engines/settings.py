"""The settings of the `engine` group."""

from collections.abc import Mapping
from typing import Self

from pydantic import PositiveInt

from harness.core.settings.base import RegisteredSettings
from harness.core.settings.capabilities import (
    KEPT_BUFFERS,
    PHASES,
    PURE_BF16,
    QUANTIZED_WEIGHTS,
    UNSHARDED,
    WHOLE_GRADIENTS,
    WHOLE_LAYERS,
)
from harness.core.settings.registry import register

PYTORCH_CAPABILITIES = frozenset({WHOLE_LAYERS, WHOLE_GRADIENTS, PHASES, QUANTIZED_WEIGHTS, PURE_BF16, KEPT_BUFFERS})
"""What the engines that are built on PyTorch alone offer."""


class EngineSettings(RegisteredSettings):
    """The settings that every engine has."""

    group_name = "engine"

    processes: PositiveInt | None = None
    """The number of processes on each node. Null starts one for each GPU, or one if there is no GPU."""
    device: str | None = None
    """The type of torch device to train on. Null is `cuda` if there is a GPU, and otherwise `cpu`."""

    @property
    def offloads(self) -> bool:
        return False

    @property
    def cp_size(self) -> int:
        """The number of ranks that divide the tokens of each micro-batch among them."""
        return 1

    def get_shard_size(self, world_size: int) -> int:
        """Returns the number of ranks that hold one copy of whatever the engine shards."""
        return world_size

    @property
    def zero_stage(self) -> int:
        """What the engine shards, as a ZeRO stage: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights."""
        return 0

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3

    @property
    def is_plain(self) -> bool:
        """Whether, with one process, the model is an ordinary module on its device."""
        return self.zero_stage == 0 and not self.offloads

    def distance_to(self, other: Self) -> float:
        return abs(self.zero_stage - other.zero_stage)


class OffloadingSettings(EngineSettings):
    """The settings of an engine that can offload to CPU memory."""

    offload: bool = False
    """Whether to keep the optimizer state in CPU memory. Under `fsdp` and `zero3`, the weights are kept there too."""

    @property
    def offloads(self) -> bool:
        return self.offload


class ContextParallelSettings(EngineSettings):
    """The settings of an engine that can split a row over several ranks."""

    context_parallel: PositiveInt = 1
    """The number of ranks over which each micro-batch's tokens are split, for rows that are too long for one device. It
    must divide the number of ranks and the model's number of attention heads.
    """

    @property
    def cp_size(self) -> int:
        return self.context_parallel


class ShardingSettings(OffloadingSettings, ContextParallelSettings):
    """The settings of an engine that is FSDP, or may become it."""

    shard_size: PositiveInt | None = None
    """The number of ranks over which FSDP shards one copy of the model. Null is the ranks of one node if the model's
    state fits there, and otherwise all ranks.
    """

    def get_shard_size(self, world_size: int) -> int:
        return self.shard_size or world_size


@register("auto")
class AutoEngineSettings(ShardingSettings):
    """A placeholder that becomes `ddp` or `fsdp` once the model's size is known."""

    def offers(self) -> frozenset[str]:
        return PYTORCH_CAPABILITIES


@register("ddp")
class DdpSettings(ContextParallelSettings):
    """The settings of PyTorch's DDP, under which every rank holds the whole model."""

    implementation = "harness.engines.ddp:DdpEngine"

    def offers(self) -> frozenset[str]:
        return PYTORCH_CAPABILITIES | {UNSHARDED}


@register("fsdp")
class FsdpSettings(ShardingSettings):
    """The settings of PyTorch's FSDP2."""

    implementation = "harness.engines.fsdp:FsdpEngine"

    @property
    def zero_stage(self) -> int:
        return 3

    def offers(self) -> frozenset[str]:
        return PYTORCH_CAPABILITIES


@register("zero1", "zero2")
class ZeroSettings(OffloadingSettings):
    """The settings of DeepSpeed's ZeRO stages 1 and 2."""

    implementation = "harness.engines.deepspeed:ZeroEngine"

    @property
    def zero_stage(self) -> int:
        return int(self.name.removeprefix("zero"))

    def offers(self) -> frozenset[str]:
        return frozenset({QUANTIZED_WEIGHTS, WHOLE_LAYERS})

    def packages(self) -> Mapping[str, str]:
        return {"deepspeed": f"engine={self.name}"}


@register("zero3")
class Zero3Settings(ZeroSettings):
    """The settings of DeepSpeed's ZeRO stage 3."""

    implementation = "harness.engines.deepspeed:Zero3Engine"

    def offers(self) -> frozenset[str]:
        return frozenset()
