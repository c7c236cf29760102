"""Hashes the image files that a run's rows refer to, which the hash of the data files does not cover."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from harness.core.requirements import RowView
from harness.data.images.validation import get_image_paths
from harness.data.io.readers import read_rows
from harness.data.rows import BadRowError
from harness.data.schemas.columns import to_columns
from harness.data.schemas.images import ImageSupport
from harness.data.schemas.parse import parse_record
from harness.data.schemas.records import Conversation
from harness.data.settings import DataSettings
from harness.data.sources.split_sources import SplitSource
from harness.storage.atomic import write_text
from harness.storage.cache import cached_file_hash, hash_file, hash_json
from harness.storage.images import get_image_thread_pool, read_file_stamp

log = logging.getLogger(__name__)

FILES_AT_ONCE = 4096
# Only a tokenizer shows which rows are dropped, and so how many are read before `data.max_examples` is reached.
ROWS_PER_EXAMPLE = 10
MIN_ROWS = 1000
ImageIndex = dict[str, list[str]]
"""For each image file, its stamp and the hash of its content. Both are empty if the file is missing."""


def hash_images(settings: DataSettings, view: RowView, origins: Sequence[SplitSource], cache: Path) -> str | None:
    """Returns a hash of the content of the image files, or None if the rows name none."""
    kind = view.kind
    contents = []
    for origin in origins:
        if kind != "texts" and not origin.resolved.ready and not origin.source_settings.ignore_images:
            contents += _hash_source_images(origin, kind, _get_row_limit(settings, origin), cache)
    return hash_json(contents) if contents else None


def _get_row_limit(settings: DataSettings, origin: SplitSource) -> int | None:
    examples = origin.source_settings.max_examples
    if origin.role != "train" or settings.held_out_fractions or not examples:
        return None
    return max(MIN_ROWS, ROWS_PER_EXAMPLE * examples)


def _hash_source_images(origin: SplitSource, kind: str, limit: int | None, cache: Path) -> list[str]:
    """Returns the hash of each image. The rows are read once, and an image again only after it has been touched."""
    files = [(file.absolute(), cached_file_hash(file, cache)) for file in origin.resolved.files]
    index_file = (
        cache / "digests" / f"images-{hash_json(files, origin.source_settings.model_dump(mode='json'), kind, limit)}"
    )
    known = _read_index(index_file)
    index = _refresh_index(
        {path: ["", ""] for path in _find_image_paths(origin, kind, limit)} if known is None else known
    )
    if index != known:
        write_text(index_file, json.dumps(index))
    return [content for _, content in index.values()]


def _read_index(index_file: Path) -> ImageIndex | None:
    try:
        return dict(json.loads(index_file.read_bytes()))
    except (OSError, ValueError):
        return None


def _find_image_paths(origin: SplitSource, kind: str, limit: int | None) -> Iterator[str]:
    settings = origin.source_settings
    image_support = ImageSupport(is_vlm=True, ignores_images=settings.ignore_images)
    rows = (row for file in origin.resolved.files for row in read_rows(file, settings, warn=lambda warning: None))
    for row in islice(rows, limit):
        try:
            record = parse_record(to_columns(row, settings), settings, kind, image_support)
        except BadRowError:  # the run reports or drops such a row
            continue
        if isinstance(record, Conversation):
            yield from get_image_paths(record.images, settings.image_folder or row.location.file.parent)


def _refresh_index(index: ImageIndex) -> ImageIndex:
    def refresh(path: str) -> list[str]:
        stamp = read_file_stamp(path)
        return index[path] if stamp == index[path][0] else [stamp, _hash_image(path)]

    if len(index) > FILES_AT_ONCE:
        log.info("Checking %s images for changes.", f"{len(index):,}")
    refreshed: ImageIndex = {}
    paths = iter(index)
    while batch := list(islice(paths, FILES_AT_ONCE)):
        refreshed.update(zip(batch, get_image_thread_pool().map(refresh, batch), strict=True))
    return refreshed


def _hash_image(path: str) -> str:
    try:
        return hash_file(Path(path))[:16] if Path(path).is_file() else ""
    except (OSError, ValueError):
        return ""
