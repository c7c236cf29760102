"""`eval.samples`: the model continues some prompts, for a person to read."""

import logging
import sys

import numpy as np

from harness.core.errors import UserError
from harness.core.sampler import SampleRequest, SamplingParams, Seed
from harness.execution.generation.local_sampler import LocalSampler
from harness.execution.stage_context import RunStageContext
from harness.models.policy import Policy
from harness.settings.evaluation import EvalSettings, SamplesSettings
from harness.tracking.console import CONTROL_CHARACTERS

log = logging.getLogger(__name__)


def check_can_sample(settings: SamplesSettings, meta_model: Policy) -> None:
    """Raises `UserError` if the model cannot continue these prompts."""
    if not meta_model.can_decode():
        raise UserError("eval.samples needs a KV cache, which this model lacks. Remove it.")
    if (settings.context or 0) > meta_model.hard_length_limit():
        raise UserError(
            f"eval.samples.context: the model takes {meta_model.max_positions:,} tokens. Give no more than that."
        )
    tokenizer = meta_model.tokenizer
    for prompt in settings.prompts:
        ids = tokenizer.encode(prompt, add_special_tokens=False)
        if not ids or (tokenizer.unk_token_id in ids and tokenizer.decode(ids) != prompt):
            raise UserError(f"eval.samples.prompts: the tokenizer does not know all of {prompt[:40]!r}. Give another.")


def log_text_samples(settings: EvalSettings, context: RunStageContext) -> None:
    """Continues each prompt, and writes the texts to the console and the loggers."""
    samples = [
        {"prompt": prompt, "reply": _continue_text(prompt, settings, context)} for prompt in settings.samples.prompts
    ]
    context.show(samples)
    for sample in samples:
        log.info("%s", (sample["prompt"] + sample["reply"]).translate(CONTROL_CHARACTERS))


def _continue_text(prompt: str, settings: EvalSettings, context: RunStageContext) -> str:
    """Once the context window is full, it slides on by one token and is read again for each new token."""
    engine = context.executor.engine
    tokenizer = context.tokenizer
    sampler = LocalSampler(engine, context.executor.collator, batch_size=1)
    stop_token_ids = tuple(context.end_tokens)
    params = SamplingParams(settings.samples.temperature, settings.samples.top_k, stop_token_ids=stop_token_ids)
    window = settings.samples.context or engine.policy.max_positions or sys.maxsize
    seed = Seed.reserve(context.random, settings.max_new_tokens)
    prompt_ids = list(tokenizer.encode(prompt))
    new_ids: list[int] = []
    while len(new_ids) < settings.max_new_tokens:
        visible = np.array([*prompt_ids, *new_ids][-window:], dtype=np.int32)
        count = min(settings.max_new_tokens - len(new_ids), window - len(visible) + 1)
        ((sample,),) = sampler.sample([SampleRequest(visible, count, params, seed.advance(len(new_ids)))])
        new_ids += sample.ids.tolist()
        if sample.finish_reason == "stop":
            break
    opening = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
    whole = tokenizer.decode([*prompt_ids, *new_ids], clean_up_tokenization_spaces=False)
    return str(whole[len(opening) :])
