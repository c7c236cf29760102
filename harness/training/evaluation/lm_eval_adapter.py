"""`eval.lm_eval`: running lm-evaluation-harness on the policy, through the executor and so under any engine.

Every rank runs the same tasks, and so makes the same calls.
"""

import contextlib
import io
import json
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from harness.core.errors import UserError
from harness.core.sampler import SampleRequest, SamplingParams, Seed
from harness.core.types import Example, Tokens, Wants
from harness.data.chat.renderer import get_completion_ending
from harness.data.sampling.batching import batched
from harness.execution.executor import Executor
from harness.execution.generation.local_sampler import LocalSampler
from harness.models.heads.lm_head import is_argmax
from harness.settings.evaluation import EvalSettings
from harness.storage.example_files import ExampleFiles
from harness.tracking.metric_names import LM_EVAL_PREFIX
from harness.training.evaluation.lm_eval_examples import write_examples
from harness.training.evaluation.lm_eval_tasks import LM_EVAL_DEFAULT_LENGTH, load_tasks
from harness.training.signals import SignalHandler

log = logging.getLogger(__name__)

ExecutorFactory = Callable[[int], Executor]
"""Returns an executor for sequences of up to the given number of tokens."""
TokenizedRequest = tuple[object, list[int], list[int]]
"""A cache key, a context and its continuation."""
ROWS_BETWEEN_SIGNAL_CHECKS = 256


def run_lm_eval(
    settings: EvalSettings,
    executor: Executor,
    build_executor: ExecutorFactory,
    signals: SignalHandler,
    files: ExampleFiles,
    step: int,
) -> dict[str, float]:
    """Runs the tasks of `eval.lm_eval`, writes each example's results, and returns the tasks' metrics."""
    log.info("Running %s.", ", ".join(settings.lm_eval))
    with contextlib.redirect_stderr(io.StringIO()):  # progress bars
        outcome = simple_evaluate(
            LmEvalAdapter(settings, executor, build_executor, signals),
            tasks=list(settings.lm_eval),
            task_manager=load_tasks(settings),
            num_fewshot=settings.lm_eval_shots,
            limit=settings.max_examples,
            apply_chat_template=settings.lm_eval_chat,
            bootstrap_iters=0,  # it would fork a pool, and a report computes its own intervals
            log_samples=True,
        )
    executor.ranks.run_on_main(
        lambda: write_examples(outcome["samples"], outcome.get("group_subtasks", {}), files, step)
    )
    return executor.ranks.run_on_main(lambda: _flatten_results(outcome["results"]))


def _flatten_results(results: dict[str, dict[str, object]]) -> dict[str, float]:
    """Turns each task's keys, which have the form `metric,filter`, into metric names."""
    metrics = {}
    for task, values in results.items():
        for key, value in values.items():
            name, _, filter_name = key.partition(",")
            if filter_name and isinstance(value, float | int) and math.isfinite(value):
                prefix = task if filter_name == "none" else f"{task}/{filter_name}"
                metrics[f"{LM_EVAL_PREFIX}{prefix}/{name}"] = float(value)
    return metrics


class LmEvalAdapter(TemplateLM):
    """The policy as a model of lm-evaluation-harness. It tokenizes and truncates as that library's `HFLM` does."""

    def __init__(
        self, settings: EvalSettings, executor: Executor, build_executor: ExecutorFactory, signals: SignalHandler
    ) -> None:
        super().__init__()
        engine = self._engine = executor.engine
        self._build_executor = build_executor
        self._signals = signals
        self._sampler = LocalSampler(engine, executor.collator, settings.generation_batch)
        self.tokenizer = engine.policy.tokenizer
        self.max_length = engine.policy.max_positions or LM_EVAL_DEFAULT_LENGTH

    @property
    def eot_token_id(self) -> int:
        return cast(int, self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return "policy"  # this is only the key of a request cache, which is turned off

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(str(self.tokenizer.decode(self.prefix_token_id)))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return str(text)

    def _loglikelihood_tokens(self, requests: Sequence[TokenizedRequest], **_: object) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would produce it."""
        examples = [self._to_example(context, continuation) for _, context, continuation in requests]
        executor = self._build_executor(max(len(example.sequences[0].ids) for example in examples))
        results: list[tuple[float, bool]] = []
        for batch in batched(examples, ROWS_BETWEEN_SIGNAL_CHECKS):
            self._signals.check()
            outputs = executor.outputs(batch, Wants(token_metrics=[is_argmax]))
            matches = outputs["is_argmax"].cpu().split(outputs["target_counts"].tolist())
            results += zip(outputs["log_probs"].tolist(), (bool(match.all()) for match in matches), strict=True)
        return results

    def _to_example(self, context: list[int], continuation: list[int]) -> Example:
        # lm-eval allows one more token, since the last is only predicted. We run that too, so it needs a position.
        longest = int(min(self.max_length + 1, self._engine.policy.hard_length_limit()))
        ids = np.array([*context, *continuation][-longest:], dtype=np.int32)
        if not 0 < len(continuation) < len(ids):
            raise UserError(f"eval.lm_eval: an answer has {len(continuation):,} tokens, which this model cannot score.")
        return Example((Tokens(ids, np.arange(len(ids)) >= len(ids) - len(continuation)),))

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        """Returns the log-probability of each whole text, summed over windows that fit the model."""
        width = int(min(self.max_length, self._engine.policy.hard_length_limit() - 1))
        request_indices = []
        windows: list[TokenizedRequest] = []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, width, context_len=1):
                context, continuation = make_disjoint_window(window)
                request_indices.append(index)
                windows.append((None, context, continuation))
        log_probs = [log_prob for log_prob, _ in self._loglikelihood_tokens(windows)]
        return list(map(float, np.bincount(request_indices, log_probs, minlength=len(requests))))

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        """Returns a completion of each context, up to the first of its stop strings."""
        by_options: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            by_options.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(index)
        random = np.random.default_rng(0)
        texts: dict[int, str] = {}
        for options, indices in by_options.items():
            for batch in batched(indices, self._sampler.batch_size * self._engine.ranks.dp.size):
                self._signals.check()
                contexts = [requests[index].args[0] for index in batch]
                completions = self._generate(contexts, normalize_gen_kwargs(json.loads(options)), random)
                texts.update(zip(batch, completions, strict=True))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: list[str], options: dict[str, Any], random: np.random.Generator) -> list[str]:
        max_new_tokens = options["max_gen_toks"]
        params = self._to_params(options)
        requests = []
        for context in contexts:
            ids = np.array(self.tok_encode(context)[max_new_tokens - self.max_length :], np.int32)
            requests.append(SampleRequest(ids, max_new_tokens, params, Seed.reserve(random, max_new_tokens)))
        samples = [sample for (sample,) in self._sampler.sample(requests)]
        texts = [self.tokenizer.decode(sample.ids.tolist(), skip_special_tokens=True) for sample in samples]
        return [postprocess_generated_text(text, list(params.stop_strings), None) for text in texts]

    def _to_params(self, options: dict[str, Any]) -> SamplingParams:
        """Translates a task's `generation_kwargs`."""
        ending = get_completion_ending(self.tokenizer, self._engine.policy.lm.generation_config.eos_token_id)
        stop_strings = tuple(text for text in options["until"] if text)
        greedy = SamplingParams(top_k=1, stop_token_ids=tuple(ending.tokens), stop_strings=stop_strings)
        temperature = options.get("temperature", 1)
        if not options["do_sample"] or not temperature:
            return greedy
        return greedy._replace(temperature=temperature, top_k=options.get("top_k", 0), top_p=options.get("top_p", 1))
