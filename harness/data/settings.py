"""The settings of the `data` config group."""

import codecs
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from harness.core.errors import UserError
from harness.core.requirements import RowView
from harness.core.settings.base import MANIFEST, BaseSettings, LocalPath, Location, Names
from harness.data.pretraining.automata.settings import AutomataSettings
from harness.data.prompt_templates import get_template_fields

DEMO_PREFIX = "demo:"
DEMO_FOLDER = Path(__file__).parent / "demo"
DEMO_EVAL_FRACTION = 0.125
DEFAULT_SOURCE = "data"
"""The name of the source that `data.path` and its related keys define."""
AUTOMATA_PATH = "generated:automata"
TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")
HELD_OUT_LOCATION_KEYS = ("eval_path", "eval_split", "eval_files", "test_path", "test_split", "test_files")
LOCATION_KEYS = frozenset({"path", "config", "revision", "split", "files", *HELD_OUT_LOCATION_KEYS})
"""The keys that say where a source is. Sources do not inherit them."""
PROMPT_KEYS = ("system_prompt", "override_system", "prompt_template")
PARSING_KEYS = {
    "columns", "template", "fields", "field_separator", "document_end", "encoding", "text_unit", "split_by",
    "on_invalid", "ignore_images", "sheet", *PROMPT_KEYS,
}  # fmt: skip
"""The keys that affect how a row is parsed, and so are part of the token cache's key."""
EXCLUSIVE_KEYS = (
    ("template", "fields"),
    ("split", "files"),
    ("eval_split", "eval_files"),
    ("test_split", "test_files"),
)

ColumnName = Literal[
    "messages", "conversations", "instruction", "prompt", "question", "text", "input_ids",
    "completion", "answer", "output", "chosen", "rejected",
    "input", "history", "system", "tools", "functions", "label", "kto_tag", "labels", "attention_mask",
    "image", "images", "caption", "anchor", "positive", "negative", "score", "chat_template_kwargs",
]  # fmt: skip


class SourceSettings(BaseSettings):
    """Where a data source is and how to parse it. Entries of `data.sources` inherit unset keys from `data`."""

    path_keys = LOCATION_KEYS | {"image_folder"}

    path: Location | None = None
    """The training data: a file, folder, glob, URL or Hub dataset, `manifest:FILE` or `generated:automata`. Null is the
    demo data.
    """
    eval_path: Location | None = None
    """The path of the validation data."""
    test_path: Location | None = None
    """The path of the test data, which is evaluated once at the end of the run."""
    config: str | None = None
    """The configuration name of a folder or a Hub dataset."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    split: str | None = None
    """The split of a folder or a Hub dataset to train on. Null is `train`."""
    eval_split: str | None = None
    """The split of a folder or a Hub dataset to validate on."""
    test_split: str | None = None
    """The split of a folder or a Hub dataset to test on."""
    files: Names = []
    """The files of a folder or a Hub dataset to train on, by name or pattern, in place of a split."""
    eval_files: Names = []
    """The files of a folder or a Hub dataset to validate on, by name or pattern."""
    test_files: Names = []
    """The files of a folder or a Hub dataset to test on, by name or pattern."""
    columns: dict[ColumnName, str | None] = {}
    """A mapping from the standard column names to the dataset's own columns, or to dotted paths into them. Mapping a
    name to null hides that column.
    """
    system_prompt: str | None = None
    """The system message of each example that has none of its own."""
    override_system: bool = False
    """Whether `data.system_prompt` also replaces an example's own system message."""
    prompt_template: str | None = None
    """A template for the last user turn, with column names in braces. `{prompt}` is the example's own question."""
    template: str | None = None
    """A template that makes a plain-text document of each example, with column names in braces."""
    fields: Names = []
    """The columns to join into one plain-text document, as an alternative to `data.template`."""
    field_separator: str = "\n"
    """The text that separates the columns of `data.fields` in a document."""
    document_end: Literal["eos", "newline"] = "eos"
    """What follows each document: the tokenizer's EOS token, or a line break and no special token."""
    encoding: str | None = None
    """The text encoding of the data files. Null detects it."""
    sheet: str | None = None
    """The sheet to read from an Excel workbook. Null takes the only sheet that has rows."""
    text_unit: Literal["file", "line"] = "file"
    """Whether a plain text file is one document, or holds one on each line."""
    image_folder: LocalPath | None = None
    """The folder that image paths are relative to. Null is the folder of the data file."""
    ignore_images: bool = False
    """Whether to ignore images and train on the text alone."""
    split_by: str | None = None
    """A column that groups the examples, so that `data.eval_fraction` holds out whole groups. Null groups them by their
    images, or by their prompt.
    """
    max_examples: PositiveInt | None = None
    """The number of usable examples to train on, from the start of each source. Null uses all."""
    on_invalid: Literal["error", "skip"] = "error"
    """Whether an invalid example stops the run, or is dropped and counted."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(io.TextIOWrapper(io.BytesIO(), encoding).encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is no text encoding; try utf-8, cp1252 or utf-16") from None

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        for keys in EXCLUSIVE_KEYS:
            if len(self.changed_keys(*keys)) > 1:
                raise ValueError(f"data.{keys[0]} and data.{keys[1]} are both set. Keep one")
        if self.changed_keys("field_separator") and not self.fields:
            raise ValueError("data.field_separator needs data.fields. Set that too")
        if self.template is not None and not self.text_columns:
            raise ValueError("data.template names no column. Put one in braces, as in {question}")
        return self

    @model_validator(mode="after")
    def _check_prompt_keys(self) -> Self:
        if self.prompt_template is not None and not get_template_fields(self.prompt_template):
            raise ValueError("data.prompt_template names no column. Put one in braces, as in {prompt}")
        if self.text_columns and (keys := self.changed_keys("system_prompt", "prompt_template")):
            raise ValueError(f"data.{keys[0]} is for conversations, but data.template and data.fields make documents")
        return self

    @property
    def text_columns(self) -> list[str]:
        """The columns that `fields` or `template` composes a document of."""
        return self.fields or TEMPLATE_FIELD.findall(self.template or "")

    @property
    def has_validation(self) -> bool:
        return bool(self.eval_path or self.eval_split or self.eval_files)

    @property
    def has_test(self) -> bool:
        return bool(self.test_path or self.test_split or self.test_files)

    @property
    def is_token_stream(self) -> bool:
        """Whether the source holds token ids that need no parsing: a manifest, or generated automata."""
        return self.path == AUTOMATA_PATH or str(self.path).startswith(MANIFEST)


class WeightedSourceSettings(SourceSettings):
    """One entry of `data.sources`: a source with its weight in the mixture."""

    path: Location
    weight: Annotated[PositiveFloat, Field(le=10_000)] = 1.0
    """The number of times that each example of a source appears in an epoch."""


class EvalSourceSettings(SourceSettings):
    """`data.eval_source`: validation data that is parsed with its own settings."""

    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of `data.eval_source` to validate on, taken from its end."""

    @model_validator(mode="after")
    def _check_is_one_location(self) -> Self:
        if keys := self.changed_keys(*HELD_OUT_LOCATION_KEYS, "max_examples"):
            raise ValueError(f"data.eval_source.{keys[0]} does not apply. Name the rows with its path and fraction")
        if not self.path and (keys := self.changed_keys(*type(self).model_fields)):
            raise ValueError(f"data.eval_source.{keys[0]} needs data.eval_source.path. Set that too")
        return self


INHERITED_KEYS = SourceSettings.model_fields.keys() - LOCATION_KEYS


class DataSettings(SourceSettings):
    """The `data` group: the sources, the validation split, the length limit and the order of examples."""

    hash_exempt = frozenset({"cache_dir", "feature_cache_gb"})

    sources: dict[str, WeightedSourceSettings] = {}
    """Several data sources to mix, by name or as a list, in place of `data.path`. Each takes the keys from `data.path`
    to `data.on_invalid`, and a `weight`.
    """
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of the examples that is held out for validation. Null is 0, or 1/8 for the demo data."""
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the examples that is held out for testing, apart from those for validation."""
    hold_out: Literal["random", "last"] = "random"
    """Which examples are held out: a random draw seeded by `data.split_seed`, or the last examples of each source.
    """
    eval_source: EvalSourceSettings = EvalSourceSettings()
    """A source of validation data with its own parsing. It needs a `path`, takes the other keys of a source, such
    as `columns` and `template`, and inherits only the prompt keys from `data`.
    """
    automata: AutomataSettings = AutomataSettings()
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed that decides which examples are held out. It is independent of the run's `seed`."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """The maximum number of tokens in an example. Null is the model's context length, or 1,024 for packed blocks."""
    overlong: Literal["truncate", "drop"] | None = None
    """What happens to an example that is longer than `data.max_length`. Null truncates it if you set that limit, and
    otherwise drops it.
    """
    shuffle: bool = True
    """Whether to shuffle the examples in each epoch, seeded by `seed`."""
    group_by_modality: bool = False
    """Whether to keep examples with images and examples without in separate batches."""
    cache_dir: LocalPath | None = None
    """The folder in which tokens and reference log-probabilities are cached. Null is `$HARNESS_CACHE`, or
    `~/.cache/tuneharness`.
    """
    feature_cache_gb: NonNegativeFloat = 20.0
    """The size limit, in GiB, of the cached output of frozen layers, and also of that of frozen vision encoders. 0
    turns both caches off.
    """

    @model_validator(mode="before")
    @classmethod
    def _complete_sources(cls, values: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Names each source, and fills in the keys that it inherits from `data`."""
        sources = values.get("sources") or {}
        if isinstance(sources, list):
            sources = _name_sources(sources)
        if not isinstance(sources, dict):
            return values
        inherited = {key: values[key] for key in INHERITED_KEYS & values.keys()}
        completed: JsonValue = {name: inherited | _as_mapping(source) for name, source in sources.items()}
        return values | {"sources": completed}

    @model_validator(mode="before")
    @classmethod
    def _complete_eval_source(cls, values: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Gives `eval_source` the prompt keys of the training data, unless its rows are documents."""
        source = values.get("eval_source")
        if not isinstance(source, dict) or not source.get("path") or source.get("template") or source.get("fields"):
            return values
        inherited = {key: values[key] for key in PROMPT_KEYS if key in values and source.get(key) is None}
        return values | {"eval_source": source | inherited}

    @model_validator(mode="after")
    def _check_for_conflicts(self) -> Self:
        for key in sorted(LOCATION_KEYS - {"eval_path", "test_path"}):
            if self.sources and getattr(self, key):
                raise ValueError(f"data.{key} and data.sources are both set. Move it into one of the sources")
        sources = self.all_sources
        has_validation_split = any(source.has_validation for source in sources)
        if sum(map(bool, (self.eval_fraction, self.eval_source.path, has_validation_split))) > 1:
            first = "data.eval_fraction" if self.eval_fraction else "data.eval_source"
            raise ValueError(f"{first} and a validation file or split are both set. Keep one")
        if self.test_fraction and any(source.has_test for source in sources):
            raise ValueError("data.test_fraction and a test file or split are both set. Keep one")
        if self.test_fraction + (self.eval_fraction or 0) >= 1:
            raise ValueError("data.eval_fraction and data.test_fraction leave nothing to train on. Lower them")
        if self.changed_keys("automata") and not any(source.path == AUTOMATA_PATH for source in sources):
            raise ValueError(f"data.automata is for data.path={AUTOMATA_PATH}. Use data=automata, or remove it")
        has_system_prompt = any(source.system_prompt is not None for source in sources)
        if any(source.override_system for source in sources) and not has_system_prompt:
            raise ValueError("data.override_system needs data.system_prompt. Set that too, to '' for no system message")
        return self

    @property
    def all_sources(self) -> list[SourceSettings]:
        return [self, *self.sources.values(), self.eval_source]

    @property
    def has_validation_data(self) -> bool:
        """Whether the run has validation examples. A token stream brings its own."""
        from_sources = any(source.has_validation or source.is_token_stream for source in self.all_sources)
        return bool(self.eval_fraction or self.eval_source.path or from_sources)

    @property
    def has_test_data(self) -> bool:
        return bool(self.test_fraction) or any(source.has_test for source in self.all_sources)

    @property
    def held_out_fractions(self) -> dict[str, float]:
        """The fraction of the training data that is held out for `eval` and for `test`, where it is not zero."""
        return {role: share for role, share in (("eval", self.eval_fraction), ("test", self.test_fraction)) if share}

    def validate_against(self, view: RowView) -> None:
        """Raises `UserError` if a key has no effect on, or contradicts, the data that the stage asks for."""
        for source in self.all_sources:
            if source.is_token_stream and view.kind != "blocks":
                raise UserError(f"{source.path} is a stream of tokens. Use stage=pt, with stage.packing=true.")
            takes_documents = view.kind in ("blocks", "documents", "demonstrations") or view.continues_documents
            if source.text_columns and not takes_documents:
                raise UserError("data.template and data.fields make documents. Use stage=pt, or remove them.")
            if view.kind in ("blocks", "documents", "texts") and (keys := source.changed_keys(*PROMPT_KEYS)):
                raise UserError(f"data.{keys[0]} is for conversations, and this stage reads none. Remove it.")
        if self.overlong == "drop" and view.kind in ("blocks", "texts"):
            raise UserError("data.overlong=drop: this stage always cuts its texts to length. Remove it.")
        if self.overlong == "truncate" and view.kind == "prompts":
            raise UserError("data.overlong=truncate: a prompt that is cut would ask something else. Remove it.")
        if view.random_windows and not self.shuffle:
            raise UserError("stage.random_windows contradicts data.shuffle=false. Keep one.")

    def packages(self) -> Mapping[str, str]:
        return {"chardet": "Reading data"}  # installing lm-eval by itself puts an older one in its place

    def resolved(self, demo_set: str) -> Self:
        """Returns a copy with the defaults that depend on the stage: the demo data, and its validation fraction."""
        path = self.path or (None if self.sources else DEMO_PREFIX + demo_set)
        fraction = self.eval_fraction
        if fraction is None:
            is_demo = path is not None and path.startswith(DEMO_PREFIX)
            fraction = DEMO_EVAL_FRACTION if is_demo and not (self.eval_path or self.eval_source.path) else 0.0
        return self.model_copy(update={"path": path, "eval_fraction": fraction})


def _as_mapping(source: JsonValue) -> dict[str, JsonValue]:
    return source if isinstance(source, dict) else {"path": source}


def _name_sources(sources: list[JsonValue]) -> dict[str, JsonValue]:
    """Returns a list of sources as a mapping. A source without a `name` is named after its file."""
    named: dict[str, JsonValue] = {}
    for position, source in enumerate(map(_as_mapping, sources), start=1):
        name = str(source.get("name") or Path(str(source.get("path"))).name.split(".")[0])
        unique_name = f"{name}_{position}" if name in named else name
        named[unique_name] = {key: value for key, value in source.items() if key != "name"}
    return named
