"""Stores lm-eval's result for each example, so that a report's intervals cover the examples of a task too."""

import math
import numbers
from collections.abc import Mapping, Sequence

from harness.storage.example_files import ExampleDescription, ExampleFiles, ExampleResults
from harness.storage.run_folder import JsonObject
from harness.tracking.metric_names import LM_EVAL_SPLIT

SHOWN_CHARACTERS = 800


def write_examples(
    samples: Mapping[str, Sequence[JsonObject]], subtasks: Mapping[str, Sequence[str]], files: ExampleFiles, step: int
) -> None:
    """`samples` are lm-eval's, by task. An example's source is its task, and its groups count as sources too."""
    descriptions: list[ExampleDescription] = []
    results: ExampleResults = {}
    for task, own_samples in samples.items():
        for sample in own_samples:
            suffix = "" if sample["filter"] == "none" else f"/{sample['filter']}"
            example_id = f"{task}{suffix}/{sample['doc_id']}"
            descriptions.append(
                {
                    "id": example_id,
                    "source": task + suffix,
                    "groups": [group + suffix for group in _list_groups(task, subtasks)],
                    "unit": str(sample["doc_hash"])[:16],
                    "prompt": str(sample["arguments"][0][0])[-SHOWN_CHARACTERS:],
                    "target": str(sample["target"])[:SHOWN_CHARACTERS],
                    "columns": {},
                }
            )
            # A metric of the whole corpus, such as BLEU, has no number for an example.
            values = {name: sample[name] for name in sample["metrics"] if isinstance(sample[name], numbers.Real)}
            results[example_id] = {name: (float(value), 1) for name, value in values.items() if math.isfinite(value)}
    files.write_descriptions(LM_EVAL_SPLIT, descriptions)
    files.write_results(LM_EVAL_SPLIT, step, results)


def _list_groups(task: str, subtasks: Mapping[str, Sequence[str]]) -> list[str]:
    parents = [group for group, members in subtasks.items() if task in members and group != task]
    return [*parents, *(outer for group in parents for outer in _list_groups(group, subtasks))]
