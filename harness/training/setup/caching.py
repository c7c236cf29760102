"""Decides which examples frozen models and frozen layers compute before training, and whether layers are cached."""

from collections.abc import Callable
from functools import partial

from harness.data.sources.split_sources import HELD_OUT
from harness.execution.caching.frozen_layers import FrozenLayerCache, count_cacheable_layers, fill_frozen_layer_cache
from harness.execution.caching.layout import FixedLayout
from harness.execution.executor import Executor
from harness.models.packing.collate import PackedCollator
from harness.training.setup.run_spec import RunSpec

MIN_USED_FRACTION = 0.5
"""A run that trains on at least this part of an epoch has the whole epoch computed, in full micro-batches."""


def build_fixed_layout(spec: RunSpec, train_steps: range | None) -> FixedLayout:
    """Returns every example that the rest of the run will see. `train_steps` is None if it only evaluates."""
    held_out = [part.__iter__ for role in HELD_OUT for part in spec.dataset.parts[role]]
    if train_steps is None:
        return FixedLayout(held_out)
    if _uses_most_examples(spec):
        return FixedLayout([*held_out, *(part.__iter__ for part in spec.dataset.parts["train"])])
    return FixedLayout(held_out, partial(spec.batches.distinct_examples, train_steps))


def _uses_most_examples(spec: RunSpec) -> bool:
    return spec.total_steps * spec.settings.train.batch_size >= MIN_USED_FRACTION * spec.dataset.size("train")


def cache_frozen_layers(
    spec: RunSpec, executor: Executor, layout: FixedLayout, check_stop: Callable[[], None]
) -> FrozenLayerCache | None:
    """Caches the output of the policy's frozen lower layers, if the examples recur and that fits the disk's limit."""
    requirements = spec.settings.stage.requirements()
    has_fixed_examples = not (requirements.sampling or requirements.tbptt or requirements.data.random_windows)
    runs_whole_rows = isinstance(executor.collator, PackedCollator) and executor.ranks.mesh.cp.size == 1
    if not (has_fixed_examples and runs_whole_rows and _uses_most_examples(spec)):
        return None
    engine = executor.engine
    count = count_cacheable_layers(engine.policy, allows_dropout=requirements.allows_dropout)
    if not count:
        return None
    tokens = sum(part.table.count_tokens(part.rows)[0] for parts in spec.dataset.parts.values() for part in parts)
    needed = int(tokens) * engine.policy.config.hidden_size * engine.precision.compute.itemsize
    limit = round(spec.settings.data.feature_cache_gb * 2**30)
    if needed > limit:
        return None
    return fill_frozen_layer_cache(executor, count, layout, spec.cache, (needed, limit), check_stop)
