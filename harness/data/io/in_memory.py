"""Saves rows that a notebook holds in memory as a file, since a run's processes read only files."""

import base64
import io
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from harness.core.errors import UserError
from harness.storage.atomic import TEMP_PREFIX, wrap_write_errors
from harness.storage.cache import hash_file

Rows = Iterable[Mapping[str, object]]
"""A `datasets.Dataset`, a pandas `DataFrame`, or a list of dicts."""


def save_rows(rows: Rows, argument: str, cache: Path) -> Path:
    """Returns a JSON Lines file that is named after its content, so that the same rows resume the same run."""
    folder = cache / "rows"
    with wrap_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=folder) as scratch:
            written = Path(scratch, "rows.jsonl")
            with written.open("w", encoding="utf-8") as file:
                file.writelines(f"{_to_line(row, number, argument)}\n" for number, row in enumerate(_iterate(rows)))
            target = folder / f"{hash_file(written)[:32]}.jsonl"
            return target if target.exists() else written.rename(target)


def _iterate(rows: Rows) -> Iterator[object]:
    if hasattr(rows, "to_dict") and hasattr(rows, "iloc"):  # a DataFrame, which would yield its columns' names
        present = rows.astype(object).where(rows.notna(), None)  # type: ignore[attr-defined]
        return iter(present.to_dict("records"))
    return iter(rows.with_format(None) if hasattr(rows, "with_format") else rows)


def _to_line(row: object, number: int, argument: str) -> str:
    if not isinstance(row, Mapping):
        raise UserError(
            f"{argument}: row {number} is a {type(row).__name__}, and not a dict. Give a Dataset, a DataFrame or a "
            "list of dicts. Of a DatasetDict, give one split."
        )
    values = {str(key): None if isinstance(value, float) and math.isnan(value) else value for key, value in row.items()}
    return json.dumps(values, default=_to_json)


def _to_json(value: object) -> object:
    from PIL import Image

    if isinstance(value, Image.Image):
        content = io.BytesIO()
        value.convert("RGBA" if value.has_transparency_data else "RGB").save(content, "PNG")
        value = content.getvalue()
    if isinstance(value, bytes):
        return f"data:image/png;base64,{base64.b64encode(value).decode()}"
    return value.tolist() if hasattr(value, "tolist") else str(value)
