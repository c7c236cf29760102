"""Renders docs/reference/keys.md from the settings classes. scripts/write_reference.py writes it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Literal, NamedTuple, Union, get_args, get_origin

import yaml

from harness.core.settings.base import BaseSettings, RegisteredSettings, find_nested_settings, package_resource
from harness.core.settings.registry import get_choices
from harness.settings.aggregate import DEFAULT_SEED, GROUPS, Settings
from harness.settings.composition.composer import Composer
from harness.sweeps.schema import SweepFile
from source_text import find_member, format_names, format_table, join_blocks, to_one_line

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "keys.md"
OPENING = """# Keys

This page lists every key with its default. Set a key on the command line as `KEY=VALUE`, and choose a group's preset as
`GROUP=CHOICE`. A preset may change the defaults that are listed here. [Configuration](../guides/configuration.md) has
the details. `scripts/write_reference.py` generates this page from the settings classes.
"""
INTRODUCTIONS = {
    "model": "These keys name the model and its tokenizer. See [Models](../guides/models.md).",
    "data": "These keys name the data, and say how it is read and split. See [Data](../guides/data.md).",
    "stage": "The stage is the training objective. See [Stages](../guides/stages.md) and "
    "[Reinforcement learning](../guides/reinforcement.md).",
    "method": "The method decides which parameters are trained. See [Methods](../guides/methods.md).",
    "optimizer": "These keys set the optimizer and the learning rate. See [Training](../guides/training.md).",
    "schedule": "The schedule changes the learning rate during the run. See [Training](../guides/training.md).",
    "engine": "The engine spreads a run over several devices. See [Engines](../guides/engines.md).",
    "cluster": "These keys say where a run or a sweep trains. See [Clusters](../guides/clusters.md).",
    "sampler": "The sampler generates completions. See [Sampling](../guides/sampling.md).",
    "logger": "A logger sends metrics to W&B, TensorBoard or MLflow. See [Loggers](../guides/loggers.md).",
    "train": "These keys set the batch size, the length and the precision. See [Training](../guides/training.md).",
    "eval": "These keys add metrics, samples and early stopping. See [Evaluation](../guides/evaluation.md).",
    "run": "These keys name the run folder, and say whether to resume. See [Runs](../guides/runs.md).",
}
SWEEP_INTRODUCTION = "These are the keys of a file that `harness sweep` runs. See [Sweeps](../guides/sweeps.md)."
ENTRY_PLACEHOLDERS = {"rewards": "N", "lr_by_pattern": "N", "module_scales": "KIND", "sources": "NAME"}
"""The keys whose entries have keys of their own, and what stands for an entry's index or name."""
LISTED_ENTRY_KEYS = {"eval_source": ("fraction",), "sources": ("weight",)}
"""A source's other keys are those of `data`, and are listed once."""


class KeyRow(NamedTuple):
    """One row of a table of keys."""

    key: str
    default: str
    description: str


def list_values(annotation: object) -> list[object]:
    """Returns the values that a key may take apart from null, if they are a fixed set."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (Union, UnionType):
        options = [list_values(option) for option in get_args(annotation) if option is not type(None)]
        return [value for values in options for value in values] if all(options) else []
    return []


def format_value(value: object) -> str:
    return json.dumps(value).replace('"', "")


def describe_key(owner: type[BaseSettings], name: str, prefix: str) -> KeyRow:
    field = owner.model_fields[name]
    if field.is_required():
        default = "the preset's" if owner is GROUPS["model"] else "required"
    else:
        default = f"`{format_value(None if isinstance(field.default, BaseSettings) else field.default)}`"
    description = to_one_line(find_member(owner, name).docstring)
    if values := list_values(field.annotation):
        description += f" Choices: {format_names(map(format_value, values))}."
    return KeyRow(prefix + (field.alias or name), default, description)


def describe_keys(owner: type[BaseSettings], prefix: str) -> Iterator[KeyRow]:
    """Yields a row for each key of a settings class, and for the keys that are nested in it."""
    for name, field in owner.model_fields.items():
        if name == "name" and issubclass(owner, RegisteredSettings):  # `GROUP=CHOICE` sets it
            continue
        nested = find_nested_settings(field.annotation)
        if name in LISTED_ENTRY_KEYS or not isinstance(field.default, BaseSettings):
            yield describe_key(owner, name, prefix)
        if name in ENTRY_PLACEHOLDERS:
            inner_prefix = f"{prefix}{name}.{ENTRY_PLACEHOLDERS[name]}."
        elif nested and get_origin(field.annotation) not in (list, dict):
            inner_prefix = f"{prefix}{name}."
        else:
            continue
        if name in LISTED_ENTRY_KEYS:
            yield from (describe_key(nested, inner, inner_prefix) for inner in LISTED_ENTRY_KEYS[name])
        else:
            yield from describe_keys(nested, inner_prefix)


def describe_choices(group: str) -> dict[str, list[KeyRow]]:
    """Returns the keys of each of a group's implementations. A group without any has one entry, under ''."""
    owners = get_choices(group) or {"": GROUPS[group]}
    return {choice: list(describe_keys(owner, f"{group}.")) for choice, owner in sorted(owners.items())}


def describe_top_level_keys() -> list[KeyRow]:
    defaults = {"seed": DEFAULT_SEED, "callbacks": []}
    return [
        KeyRow(name, f"`{default}`", to_one_line(find_member(Settings, name).docstring))
        for name, default in defaults.items()
    ]


def list_all_rows() -> set[KeyRow]:
    in_groups = {row for group in GROUPS for rows in describe_choices(group).values() for row in rows}
    return {*in_groups, *describe_top_level_keys(), *describe_keys(SweepFile, "")}


def render_table(rows: Sequence[KeyRow]) -> str:
    cells = [(f"`{row.key}`", row.default, row.description) for row in rows]
    return format_table(("Key", "Default", "Description"), cells) if rows else ""


def read_default_choices() -> dict[str, str]:
    defaults = yaml.safe_load((package_resource("conf") / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    return {group: choice for entry in defaults if isinstance(entry, dict) for group, choice in entry.items()}


def render_group(group: str, presets: list[str]) -> Iterator[str]:
    """Yields the keys that all of a group's choices share, and then a section for each choice's own keys."""
    yield f"## {group}"
    yield INTRODUCTIONS[group]
    if presets:
        default = read_default_choices()[group]
        yield f"The choices of `{group}=` are {format_names(presets)}. The default is `{default}`."
    rows_by_choice = describe_choices(group)
    first_rows = next(iter(rows_by_choice.values()))
    shared = [row for row in first_rows if all(row in rows for rows in rows_by_choice.values())]
    yield render_table(shared)
    choices_by_rows: dict[tuple[KeyRow, ...], list[str]] = defaultdict(list)
    for choice, rows in rows_by_choice.items():
        if own := tuple(row for row in rows if row not in shared):
            choices_by_rows[own].append(choice)
    for own, choices in choices_by_rows.items():
        yield f"### {group}={', '.join(choices)}"
        yield render_table(own)


def render_page() -> str:
    composer = Composer()
    blocks = [OPENING, "## seed and callbacks", render_table(describe_top_level_keys())]
    for group in GROUPS:
        blocks += render_group(group, composer.options(group) if group in composer.groups() else [])
    blocks += ["## Sweep file", SWEEP_INTRODUCTION, render_table(list(describe_keys(SweepFile, "")))]
    return join_blocks(blocks)
