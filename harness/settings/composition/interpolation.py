"""Resolves the interpolations of a composed config, which may refer to defaults and to Hydra's own keys."""

import json
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.core.errors import UserError, first_line
from harness.core.settings.base import ConfigValues, to_absolute
from harness.settings.aggregate import GROUPS, TOP_LEVEL_KEYS, Settings
from harness.settings.composition.config_files import ComposedConfig
from harness.settings.composition.hydra_keys import (
    HydraKeys,
)
from harness.settings.validation import to_settings, with_defaults


class UnresolvedConfig(NamedTuple):
    """The chosen files with the overrides on top, before any interpolation."""

    values: ConfigValues
    hydra: HydraKeys
    composed: ComposedConfig
    folders_must_agree: bool
    """Whether `run.dir` and Hydra's key for the folder are both set, and neither wins."""

    def hydra_node(self) -> ConfigValues:
        has_folder = bool(self.values.get("run", {}).get("dir"))
        return {"hydra": self.hydra.node(self.composed.config, has_folder=has_folder)}


def resolve_settings(given: UnresolvedConfig) -> Settings:
    """Returns the validated settings, with every interpolation resolved."""
    text = json.dumps(given.values, default=str) + given.hydra.text()
    if "${" not in text and '"???"' not in text:
        return to_settings(given.values)
    defaults = with_defaults(given.values)
    hydra = given.hydra_node() if "hydra" in text else {}
    settings = to_settings(_interpolate(given.values, defaults | hydra, text))
    # An interpolation may name a default that only the typed settings can work out.
    nulls = (f"{group}.{key}" for group in GROUPS for key, value in defaults[group].items() if value is None)
    if any(key in text for key in nulls):
        return to_settings(_interpolate(given.values, settings.to_dict() | hydra, text))
    return settings


def resolve_hydra_key(key: str, given: UnresolvedConfig, settings: Settings) -> str:
    """Returns the value of one of Hydra's keys."""
    try:
        config = OmegaConf.create(given.values | settings.to_dict() | given.hydra_node())
        value = str(OmegaConf.select(config, key))
        to_absolute(value)
    except (OmegaConfBaseException, ValueError) as error:
        raise UserError(f"{key}: {_reason(error)}") from None
    return value


def _reason(error: Exception) -> str:
    return first_line(error).rpartition("while resolving interpolation: ")[2]


def _interpolate(given: ConfigValues, defaults: ConfigValues, text: str) -> ConfigValues:
    """Returns only the keys that were given. `text` is their JSON."""
    whole = {key: defaults[key] | _without_nulls(value) if key in GROUPS else value for key, value in given.items()}
    try:
        config = OmegaConf.create(defaults | whole)
        # Hydra's keys are resolved only where something refers to them: those of a sweep have no value in a single run.
        resolved = {key: _plain(config[key]) for key in given}
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_reason(error)}") from None
    # A top-level key of the user's own is a variable when something refers to it, and a typo otherwise.
    variables = {key for key in given if f"${{{key}}}" in text or f"${{{key}." in text} - set(TOP_LEVEL_KEYS)
    groups = {
        group: given[group] | {key: resolved[group][key] for key in _without_nulls(given[group])}
        for group in given.keys() & GROUPS
    }
    return groups | {key: resolved[key] for key in given.keys() - GROUPS - variables}


def _plain(value: object) -> Any:
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def _without_nulls(values: ConfigValues) -> ConfigValues:
    return {key: value for key, value in values.items() if value is not None}
