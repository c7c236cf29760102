"""The `data` group."""

import codecs
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from harness.config.base import LocalPath, Location, Section

DEMO_PREFIX = "demo:"
DEMO_EVAL_FRACTION = 0.125
UNNAMED = "data"
"""The source that `data.path` and its like stand for."""
PLACES = frozenset({"path", "eval_path", "test_path", "config", "revision", "split", "eval_split", "test_split"})
"""The keys that each source has for itself."""

Column = Literal[
    "messages", "conversations", "instruction", "prompt", "question", "text", "input_ids",
    "completion", "answer", "output", "chosen", "rejected",
    "input", "history", "system", "tools", "functions", "label", "kto_tag", "labels", "attention_mask",
    "image", "images", "caption", "anchor", "positive", "negative", "score",
]  # fmt: skip


class Reading(Section):
    """Where rows are and how to read them. Under `data.sources`, what a source leaves out comes from `data`."""

    locating = PLACES | {"image_folder"}

    path: Location | None = None
    """A file, folder, glob or hub data set. Null takes the stage's demo set."""
    eval_path: Location | None = None
    """Validation rows."""
    test_path: Location | None = None
    """Test rows, scored once at the end."""
    config: str | None = None
    """The configuration of a hub data set."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    split: str | None = None
    """The split of a hub data set to train on. Null is `train`."""
    eval_split: str | None = None
    """The split of a hub data set to validate on."""
    test_split: str | None = None
    """The split of a hub data set to test on."""
    columns: dict[Column, str | None] = {}
    """Our column names to the file's. Null hides a column."""
    encoding: str | None = None
    """The text encoding. Null tells UTF-8, UTF-16 and cp1252 apart."""
    text_unit: Literal["file", "line"] = "file"
    """What one document is in a plain text file."""
    image_folder: LocalPath | None = None
    """What the paths of images are relative to. Null is the folder of the file that names them."""
    ignore_images: bool = False
    """Train on the text alone."""
    split_by: str | None = None
    """The column whose values keep rows on one side of the split. Null uses the images, or else the prompt."""
    max_examples: PositiveInt | None = None
    """Train on the first so many usable rows of each source."""
    on_invalid: Literal["error", "skip"] = "error"
    """Stop at a bad row, or drop and count it."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(io.TextIOWrapper(io.BytesIO(), encoding).encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is no text encoding; try utf-8, cp1252 or utf-16") from None


class SourceSettings(Reading):
    path: Location
    weight: Annotated[PositiveFloat, Field(le=10_000)] = 1.0
    """How often each row appears in an epoch."""


INHERITED_KEYS = Reading.model_fields.keys() - PLACES


class DataSettings(Reading):
    incidental = frozenset({"cache_dir", "feature_cache_gb"})

    sources: dict[str, SourceSettings] = {}
    """Several sources to mix, by name or as a list, in place of `path`."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of rows held out for validation. Null is 0, or an eighth of the demo data."""
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides which rows are held out, whatever `seed` is."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] = 1024
    """Longer rows are cut at the end."""
    shuffle: bool = True
    """Draw a new order from `seed` in each epoch."""
    group_by_modality: bool = False
    """Keep rows with images and rows without in separate steps."""
    cache_dir: LocalPath | None = None
    """Where tokens and reference scores are cached. Null is `$HARNESS_CACHE`, else `~/.cache/tuneharness`."""
    feature_cache_gb: NonNegativeFloat = 20.0
    """The most that the features of frozen towers may take there, in GiB. 0 caches none."""

    @model_validator(mode="before")
    @classmethod
    def _complete_sources(cls, values: dict[str, Any]) -> dict[str, Any]:
        sources = values.get("sources") or {}
        if isinstance(sources, list):
            sources = _by_name(sources)
        if not isinstance(sources, dict):
            return values
        inherited = {key: values[key] for key in INHERITED_KEYS & values.keys()}
        completed = {name: inherited | _as_mapping(source) for name, source in sources.items()}
        return values | {"sources": completed}

    @model_validator(mode="after")
    def _check_one_way_each(self) -> Self:
        for key in sorted(PLACES - {"eval_path", "test_path"}):
            if self.sources and getattr(self, key):
                raise ValueError(f"data.{key} and data.sources are both set. Move it into one of the sources")
        readings: list[Reading] = [self, *self.sources.values()]
        for reading in readings:
            if self.eval_fraction and (reading.eval_path or reading.eval_split):
                raise ValueError("data.eval_fraction and a validation file or split are both set. Keep one")
        return self

    def packages(self) -> Mapping[str, str]:
        return {"chardet": "Reading data"}  # installing lm-eval by itself puts an older one in its place

    def resolved(self, demo_set: str) -> Self:
        """Fill in what depends on the stage."""
        path = self.path or (None if self.sources else DEMO_PREFIX + demo_set)
        fraction = self.eval_fraction
        if fraction is None:
            is_demo = path is not None and path.startswith(DEMO_PREFIX)
            fraction = DEMO_EVAL_FRACTION if is_demo and not self.eval_path else 0.0
        return self.model_copy(update={"path": path, "eval_fraction": fraction})


def _as_mapping(source: Any) -> dict[str, Any]:
    return source if isinstance(source, dict) else {"path": source}


def _by_name(sources: list[Any]) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {}
    for position, source in enumerate(map(_as_mapping, sources), start=1):
        name = str(source.get("name") or Path(str(source.get("path"))).name.split(".")[0])
        unique_name = f"{name}_{position}" if name in named else name
        named[unique_name] = {key: value for key, value in source.items() if key != "name"}
    return named
