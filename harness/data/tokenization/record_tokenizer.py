"""Tokenizes the rows of a source that holds conversations or documents."""

from dataclasses import replace
from pathlib import Path

from harness.core.requirements import RowView
from harness.data.images.validation import ImageValidator, check_images_exist
from harness.data.messages.values import Turns, to_text
from harness.data.report import SourceReport
from harness.data.rows import TextChunk, is_blank
from harness.data.schemas.columns import RowColumns
from harness.data.schemas.images import ImageSupport, to_record_with_images
from harness.data.schemas.parse import parse_record
from harness.data.schemas.prompt_settings import keeps_own_system
from harness.data.schemas.records import Conversation, Document, Record
from harness.data.settings import SourceSettings
from harness.data.token_cache import TokenizedRow, compute_key
from harness.data.tokenization.example_builder import ExampleBuilder, check_record_kind
from harness.storage.images import ImageRef

ROWS_AHEAD = 64
HAS_OWN_SYSTEM = "with a system message of their own, which they keep. data.override_system=true replaces it"
IS_DOCUMENT = "that are documents, which have no system message"


def check_record(columns: RowColumns, file: Path, settings: SourceSettings, view: RowView, *, is_vlm: bool) -> None:
    """Raises `BadRowError` if the row does not suit the stage, or if one of its images is missing."""
    _withhold_context(columns, view)
    record = parse_record(columns, settings, view.kind, ImageSupport(is_vlm, settings.ignore_images))
    record = check_record_kind(view, record, columns)
    if isinstance(record, Conversation):
        check_images_exist(record.images, settings.image_folder or file.parent)


def _withhold_context(columns: RowColumns, view: RowView) -> str:
    """Returns the text that only a teacher sees, which may be empty."""
    if not view.context_column:
        return ""
    value = columns.withhold(view.context_column, "stage.teacher_context")
    return "" if is_blank(value) else to_text(value, view.context_column)


class RecordTokenizer:
    """The `RowTokenizer` for conversations and documents."""

    def __init__(self, builder: ExampleBuilder, settings: SourceSettings, validator: ImageValidator | None) -> None:
        self._builder = builder
        self._settings = settings
        self._validator = validator
        self._image_support = ImageSupport(validator is not None, settings.ignore_images)
        self.counts = builder.counts
        self.dropped = builder.counts.dropped
        self.warnings = builder.counts.warnings
        self.rows_ahead = ROWS_AHEAD if validator else 0

    def prefetch(self, columns: RowColumns, file: Path) -> None:
        """Starts decoding the row's images on other threads, since that takes far longer than tokenizing."""
        record = to_record_with_images(columns, self._builder.kind, self._image_support, self._settings)
        if self._validator and isinstance(record, Conversation):
            self._validator.prefetch(record.images, file)

    def tokenize(self, columns: RowColumns, file: Path) -> list[TokenizedRow]:
        context = _withhold_context(columns, self._builder.view)
        record = parse_record(columns, self._settings, self._builder.kind, self._image_support)
        images: tuple[ImageRef, ...] = ()
        if self._validator and isinstance(record, Conversation):
            images = self._validator.validate(record.images, file)
            record = replace(record, image_refs=images)
        # The blocks of one long text may fall on different sides of the split. Those of any other row stay together.
        is_text_chunk = isinstance(record, Document) and isinstance(record.content, TextChunk)
        entries = []
        for block, (example, was_cut) in enumerate(self._builder.build(record, columns, context) or [(None, False)]):
            prompt_key = compute_key(_get_prompt_content(record), block if is_text_chunk else 0)
            split_key = prompt_key
            if images:
                split_key = compute_key([image.id for image in images])
            elif isinstance(record, Conversation):  # so that a sweep over prompts holds out the same rows
                split_key = compute_key(_get_turn_texts(record.original_prompt), 0)
            entries.append(TokenizedRow(example, was_cut, prompt_key, split_key, images))
        self._count_if_without_system_prompt(record)
        if self._builder.kind == "blocks" and isinstance(record, Document):
            return _mark_last_piece(entries, record)
        return entries

    def _count_if_without_system_prompt(self, record: Record | None) -> None:
        if self._settings.system_prompt is None:
            return
        if not isinstance(record, Conversation):
            self.counts.without_system_prompt[IS_DOCUMENT] += 1
        elif keeps_own_system(record.original_prompt, self._settings):
            self.counts.without_system_prompt[HAS_OWN_SYSTEM] += 1

    def report(self) -> SourceReport:
        report = self._builder.report()
        for reason, count in self.counts.without_system_prompt.items():
            report["warnings"].append(f"does not take data.system_prompt in {count:,} rows {reason}")
        report["unusable_images"] = self._validator.unusable if self._validator else {}
        return report


def _mark_last_piece(pieces: list[TokenizedRow], document: Document) -> list[TokenizedRow]:
    """Records in each piece's `keys` whether the document ends there."""
    ends_here = not isinstance(document.content, TextChunk) or document.content.ends_document
    last = len(pieces) - 1 if ends_here else None
    return [replace(piece, keys=(int(index == last),)) for index, piece in enumerate(pieces)]


def _get_prompt_content(record: Record | None) -> object:
    if isinstance(record, Conversation):
        return [*_get_turn_texts(record.prompt), *(image.id for image in record.image_refs)]
    return record and record.content


def _get_turn_texts(turns: Turns) -> list[tuple[str, str]]:
    return [(turn["role"], turn["content"].strip()) for turn in turns]
