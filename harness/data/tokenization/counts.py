"""What is counted while a source is tokenized. The counts of consecutive chunks of rows add up to the source's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.data.messages.keys import IgnoredKeys

MAX_COLUMNS_SHOWN = 12


@dataclass
class RowCounts:
    """What is counted for the rows of any kind of source."""

    read: int = 0
    kept: int = 0
    cut: int = 0
    first_error: str | None = None
    errors: Counter[str] = field(default_factory=Counter)
    """The number of invalid rows for each kind of error, in the order in which the kinds were met."""
    unread_columns: dict[str, None] = field(default_factory=dict)
    mapped_columns: set[str] = field(default_factory=set)
    """The names under `data.columns` whose column some row has."""
    ignored: IgnoredKeys = field(default_factory=IgnoredKeys)

    def note_unread(self, columns: Iterable[str]) -> None:
        if len(self.unread_columns) < MAX_COLUMNS_SHOWN:
            self.unread_columns |= dict.fromkeys(columns)

    def add(self, later: "RowCounts") -> None:
        self.read += later.read
        self.kept += later.kept
        self.cut += later.cut
        self.first_error = self.first_error or later.first_error
        self.errors.update(later.errors)
        self.note_unread(later.unread_columns)
        self.mapped_columns |= later.mapped_columns
        self.ignored.update(later.ignored)


@dataclass
class RecordCounts:
    """What is counted for conversations and documents."""

    dropped: Counter[str] = field(default_factory=Counter)
    notes: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)
    labels: set[bool] = field(default_factory=set)
    lengths: Counter[int] = field(default_factory=Counter)
    """The number of examples of each length."""
    conversations: int = 0
    rows_with_markers: int = 0
    added_ids_read: set[int] = field(default_factory=set)
    added_ids_predicted: set[int] = field(default_factory=set)
    without_system_prompt: Counter[str] = field(default_factory=Counter)
    """The number of rows that do not take `data.system_prompt`, for each reason."""

    def add(self, later: "RecordCounts") -> None:
        self.dropped.update(later.dropped)
        self.notes |= later.notes
        self.warnings |= later.warnings
        self.labels |= later.labels
        self.lengths.update(later.lengths)
        self.conversations += later.conversations
        self.rows_with_markers += later.rows_with_markers
        self.added_ids_read |= later.added_ids_read
        self.added_ids_predicted |= later.added_ids_predicted
        self.without_system_prompt.update(later.without_system_prompt)
