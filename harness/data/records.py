"""Rows that are conversations or documents, as entries of a table. See `harness.data.preparing.RowReader`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config.data import Reading
from harness.config.stages import RowView
from harness.data.columns import Columns
from harness.data.images import Sighted, record_with_images
from harness.data.inspecting import Inspector, check_images_exist
from harness.data.layouts import Conversation, Document, Record
from harness.data.rows import RunningText
from harness.data.table import Entry, key_of
from harness.data.views import View, suitable
from harness.storage.pictures import Picture

ROWS_AHEAD = 64


def check_record(columns: Columns, file: Path, reading: Reading, view: RowView, *, sees: bool) -> None:
    record = suitable(view, record_with_images(columns, view.kind, Sighted(sees, reading.ignore_images)), columns)
    check_images_exist(getattr(record, "images", ()), reading.image_folder or file.parent)


class RecordReader:
    def __init__(self, view: View, reading: Reading, inspector: Inspector | None) -> None:
        self._view, self._inspector = view, inspector
        self._sighted = Sighted(inspector is not None, reading.ignore_images)
        self.dropped, self.warnings, self.rows_ahead = view.dropped, view.warnings, ROWS_AHEAD if inspector else 0

    def expect(self, columns: Columns, file: Path) -> None:
        """Decoding an image takes far longer than tokenising its row, so other threads start on the coming ones."""
        assert self._inspector
        record = record_with_images(columns, self._view.kind, self._sighted)
        self._inspector.expect(getattr(record, "images", ()), file)

    def entries(self, columns: Columns, file: Path) -> list[Entry]:
        record = record_with_images(columns, self._view.kind, self._sighted)
        pictures: tuple[Picture, ...] = ()
        if self._inspector and isinstance(record, Conversation):
            pictures = self._inspector.pictures(record.images, file)
            record = replace(record, pictures=pictures)
        is_stretch = isinstance(record, Document) and isinstance(record.content, RunningText)
        entries = []
        for block, (example, was_cut) in enumerate(self._view.examples(record, columns) or [(None, False)]):
            prompt_key = key_of(_prompt_of(record), block * is_stretch)  # only one long text is split within itself
            split_key = key_of([picture.id for picture in pictures]) if pictures else prompt_key
            entries.append(Entry(example, was_cut, prompt_key, split_key, pictures))
        return entries

    def report(self) -> dict[str, Any]:
        unusable = self._inspector.unusable if self._inspector else {}
        return {"notes": sorted(self._view.notes), "warnings": self._view.final_warnings(), "unusable_images": unusable}


def _prompt_of(record: Record | None) -> Any:
    if isinstance(record, Conversation):
        turns = [(turn["role"], turn["content"].strip()) for turn in record.prompt]
        return [*turns, *(picture.id for picture in record.pictures)]
    return record and record.content
