"""One pass over the rows of a source, which tokenizes each and collects the errors."""

import json
import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from harness.core.errors import UserError
from harness.data.chat.template import TemplateDropsContentError
from harness.data.io.readers import read_rows
from harness.data.report import SourceReport
from harness.data.rows import BadRowError, Row, is_blank
from harness.data.schemas.columns import RowColumns, to_columns
from harness.data.settings import SourceSettings
from harness.data.sources.resolve import ResolvedFiles
from harness.data.token_cache import TokenizedRow, compute_key
from harness.data.tokenization.counts import RowCounts

log = logging.getLogger(__name__)

INVALID = "invalid"
PROGRESS_SECONDS = 10


class RowTokenizer(Protocol):
    """Tokenizes the rows of one source, and counts the rows that it drops."""

    dropped: Counter[str]
    warnings: set[str]
    rows_ahead: int
    """How many rows in advance `prefetch` is called."""

    def prefetch(self, columns: RowColumns, file: Path) -> None:
        """Starts any slow work for a row that will be tokenized soon."""

    def tokenize(self, columns: RowColumns, file: Path) -> list[TokenizedRow]:
        """Returns the cache entries for one row. Raises `BadRowError` if the row is invalid."""

    def report(self) -> SourceReport:
        """Returns its part of the source's report: `notes`, `warnings` and any measurements."""


Tokenizer = TypeVar("Tokenizer", bound=RowTokenizer, covariant=True)


class TokenizationJob(Generic[Tokenizer]):
    """Tokenizes the rows of a source, or a chunk of them, and counts what it finds."""

    def __init__(
        self, resolved: ResolvedFiles, settings: SourceSettings, row_tokenizer: Tokenizer, *, keeps_columns: bool
    ) -> None:
        self.resolved = resolved
        self.settings = settings
        self.row_tokenizer = row_tokenizer
        self.keeps_columns = keeps_columns
        self.counts = RowCounts()

    def tokenize_source(self, limit: int | None) -> Iterator[TokenizedRow]:
        """Yields the entries of all rows, or stops reading after `limit` usable ones."""
        yield from self.tokenize_rows(self.read_rows(), limit=limit)
        self.check_outcome()

    def tokenize_rows(self, rows: Iterable[Row], first: int = 1, limit: int | None = None) -> Iterator[TokenizedRow]:
        """Yields the entries of consecutive rows. `first` is the number of the first in the source."""
        counts = self.counts
        for number, row in enumerate(rows, first):
            counts.read += 1
            try:
                yield from self._tokenize_row(row, number)
            except BadRowError as error:
                counts.first_error = counts.first_error or error.at(row.location)
                counts.errors[error.problem[:20]] += 1  # errors that start alike are counted as one kind
            except TemplateDropsContentError as error:
                raise UserError(f"{row.location}: {error}") from None
            if limit and counts.kept >= limit:
                break

    def report(self, file_hashes: list[str]) -> SourceReport:
        report = self.row_tokenizer.report()
        if self.counts.unread_columns:
            report["notes"].append(f"has columns that are not used: {', '.join(self.counts.unread_columns)}")
        report["warnings"] += self.counts.ignored.warnings()
        return report | {
            "read": self.counts.read,
            "kept": self.counts.kept,
            "cut": self.counts.cut,
            "dropped": dict(self.row_tokenizer.dropped + Counter({INVALID: self.counts.errors.total()})),
            "sha256": file_hashes,
        }

    def read_rows(self) -> Iterator[Row]:
        """Yields the rows of all files, and logs now and then how many have been tokenized."""
        started = logged = time.monotonic()
        for file in self.resolved.files:
            for row in self._prefetch(read_rows(file, self.settings, self.row_tokenizer.warnings.add)):
                yield row
                if time.monotonic() > logged + PROGRESS_SECONDS:
                    logged = time.monotonic()
                    progress = f"{self.counts.read:,} rows in {logged - started:.0f} s"
                    log.info("Tokenizing %s: %s so far.", self.resolved.name, progress)

    def _prefetch(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Yields the rows, and tells the row tokenizer of each one `rows_ahead` rows early."""
        waiting: deque[Row] = deque()
        for row in rows:
            if self.row_tokenizer.rows_ahead:
                with suppress(BadRowError):  # it is reported when the row's turn comes
                    self.row_tokenizer.prefetch(to_columns(row, self.settings), row.location.file)
            waiting.append(row)
            if len(waiting) > self.row_tokenizer.rows_ahead:
                yield waiting.popleft()
        yield from waiting

    def _tokenize_row(self, row: Row, number: int) -> list[TokenizedRow]:
        columns = to_columns(row, self.settings)
        group = self._get_split_group(columns)
        entries = self.row_tokenizer.tokenize(columns, row.location.file)
        self.counts.mapped_columns.update(columns.mapped)
        self.counts.ignored.update(columns.ignored)
        self.counts.note_unread(columns.unread())
        kept = [entry for entry in entries if entry.example]
        self.counts.kept += len(kept)
        self.counts.cut += sum(entry.was_cut for entry in kept)
        other_columns = json.dumps(columns.get_other_columns(), default=str) if self.keeps_columns else ""
        entries = [replace(entry, row_number=number, columns=other_columns) for entry in entries]
        return entries if group is None else [replace(entry, split_key=compute_key(group)) for entry in entries]

    def _get_split_group(self, columns: RowColumns) -> str | None:
        if self.settings.split_by is None:
            return None
        value = columns.get_required(self.settings.split_by, "data.split_by")
        if is_blank(value):
            raise BadRowError(self.settings.split_by, "is empty, but data.split_by names it. Fill it in")
        return str(value).strip()

    def check_outcome(self) -> None:
        """Raises `UserError` for invalid rows, an empty source, or a mapped column that no row has."""
        invalid = self.counts.errors.total()
        if invalid and (self.settings.on_invalid == "error" or invalid == self.counts.read):
            similar = next(iter(self.counts.errors.values())) - 1
            others = f"{similar:,} more like it; " if similar else ""
            summary = f"{others}{invalid:,} of {self.counts.read:,} rows are bad."
            fix = " data.on_invalid=skip drops and counts them." if invalid < self.counts.read else ""
            raise UserError(f"{self.counts.first_error}\n{summary}{fix}")
        if not self.counts.read:
            raise UserError(f"{self.resolved.name} has no rows. Add some, or name another file.")
        if missing := {name for name, column in self.settings.columns.items() if column} - self.counts.mapped_columns:
            name = min(missing)
            column = self.settings.columns[name]
            others = ", ".join(self.counts.unread_columns) or "none"
            raise UserError(f"data.columns.{name}: no row of {self.resolved.name} has '{column}'. Unused: {others}.")
