"""The setup of a causal language model, which may also be a VLM or a reward model."""

import logging

from transformers import PreTrainedTokenizerBase

from harness.core.errors import UserError
from harness.core.requirements import AuxOutputs, StageRequirements
from harness.data.chat.renderer import Renderer
from harness.data.chat.templates.selection import choose_template, set_template_options
from harness.data.dataset import Dataset
from harness.data.lengths import get_length_limit
from harness.data.sampling.batch_sampler import BatchSampler
from harness.data.sampling.windows import RandomWindowSampler, StreamBatchSampler
from harness.data.sources.split_sources import ROLES
from harness.models.adapters.untrained_tokens import TemplateTokens
from harness.models.io.loader import load_meta_model, load_tokenizer
from harness.models.io.sources import ModelSource
from harness.models.policy import Policy
from harness.settings.aggregate import Settings
from harness.training.setup.model_kinds.scratch import create_scratch_source
from harness.training.setup.resolve import ResolvedSources

log = logging.getLogger(__name__)

OTHER_WAY_TO_DISTIL = " Or write its completions to a file with `harness predict`, and train on that with stage=sft."


class CausalLmKind:
    """The `ModelKind` of every stage that predicts or scores tokens."""

    def __init__(self, settings: Settings, sources: ResolvedSources) -> None:
        self._settings = settings
        self._requirements = requirements = settings.stage.requirements()
        source = sources.model
        if source.scratch_init:
            source = create_scratch_source(source, sources.origins, settings.model, settings.data.cache_dir)
        tokenizer = load_tokenizer(source)
        choose_template(tokenizer, settings.model.chat_template, settings.model.system_prompt, is_vlm=source.is_vlm)
        set_template_options(tokenizer, settings.model.chat_template_kwargs)
        self.meta_model = load_meta_model(source, tokenizer, is_reward_model=requirements.head == "score")
        self.aux_meta_models = {
            name: _load_aux_meta_model(aux_source, tokenizer, requirements.aux_models[name].reads)
            for name, aux_source in sources.aux_models.items()
        }
        context_length = min((model.max_positions for model in self._list_models() if model.max_positions), default=0)
        self._limit = get_length_limit(
            settings.data, requirements.data.kind, context_length, requirements.max_new_tokens
        )

    def _list_models(self) -> list[Policy]:
        return [self.meta_model, *self.aux_meta_models.values()]

    def build_renderer(self) -> Renderer:
        return Renderer(self.meta_model.tokenizer, self._limit, self.meta_model.tiler)

    def fit_to_dataset(self, dataset: Dataset, *, to_train: bool) -> None:
        # A row's length leaves out the context that a teacher sees, which only the limit bounds.
        longest_row = self._limit.tokens if self._requirements.data.context_column else dataset.longest_row()
        for model in self._list_models():
            _check_vocabulary_size(model, dataset)
            _check_context_length(model, longest_row, self._requirements)
            _check_image_tokens_match(model, self.meta_model, dataset)
        read, predicted = dataset.get_added_token_ids()
        tokens = TemplateTokens(read, frozenset() if self.meta_model.is_reward_model else predicted)
        self.meta_model = self.meta_model.with_template_tokens(tokens)

    def build_batch_sampler(self, dataset: Dataset) -> BatchSampler:
        settings = self._settings
        view = self._requirements.data
        parts = dataset.parts["train"]
        batch_size = settings.train.batch_size * self._requirements.batches_per_step
        if view.random_windows:
            return RandomWindowSampler(parts, batch_size, settings.seed, settings.data.shuffle)
        if view.stream_length and parts:
            return StreamBatchSampler(parts, batch_size, settings.seed, settings.data.shuffle, self._limit.tokens)
        return BatchSampler(parts, batch_size, settings.seed, settings.data.shuffle, settings.data.group_by_modality)


def _load_aux_meta_model(source: ModelSource, tokenizer: PreTrainedTokenizerBase, reads: AuxOutputs) -> Policy:
    """Loads an auxiliary model with the policy's tokenizer, since it is given the policy's token ids."""
    own_tokenizer = load_tokenizer(source)
    is_teacher = reads in ("logits", "top_k")
    if own_tokenizer.get_vocab() != tokenizer.get_vocab():
        other_way = OTHER_WAY_TO_DISTIL if is_teacher else ""
        raise UserError(
            f"{source.key}={source.base.name} has another vocabulary. Name one of the model's family.{other_way}"
        )
    if (is_teacher or reads == "scores") and own_tokenizer.chat_template not in (None, tokenizer.chat_template):
        log.warning("%s has another chat template than the one whose text it will score.", source.key)
    return load_meta_model(source, tokenizer, is_reward_model=reads == "scores")


def _check_image_tokens_match(model: Policy, policy: Policy, dataset: Dataset) -> None:
    fingerprints = {each.tiler.fingerprint() if each.tiler else None for each in (model, policy)}
    if len(fingerprints) > 1 and any(dataset.image_count(role) for role in ROLES):
        raise UserError(
            f"{model.source.key}={model.source.base.name} does not turn an image into the same tokens as the policy. "
            "Name a model with the same vision encoder and tiling."
        )


def _check_vocabulary_size(model: Policy, dataset: Dataset) -> None:
    embeddings = model.lm.get_input_embeddings().weight.shape[0]
    highest = max((table.report["highest_id"] for _, table in dataset.tables), default=0)
    if highest >= embeddings:
        raise UserError(
            f"{model.source.key}: {model.source.base.name} has {embeddings:,} embeddings, but its tokenizer gives "
            f"the id {highest:,}."
        )


def _check_context_length(model: Policy, longest_row: int, requirements: StageRequirements) -> None:
    """Rejects sequences that the model cannot take, and warns about those longer than it was trained for."""
    longest = longest_row + requirements.max_new_tokens
    # The last token of a block is only predicted.
    longest_input = longest - 1 if requirements.data.kind == "blocks" else longest
    positions = model.max_positions
    if not positions or longest_input <= positions:
        return
    verb = "may reach" if requirements.sampling else "has"
    name = f"{model.source.key}: {model.source.base.name}"
    problem = f"{name} was made for {positions:,} tokens, and a row {verb} {longest:,}."
    if longest_input <= model.hard_length_limit():
        log.warning("%s", problem)
    elif requirements.sampling:
        key = "stage.max_trajectory_tokens" if requirements.sampling.max_trajectory_tokens else "stage.max_new_tokens"
        raise UserError(f"{problem} Lower {key} or data.max_length.")
    else:
        key = "stage.stream_length" if requirements.data.stream_length else "data.max_length"
        raise UserError(f"{problem} Set {key}={positions}.")
