"""Tokenizes the files of a source into the token cache, or loads them from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from harness.core.errors import UserError
from harness.core.requirements import RowView
from harness.data.chat.renderer import Renderer
from harness.data.images.validation import ImageValidator, are_unchanged
from harness.data.io.readers import get_file_format, read_rows
from harness.data.rows import BadRowError
from harness.data.schemas.columns import to_columns
from harness.data.settings import PARSING_KEYS, SourceSettings
from harness.data.sources.resolve import ResolvedFiles
from harness.data.sources.split_sources import SplitSource
from harness.data.token_cache import TokenizedRow, TokenTable, write_table
from harness.data.tokenization.chunks import ChunkedJob
from harness.data.tokenization.embedding import EmbeddingRenderer, EmbeddingRowTokenizer, detect_schema
from harness.data.tokenization.example_builder import ExampleBuilder
from harness.data.tokenization.job import RowTokenizer, TokenizationJob
from harness.data.tokenization.record_tokenizer import RecordTokenizer, check_record
from harness.storage.atomic import file_lock
from harness.storage.cache import hash_file, hash_json, is_cached, write_cache_entry

CHECKED_ROWS = 200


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
                    self._write_table(file, origin, limit, file_hashes)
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
        options |= {"continues_documents": self.view.continues_documents, "context": self.view.context_column}
        return hash_json(
            contents, options, limit, self.view.kind, self.view.supervise, self.renderer.fingerprint(), _hash_code()
        )

    def _write_table(self, file: Path, origin: SplitSource, limit: int | None, file_hashes: list[str]) -> None:
        """Works in chunks, unless reading must stop at an exact row, or a row depends on the earlier ones."""

        def write(job: TokenizationJob[RowTokenizer], entries: Iterable[TokenizedRow]) -> None:
            with write_cache_entry(file) as tmp:
                write_table(tmp, entries, lambda: job.report(file_hashes), is_vlm=self._is_vlm)

        renderer = self.renderer
        if isinstance(renderer, EmbeddingRenderer):
            texts = EmbeddingRowTokenizer(renderer, origin.source, origin.source_settings)
            job = TokenizationJob[RowTokenizer](origin.resolved, origin.source_settings, texts, keeps_columns=True)
            write(job, job.tokenize_source(limit))
        elif limit or self._is_vlm:  # images are decoded on threads, and have a cache of their own
            job = self._make_record_job(origin, renderer)
            write(job, job.tokenize_source(limit))
        else:
            chunked = ChunkedJob(partial(self._make_record_job, origin, renderer), file, self.cache)
            try:
                write(chunked.job, chunked.tokenize_source())
            except UserError:  # the remedy changes the file or a setting, and so the name of the table
                chunked.remove_parts()
                raise
            chunked.remove_parts()

    def _make_record_job(self, origin: SplitSource, renderer: Renderer) -> TokenizationJob[RecordTokenizer]:
        settings = origin.source_settings
        validator = ImageValidator(settings.image_folder, self.cache / "images") if self._is_vlm else None
        records = RecordTokenizer(ExampleBuilder(self.view, renderer), settings, validator)
        return TokenizationJob(origin.resolved, settings, records, keeps_columns=self.view.kind != "blocks")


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
