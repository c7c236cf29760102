"""Reads a file's rows as conversations, and writes them back with a completion so that they train as they are."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.core.requirements import RowView
from harness.core.types import IMAGE_TOKEN
from harness.data.completions.parser import Completion
from harness.data.images.validation import ImageValidator
from harness.data.messages.image_marks import IMAGE_MARK
from harness.data.messages.values import UNTRAINED
from harness.data.rows import BadRowError, Row
from harness.data.schemas.columns import RowColumns, get_known_columns, to_columns
from harness.data.schemas.detect import DEFAULT_SOURCE_SETTINGS
from harness.data.schemas.images import ImageSupport
from harness.data.schemas.parse import parse_record
from harness.data.schemas.records import Conversation
from harness.data.settings import SourceSettings
from harness.data.tokenization.example_builder import check_record_kind
from harness.inference.prediction.output_file import to_json
from harness.storage.images import ImageRef

JsonRow = dict[str, object]


@dataclass(frozen=True)
class ConversationReader:
    """Parses the rows of one file for one model."""

    settings: SourceSettings
    validator: ImageValidator | None
    """A VLM has one."""
    images: dict[int, ImageRef] = field(default_factory=dict)
    """The images of the rows that were read, by id."""

    @property
    def _image_support(self) -> ImageSupport:
        return ImageSupport(self.validator is not None, self.settings.ignore_images)

    def read(self, row: Row, view: RowView) -> Conversation:
        """Raises `BadRowError` if the row lacks what the view needs."""
        columns = to_columns(row, self.settings)
        record = check_record_kind(view, parse_record(columns, self.settings, view.kind, self._image_support), columns)
        if not isinstance(record, Conversation):
            raise BadRowError(None, "is a document, and not a conversation. Name its prompt with data.columns.prompt")
        images = self.validator.validate(record.images, row.location.file) if self.validator else ()
        self.images.update((image.id, image) for image in images)
        return replace(record, image_refs=images)

    def with_completion(self, row: Mapping[str, object], record: Conversation, completion: Completion) -> JsonRow:
        """Returns the row with the completion, in a form that trains on just that under the default settings.

        Where its own columns would compete, as an earlier answer does, those move into `original`.
        """
        has_parts = completion.reasoning or completion.tool_calls
        added: JsonRow = {"completion": [completion.as_message()] if has_parts else completion.content}
        if record.images:
            added["images"] = [_get_location(*pair) for pair in zip(record.images, record.image_refs, strict=True)]
        if "completion" not in row and self._trains_as_intended({**row, **added}, record):
            return {**row, **added}
        known = get_known_columns(self.settings) | {"original"}
        original = {name: value for name, value in row.items() if name.strip().lower() in known}
        others = {name: value for name, value in row.items() if name not in original}
        return others | _describe_prompt(record) | added | {"original": original}

    def _trains_as_intended(self, row: JsonRow, record: Conversation) -> bool:
        """Tries a mark in place of the completion, which could equal an earlier answer by chance."""
        mark = "the new completion"
        with suppress(BadRowError):
            columns = RowColumns(json.loads(to_json(row | {"completion": mark})), {})
            found = parse_record(columns, DEFAULT_SOURCE_SETTINGS, "demonstrations", self._image_support)
            if isinstance(found, Conversation) and found.desirable is not False:
                completions = [[turn["content"] for turn in completion] for completion in found.completions]
                return (found.prompt, found.tools, completions) == (record.prompt, record.tools, [[mark]])
        return False


def _describe_prompt(record: Conversation) -> JsonRow:
    prompt = [
        {key: value for key, value in turn.items() if key != UNTRAINED}
        | {"content": turn["content"].replace(IMAGE_MARK, IMAGE_TOKEN)}
        for turn in record.prompt
    ]
    optional = {"tools": record.tools, "chat_template_kwargs": record.template_options}
    return {"prompt": prompt, **{name: value for name, value in optional.items() if value}}


def _get_location(given: str, image: ImageRef) -> str:
    """Returns a path that holds from any folder, or the image itself if the row held that."""
    return given if given.startswith("data:") else str(Path(image.path).absolute())
