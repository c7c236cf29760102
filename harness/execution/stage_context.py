"""The run's side of `harness.core.stage.StageContext`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from harness.core.errors import UserError, not_one_of
from harness.core.logger import Logger
from harness.core.sampler import Sample, Sampler, SamplingSpec, ServerSampler, generate
from harness.core.types import Example, Outputs, Update, Wants
from harness.data.sampling.batch_sampler import BatchSampler
from harness.data.sources.split_sources import ROLES
from harness.execution.caching.reference import ReferenceLogProbCache
from harness.execution.executor import Executor
from harness.execution.generation.local_sampler import LocalSampler
from harness.execution.metric_accumulator import MetricAccumulator
from harness.tracking.metrics import NoLogger

T = TypeVar("T")


@dataclass
class RunStageContext:
    """Gives a stage the models, the sampler and the logs of its run. `StageContext` describes each member."""

    executor: Executor
    seed: int
    batch_size: int
    total_steps: int
    precomputed: Mapping[str, ReferenceLogProbCache]
    end_tokens: Sequence[int] = ()
    logger: Logger = field(default_factory=NoLogger)
    sampling: SamplingSpec | None = None
    batches: BatchSampler | None = None
    server: ServerSampler | None = None
    """The sampler that takes the place of the local one, for the stage and for the metrics on generated text."""

    def __post_init__(self) -> None:
        self.sampler: Sampler | None = self.get_sampler(self.sampling.batch_size) if self.sampling else None
        self.tokenizer = self.executor.engine.policy.tokenizer
        self.begin("train", 1)

    def begin(self, role: str, step: int) -> MetricAccumulator:
        """Starts a step or an evaluation. All evaluations draw the same random numbers, so only the model differs."""
        self.token_budget = self.executor.token_budget  # which is lower after running out of memory
        self.role = role
        self.step = step
        self.random = self._make_random(role, step if role == "train" else 0)
        self.executor.weights_version += 1  # by a method's hooks, or for an evaluation on averaged or earlier weights
        self._has_shown = False
        return self.new_accumulator()

    def get_sampler(self, batch_size: int) -> Sampler:
        """Returns the server, or else a local sampler that takes so many completions at once on each rank."""
        return self.server or LocalSampler(self.executor.engine, self.executor.collator, batch_size)

    def random_at(self, step: int) -> np.random.Generator:
        return self._make_random("train", step)

    def _make_random(self, role: str, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, ROLES.index(role), step, 1])

    def examples_at(self, step: int) -> list[Example]:
        assert self.batches
        return self.batches.at(step)

    def draw_examples(self, count: int) -> list[Example]:
        assert self.batches
        return self.batches.draw(self.step, count, self.random)

    def new_accumulator(self) -> MetricAccumulator:
        """Returns a new accumulator, which receives all that the stage scores and reports from now on."""
        self._accumulator = MetricAccumulator()
        return self._accumulator

    def reference_log_probs(self, examples: Sequence[Example], model: str = "reference") -> Tensor:
        if model not in self.precomputed:
            raise UserError(not_one_of("The stage's precomputed auxiliary models", model, self.precomputed))
        return self.precomputed[model].reference_log_probs(examples)

    def outputs(self, examples: Sequence[Example], wants: Wants, model: str = "policy") -> Outputs:
        runner = self.executor if model == "policy" else self.executor.get_aux_model(model)
        return runner.outputs(examples, wants)

    def score(self, update: Update) -> None:
        self.executor.evaluate(update, self._accumulator)

    def generate(self, prompts: Sequence[np.ndarray]) -> list[list[Sample]]:
        if self.sampler is None or self.sampling is None:
            raise UserError(
                "The stage samples, but its settings do not ask for that. "
                "Return StageRequirements(sampling=SamplingSpec(max_new_tokens)) from its `requirements`."
            )
        return generate(self.sampler, self.sampling, prompts, self.end_tokens, self.random)

    def once(self, work: Callable[[], T]) -> T:
        return self.executor.ranks.run_on_main(work)

    def report(self, values: Mapping[str, ArrayLike | Tensor]) -> None:
        ranks = self.executor.ranks
        if ranks.dp.rank == 0:
            tensors = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in values.items()}
            self._accumulator.add({name: tensor.to(ranks.device) for name, tensor in tensors.items()})

    def record(self, examples: Sequence[Example], values: Mapping[str, ArrayLike]) -> None:
        if self.role == "train" or self.executor.ranks.dp.rank:
            return
        for name, array in values.items():
            tensor = torch.as_tensor(array, dtype=torch.float64)
            for example, value, is_missing in zip(
                examples, tensor.to(self.executor.ranks.device), tensor.isnan(), strict=True
            ):
                if example.id and not is_missing:
                    self._accumulator.add_example(example.id, {name: value})

    def show(self, samples: Sequence[Mapping[str, object]]) -> None:
        if samples and not self._has_shown:
            self.logger.log_samples(self.step, self.role, samples)
            self._has_shown = True
