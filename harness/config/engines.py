"""The `engine` group."""

from harness.config.base import Choice
from harness.config.registry import register


class EngineSettings(Choice):
    group = "engine"

    device: str | None = None
    """A kind of torch device. Null is `cuda` where there is one, else `cpu`."""


@register("auto")
class AutoEngineSettings(EngineSettings):
    implementation = "harness.engines.single:Engine"

    def offers(self) -> frozenset[str]:
        return frozenset({"whole_gradients"})
