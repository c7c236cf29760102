"""All that can be read and checked before any weights load."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from harness.config.embedding import EmbedSettings
from harness.config.methods import MethodSettings
from harness.config.rollouts import RolloutSettings
from harness.config.settings import Settings
from harness.contracts import Course, Method
from harness.data.dataset import ROLES, Dataset, Part, load_dataset
from harness.data.formats import choose_template
from harness.data.order import Batches
from harness.data.rendering import Renderer
from harness.data.sampled import SampledBatches
from harness.data.texts import TextRenderer
from harness.data.windows import RandomWindows, Streams
from harness.errors import UserError
from harness.methods.parts import check_parts, check_quantized_parts
from harness.models.embedding.policy import EmbeddingPolicy
from harness.models.loading import load_embedding_skeleton, load_skeleton, load_tokenizer
from harness.models.modules import transformers_of
from harness.models.policy import Policy
from harness.models.routing import check_has_routers
from harness.models.sources import ModelSource
from harness.optim.schedules import Schedule
from harness.stages.reward_functions import check_rewards
from harness.storage.cache import cache_root, file_digest
from harness.training.chunking import check_can_be_chunked
from harness.training.embedding import settle
from harness.training.lm_tasks import DEFAULT_LENGTH, load_tasks
from harness.training.making import made_source
from harness.training.samples import check_can_sample
from harness.training.whereabouts import Whereabouts, find_inputs

log = logging.getLogger(__name__)

ROWS_CHECKED = 200


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    """With hub revisions pinned."""
    skeleton: Policy
    reference_skeleton: Policy | None
    """Only for a reference that is another model."""
    reward_skeleton: Policy | None
    method: Method
    dataset: Dataset
    batches: Batches
    total_steps: int

    def new_method(self, settings: MethodSettings) -> Method:
        method: Method = settings.build()
        method.follow(self.course(), self.skeleton)
        return method

    def course(self) -> Course:
        peak, batches = self.settings.optimizer.lr or 0.0, self.batches
        rate = Schedule(self.settings.schedule, peak, self.total_steps)
        return Course(self.total_steps, peak, rate, batches.steps_in, batches.epochs_at)

    def describe(self) -> dict[str, Any]:
        """For `run.json` and checkpoints. A run is resumed only where the fingerprints agree."""
        reference, reward = self.reference_skeleton, self.reward_skeleton
        url = getattr(self.settings.stage, "reward_url", None)
        return {
            "total_steps": self.total_steps,
            "model": self._describe_model(self.skeleton),
            "reference": self._describe_model(reference) if reference else None,
            "reward_model": self._describe_model(reward)
            if reward
            else url and {"name": url, "fingerprint": "a service"},
            "user_code": {file.name: file_digest(file)[:12] for file in self.settings.code_files()},
            "parents": [name for each in (self.skeleton, reference, reward) if each for name in each.source.parents],
            "data": self.dataset.describe(),
        }

    def _describe_model(self, skeleton: Policy) -> dict[str, Any]:
        source, cache = skeleton.source, cache_root(self.settings.data.cache_dir)
        named = source.start.named if source.start else source
        return {
            "name": named.base.name,
            "revision": named.base.revision,
            "adapters": [patch.repository.name for patch in named.patches],
            "fingerprint": source.fingerprint(cache),
            "base_fingerprint": named.base.fingerprint(cache),
        }


def read_inputs(
    settings: Settings, check: Callable[[Settings], None] = lambda settled: None, *, to_train: bool = True
) -> Inputs:
    """`check` sees the settled settings before the slow work starts."""
    found = find_inputs(settings)
    settings = found.settle(settings)
    check(settings)
    model, stage, train = settings.model, settings.stage, settings.train
    skeleton, reference, reward = _skeletons(settings, found)
    _check_model_suits(settings, skeleton)
    method: Method = settings.method.build()
    check_parts(settings.method, skeleton)
    check_quantized_parts(model.quantization, settings.method, skeleton)
    method.check(skeleton)
    renderer, with_prompts = _renderer(settings, skeleton, reference), bool(settings.eval.metrics)
    dataset = load_dataset(
        settings.data, found.origins, stage.view(), renderer, settings.seed, with_prompts=with_prompts
    )
    if isinstance(stage, RolloutSettings):
        check_rewards("stage.rewards", stage.rewards, _first_fields(dataset.parts["train"]))
    _check_evaluation(settings, dataset, skeleton)
    if isinstance(stage, EmbedSettings) and isinstance(skeleton, EmbeddingPolicy):
        settle(stage, skeleton, dataset, to_train=to_train)
    else:
        for reader in filter(None, (skeleton, reference, reward)):
            _check_rows_fit(reader, dataset, settings)
            _check_sees_alike(reader, skeleton, dataset)
    batches = _batches(settings, dataset)
    total_steps = train.max_steps or batches.steps_in(train.epochs)
    inputs = Inputs(settings, skeleton, reference, reward, method, dataset, batches, total_steps)
    if to_train:
        method.follow(inputs.course(), skeleton)
        _warn_of_idle_settings(settings, dataset, total_steps)
    return inputs


def _skeletons(settings: Settings, found: Whereabouts) -> tuple[Policy, Policy | None, Policy | None]:
    """The policy's, the reference's and the reward model's."""
    if settings.stage.embeds:
        guide = load_embedding_skeleton(found.reference) if found.reference else None
        return load_embedding_skeleton(found.model), guide, None
    source = made_source(found.model, found.origins, settings) if found.model.start else found.model
    tokenizer = load_tokenizer(source)
    choose_template(tokenizer, settings.model.chat_template, settings.model.system_prompt, sees=source.sees)
    return (
        load_skeleton(source, tokenizer, only_scores=settings.stage.head == "score"),
        _companion(found.reference, tokenizer, only_scores=False) if found.reference else None,
        _companion(found.reward, tokenizer, only_scores=True) if found.reward else None,
    )


def _renderer(settings: Settings, skeleton: Any, reference: Any) -> Renderer | TextRenderer:
    stage, limit = settings.stage, settings.data.max_length
    if isinstance(stage, EmbedSettings):
        return TextRenderer(skeleton.routes, reference and reference.routes, limit, stage.prompts, stage.routes)
    return Renderer(skeleton.tokenizer, limit, skeleton.tiler)


def _batches(settings: Settings, dataset: Dataset) -> Batches:
    stage, parts, data = settings.stage, dataset.parts["train"], settings.data
    rows = stage.rows_in_a_step(settings.train.batch_size)
    if isinstance(stage, EmbedSettings):
        return SampledBatches(parts, rows, settings.seed, data.shuffle, stage)
    if stage.view().random_windows:
        return RandomWindows(parts, rows, settings.seed, data.shuffle)
    if stage.view().stream_length:
        return Streams(parts, rows, settings.seed, data.shuffle, data.max_length)
    return Batches(parts, rows, settings.seed, data.shuffle, data.group_by_modality)


def longest_sequence(settings: Settings, dataset: Dataset) -> int:
    return dataset.longest_row() + int(getattr(settings.stage, "max_new_tokens", 0))


def _first_fields(parts: Iterable[Part]) -> list[Mapping[str, Any]]:
    return [row.fields for part in parts for row in islice(part, ROWS_CHECKED)]


def _check_evaluation(settings: Settings, dataset: Dataset, skeleton: Policy) -> None:
    evaluation, remedy = settings.eval, "Set data.eval_fraction or data.eval_path."
    for key, needed in evaluation.idle_keys().items():
        log.warning("eval.%s does nothing without %s.", key, needed)
    if evaluation.steers and not dataset.size("eval"):
        raise UserError(f"eval.patience and eval.keep=best need validation rows. {remedy}")
    if evaluation.metrics:
        if not (rows := _first_fields(part for parts in dataset.prompts.values() for part in parts)):
            raise UserError(f"eval.metrics needs held-out prompts. {remedy}")
        check_rewards("eval.metrics", evaluation.metrics, rows)
        if not skeleton.can_decode():
            raise UserError("eval.metrics samples with a cache of keys and values, which this model lacks. Remove it.")
        if (longest := dataset.longest_prompt() + evaluation.max_new_tokens) > skeleton.hard_length_limit():
            raise UserError(
                f"The model takes {skeleton.hard_length_limit():,} tokens, and a held-out prompt with its reply may "
                f"reach {longest:,}. Lower eval.max_new_tokens or data.max_length."
            )
    if evaluation.samples.prompts:
        check_can_sample(evaluation.samples, skeleton)
    if evaluation.lm_eval:
        longest_reply = (skeleton.positions or DEFAULT_LENGTH) - 1 if skeleton.can_decode() else 0
        load_tasks(evaluation, longest_reply)  # not after a day of training


def _check_model_suits(settings: Settings, skeleton: Policy) -> None:
    can_recompute = all(model.supports_gradient_checkpointing for model in transformers_of(skeleton.lm))
    if settings.train.gradient_checkpointing and not can_recompute:
        raise UserError("train.gradient_checkpointing: this model does not support it. Set it to false.")
    if settings.stage.samples_replies and not skeleton.can_decode():
        raise UserError(f"stage={settings.stage.name} samples with a cache of keys and values, which this model lacks.")
    if skeleton.sight and skeleton.only_scores:
        raise UserError(
            f"stage={settings.stage.name} trains a classifier, and a model that sees has none. Use stage=dpo."
        )
    if settings.stage.truncation:
        check_can_be_chunked(settings, skeleton)
    if settings.model.router_loss:
        check_has_routers(skeleton.lm)
    if settings.model.new_tokens and not skeleton.new_token_ids:
        log.info("The tokenizer has all of model.new_tokens already.")


def _warn_of_idle_settings(settings: Settings, dataset: Dataset, total_steps: int) -> None:
    """Not errors, since a sweep or a recipe may set them for all its runs."""
    if getattr(settings.method, "dropout", 0) and not settings.stage.allows_dropout:
        log.warning("stage=%s turns all dropout off, method.dropout too.", settings.stage.name)
    for key in ("max_grad_norm", "max_grad_value") if getattr(settings.method, "layerwise", False) else ():
        if getattr(settings.train, key):
            log.warning("method.layerwise steps before gradients are clipped, so train.%s has no effect.", key)
    if getattr(settings.method, "mode", "") == "ratio" and settings.optimizer.weight_decay:
        log.warning("method.mode=ratio applies no optimizer.weight_decay.")
    for key in settings.model.vision.idle_keys(settings.model.connector):
        log.warning("model.vision.%s does nothing with model.connector=%s.", key, settings.model.connector)
    if settings.model.connector and not dataset.image_count("train"):
        log.warning("No training row has an image, so the connector learns nothing.")
    if settings.train.eval_every and not dataset.size("eval"):
        log.warning("train.eval_every is set, but there are no validation rows. Set data.eval_fraction.")
    if settings.schedule.warmup_steps(total_steps) >= total_steps:
        log.warning("schedule.warmup lasts the run's %d steps, so the rate never reaches optimizer.lr.", total_steps)


def _companion(source: ModelSource, tokenizer: Any, *, only_scores: bool) -> Policy:
    own = load_tokenizer(source)
    if only_scores and own.chat_template not in (None, tokenizer.chat_template):
        log.warning("%s has another chat template than the one whose text it will score.", source.key)
    if own.get_vocab() != tokenizer.get_vocab():
        raise UserError(f"{source.key}={source.base.name} has another vocabulary. Name one of the model's family.")
    return load_skeleton(source, tokenizer, only_scores=only_scores)


def _check_sees_alike(reader: Policy, skeleton: Policy, dataset: Dataset) -> None:
    theirs, ours = (each.tiler and each.tiler.fingerprint() for each in (reader, skeleton))
    if theirs != ours and any(map(dataset.image_count, ROLES)):
        name = f"{reader.source.key}={reader.source.base.name}"
        raise UserError(f"{name} does not take an image as the same tokens. Name one with the model's tower and tiles.")


def _check_rows_fit(skeleton: Policy, dataset: Dataset, settings: Settings) -> None:
    name = f"{skeleton.source.key}: {skeleton.source.base.name}"
    embeddings = skeleton.lm.get_input_embeddings().weight.shape[0]
    highest = max(table.report["highest_id"] for _, table in dataset.tables)
    if highest >= embeddings:
        raise UserError(f"{name} has {embeddings:,} embeddings, but its tokenizer gives the id {highest:,}.")
    longest = longest_sequence(settings, dataset)
    read = longest - (settings.stage.view().kind == "blocks")  # a block's last token is only predicted
    if 0 < (positions := skeleton.positions) < read:
        verb = "may reach" if settings.stage.samples_replies else "has"
        problem = f"{name} was made for {positions:,} tokens, and a row {verb} {longest:,}."
        if read > skeleton.hard_length_limit():
            remedy = (
                f"Set {'stage.stream_length' if settings.stage.view().stream_length else 'data.max_length'}={positions}"
            )
            remedy = "Lower stage.max_new_tokens or data.max_length" if settings.stage.samples_replies else remedy
            raise UserError(f"{problem} {remedy}.")
        log.warning(problem)
