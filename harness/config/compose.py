"""Hydra composes the chosen files; we lay the other overrides on top."""

import copy
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import plugins
from harness.config.base import shipped
from harness.config.overrides import Override, apply_overrides, parse_override
from harness.config.settings import GROUPS, Settings
from harness.config.validation import to_settings, with_defaults
from harness.config.yaml_files import check_size
from harness.errors import UserError, not_one_of

DEFAULT_CONFIG = "config"
# A preset describes the one model or data set that this key names. Named another, it no longer applies.
PRESET_SUBJECTS = {"model": "name", "data": "path"}
LASTING_KEYS = {"vision_tower"}  # it joins whichever model is named


def parent_mark(step: str) -> str:
    """What `${run:STEP}` becomes, until a pipeline puts a run of that step in its place."""
    return f"<run:{step}>"


class _ConfigFiles:
    """Hydra takes a tenth of a second for each composition; a sweep's thousands of members share a few."""

    def __init__(self, folders: Sequence[Path], primary: Path | None) -> None:
        for file in filter(None, (primary, *(file for folder in folders for file in folder.glob("*/*.yaml")))):
            check_size(file)
        search_path = create_config_search_path(str(shipped("conf")))
        for folder in folders:
            search_path.prepend("command-line", f"file://{folder.absolute()}", SearchPathQuery(provider="schema"))
        if primary:
            search_path.prepend("command-line", f"file://{primary.parent.absolute()}")
        self.loader = ConfigLoaderImpl(search_path)
        self.load = functools.cache(self._load_uncached)
        self.options = functools.cache(self.loader.get_group_options)

    def _load_uncached(self, name: str, selections: tuple[str, ...]) -> tuple[dict[str, Any], DictConfig]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about the order of `_self_`
                config = self.loader.load_configuration(name, list(selections), RunMode.RUN, from_shell=False)
        except Exception as error:  # Hydra trips over an odd file in any number of ways
            reason = str(error.__cause__ or error).partition("Config search path")[0].strip()
            raise UserError(f"Cannot compose '{name}': {reason}") from None
        values: Any = OmegaConf.to_container(config)
        del values["hydra"]
        return values, config


@functools.cache
def _built_in_files() -> _ConfigFiles:
    """A user's files may be edited between two calls in a notebook, so only ours are read once."""
    return _ConfigFiles([], None)


class Composer:
    def __init__(self, config_name: str = DEFAULT_CONFIG, config_dirs: Sequence[Path] = ()) -> None:
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("run", parent_mark, replace=True)
        folders = [*plugins.import_entry_points(), *config_dirs]
        for folder in folders:
            _check_user_folder(folder)
            plugins.import_files(plugins.files_in(folder))
        file = Path(config_name) if Path(config_name).is_file() else None
        self._config_name = file.name if file else config_name
        files = _ConfigFiles(folders, file) if folders or file else _built_in_files()
        self._loader, self._load, self.options = files.loader, files.load, files.options

    def groups(self) -> list[str]:
        ours = [*GROUPS, "experiment"]
        theirs = sorted(set(self._loader.list_groups("")) - {*ours, "hydra"})
        return [group for group in ours + theirs if self.options(group)]

    def parse(self, text: str) -> list[Override]:
        return parse_override(text, self._loader)

    def parse_single(self, texts: Sequence[str]) -> list[Override]:
        """Overrides for one run."""
        overrides = []
        for text in texts:
            first, *others = self.parse(text)
            if others:
                key, _, values = text.partition("=")
                raise UserError(f"{text} gives several values. Add -m to sweep them; a list is {key}=[{values}].")
            overrides.append(first)
        return overrides

    def values(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """Every key and its value, interpolations still in place."""
        return with_defaults(self._given(overrides))

    def _given(self, overrides: Sequence[Override]) -> dict[str, Any]:
        edits = [override for override in overrides if not self._selects(override)]
        values, hydra_config = self._load(self._config_name, self._selections(overrides))
        values = copy.deepcopy(values)
        # For ${hydra:runtime.choices.method}. Hydra's own way copies its whole config each time.
        OmegaConf.register_new_resolver("hydra", lambda key: OmegaConf.select(hydra_config.hydra, key), replace=True)
        apply_overrides(values, edits)
        for group in PRESET_SUBJECTS:
            self._drop_stale_preset(group, values, hydra_config, edits)
        return values

    def settings(self, overrides: Sequence[Override]) -> Settings:
        given = self._given(overrides)
        text = json.dumps(given, default=str)
        if "${" not in text and '"???"' not in text:
            return to_settings(given)
        defaults = with_defaults(given)
        settings = to_settings(_interpolate(given, defaults, text))
        # An interpolation may name a default that only the typed settings can work out.
        nulls = (f"{group}.{key}" for group in GROUPS for key, value in defaults[group].items() if value is None)
        if any(key in text for key in nulls):
            return to_settings(_interpolate(given, settings.to_dict(), text))
        return settings

    def changed(self, stored: Mapping[str, Any], overrides: Sequence[Override]) -> Settings:
        """A run's stored config, whose text is never interpolated, with overrides on top."""
        values = copy.deepcopy(dict(stored))
        for selection in filter(self._selects, overrides):
            values[selection.key] = self._given([selection]).get(selection.key, {})
        apply_overrides(values, [override for override in overrides if not self._selects(override)])
        return to_settings(values)

    def sweeper_params(self, overrides: Sequence[Override]) -> dict[str, Any]:
        return dict(self._load(self._config_name, self._selections(overrides))[1].hydra.sweeper.get("params") or {})

    def _selects(self, override: Override) -> bool:
        if override.key.partition(".")[0].partition("/")[0] == "hydra":
            raise UserError(f"{override.text}: Hydra's own keys are not used. See run.dir and cluster.")
        return not isinstance(override.value, dict) and bool(self.options(override.key))

    def _selections(self, overrides: Sequence[Override]) -> tuple[str, ...]:
        selections = {}
        for override in filter(self._selects, overrides):
            options = self.options(override.key)
            if not override.deletes and override.value not in (None, *options):
                hint = PRESET_SUBJECTS.get(override.key)
                raise UserError(
                    not_one_of(override.key, override.value, options)
                    + (f" For any other, set {override.key}.{hint}." if hint else "")
                )
            is_ours = self._config_name == DEFAULT_CONFIG and (shipped("conf") / override.key).is_dir()
            selections[override.key] = override.text.lstrip("+") if is_ours else override.text
        return tuple(selections.values())

    def _drop_stale_preset(
        self, group: str, values: dict[str, Any], hydra_config: DictConfig, edits: Sequence[Override]
    ) -> None:
        choice = hydra_config.hydra.runtime.choices.get(group)
        if choice is None or not isinstance(values.get(group), dict):
            return
        preset = self._load(f"{group}/{choice}", ())[0].get(group, {})
        subject = PRESET_SUBJECTS[group]
        if subject not in preset or values[group].get(subject) == preset[subject]:
            return
        edited = {edit.key for edit in edits}
        for key, value in preset.items():
            if values[group].get(key) == value and f"{group}.{key}" not in edited and key not in LASTING_KEYS:
                values[group].pop(key, None)


def _interpolate(given: dict[str, Any], defaults: dict[str, Any], text: str) -> dict[str, Any]:
    """Returns only the keys that were given. `text` is their JSON."""
    whole = {key: defaults[key] | _without_nulls(value) if key in GROUPS else value for key, value in given.items()}
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(defaults | whole), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    # A top-level key of the user's own is a variable when something refers to it, and a typo otherwise.
    variables = {key for key in given if f"${{{key}}}" in text or f"${{{key}." in text} - {"seed"}
    groups = {
        group: given[group] | {key: resolved[group][key] for key in _without_nulls(given[group])}
        for group in given.keys() & GROUPS
    }
    return groups | {key: resolved[key] for key in given.keys() - GROUPS - variables}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _check_user_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder}: there is no such folder.")
    if folder.resolve() == shipped("conf"):
        return
    for built_in in shipped("conf").rglob("*.yaml"):
        if (theirs := folder / built_in.relative_to(shipped("conf"))).exists():
            raise UserError(f"{theirs} has the name of a built-in file, which would win over it. Rename it.")
