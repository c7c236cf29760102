"""The model card of an export: what it was made from, by which command, and with what result."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml
from pydantic import JsonValue

from harness.core.settings.base import BaseSettings, RegisteredSettings
from harness.core.settings.override_text import as_override
from harness.core.settings.registry import get_choices
from harness.export.loading_snippet import make_loading_snippet
from harness.inference.trained_model import TrainedModel
from harness.models.io.results.history import strip_folders
from harness.models.io.sources import holds_adapter
from harness.settings.aggregate import GROUPS, HASH_EXEMPT_GROUPS
from harness.storage.run_folder import JsonObject

CAVEATS = {
    "step": "This is a checkpoint from within that run, at the step given below.",
    "schedule_changes": "The run was made longer as it went, so that command alone gives another schedule.",
    "plugins": "It had the plug-ins listed below, through `--config-dir` or as packages.",
}
RECORD_KEYS = ("step", "model_step", "total_steps", "schedule_changes", "parameters", "hardware", "versions", "plugins")
LOCAL_SAMPLER = {"name": "local"}
SPEED_METRICS = "perf/"
FREE_TEXT_KEYS = ("system_prompt", "prompt_template", "template", "field_separator", "new_tokens", "prompts")


def make_model_card(trained: TrainedModel, folder: Path, name: str, gap: float | None) -> str:
    """Returns the card for the export in `folder`, which will be called `name`."""
    source = trained.source
    is_adapter = holds_adapter(folder)
    custom_config = source.deltas[-1].custom_config if is_adapter else None
    loading = make_loading_snippet(
        folder, name, is_reward_model=trained.is_reward_model, trust_remote_code=source.trust_remote_code
    )
    summary = f"{'An adapter' if is_adapter else 'A model'} trained with tuneharness."
    if custom_config:
        summary = (
            f"An adapter trained with tuneharness. Loading it needs the plug-in method "
            f"{_inline_code(custom_config['method']['name'])}: "
            "install its package, or pass its folder as `config_dirs`."
        )
    sections = [
        f"---\n{yaml.safe_dump(_make_metadata(trained, is_adapter), allow_unicode=True)}---",
        f"# {_inline_code(name)}",
        summary,
        _code_block(loading.script, "python"),
    ]
    if trained.quantization.bits:
        sections.append(f"It was trained on a base in {trained.quantization.bits} bits.")
        if not is_adapter:
            sections[-1] += " It is merged into those weights, dequantized."
        elif not custom_config:
            sections[-1] += " That loads the base unquantized."
    if gap is not None:
        sections.append(f"On a probe, merging and casting changed its outputs by at most {gap:.1e}.")
    sections += ["## Base and stages", _yaml_block(trained.history)]
    if trained.record:
        sections += _run_sections(_strip_local_paths(trained.config), _strip_local_paths(trained.record))
    return "\n\n".join(sections) + "\n"


def _make_metadata(trained: TrainedModel, is_adapter: bool) -> dict[str, object]:
    source = trained.source
    history = trained.history
    library = "peft" if is_adapter else "transformers"
    task = "text-classification" if trained.is_reward_model else "text-generation"
    if source.is_vlm:
        task = "image-text-to-text"
    if source.embedding:
        library = "sentence-transformers"
        task = "sentence-similarity"
    if is_adapter and source.deltas[-1].custom_config:
        library = "tuneharness"
    header: dict[str, object] = {"library_name": library, "pipeline_tag": task, "tags": ["tuneharness"]}
    # The hub takes an adapter's `base_model` to be the model that it goes on, which the original need not be.
    if source.base.revision:
        header["base_model"] = source.base.name
    elif history["revision"] and not is_adapter:
        header["base_model"] = history["base"]
    return header


def _strip_local_paths(values: JsonObject) -> JsonObject:
    """Returns the values without absolute paths, so that they reveal nothing about the user's machine."""
    return {_relative_name(key): item if key in FREE_TEXT_KEYS else _strip_value(item) for key, item in values.items()}


def _strip_value(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return _strip_local_paths(value)
    if isinstance(value, list):
        return [_strip_value(item) for item in value]
    return _relative_name(value) if isinstance(value, str) else value


def _relative_name(name: str) -> str:
    """Returns a path relative to the working folder if it lies in there, and otherwise only its last part.

    Either starts with a dot, so that it is never taken for the name of a model on the hub.
    """
    if strip_folders(name) == name:
        return name
    prefix, slash, rest = name.partition("/")
    path = Path(slash + rest)
    here = Path.cwd()
    is_inside = path.is_relative_to(here) and here not in Path.home().parents
    return f"{prefix}./{path.relative_to(here) if is_inside else strip_folders(str(path))}"


def _run_sections(config: JsonObject, record: JsonObject) -> list[str]:
    model = record["model"]
    data = record["data"]
    sources = [
        {key: source[key] for key in ("path", "role", "revision", "kept", "sha256")} for source in data["sources"]
    ]
    facts = {key: record[key] for key in RECORD_KEYS if record.get(key)}
    metrics = [
        f"| {_inline_code(name)} | {value:.5g} |"
        for name, value in record.get("metrics", {}).items()
        if name != "step" and not name.startswith(SPEED_METRICS)
    ]
    return [
        "## Command",
        _code_block(" \\\n  ".join(["harness train", *map(shlex.quote, config_to_overrides(config))]), "sh"),
        *(note for key, note in CAVEATS.items() if record.get(key)),
        "## Data",
        _yaml_block({"rows": data["rows"], "sources": sources}),
        *(["## Final metrics", "\n".join(["| Metric | Value |", "|---|---|", *metrics])] if metrics else []),
        "## Training",
        _yaml_block({"started_from": {key: model[key] for key in ("name", "revision", "adapters")}, **facts}),
    ]


def config_to_overrides(config: JsonObject) -> Iterator[str]:
    """Yields the overrides that train the same model: each group's choice, and every key that is not at its default."""
    for group, base in GROUPS.items():
        if group in HASH_EXEMPT_GROUPS or (group == "sampler" and config.get(group, LOCAL_SAMPLER) == LOCAL_SAMPLER):
            continue
        values = dict(config[group])
        if group == "sampler":  # its other keys describe the user's machines
            values = {key: value for key, value in values.items() if key not in base.hash_exempt}
        settings_class = base
        if issubclass(base, RegisteredSettings):
            name = values.pop("name")
            settings_class = get_choices(group).get(name, base)  # a plug-in's defaults are not known here
            yield as_override(group, name)
        yield from _non_default_overrides(group, values, settings_class)
    yield as_override("seed", config["seed"])


def _non_default_overrides(prefix: str, values: JsonObject, settings_class: type[BaseSettings]) -> Iterator[str]:
    for key, value in values.items():
        field = settings_class.model_fields.get(key)
        if field and isinstance(field.default, BaseSettings):
            yield from _non_default_overrides(f"{prefix}.{key}", value, type(field.default))
        elif not field or field.is_required() or value != json.loads(json.dumps(field.default, default=str)):
            yield as_override(f"{prefix}.{key}", value)


def _yaml_block(values: Mapping[str, object]) -> str:
    return _code_block(yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True).strip(), "yaml")


def _code_block(text: str, language: str) -> str:
    fence = _make_fence(text, at_least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _inline_code(text: str) -> str:
    text = text if text.isprintable() else repr(text)
    fence = _make_fence(text, at_least=1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _make_fence(text: str, at_least: int) -> str:
    """Returns more backticks than any run of them in the text, so that the text cannot close its own code span."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
