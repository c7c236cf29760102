"""Tokenizes the files of a source into the token cache, or loads them from it."""

import json
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

from harness.core.errors import UserError
from harness.core.requirements import RowView
from harness.data.chat.renderer import Renderer
from harness.data.chat.template import TemplateDropsContentError
from harness.data.images.validation import ImageValidator, are_unchanged
from harness.data.io.readers import get_file_format, read_rows
from harness.data.messages.keys import IgnoredKeys
from harness.data.report import SourceReport
from harness.data.rows import BadRowError, Row, is_blank
from harness.data.schemas.columns import RowColumns, to_columns
from harness.data.settings import PARSING_KEYS, SourceSettings
from harness.data.sources.resolve import ResolvedFiles
from harness.data.sources.split_sources import SplitSource
from harness.data.token_cache import TokenizedRow, TokenTable, compute_key, write_table
from harness.data.tokenization.embedding import EmbeddingRenderer, EmbeddingRowTokenizer, detect_schema
from harness.data.tokenization.example_builder import ExampleBuilder
from harness.data.tokenization.record_tokenizer import RecordTokenizer, check_record
from harness.storage.atomic import file_lock
from harness.storage.cache import hash_file, hash_json, is_cached, write_cache_entry

log = logging.getLogger(__name__)

INVALID = "invalid"
PROGRESS_SECONDS = 15
CHECKED_ROWS = 200
MAX_COLUMNS_SHOWN = 12


@dataclass(frozen=True)
class DatasetTokenizer:
    """Produces the token table of a source, for one stage's view of the data and one model's renderer."""

    view: RowView
    renderer: Renderer | EmbeddingRenderer
    cache: Path

    def load_table(self, origin: SplitSource, limit: int | None) -> TokenTable:
        """Returns the source's table, tokenizing it on a cache miss. `limit` stops reading after N usable rows."""
        file_hashes = [_hash_file(file) for file in origin.resolved.files]
        file = self.cache / "tokens" / f"{self._compute_cache_key(origin, file_hashes, limit)}.arrow"
        if not _is_current(file, self.cache):
            with file_lock(file.with_suffix(".lock"), wait=True):  # so that the runs of a sweep tokenize only once
                if not _is_current(file, self.cache):
                    job = _TokenizationJob(
                        origin.resolved,
                        origin.source_settings,
                        self._make_row_tokenizer(origin),
                        limit,
                        keeps_columns=self.view.kind != "blocks",
                    )
                    with write_cache_entry(file) as tmp:
                        write_table(tmp, job.entries(), lambda: job.report(file_hashes), is_vlm=self._is_vlm)
        return TokenTable(file)

    @property
    def _is_vlm(self) -> bool:
        return isinstance(self.renderer, Renderer) and self.renderer.images is not None

    def _compute_cache_key(self, origin: SplitSource, file_hashes: list[str], limit: int | None) -> str:
        settings = origin.source_settings
        files = origin.resolved.files
        contents = list(zip(map(get_file_format, files), file_hashes, strict=True))
        options = settings.model_dump(include=PARSING_KEYS)
        if isinstance(self.renderer, EmbeddingRenderer):
            options["source"] = origin.source
        if self._is_vlm:
            options["image_folders"] = [settings.image_folder or file.parent.absolute() for file in files]
        return hash_json(
            contents, options, limit, self.view.kind, self.view.supervise, self.renderer.fingerprint(), _hash_code()
        )

    def _make_row_tokenizer(self, origin: SplitSource) -> "RowTokenizer":
        settings = origin.source_settings
        if isinstance(self.renderer, EmbeddingRenderer):
            return EmbeddingRowTokenizer(self.renderer, origin.source, settings)
        validator = ImageValidator(settings.image_folder, self.cache / "images") if self._is_vlm else None
        return RecordTokenizer(ExampleBuilder(self.view, self.renderer), settings, validator)


def _is_current(file: Path, cache: Path) -> bool:
    """Returns whether the cache file exists, and none of the images that it refers to has changed."""
    return is_cached(file, cache) and are_unchanged(TokenTable(file).stamps())


def check_first_rows(resolved: ResolvedFiles, settings: SourceSettings, view: RowView, *, is_vlm: bool) -> None:
    """Checks the first rows without a tokenizer, so that wrong columns are reported before a job is queued."""
    if resolved.ready:
        return
    count = min(CHECKED_ROWS, settings.max_examples or CHECKED_ROWS)
    rows = list(islice(read_rows(resolved.files[0], settings, warn=lambda warning: None), count))
    errors = []
    for row in rows:
        try:
            columns = to_columns(row, settings)
            if view.kind == "texts":
                detect_schema(columns, settings)
            else:
                check_record(columns, row.location.file, settings, view, is_vlm=is_vlm)
        except BadRowError as error:
            errors.append(error.at(row.location))
    if errors and (settings.on_invalid == "error" or len(errors) == len(rows)):
        raise UserError(errors[0])


def _hash_file(file: Path) -> str:
    try:
        return hash_file(file)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None


def _hash_code() -> str:
    """Returns a hash of `harness.data`, so that any change to it invalidates the cache without a version number."""
    return hash_json([hash_file(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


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


class _TokenizationJob:
    """One pass over the files of a source, which tokenizes each row and collects the errors."""

    def __init__(
        self,
        resolved: ResolvedFiles,
        settings: SourceSettings,
        row_tokenizer: RowTokenizer,
        limit: int | None,
        *,
        keeps_columns: bool,
    ) -> None:
        self.resolved = resolved
        self.settings = settings
        self.row_tokenizer = row_tokenizer
        self.limit = limit
        self.keeps_columns = keeps_columns
        self.counts: Counter[str] = Counter(read=0, kept=0, cut=0)
        self.first_error: str | None = None
        self.errors: Counter[str] = Counter()
        self.unread: dict[str, None] = {}
        self.ignored = IgnoredKeys()
        self.missing_columns = {name for name, column in settings.columns.items() if column}

    def entries(self) -> Iterator[TokenizedRow]:
        for row in self._read_rows():
            try:
                yield from self._tokenize_row(row)
            except BadRowError as error:
                self.first_error = self.first_error or error.at(row.location)
                self.errors[error.problem[:20]] += 1  # errors that start alike are counted as one kind
            except TemplateDropsContentError as error:
                raise UserError(f"{row.location}: {error}") from None
            if self.limit and self.counts["kept"] >= self.limit:
                break
        self._check_outcome()

    def report(self, file_hashes: list[str]) -> SourceReport:
        report = self.row_tokenizer.report()
        if self.unread:
            report["notes"].append(f"has columns that are not used: {', '.join(self.unread)}")
        report["warnings"] += self.ignored.warnings()
        return report | {
            "read": self.counts["read"],
            "kept": self.counts["kept"],
            "cut": self.counts["cut"],
            "dropped": dict(self.row_tokenizer.dropped + Counter({INVALID: self.errors.total()})),
            "sha256": file_hashes,
        }

    def _read_rows(self) -> Iterator[Row]:
        next_log_time = time.monotonic() + PROGRESS_SECONDS
        for file in self.resolved.files:
            for row in self._prefetch(read_rows(file, self.settings, self.row_tokenizer.warnings.add)):
                self.counts["read"] += 1
                yield row
                if time.monotonic() > next_log_time:
                    log.info("Tokenizing %s: %s rows so far.", self.resolved.name, f"{self.counts['read']:,}")
                    next_log_time = time.monotonic() + PROGRESS_SECONDS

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

    def _tokenize_row(self, row: Row) -> list[TokenizedRow]:
        columns = to_columns(row, self.settings)
        group = self._get_split_group(columns)
        entries = self.row_tokenizer.tokenize(columns, row.location.file)
        self.missing_columns -= columns.mapped.keys()
        self.ignored.update(columns.ignored)
        if len(self.unread) < MAX_COLUMNS_SHOWN:
            self.unread |= dict.fromkeys(columns.unread())
        kept = [entry for entry in entries if entry.example]
        self.counts.update(kept=len(kept), cut=sum(entry.was_cut for entry in kept))
        other_columns = json.dumps(columns.get_other_columns(), default=str) if self.keeps_columns else ""
        entries = [replace(entry, row_number=self.counts["read"], columns=other_columns) for entry in entries]
        return entries if group is None else [replace(entry, split_key=compute_key(group)) for entry in entries]

    def _get_split_group(self, columns: RowColumns) -> str | None:
        if self.settings.split_by is None:
            return None
        value = columns.get_required(self.settings.split_by, "data.split_by")
        if is_blank(value):
            raise BadRowError(self.settings.split_by, "is empty, but data.split_by names it. Fill it in")
        return str(value).strip()

    def _check_outcome(self) -> None:
        """Raises `UserError` for invalid rows, an empty source, or a mapped column that no row has."""
        invalid = self.errors.total()
        if invalid and (self.settings.on_invalid == "error" or invalid == self.counts["read"]):
            similar = next(iter(self.errors.values())) - 1
            others = f"{similar:,} more like it; " if similar else ""
            summary = f"{others}{invalid:,} of {self.counts['read']:,} rows are bad."
            fix = " data.on_invalid=skip drops and counts them." if invalid < self.counts["read"] else ""
            raise UserError(f"{self.first_error}\n{summary}{fix}")
        if not self.counts["read"]:
            raise UserError(f"{self.resolved.name} has no rows. Add some, or name another file.")
        if self.missing_columns:
            name = min(self.missing_columns)
            column = self.settings.columns[name]
            others = ", ".join(self.unread) or "none"
            raise UserError(f"data.columns.{name}: no row of {self.resolved.name} has '{column}'. Unused: {others}.")
