"""Describes the validation or test examples, for the file that their results refer to."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from transformers import PreTrainedTokenizerBase

from harness.core.types import Tokens
from harness.data.dataset import DatasetSlice
from harness.storage.example_files import ExampleDescription

SHOWN_TOKENS = 200
"""The most tokens of an example's prompt, and of its target, that are kept as text."""


def describe_examples(
    parts: Sequence[DatasetSlice], tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[ExampleDescription]:
    """Yields a description for each id. Where several examples have one, the first gives the text."""
    rows: dict[str, tuple[DatasetSlice, int]] = {}
    for part in parts:
        for row in part.rows:
            rows.setdefault(part.get_id(row), (part, row))
    units = find_units([part.table.get_grouping_keys(row) for part, row in rows.values()])
    for (example_id, (part, row)), unit in zip(rows.items(), units, strict=True):
        prompt, target = _decode(part.table[row].sequences[0], tokenizer)
        yield {
            "id": example_id,
            "source": part.origin.source,
            "unit": f"{unit:016x}",
            "prompt": prompt,
            "target": target,
            "columns": part.table.get_columns(row),
        }


def find_units(keys: Sequence[tuple[int, int]]) -> list[int]:
    """Joins the examples that share a split key or a prompt key, and names each such unit by its lowest split key."""
    if not keys:
        return []
    split_keys, prompt_keys = np.array(keys, dtype=np.uint64).T
    splits, split_nodes = np.unique(split_keys, return_inverse=True)
    prompt_nodes = len(splits) + np.unique(prompt_keys, return_inverse=True)[1]
    size = int(prompt_nodes.max()) + 1
    graph = coo_array((np.ones(len(keys)), (split_nodes, prompt_nodes)), shape=(size, size))
    components = connected_components(graph, directed=False)[1][: len(splits)]
    lowest = splits[np.unique(components, return_index=True)[1]]
    return [int(key) for key in lowest[np.unique(components, return_inverse=True)[1][split_nodes]]]


def _decode(sequence: Tokens, tokenizer: PreTrainedTokenizerBase | None) -> tuple[str, str]:
    if tokenizer is None:  # an embedding model without a transformer
        return "", ""
    start = int(sequence.supervised.argmax()) if sequence.supervised.any() else len(sequence.ids)
    prompt = sequence.ids[:start][-SHOWN_TOKENS:]
    target = sequence.ids[start:][:SHOWN_TOKENS]
    return tuple(tokenizer.decode(ids[ids >= 0].tolist(), skip_special_tokens=True) for ids in (prompt, target))
