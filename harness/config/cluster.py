"""The `cluster` group."""

from harness.config.base import Choice
from harness.config.registry import register


class ClusterSettings(Choice):
    group = "cluster"


@register("local")
class LocalSettings(ClusterSettings):
    pass
