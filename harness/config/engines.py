"""The `engine` group."""

from typing import ClassVar

from pydantic import PositiveInt

from harness.config.base import Choice
from harness.config.registry import register

WHOLE_GRADIENTS = "whole_gradients"
PURE_BF16 = "pure_bf16"


class EngineSettings(Choice):
    group_name = "engine"

    requires_package: ClassVar[str | None] = None

    processes: PositiveInt | None = None
    """On each node. Null is one for each GPU, else 1."""
    device: str | None = None
    """A kind of torch device. Null is `cuda` where there is one, else `cpu`."""


class OffloadingSettings(EngineSettings):
    offload: bool = False
    """Keep the optimizer's state in the host's memory; under `fsdp` and `zero3`, the weights too."""


@register("auto")
class AutoEngineSettings(OffloadingSettings):
    """Stands for `ddp` or `fsdp`, until the model's size is known."""

    def offers(self) -> frozenset[str]:
        return (FsdpSettings if self.offload else DdpSettings)(name="").offers()


@register("ddp")
class DdpSettings(EngineSettings):
    implementation = "harness.engines.ddp:Ddp"

    def offers(self) -> frozenset[str]:
        return frozenset({WHOLE_GRADIENTS, PURE_BF16})


@register("fsdp")
class FsdpSettings(OffloadingSettings):
    implementation = "harness.engines.fsdp:Fsdp"

    def offers(self) -> frozenset[str]:
        return frozenset({PURE_BF16})


@register("zero1", "zero2")
class ZeroSettings(OffloadingSettings):
    implementation = "harness.engines.zero:Zero"
    requires_package = "deepspeed"


@register("zero3")
class Zero3Settings(ZeroSettings):
    implementation = "harness.engines.zero:Zero3"
