"""Reads and checks everything that a run needs, short of loading weights."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from harness.core.callback import Callback
from harness.core.method import Course, Method
from harness.core.settings.method import MethodSettings
from harness.core.types import common_prefix_length
from harness.data.dataset import Dataset
from harness.data.loading import load_dataset
from harness.data.sampling.batch_sampler import BatchSampler
from harness.data.source_checks import check_sources
from harness.execution.aux_models import AuxModels
from harness.methods.vlm_components import check_components, check_quantized_components
from harness.models.io.results.history import read_history
from harness.models.io.sources import ModelSource
from harness.models.policy import Policy
from harness.optim.schedules import WarmupSchedule
from harness.settings.aggregate import Settings
from harness.storage.cache import get_cache_root
from harness.storage.run_folder import BUILT_IN_AUX_MODELS, JsonObject
from harness.training.callbacks.user_callbacks import load_callback_classes
from harness.training.setup.model_kinds.base import ModelKind
from harness.training.setup.model_kinds.causal_lm import CausalLmKind
from harness.training.setup.model_kinds.embedding import EmbeddingKind
from harness.training.setup.preflight import (
    check_evaluation,
    check_model_support,
    check_stage_data,
    warn_about_ineffective_settings,
)
from harness.training.setup.provenance import hash_user_code
from harness.training.setup.resolve import ResolvedSources, resolve_sources

log = logging.getLogger(__name__)

COMPARED_EXAMPLES = 4


@dataclass(frozen=True)
class RunSpec:
    """A checked run: its resolved settings, its tokenized data, and its models without their weights."""

    settings: Settings
    """Hub revisions are pinned in them."""
    meta_model: Policy
    """The policy on the meta device."""
    aux_meta_models: Mapping[str, Policy]
    """The auxiliary models that the stage's keys name, on the meta device."""
    method: Method
    callback_classes: Sequence[type[Callback]]
    dataset: Dataset
    batches: BatchSampler
    total_steps: int

    @property
    def cache(self) -> Path:
        return get_cache_root(self.settings.data.cache_dir)

    @property
    def max_sequence_length(self) -> int:
        """The most tokens in one sequence, including any that are sampled."""
        return self.dataset.longest_row() + self.settings.stage.requirements().max_new_tokens

    @property
    def shared_prefix_length(self) -> int:
        """The number of tokens that the first few training examples all start with, such as a system prompt."""
        first = [example.sequences[0].ids for example in islice(self.dataset.examples("train"), COMPARED_EXAMPLES)]
        return common_prefix_length(first) if len(first) > 1 else 0

    @property
    def aux_models(self) -> AuxModels:
        settings = self.settings
        specs = settings.stage.requirements().aux_models
        quantization = settings.model.quantization
        return AuxModels(specs, self.aux_meta_models, self.meta_model, settings.method, quantization, self.cache)

    @property
    def course(self) -> Course:
        """The run's length and learning-rate schedule, as a method sees them."""
        peak_lr = self.settings.optimizer.lr or 0.0
        schedule = WarmupSchedule(self.settings.schedule, peak_lr, self.total_steps)
        return Course(self.total_steps, peak_lr, schedule, self.batches.steps_in, self.batches.epochs_at)

    def build_method(self, settings: MethodSettings) -> Method:
        """Returns another method for this run, which shares no state with `method`."""
        method: Method = settings.build()
        method.follow(self.course, self.meta_model)
        return method

    def describe(self) -> JsonObject:
        """Returns the fields for `run.json` and checkpoints. A run resumes only if their fingerprints are the same."""
        aux_models = {name: self._describe_model(model.source) for name, model in self.aux_meta_models.items()}
        for name, url in self.settings.stage.requirements().remote_models.items():
            aux_models[name] = {"name": url, "fingerprint": "a service"}
        sources = [model.source for model in (self.meta_model, *self.aux_meta_models.values())]
        return {
            "total_steps": self.total_steps,
            "model": self._describe_model(self.meta_model.source),
            **dict.fromkeys(BUILT_IN_AUX_MODELS),
            **aux_models,
            "aux_models": list(aux_models),
            "user_code": hash_user_code(self.settings),
            "parents": [name for source in sources for name in source.parents],
            "fingerprints": {
                name: value for source in sources for name, value in source.fingerprints(self.cache).items()
            },
            "history": read_history(self.meta_model.source, self.cache),
            "data": self.dataset.describe(),
        }

    def _describe_model(self, source: ModelSource) -> dict[str, object]:
        named = source.scratch_init.named if source.scratch_init else source
        return {
            "name": named.base.name,
            "revision": named.base.revision,
            "adapters": [delta.repository.name for delta in named.deltas],
            "fingerprint": source.fingerprint(self.cache),
            "base_fingerprint": named.base.fingerprint(self.cache),
        }


def load_run_spec(
    settings: Settings,
    check_settings: Callable[[Settings], None] | None = None,
    *,
    to_train: bool = True,
    resumes: bool = False,
    model: ModelSource | None = None,
) -> RunSpec:
    """Finds the models, tokenizes the data, and checks both against the settings.

    `check_settings` sees the resolved settings before the slow work starts. `model` is given if it is already resolved.
    """
    sources = resolve_sources(settings, to_train=to_train, model=model)
    settings = sources.resolve_settings(settings)
    if check_settings:
        check_settings(settings)
    sections = list(settings.sections().values()) if to_train else [settings.eval]
    for section in sections:
        for warning in section.unused_key_warnings(settings.get_context()):
            log.warning("%s", warning)
    if to_train:
        settings.optimizer.check()
    callback_classes = load_callback_classes(settings.callbacks)
    is_embedding = settings.stage.requirements().head == "embedding"
    kind: ModelKind = EmbeddingKind(settings, sources) if is_embedding else CausalLmKind(settings, sources)
    check_model_support(settings, kind.meta_model)
    method = _build_checked_method(settings, kind.meta_model)
    dataset = _load_checked_dataset(settings, sources, kind, is_new_run=to_train and not resumes)
    kind.fit_to_dataset(dataset, to_train=to_train)
    batches = kind.build_batch_sampler(dataset)
    max_steps = settings.train.max_steps
    total_steps = batches.steps_in(settings.train.epochs) if max_steps is None else max_steps
    spec = RunSpec(
        settings, kind.meta_model, kind.aux_meta_models, method, callback_classes, dataset, batches, total_steps
    )
    if to_train:
        method.follow(spec.course, spec.meta_model)
        warn_about_ineffective_settings(settings, dataset, total_steps)
    return spec


def _build_checked_method(settings: Settings, meta_model: Policy) -> Method:
    method: Method = settings.method.build()
    check_components(settings.method, meta_model)
    check_quantized_components(settings.model.quantization, settings.method, meta_model)
    method.check(meta_model)
    return method


def _load_checked_dataset(
    settings: Settings, sources: ResolvedSources, kind: ModelKind, *, is_new_run: bool
) -> Dataset:
    view = settings.stage.requirements().data
    renderer = kind.build_renderer()
    dataset = load_dataset(
        settings.data, sources.origins, view, renderer, settings.seed, with_prompts=bool(settings.eval.metrics)
    )
    check_sources(dataset, renderer.max_length, is_new_run=is_new_run)
    check_stage_data(settings.stage, dataset, kind.meta_model)
    check_evaluation(settings.eval, settings.stage, dataset, kind.meta_model)
    return dataset
