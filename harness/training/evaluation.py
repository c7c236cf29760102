"""Measuring the policy on held-out rows, for each source and overall."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness.config.data import UNNAMED
from harness.contracts import Example, Stage
from harness.data.dataset import Dataset, Part
from harness.data.order import Batches
from harness.errors import DivergedError, UserError
from harness.training.predictions import Predictor
from harness.training.services import RunServices
from harness.training.stopping import Stop
from harness.training.tally import Tally


@dataclass
class Evaluator:
    dataset: Dataset
    batches: Batches
    stage: Stage
    services: RunServices
    stop: Stop
    predictor: Predictor | None = None
    benchmarks: Callable[[], dict[str, float]] = dict
    show_samples: Callable[[], None] = lambda: None

    def measure(self, role: str, step: int) -> dict[str, float]:
        whole = self.services.begin(role, step)
        values: dict[str, float] = {}
        for part in self.dataset.parts[role]:
            tally = self._tally_of(part)
            whole.merge(tally)
            if part.origin.source != UNNAMED:
                values |= {f"{part.origin.source}/{name}": value for name, value in self.means(tally).items()}
        values = checked(role, self.means(whole) | values, step)
        if role == "eval":
            self.show_samples()
        generated = self.predictor.measure(role, step) if self.predictor else {}
        for name in generated.keys() & values.keys():
            raise UserError(f"eval.metrics: the stage logs {name} too. Give your function another name.")
        return values | generated

    def final(self, step: int) -> dict[str, float]:
        """What is measured only once, on the weights that the run keeps."""
        return self.measure("test", step) | self.benchmarks()

    def means(self, tally: Tally) -> dict[str, float]:
        means = tally.means(self.services.executor.ranks)
        return means and means | self.stage.summarise(means)

    def _tally_of(self, part: Part) -> Tally:
        tally = self.services.new_tally()
        self.stage.evaluate(self._batches_of(part))
        return tally

    def _batches_of(self, part: Part) -> Iterator[list[Example]]:
        for batch in self.batches.held_out(part, self.services.batch_size):
            self.stop.check()
            yield batch


def checked(prefix: str, values: dict[str, float], step: int) -> dict[str, float]:
    """Under their full names, if all are finite."""
    for name, value in values.items():
        if not math.isfinite(value):
            raise DivergedError(
                f"The run diverged: {prefix}/{name} is {value} at step {step}. Try a lower optimizer.lr."
            )
    return {f"{prefix}/{name}": value for name, value in values.items()}
