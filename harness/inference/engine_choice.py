"""Chooses whether a model that only runs forward is sharded."""

from harness.distributed.context import DistContext
from harness.engines.precision import Precision
from harness.engines.settings import DdpSettings, EngineSettings, FsdpSettings
from harness.inference.trained_model import TrainedModel
from harness.models.adapters.quantization import count_weights
from harness.models.policy import Policy

MAX_UNSHARDED_FRACTION = 0.7
"""The part of a GPU that the weights may take before `engine=auto` shards them."""


def choose_engine_by_size(
    settings: EngineSettings, trained: TrainedModel, meta_model: Policy, precision: Precision, ranks: DistContext
) -> EngineSettings:
    """An embedding model is run by sentence-transformers, which needs all its weights."""
    weight_bytes = count_weights(meta_model) * (trained.quantization.bits or 8 * precision.compute.itemsize) // 8
    is_large = weight_bytes > MAX_UNSHARDED_FRACTION * ranks.describe_devices().memory and ranks.world_size > 1
    shards = is_large or settings.offloads if settings.name == "auto" else settings.shards_weights
    if shards and not meta_model.source.embedding:
        return FsdpSettings(name="fsdp", offload=settings.offloads)
    return DdpSettings(name="ddp")
