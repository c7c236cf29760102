"""Runs the auxiliary models that are needed only before training, and keeps their results."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from harness.execution.aux_models import AuxLoadingContext, AuxModels
from harness.execution.caching.layout import FixedLayout, fingerprint_model, fingerprint_source
from harness.execution.caching.reference import ReferenceLogProbCache
from harness.execution.caching.top_k import TopKCache
from harness.execution.executor import Executor
from harness.models.adapters.switching import use_adapter
from harness.models.packing.capabilities import rope_depends_on_length, unsupported_reason
from harness.models.packing.collate import Collator, PackedCollator, PaddedCollator
from harness.storage.cache import hash_json

UseModel = Callable[[], AbstractContextManager[Executor]]


@dataclass
class Precomputation:
    """The results of one run's precomputed models, by name."""

    models: AuxModels
    context: AuxLoadingContext
    layout: FixedLayout
    check_stop: Callable[[], None]
    fast_path: bool
    max_length: int
    log_probs: dict[str, ReferenceLogProbCache] = field(default_factory=dict)
    top_k: dict[str, TopKCache] = field(default_factory=dict)

    def run_apart(self, *, with_initial_policy: bool) -> None:
        """Loads each model in turn, computes its results, and frees it. Call it before placing the policy.

        A run that starts from the initial policy leaves that one to `run_with_policy`.
        """
        for name, spec in self.models.specs.items():
            if not spec.is_resident and (spec.name or with_initial_policy):
                self._compute(name, None)
                gc.collect()

    def run_with_policy(self, executor: Executor) -> None:
        """Computes the results of the policy itself, which must not have trained or been restored yet."""
        for name, spec in self.models.specs.items():
            if not spec.is_resident and not spec.name:
                self._compute(name, executor)

    def _compute(self, name: str, policy_executor: Executor | None) -> None:
        spec = self.models.specs[name]
        if spec.top_k and spec.name:
            self._compute_named_top_k(name)
            return
        with self._use_model(name, policy_executor) as executor:
            if spec.top_k:
                probe = executor.run_micro_batch(executor.engine.policy.probe_examples())["token_log_probs"]
                key = fingerprint_model(executor, probe, self.models.cache)
                self._fill_top_k(name, key, executor.collator, lambda: nullcontext(executor))
            else:
                self.log_probs[name] = ReferenceLogProbCache(self.models.cache, executor.ranks.device)
                self.log_probs[name].fill(executor, self.layout, self.check_stop)

    def _compute_named_top_k(self, name: str) -> None:
        """Its files say all about such a model, so a run that finds everything cached never loads it."""
        model = self.models.meta_models[name]
        like = self.context.engine
        alone = rope_depends_on_length(model.config, self.max_length)
        is_packed = self.fast_path and not unsupported_reason(model, self.max_length)
        collator = PackedCollator(separates_examples=True) if is_packed else PaddedCollator(alone)
        how = (
            self.models.specs[name].bits,
            self.models.quantization.experts,
            like.shards_weights,
            like.ranks.mesh.cp.size,
        )
        key = fingerprint_source(model, like, self.models.cache, how, self.fast_path, repr(collator))
        self._fill_top_k(name, key, collator, partial(self._use_model, name, None))

    def _fill_top_k(self, name: str, model_key: str, collator: Collator, use_model: UseModel) -> None:
        models = self.models
        spec = models.specs[name].top_k
        assert spec
        both = (models.meta_policy, models.meta_models.get(name, models.meta_policy))
        vocab_size = min(model.config.vocab_size for model in both)
        key = hash_json(model_key, spec.k, spec.temperature, vocab_size)
        self.top_k[name] = TopKCache.open(spec, vocab_size, key, models.cache, self.context.engine.ranks)
        self.top_k[name].fill(self.layout, collator, use_model, self.check_stop)

    @contextmanager
    def _use_model(self, name: str, policy_executor: Executor | None) -> Iterator[Executor]:
        executor = policy_executor or self.models.load_apart(name, self.context).executor
        with use_adapter(executor.engine.policy, name) if self.models.runs_without_adapter(name) else nullcontext():
            yield executor
