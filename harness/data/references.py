"""How a row refers to an image, and the marks that hold its place in a turn's text."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from harness.data.rows import BadRowError, is_blank

IMAGE_PARTS = ("image", "image_url", "input_image")
EMBEDDED = "data:"
# Private-use characters, which no data holds. Until a row's images are collected, the reference is between them.
OPEN, CLOSE = "\U000f0002", "\U000f0003"
IMAGE_MARK = OPEN + CLOSE
MARKED = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")


def marked(reference: str) -> str:
    return OPEN + reference + CLOSE


def reference_in_part(part: Mapping[str, Any], field: str) -> str:
    """Empty for a part that only holds the place of one in the row's `images`."""
    given = (part[key] for key in ("image", "image_url", "url", "path") if not is_blank(part.get(key)))
    return next((to_reference(value, field) for value in given), "")


def to_reference(value: Any, field: str) -> str:
    """A path, or a data URI."""
    if isinstance(value, Mapping):  # as the hub's Parquet files and OpenAI's messages hold one
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return f"{EMBEDDED};base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str) or is_blank(value):
        raise BadRowError(field, "should be the path of an image")
    if re.match(r"\s*https?://", value, re.IGNORECASE):
        raise BadRowError(field, "is on the web, and we fetch no images. Download it, and give its path")
    return value.strip().removeprefix("file://")
