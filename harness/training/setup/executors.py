"""Builds the executor of a model that an engine has placed, on the fastest forward path that the model allows."""

import torch

from harness.engines.base import Engine
from harness.execution.executor import Executor, get_token_budget
from harness.models.packing.capabilities import ForwardPath, choose_forward_path
from harness.models.policy import Policy
from harness.models.vlm.feature_cache import FeatureCache
from harness.training.setup.run_spec import RunSpec


def prepare_forward_path(spec: RunSpec, engine: Engine, max_length: int | None = None) -> ForwardPath:
    """Makes the engine's model ready to run sequences of up to `max_length` tokens, by default the run's longest."""
    if engine.policy.input_embedder.needs_image_source:
        _connect_images(spec, engine.policy)
    return choose_forward_path(
        engine.policy,
        lambda collator, examples: Executor(engine, collator, 0).run_micro_batch(examples),
        engine.ranks.gather,
        fast_path=spec.settings.model.fast_path,
        max_length=max_length or spec.max_sequence_length,
        in_fp32=engine.precision.compute == torch.float32,
        allows_dropout=spec.settings.stage.requirements().allows_dropout,
        sharding=engine.sharding,
        device=engine.ranks.device,
    )


def build_executor(spec: RunSpec, engine: Engine, max_length: int | None = None) -> Executor:
    """Prepares the engine's model, and returns an executor on the path that was chosen."""
    return build_executor_on_path(spec, engine, prepare_forward_path(spec, engine, max_length))


def build_executor_on_path(spec: RunSpec, engine: Engine, path: ForwardPath) -> Executor:
    on_cpu = engine.ranks.device.type == "cpu"
    budget = get_token_budget(spec.settings.train.micro_batch_tokens, spec.shared_prefix_length, on_cpu=on_cpu)
    return Executor(engine, path.collator, budget)


def _connect_images(spec: RunSpec, policy: Policy) -> None:
    """Tells a VLM where the dataset's images and their cached features are."""
    data = spec.settings.data
    cache = None
    if data.feature_cache_gb:
        cache = FeatureCache(spec.cache / "features", round(data.feature_cache_gb * 2**30))
    encoder_trains = any(policy.get_component(name) == "tower" for name in policy.ever_trainable_names())
    policy.input_embedder.set_image_source(spec.dataset.get_image, cache, encoder_trains=encoder_trains)
