"""The contract of a stage, which decides the loss, and what the run offers to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from harness.core.sampler import Sample, Sampler
from harness.core.settings.stage import StageSettings
from harness.core.types import Example, Outputs, Stateful, Update, Wants

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


class StageContext(Protocol):
    """What a stage may ask of the run. Every rank sees the whole batch, makes the same calls, and gets the same."""

    tokenizer: PreTrainedTokenizerBase
    """The policy's tokenizer."""
    end_tokens: Sequence[int]
    """The ids of the stop tokens, for a stage that samples."""
    sampler: Sampler | None
    """The sampler, for a stage whose requirements ask for sampling. `generate` is the simple way to use it."""
    batch_size: int
    token_budget: int
    """The most tokens in a micro-batch."""
    step: int
    """The current step. Training steps count from 1."""
    total_steps: int
    """The number of steps in the run."""
    role: str
    """The split that is being processed: `train`, `eval` or `test`."""
    random: np.random.Generator
    """A random generator that is the same on all ranks, and is seeded anew for each step."""

    def random_at(self, step: int) -> np.random.Generator:
        """Returns a generator as `random` is at the start of that training step."""

    def examples_at(self, step: int) -> list[Example]:
        """Returns the batch of a training step."""

    def draw_examples(self, count: int) -> list[Example]:
        """Returns further training examples, which are drawn by `random`. The later steps' batches stay the same."""

    def reference_log_probs(self, examples: Sequence[Example], model: str = "reference") -> Tensor:
        """Returns a precomputed auxiliary model's summed log-probability of each completion of the run's examples."""

    def outputs(self, examples: Sequence[Example], wants: Wants, model: str = "policy") -> Outputs:
        """Returns the outputs of the policy or of an auxiliary model that is not precomputed, without gradients."""

    def score(self, update: Update) -> None:
        """Computes the update's terms without gradients, and adds them to the logged metrics."""

    def generate(self, prompts: Sequence[np.ndarray]) -> list[list[Sample]]:
        """Returns the completions of each prompt, sampled as the stage's requirements say."""

    def once(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0, and returns its result on every rank."""

    def report(self, values: Mapping[str, ArrayLike | Tensor]) -> None:
        """Adds numbers, or arrays of them, to the metrics whose means are logged."""

    def record(self, examples: Sequence[Example], values: Mapping[str, ArrayLike]) -> None:
        """Keeps a value for each example, of metrics that `report` gets. NaN means that a metric does not apply.

        Reports then have intervals over the examples. `score` does this by itself, and in training it does nothing.
        """

    def show(self, samples: Sequence[Mapping[str, object]]) -> None:
        """Logs samples for a person to read. Only the first call in a step or an evaluation counts."""


class Stage(Stateful):
    """A training objective. It decides the loss, and never calls the model itself."""

    def __init__(self, settings: StageSettings, services: StageContext) -> None:
        self.settings = settings
        self.services = services

    def objective(self, batch: Sequence[Example]) -> Update:
        """Returns the loss over a batch. By default, both training and evaluation use it."""
        raise NotImplementedError

    def updates(self, batch: Sequence[Example]) -> Iterator[Update]:
        """Yields the optimizer steps for a training batch. Each is applied before the next is requested."""
        yield self.objective(batch)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> None:
        """Scores all the validation or test examples of one source."""
        for batch in batches:
            self.services.score(self.objective(batch))

    def summarise(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns further metrics that are computed from the means of a step or an evaluation."""
        return {}
