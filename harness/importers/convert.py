"""Converts another trainer's options, keeps those that pass validation, and writes the experiment config."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.core.errors import UserError
from harness.importers import axolotl, trl
from harness.importers.llamafactory import convert as llamafactory
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.composition.yaml_files import read_mapping
from harness.settings.validation import to_settings
from harness.tracking.settings import LOGGER_SEPARATOR

DEFAULT_CHOICES = {
    "stage": "sft", "method": "full", "optimizer": "adamw", "schedule": "linear", "engine": "auto", "logger": "wandb",
}  # fmt: skip
REQUIRED_KEYS = ("stage.name", "method.name", "model.name", "data.path", "data.sources")
"""The import fails if a value for one of these is rejected. Any other value is left out with a note."""
LLAMA_FACTORY_OPTIONS = ("stage", "finetuning_type", "dataset", "template", "tokenized_path")
TRL_OPTIONS = ("dataset_name", "datasets", "use_peft", "reward_funcs")

Config = dict[str, Any]
"""A nested config, as YAML would hold it."""


@dataclass(frozen=True)
class ImportedExperiment:
    """The YAML text of an experiment config, with notes on the conversion."""

    text: str
    notes: list[tuple[str, str]]
    """The name of each option that was not simply carried over, and what became of it."""
    trainer: str


def import_file(file: Path, devices: int, stage: str | None = None) -> ImportedExperiment:
    """Converts a training config that was run on this number of devices. A file of TRL's may need its `stage`."""
    options = SourceOptions(read_mapping(file), file)
    trainer = _recognise_trainer(options, file, stage)
    if trainer == "TRL":
        changes, explain = list(trl.convert(options, devices, stage, file)), trl.explain_unread
    elif trainer == "Axolotl":
        changes, explain = list(axolotl.convert(options, devices)), axolotl.explain_unread
    else:
        changes, explain = list(llamafactory.convert(options, devices, file)), llamafactory.explain_unread
    config = _apply_valid_changes(changes, options)
    for name in list(options.unread):
        options.note(name, explain(name))
    return ImportedExperiment(_to_yaml(config), options.notes, trainer)


def _recognise_trainer(options: SourceOptions, file: Path, stage: str | None) -> str:
    if "base_model" not in options and "model_name_or_path" not in options:
        raise UserError(
            f"{file} has no model_name_or_path or base_model. Name a training config of LLaMA-Factory, TRL or Axolotl."
        )
    is_for_llama_factory = any(name in options for name in LLAMA_FACTORY_OPTIONS)
    trainer = "Axolotl" if "base_model" in options else "LLaMA-Factory"
    if trainer != "Axolotl" and not is_for_llama_factory and (stage or any(name in options for name in TRL_OPTIONS)):
        return "TRL"
    if stage:
        raise UserError(
            f"--stage is for TRL's files, and {file} is one of {trainer}, which names its stage. Remove it."
        )
    return trainer


def _apply_valid_changes(changes: list[ConfigChange], options: SourceOptions) -> Config:
    """Returns the config with each change that passes validation, and adds a note for each that does not.

    Other trainers ignore an option that does not apply, whereas the harness rejects it. A change may become valid
    through a later one, so the rejected changes are tried again until no more are accepted.
    """
    config: Config = {group: {"name": name} for group, name in DEFAULT_CHOICES.items()}
    config |= {"model": {"name": PLACEHOLDER}, "cluster": {"name": "local"}}
    while True:
        rejected = []
        for change in changes:
            candidate = _set_values(config, change.values)
            try:
                to_settings(candidate, to_run=False)
            except UserError as error:
                rejected.append((change, " ".join(str(error).split())))
            else:
                config = candidate
        if len(rejected) == len(changes):
            break
        changes = [change for change, _ in rejected]
    for change, reason in rejected:
        if not change.values.keys().isdisjoint(REQUIRED_KEYS):
            raise UserError(f"{change.options}: {reason}")
        options.note(change.options, f"Left out: {reason.removesuffix('.')}")
    return {group: keys for group, keys in config.items() if group != "cluster"}


def _set_values(config: Config, values: Mapping[str, object]) -> Config:
    """Returns a copy of the config with these dotted keys set."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *path, name = key.split(".")
        node = config
        for part in path:
            node = node.setdefault(part, {})
        node[name] = value
    return config


def _to_yaml(config: Config) -> str:
    choices = {group: config[group].pop("name") for group in [*DEFAULT_CHOICES, "sampler"] if group in config}
    if LOGGER_SEPARATOR in choices["logger"]:
        choices["logger"] = choices["logger"].split(LOGGER_SEPARATOR)
    defaults = [{f"override /{group}": choice} for group, choice in choices.items()]
    groups = {group: _escape_interpolations(keys) for group, keys in config.items() if keys != {}}
    return "# @package _global_\n" + OmegaConf.to_yaml({"defaults": defaults, **groups})


def _escape_interpolations(value: object) -> object:
    """Escapes `${...}`, which other trainers take literally and Hydra would interpolate."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_escape_interpolations, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
