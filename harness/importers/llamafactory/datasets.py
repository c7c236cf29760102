"""Converts LLaMA-Factory's data options, and the entries of the `dataset_info.json` that they refer to."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat

from harness.core.errors import did_you_mean
from harness.core.settings.base import Names
from harness.data.messages.values import ROLES
from harness.importers.llamafactory.model_args import get_stage
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions, read_json_object, validate_value

INFO_FILE = "dataset_info.json"
RENAMED_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
"""The harness's name for each of these columns, which is also the field that LLaMA-Factory reads by default."""
SHARED_COLUMNS = ("history", "system", "tools", "images", "chosen", "rejected", "kto_tag")
"""The columns that have the same name in both tools."""
AUTO_DETECTED_COLUMNS = ("input", "history", "system", "tools")
"""The harness reads these wherever it finds them, but LLaMA-Factory only if the entry names them."""
ROLE_BY_TAG = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}
KNOWN_TAG_VALUES = {
    "role_tag": ["from", "role"],
    "content_tag": ["value", "content"],
    **{tag: [name for name, known in ROLES.items() if known == role] for tag, role in ROLE_BY_TAG.items()},
}
"""The values of each tag that the harness recognises in the data."""


class DatasetEntry(BaseModel):
    """One entry of a `dataset_info.json`."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    num_samples: int | None = None
    formatting: str = "alpaca"
    ranking: bool = False
    columns: dict[str, str | None] | None = None
    tags: dict[str, str | None] = {}


class DatasetInfo:
    """The `dataset_info.json` in the folder that the option `dataset_dir` names."""

    def __init__(self, options: SourceOptions) -> None:
        self._options = options
        self._folder_name = options.take("dataset_dir", str, "data")
        self._file = options.find(f"{self._folder_name}/{INFO_FILE}")
        self._entries = read_json_object(self._file) if self._file else {}
        self._media_dir = options.take("media_dir", str)

    @property
    def is_missing(self) -> bool:
        """Whether the file is needed and was not found. With `dataset_dir: ONLINE`, names are those of the Hub."""
        return not self._file and self._folder_name != "ONLINE"

    def note_missing(self, option: str, key: str) -> None:
        """Tells the user to fill in `key`, since `option` cannot be resolved without the file."""
        self._options.note(option, f"There is no {self._folder_name}/{INFO_FILE} here. Fill in {key}")

    def to_source(self, name: str, option: str) -> dict[str, object]:
        """Returns a dataset as an item of `data.sources`. Any notes are attributed to `option`."""
        if not self._file:
            return {"path": name}
        if name not in self._entries:
            hint = did_you_mean(name, self._entries)
            self._options.note(option, f"{self._file} has no {name}.{hint} Fill in its path")
            return {"path": PLACEHOLDER}
        entry = validate_value(self._entries[name], DatasetEntry | None, f"{self._file}: {name}") or DatasetEntry()
        for problem in _list_unsupported(entry):
            self._options.note(option, f"{name}: {problem}")
        source = self._locate(entry, self._file.parent, option)
        columns = _map_columns(entry, get_stage(self._options))
        source["columns"] = columns
        if columns.get("images"):
            media_dir = self._media_dir or str(self._file.parent)
            source["image_folder"] = str(self._options.find(media_dir) or media_dir)
        return source

    def _locate(self, entry: DatasetEntry, folder: Path, option: str) -> dict[str, object]:
        """Returns the keys that say where an entry's data is."""
        if entry.hf_hub_url:
            location: dict[str, object] = {"path": entry.hf_hub_url, "config": entry.subset}
            if entry.folder:
                location["files"] = [f"{entry.folder}/*"]
            else:
                location["split"] = entry.split
            return {key: value for key, value in location.items() if value}
        if not entry.file_name:
            return {"path": PLACEHOLDER}
        path = str(folder / entry.file_name)
        if not self._options.find(path):
            self._options.note(option, f"There is no {path} here. Correct that path in the experiment")
        return {"path": path}


def _list_unsupported(entry: DatasetEntry) -> Iterator[str]:
    """Yields a note for each part of an entry that cannot be converted."""
    if not (entry.file_name or entry.hf_hub_url):
        yield "the harness reads only files and the Hugging Face Hub, and runs no loading script. Fill in its path"
    if entry.num_samples:
        yield "num_samples is left out. Set its max_examples for fewer examples, or its weight for more"
    for name in sorted((entry.columns or {}).keys() - {*RENAMED_COLUMNS, *SHARED_COLUMNS}):
        yield f"its {name} are not read"
    for tag, value in entry.tags.items():
        if value and value.lower() not in KNOWN_TAG_VALUES.get(tag, ()):
            yield f"'{value}' is not recognised as a {tag}. Change it in the data"


def _map_columns(entry: DatasetEntry, stage: str) -> dict[str, str | None]:
    """Returns `data.columns` for an entry. Columns that it does not name are turned off, or they would be detected."""
    if entry.formatting != "alpaca":
        expected = ["messages"]
    elif entry.ranking:
        expected = ["prompt", "query"]
    else:
        expected = ["prompt", "query", "response"]
    defaults = dict(RENAMED_COLUMNS)
    if entry.formatting == "openai":
        defaults["messages"] = "messages"
    fields = {name: defaults[name] for name in expected if name != "query" or entry.columns is None}
    for name, field in (entry.columns or {}).items():
        if field and name in (*expected, *SHARED_COLUMNS):
            fields[name] = field
    if stage == "pt" and "prompt" in fields:
        return {"text": fields["prompt"]}
    named = {RENAMED_COLUMNS.get(name, name): field for name, field in fields.items()}
    return dict.fromkeys(AUTO_DETECTED_COLUMNS) | named


def convert_data(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the training data, the validation data, the system prompt and shuffling."""
    info = DatasetInfo(options)
    yield ConfigChange("dataset", _convert_training_data(options, info))
    system = options.take("default_system", str)
    if system and get_stage(options) != "pt":
        yield ConfigChange("default_system", {"data.system_prompt": system})
    if options.take("disable_shuffling", bool):
        yield ConfigChange("disable_shuffling", {"data.shuffle": False})
    yield from _convert_validation_data(options, info)


def _convert_training_data(options: SourceOptions, info: DatasetInfo) -> dict[str, object]:
    names = options.take("dataset", Names, [])
    if not names:
        options.note("dataset", "It is not set. Fill in data.path")
        return {"data.path": PLACEHOLDER}
    if info.is_missing:
        info.note_missing("dataset", f"data.path, or data.sources, for {', '.join(names)}")
        return {"data.path": PLACEHOLDER}
    if len(names) == 1:
        return {f"data.{key}": value for key, value in info.to_source(names[0], "dataset").items()}
    sources = {name: info.to_source(name, "dataset") for name in dict.fromkeys(names)}
    for name, source in sources.items():
        if names.count(name) > 1:
            source["weight"] = names.count(name)
    return {"data.sources": sources}


def _convert_validation_data(options: SourceOptions, info: DatasetInfo) -> Iterator[ConfigChange]:
    size = options.take("val_size", NonNegativeFloat, 0)
    if size >= 1:
        options.note("val_size", "It is a number of examples, and data.eval_fraction is a fraction. Set that")
    elif size:
        yield ConfigChange("val_size", {"data.eval_fraction": size})
    names = options.take("eval_dataset", Names)
    if not names:
        return
    if info.is_missing:
        info.note_missing("eval_dataset", "data.eval_path")
        return
    if len(names) > 1:
        options.note("eval_dataset", "Only the first is used. Give the others as eval_path under data.sources")
    yield ConfigChange("eval_dataset", {"data.eval_source": info.to_source(names[0], "eval_dataset")})
