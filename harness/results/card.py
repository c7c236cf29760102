"""The model card of an export: what it was made from, by which command, and with what result."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from harness.config.base import Choice, Section
from harness.config.overrides import as_override
from harness.config.registry import choices
from harness.config.settings import GROUPS, INCIDENTAL_GROUPS
from harness.results.trained import Trained

CAVEATS = {
    "step": "This is a checkpoint from within that run, at the step given below.",
    "schedule_changes": "The run was made longer as it went, so that command alone gives another schedule.",
    "plugins": "It had the plug-ins listed below, through `--config-dir` or as packages.",
}
LOADERS = {True: ("peft", "AutoPeftModelForCausalLM"), False: ("transformers", "AutoModelForCausalLM")}


def model_card(trained: Trained, name: str, is_adapter: bool, gap: float | None, has_class: bool) -> str:
    base, (library, loader) = trained.source.base, LOADERS[is_adapter]
    task, arguments = "text-generation", repr(name)
    if trained.is_reward_model:
        task, loader = "text-classification", loader.replace("CausalLM", "SequenceClassification")
        arguments += ", num_labels=1" * is_adapter
    loading = f"from {library} import {loader}\n\nmodel = {loader}.from_pretrained({arguments})"
    if trained.source.sees:
        task, loading = "image-text-to-text", _loading_one_that_sees(name, is_adapter, has_class)
    if trained.source.embedding:
        library, task = "sentence-transformers", "sentence-similarity"
        loading = f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer({name!r})"
    header = {"library_name": library, "pipeline_tag": task, "tags": ["tuneharness"]}
    header |= {"base_model": base.name} if base.revision else {}
    sections = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"# {_inline(name)}",
        f"{'A LoRA adapter' if is_adapter else 'A model'} trained with tuneharness.",
        _block(loading, "python"),
    ]
    if trained.quantization.bits:
        what = "That loads the base unquantized" if is_adapter else "It is merged into those weights, dequantized"
        sections.append(f"It was trained on a base in {trained.quantization.bits} bits. {what}.")
    if gap is not None:
        sections.append(f"On a probe sentence, its outputs are within {gap:.1e} of the trained model's.")
    if trained.record:
        sections += _run_sections(trained.config, trained.record)
    return "\n\n".join(sections) + "\n"


def _loading_one_that_sees(name: str, is_adapter: bool, has_class: bool) -> str:
    if not has_class:
        return f"import harness.api\n\nmodel, processor = harness.api.load({name!r})"
    imports = "from transformers import AutoModelForImageTextToText, AutoProcessor"
    model = f"AutoModelForImageTextToText.from_pretrained({name!r})"
    if is_adapter:
        imports = f"from peft import PeftConfig, PeftModel\n{imports}"
        base = f"PeftConfig.from_pretrained({name!r}).base_model_name_or_path"
        model = f"PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained({base}), {name!r})"
    return f"{imports}\n\nmodel = {model}\nprocessor = AutoProcessor.from_pretrained({name!r})"


def _run_sections(config: Mapping[str, Any], record: Mapping[str, Any]) -> list[str]:
    model, data = record["model"], record["data"]
    sources = [
        {key: source[key] for key in ("path", "role", "revision", "kept", "sha256")} for source in data["sources"]
    ]
    facts = {
        key: record[key]
        for key in (
            "step",
            "model_step",
            "total_steps",
            "schedule_changes",
            "parameters",
            "hardware",
            "versions",
            "plugins",
        )
        if record.get(key)
    }
    metrics = [
        f"| {_inline(name)} | {value:.5g} |" for name, value in record.get("metrics", {}).items() if name != "step"
    ]
    return [
        "## Command",
        _block(" \\\n  ".join(["harness train", *map(shlex.quote, overrides_of(config))]), "sh"),
        *(note for key, note in CAVEATS.items() if record.get(key)),
        "## Data",
        _yaml({"rows": data["rows"], "sources": sources}),
        *(["## Final metrics", "\n".join(["| Metric | Value |", "|---|---|", *metrics])] if metrics else []),
        "## Training",
        _yaml({"started_from": {key: model[key] for key in ("name", "revision", "adapters")}, **facts}),
    ]


def overrides_of(config: Mapping[str, Any]) -> Iterator[str]:
    """Those that train the same model: each choice, and every key that is not at its default."""
    for group, base in GROUPS.items():
        if group in INCIDENTAL_GROUPS:
            continue
        values, settings_class = dict(config[group]), base
        if issubclass(base, Choice):
            name = values.pop("name")
            settings_class = choices(group).get(name, base)  # a plug-in's defaults are not known here
            yield as_override(group, name)
        yield from _changed(group, values, settings_class)
    yield as_override("seed", config["seed"])


def _changed(prefix: str, values: Mapping[str, Any], settings_class: type[Section]) -> Iterator[str]:
    for key, value in values.items():
        field = settings_class.model_fields.get(key)
        if field and isinstance(field.default, Section):
            yield from _changed(f"{prefix}.{key}", value, type(field.default))
        elif not field or field.is_required() or value != json.loads(json.dumps(field.default, default=str)):
            yield as_override(f"{prefix}.{key}", value)


def _yaml(values: Mapping[str, Any]) -> str:
    return _block(yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True).strip(), "yaml")


def _block(text: str, language: str) -> str:
    fence = _longer_than_backticks_in(text, at_least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _inline(text: str) -> str:
    text = text if text.isprintable() else repr(text)
    fence = _longer_than_backticks_in(text, at_least=1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _longer_than_backticks_in(text: str, at_least: int) -> str:
    """So that a user's text cannot end its own quotation."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
