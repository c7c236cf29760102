"""A run's dataset: the tokenized examples of every source, divided into splits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TypedDict

import numpy as np

from harness.core.types import Example
from harness.data.report import SourceReport
from harness.data.settings import DEFAULT_SOURCE
from harness.data.sources.split_sources import ROLES, SplitSource
from harness.data.splits.overlap import Overlap
from harness.data.token_cache import TokenTable
from harness.storage.cache import hash_json, hash_to_int
from harness.storage.images import ImageRef


@dataclass(frozen=True)
class DatasetSlice:
    """The rows of one source's token table that belong to one split."""

    origin: SplitSource
    table: TokenTable
    rows: np.ndarray
    """The indices of the rows in the table."""
    dropped: int = 0
    """For a held-out split, how many more rows it would have if none had been dropped."""

    @property
    def weight(self) -> float:
        return getattr(self.origin.source_settings, "weight", 1.0)

    def __iter__(self) -> Iterator[Example]:
        return map(self.get_example, self.rows)

    def get_example(self, row: int) -> Example:
        """Returns the example in a row of the table, with its id and its source."""
        return replace(self.table[row], id=self.get_id(row), source=self.origin.source)

    def get_id(self, row: int) -> str:
        """Returns the row's number in its source, behind the source's name if it has one."""
        number = self.table.get_id(row)
        return number if self.origin.source == DEFAULT_SOURCE else f"{self.origin.source}:{number}"


class DatasetDescription(TypedDict):
    """The `data` section of `run.json`."""

    fingerprint: str
    """A hash of the tokens of all splits."""
    splits: dict[str, str]
    """A hash of the tokens of each split."""
    rows: dict[str, int]
    sources: list[dict[str, object]]
    overlap: list[dict[str, object]]
    held_out: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Dataset:
    """All the data of a run. A split's `role` is `train`, `eval` or `test`."""

    parts: dict[str, list[DatasetSlice]]
    """The slices of each role, one for each source."""
    tables: list[tuple[SplitSource, TokenTable]]
    """The whole table of each source, before splitting and packing."""
    prompts: dict[str, list[DatasetSlice]] = field(default_factory=dict)
    """The held-out rows again, rendered as prompts for generation, if generative metrics need them."""
    overlaps: list[Overlap] = field(default_factory=list)
    held_out: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each held-out split, how many of its rows were kept, cut and dropped."""

    def size(self, role: str) -> int:
        return sum(len(part.rows) for part in self.parts[role])

    def examples(self, role: str) -> Iterator[Example]:
        return (example for part in self.parts[role] for example in part)

    def image_count(self, role: str) -> int:
        return sum(int(part.table.image_counts()[part.rows].sum()) for part in self.parts[role])

    def get_image(self, image_id: int) -> ImageRef:
        """Returns the image whose tokens have this id."""
        tables = [
            *(table for _, table in self.tables),
            *(part.table for parts in self.prompts.values() for part in parts),
        ]
        return next(filter(None, (table.get_image(image_id) for table in tables)))

    def longest_prompt(self) -> int:
        parts = (part for parts in self.prompts.values() for part in parts)
        return max((int(part.table.lengths[part.rows].max(initial=0)) for part in parts), default=0)

    def longest_row(self) -> int:
        used = (part for parts in self.parts.values() for part in parts)
        return max(
            (int(part.table.lengths[part.rows].max(initial=part.table.longest_possible)) for part in used), default=0
        )

    def count_epoch_tokens(self) -> tuple[int, int]:
        """Returns the number of tokens and of supervised tokens in an epoch. A pair's prompt counts twice."""
        parts = self.parts["train"]
        weights = np.array([part.weight for part in parts])
        tokens, supervised = weights @ [part.table.count_tokens(part.rows) for part in parts]
        return round(tokens), round(supervised)

    def count_epoch_image_tokens(self) -> int:
        return round(sum(part.weight * part.table.count_image_tokens(part.rows) for part in self.parts["train"]))

    def get_added_token_ids(self) -> tuple[frozenset[int], frozenset[int]]:
        """Returns the tokenizer's added tokens that are inputs in the training data, and those that are supervised."""
        reports = [table.report for origin, table in self.tables if origin.role == "train"]
        read = frozenset(index for report in reports for index in report.get("added_ids_read", ()))
        predicted = frozenset(index for report in reports for index in report.get("added_ids_predicted", ()))
        return read, predicted

    def describe(self) -> DatasetDescription:
        hashes = [
            (role, part.table.report["tokens_sha256"], hash_to_int(part.rows.tobytes()))
            for role in ROLES
            for part in self.parts[role]
        ]
        return {
            "fingerprint": hash_json(hashes),
            "splits": {
                role: hash_json([each for each in hashes if each[0] == role])[:16] for role in ROLES if self.size(role)
            },
            "rows": {role: self.size(role) for role in ROLES},
            "sources": [_describe_source(origin, table.report) for origin, table in self.tables],
            "overlap": [asdict(overlap) for overlap in self.overlaps],
            "held_out": self.held_out,
        }


def _describe_source(origin: SplitSource, report: SourceReport) -> dict[str, object]:
    return {
        "name": origin.source,
        "role": origin.role,
        "path": origin.resolved.name,
        "revision": origin.resolved.revision,
        "sha256": report["sha256"],
        "tokens_sha256": report["tokens_sha256"],
        "read": report["read"],
        "kept": report["kept"],
        "cut": report["cut"],
        "dropped": report["dropped"],
    }
