"""The files that keep the result of every validation and test example. docs/reference/run-folder.md describes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from harness.storage.run_folder import JsonObject, RunFolder, read_jsonl, write_jsonl

ExampleResults = dict[str, dict[str, tuple[float, int]]]
"""For each example's id and each metric, the sum of its values and their number, such as its tokens for a loss."""


class ExampleDescription(TypedDict):
    """What stays the same about an example from one evaluation to the next."""

    id: str
    source: str
    groups: NotRequired[list[str]]
    """The groups of lm-eval's tasks that it is in."""
    unit: str
    """A hash that examples share if they share a prompt or a `data.split_by` value."""
    prompt: str
    """The end of its text before the first supervised token."""
    target: str
    """The start of its supervised text."""
    columns: dict[str, object]


def add_result(results: ExampleResults, example_id: str, metric: str, total: float, count: int) -> None:
    """Adds to an example's result. A row of the data may give several examples, and a prompt several completions."""
    own = results.setdefault(example_id, {})
    earlier_total, earlier_count = own.get(metric, (0.0, 0))
    own[metric] = (earlier_total + total, earlier_count + count)


@dataclass(frozen=True)
class ExampleFiles:
    """The per-example files of a run's training, or of one later `harness eval` of it."""

    run: RunFolder
    evaluation: int | None = None
    """The number of the `harness eval`, counted from 1."""

    @property
    def folder(self) -> Path:
        return self.run.examples / f"evaluation-{self.evaluation}" if self.evaluation else self.run.examples

    def predictions_file(self, split: str, step: int) -> Path:
        """Returns the file with the completions that `eval.metrics` scored."""
        if self.evaluation:
            return self.run.predictions / f"{split}-evaluation-{self.evaluation}.jsonl"
        return self.run.predictions_file(split, step)

    def results_file(self, split: str, step: int) -> Path:
        return self.folder / f"{split}-step-{step}.jsonl"

    def write_descriptions(self, split: str, descriptions: Iterable[ExampleDescription]) -> None:
        write_jsonl(self.folder / f"{split}.jsonl", descriptions)

    def read_descriptions(self, split: str) -> dict[str, JsonObject]:
        """Returns each `ExampleDescription` by its id."""
        return {line["id"]: line for line in read_jsonl(self.folder / f"{split}.jsonl")}

    def write_results(self, split: str, step: int, results: ExampleResults) -> None:
        write_jsonl(self.results_file(split, step), ({"id": key, "metrics": own} for key, own in results.items()))

    def read_results(self, split: str, step: int) -> ExampleResults:
        """Returns no result for a run from before these files were written."""
        return {line["id"]: line["metrics"] for line in read_jsonl(self.results_file(split, step))}

    def read_predictions(self, split: str, step: int) -> list[JsonObject]:
        return read_jsonl(self.predictions_file(split, step))
