"""Converts the lists of datasets in the files of TRL and Axolotl, whose entries follow `datasets.load_dataset`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.core.settings.base import Names
from harness.importers.options import PLACEHOLDER, SourceOptions, validate_value

FILE_TYPES = ("json", "csv", "parquet", "arrow", "text")
"""As a `path`, these only say how to read `data_files`."""
RENAMED = {"name": "config", "split": "split", "revision": "revision"}
COLUMNS = {
    "field": "text",
    "text_column": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "instruction",
    "field_input": "input",
    "field_output": "output",
    "field_prompt": "prompt",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_completion": "completion",
    "field_label": "label",
}
DETECTED = {
    "message_property_mappings": ({"role": "role", "content": "content"}, {"role": "from", "content": "value"}),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
}
Source = dict[str, object]


def convert_entry(entry: Mapping[str, object], option: str, options: SourceOptions) -> Source:
    """Returns an entry as an item of `data.sources`, and notes what of it is left out."""
    given = {name: value for name, value in entry.items() if value is not None}
    kind = given.pop("type", None)
    given |= kind if isinstance(kind, dict) else {}
    source = _locate(given, option, options)
    source |= {key: given.pop(name) for name, key in RENAMED.items() if name in given}
    if "split" in source:
        source |= _convert_slice(str(source["split"]), option, options)
    if Path(str(source["path"])).is_absolute() and source.get("split") == "train":  # as `datasets` calls a whole file
        del source["split"]
    if columns := {COLUMNS[name]: given.pop(name) for name in list(given) if name in COLUMNS}:
        source["columns"] = columns
    if "system_prompt" in given:
        source["system_prompt"] = given.pop("system_prompt")
    if isinstance(kind, str) and kind.partition(".")[0] not in ("chat_template", "completion", "pretrain"):
        options.note(option, f"The chat template replaces the format {kind}. `harness preview` shows the result")
    if left_out := sorted(name for name, value in given.items() if not _is_detected(name, value)):
        options.note(option, f"These of its keys are left out: {', '.join(left_out)}")
    return source


def _convert_slice(split: str, option: str, options: SourceOptions) -> Source:
    """Converts a split of `datasets`, which may be a slice, such as `train[:1000]`."""
    name, _, bounds = split.partition("[")
    if first := re.fullmatch(r"0?:([1-9]\d*)]", bounds):
        return {"split": name, "max_examples": int(first[1])}
    if bounds:
        options.note(option, f"The slice in {split} is left out. Set data.max_examples")
    return {"split": name}


def _is_detected(name: str, value: object) -> bool:
    """Returns whether a key only says what the harness finds out from the files."""
    return name == "ds_type" or value in DETECTED.get(name, ())


def _locate(given: dict[str, object], option: str, options: SourceOptions) -> Source:
    path = validate_value(given.pop("path", PLACEHOLDER), str, f"{option}: path")
    files = validate_value(given.pop("data_files", []), Names | dict[str, Names], f"{option}: data_files")
    files = files.get("train", []) if isinstance(files, dict) else files
    if path not in FILE_TYPES:
        return {"path": options.resolve_name(option, path), **({"files": files} if files else {})}
    if len(files) > 1:
        options.note(option, f"Only {files[0]} is used. Give the other files under data.sources")
    return {"path": options.resolve_name(option, files[0]) if files else PLACEHOLDER}


def to_data_keys(sources: Sequence[Source]) -> dict[str, object]:
    """Returns the keys that train on all these sources."""
    if len(sources) == 1:
        return {f"data.{key}": value for key, value in sources[0].items()}
    return {"data.sources": {f"source_{number}": source for number, source in enumerate(sources, start=1)}}
