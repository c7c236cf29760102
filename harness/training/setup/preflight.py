"""Checks the settings against the model and the data, before any weights load."""

import logging
from collections.abc import Mapping, Sequence

from harness.core.errors import UserError
from harness.core.settings.sampler import VllmSettings
from harness.core.settings.stage import StageSettings
from harness.data.completions.parser import CompletionParser
from harness.data.dataset import Dataset, DatasetSlice
from harness.execution.tbptt import check_can_be_chunked
from harness.models.gradient_checkpointing import supports_gradient_checkpointing
from harness.models.introspection import get_layer_configs
from harness.models.packing.capabilities import unsupported_reason
from harness.models.policy import Policy
from harness.settings.aggregate import Settings
from harness.settings.evaluation import EvalSettings
from harness.stages.distill.checks import check_teachers
from harness.stages.rl.checks import check_rollouts
from harness.stages.rl.environments.checks import check_environment
from harness.stages.rl.rewards.checks import check_rewards
from harness.training.evaluation.lm_eval_tasks import LM_EVAL_DEFAULT_LENGTH, load_tasks
from harness.training.evaluation.samples import check_can_sample

log = logging.getLogger(__name__)

ADD_VALIDATION_DATA = "Set data.eval_fraction or data.eval_path."


def check_stage_data(stage: StageSettings, dataset: Dataset, meta_model: Policy) -> None:
    """Checks that the stage's rewards, environment and teachers, if it has any, can work on the data."""
    check_teachers(stage, _list_nonempty_parts(dataset.parts))
    check_rollouts(stage, _list_nonempty_parts(dataset.parts), meta_model.tokenizer)


def _list_nonempty_parts(by_role: Mapping[str, Sequence[DatasetSlice]]) -> list[DatasetSlice]:
    return [part for parts in by_role.values() for part in parts if len(part.rows)]


def check_evaluation(settings: EvalSettings, stage: StageSettings, dataset: Dataset, meta_model: Policy) -> None:
    """Checks that every evaluation can run, so that none fails at the end of training."""
    if settings.affects_training and not dataset.size("eval"):
        raise UserError(f"eval.patience and eval.keep=best need validation rows. {ADD_VALIDATION_DATA}")
    if settings.metrics:
        _check_generative_metrics(settings, stage, dataset, meta_model)
    if settings.samples.prompts:
        check_can_sample(settings.samples, meta_model)
    if settings.lm_eval:
        context_length = meta_model.max_positions or LM_EVAL_DEFAULT_LENGTH
        load_tasks(settings, context_length - 1 if meta_model.can_decode() else 0)


def _check_generative_metrics(
    settings: EvalSettings, stage: StageSettings, dataset: Dataset, meta_model: Policy
) -> None:
    parts = _list_nonempty_parts(dataset.prompts)
    if not parts:
        raise UserError(f"eval.metrics needs held-out prompts. {ADD_VALIDATION_DATA}")
    parser = CompletionParser(meta_model.tokenizer)
    check_rewards("eval.metrics", settings.metrics, parts, parser, settings.max_examples)
    check_environment(settings.get_environment(stage), parts, meta_model.tokenizer)
    if not meta_model.can_decode():
        raise UserError("eval.metrics samples with a KV cache, which this model lacks. Remove it.")
    longest = dataset.longest_prompt() + settings.sampling_spec(stage).added_tokens
    if longest > meta_model.hard_length_limit():
        raise UserError(
            f"The model takes {meta_model.hard_length_limit():,} tokens, and a held-out prompt with its completion may "
            f"reach {longest:,}. Lower eval.max_new_tokens or data.max_length."
        )


def check_model_support(settings: Settings, meta_model: Policy) -> None:
    """Checks that the model's architecture can do what the settings ask of it."""
    requirements = settings.stage.requirements()
    if settings.train.gradient_checkpointing and not supports_gradient_checkpointing(meta_model.lm):
        raise UserError("train.gradient_checkpointing: this model does not support it. Set it to false.")
    if requirements.sampling and not meta_model.can_decode():
        raise UserError(f"stage={settings.stage.name} samples with a KV cache, which this model lacks.")
    if isinstance(settings.sampler, VllmSettings) and not (requirements.sampling or settings.eval.metrics):
        raise UserError(
            f"stage={settings.stage.name} samples nothing, and there are no eval.metrics. Remove sampler=vllm."
        )
    if meta_model.is_vlm and meta_model.is_reward_model:
        raise UserError(f"stage={settings.stage.name} trains a classifier, and a VLM has none. Use stage=dpo.")
    if requirements.tbptt:
        check_can_be_chunked(requirements, meta_model, has_router_loss=bool(settings.model.router_loss))
    if settings.model.router_loss and not meta_model.router_score_function:
        raise UserError(
            f"model.router_loss: a {meta_model.config.model_type} model has no routers that score their experts by a "
            "softmax or a sigmoid of the hidden states alone. Remove it."
        )
    if settings.engine.cp_size > 1:
        _check_context_parallel(settings, meta_model)
    if settings.model.new_tokens and not meta_model.new_token_ids:
        log.info("The tokenizer has all of model.new_tokens already.")


def _check_context_parallel(settings: Settings, meta_model: Policy) -> None:
    size = settings.engine.cp_size
    requirements = settings.stage.requirements()
    if requirements.head == "embedding" or requirements.tbptt:
        what = "runs its rows in chunks already" if requirements.tbptt else "pools each text on one rank"
        raise UserError(f"engine.context_parallel: stage={settings.stage.name} {what}. Remove it.")
    check_can_split_rows(
        settings, unsupported_reason(meta_model, 0) if settings.model.fast_path else "model.fast_path is false"
    )
    for layer in get_layer_configs(meta_model.config):
        if (heads := getattr(layer, "num_attention_heads", 1)) % size:
            sizes = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
            raise UserError(
                f"engine.context_parallel={size} must divide the model's {heads} heads. Use one of {sizes}."
            )


def check_can_split_rows(settings: Settings, padding_reason: str | None) -> None:
    """Rejects context parallelism for a model that takes the padded path, for this reason."""
    if settings.engine.cp_size > 1 and padding_reason:
        raise UserError(
            f"engine.context_parallel splits packed rows, and this model runs padded: {padding_reason}. Remove it."
        )


def warn_about_ineffective_settings(settings: Settings, dataset: Dataset, total_steps: int) -> None:
    """Warns about the settings that have no effect on this data."""
    if settings.model.connector and not dataset.image_count("train"):
        log.warning("No training row has an image, so the projector learns nothing.")
    if settings.train.eval_every and not dataset.size("eval"):
        log.warning("train.eval_every is set, but there are no validation rows. Set data.eval_fraction.")
    if settings.schedule.warmup_steps(total_steps) >= total_steps > 0:
        log.warning(
            "schedule.warmup lasts the run's %d steps, so the learning rate never reaches optimizer.lr.", total_steps
        )
