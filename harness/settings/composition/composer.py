"""Has Hydra compose the chosen config files, and applies the other overrides on top."""

import copy
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.core.errors import UserError, first_line, not_one_of
from harness.core.settings.base import ConfigValues, package_resource, to_absolute
from harness.settings import plugins
from harness.settings.aggregate import GROUPS, TOP_LEVEL_KEYS, Settings
from harness.settings.composition.hydra_keys import (
    SWEEP_SUBDIR,
    HydraKeys,
    is_hydra_key,
    look_up_in_hydra,
    set_in_files,
)
from harness.settings.composition.overrides import Override, apply_overrides, parse_override
from harness.settings.composition.partial_config import complete_config
from harness.settings.composition.yaml_files import FileConfigSource, check_size
from harness.settings.validation import to_settings, with_defaults
from harness.tracking.settings import LOGGER_SEPARATOR

DEFAULT_CONFIG = "config"
# A preset describes the model or dataset that this key names. It no longer applies once the key names another.
PRESET_SUBJECTS = {"model": "name", "data": "path"}
LASTING_KEYS = {"vision_tower"}  # a vision encoder is attached to whichever model is named


def make_parent_placeholder(step: str) -> str:
    """Returns the value of `${run:STEP}`, which a pipeline later replaces with a run of that step."""
    return f"<run:{step}>"


class _Composed(NamedTuple):
    """The result of Hydra's composition of the chosen files."""

    values: ConfigValues
    """The values of all keys but Hydra's own."""
    config: DictConfig
    hydra_keys: ConfigValues
    """Those of Hydra's own keys that the files set."""


class _Given(NamedTuple):
    """The chosen files with the overrides on top, before any interpolation."""

    values: ConfigValues
    hydra: HydraKeys
    composed: _Composed
    folders_must_agree: bool
    """Whether `run.dir` and Hydra's key for the folder are both set, and neither wins."""

    def hydra_node(self) -> ConfigValues:
        has_folder = bool(self.values.get("run", {}).get("dir"))
        return {"hydra": self.hydra.node(self.composed.config, has_folder=has_folder)}


class _ConfigFiles:
    """The config files on the search path. Compositions are cached: each takes 0.1 s, and a sweep repeats a few."""

    def __init__(self, folders: Sequence[Path], primary: Path | None) -> None:
        for file in filter(None, (primary, *(file for folder in folders for file in folder.glob("*/*.yaml")))):
            check_size(file)
        search_path = create_config_search_path(str(package_resource("conf")))
        for folder in folders:
            search_path.prepend("command-line", f"file://{folder.absolute()}", SearchPathQuery(provider="schema"))
        if primary:
            search_path.prepend("command-line", f"file://{primary.parent.absolute()}")
        search_path.prepend("tuneharness", f"file://{Path(__file__).with_name('hydra_defaults')}")
        SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
        self.loader = ConfigLoaderImpl(search_path)
        self._is_built_in = not folders and not primary
        self.load = functools.cache(self._load_uncached)
        self.options = functools.cache(self.loader.get_group_options)
        self.compute_defaults = functools.cache(self._compute_defaults_uncached)

    def _compute_defaults_uncached(self, name: str, selections: tuple[str, ...]) -> DefaultsList:
        with warnings.catch_warnings(action="ignore"):
            return self.loader.compute_defaults_list(name, list(selections), RunMode.RUN)

    def _load_uncached(self, name: str, selections: tuple[str, ...]) -> _Composed:
        try:
            with warnings.catch_warnings(action="ignore"):  # about the order of `_self_`
                config = self.loader.load_configuration(name, list(selections), RunMode.RUN, from_shell=False)
        except Exception as error:  # Hydra raises many kinds of error for a malformed file
            reason = str(error.__cause__ or error).partition("Config search path")[0].strip()
            raise UserError(f"Cannot compose '{name}': {reason}") from None
        values: Any = OmegaConf.to_container(config)
        del values["hydra"]
        is_built_in = self._is_built_in and name == DEFAULT_CONFIG and not selections
        untouched = config if is_built_in else _built_in_files().load(DEFAULT_CONFIG, ()).config
        return _Composed(values, config, set_in_files(config, untouched))


@functools.cache
def _built_in_files() -> _ConfigFiles:
    """A user's files may be edited between two calls in a notebook, so only the built-in ones are cached."""
    return _ConfigFiles([], None)


class Composer:
    """Turns a config and overrides into settings. Creating one imports the plug-ins of the config folders."""

    def __init__(self, config_name: str = DEFAULT_CONFIG, config_dirs: Sequence[Path] = ()) -> None:
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("run", make_parent_placeholder, replace=True)
        OmegaConf.register_new_resolver("hydra", look_up_in_hydra, replace=True)
        # All runs of a sweep get the same time, or a sweep directory that is named after it would differ among them.
        OmegaConf.register_new_resolver("now", datetime.now().strftime, replace=True)
        folders = [*plugins.import_entry_points(), *config_dirs]
        for folder in folders:
            _check_user_folder(folder)
            plugins.import_files(plugins.list_plugin_files(folder))
        file = Path(config_name) if Path(config_name).is_file() else None
        self.config_name = file.name if file else config_name
        self.primary_file = file
        self.config_dirs = list(config_dirs)
        files = _ConfigFiles(folders, file) if folders or file else _built_in_files()
        self._loader = files.loader
        self._load = files.load
        self._compute_defaults = files.compute_defaults
        self.options = files.options
        self._composed_name = self.config_name
        self._added_groups: set[str] = set()
        own_file = file or next((each for each in _list_primary_files(config_name, folders) if each.is_file()), None)
        if own_file and own_file.resolve() != package_resource("conf") / "config.yaml":
            self._composed_name, self._added_groups = complete_config(self.config_name, own_file)

    def groups(self) -> list[str]:
        built_in = [*GROUPS, "experiment"]
        added = sorted(set(self._loader.list_groups("")) - {*built_in, "hydra"})
        return [group for group in built_in + added if self.options(group)]

    def parse(self, text: str) -> list[Override]:
        return parse_override(text, self._loader)

    def parse_single(self, texts: Sequence[str]) -> list[Override]:
        """Returns the overrides of a single run, none of which may sweep."""
        overrides = []
        for text in texts:
            first, *others = self.parse(text)
            if others:
                key, _, values = text.partition("=")
                raise UserError(f"{text} gives several values. Add -m to sweep them; a list is {key}=[{values}].")
            overrides.append(first)
        return overrides

    def values(self, overrides: Sequence[Override], number: int | None = None) -> ConfigValues:
        """Returns every key and its value, with the interpolations unresolved."""
        given = self._given(overrides, number)
        hydra = given.hydra.shown()
        return with_defaults(given.values) | ({"hydra": hydra} if hydra else {})

    def _given(self, overrides: Sequence[Override], number: int | None = None) -> _Given:
        composed = self._load(self._composed_name, self._selections(overrides))
        hydra = HydraKeys(composed.hydra_keys, overrides, number)
        edits = [override for override in overrides if not self._selects(override) and not is_hydra_key(override.key)]
        values = copy.deepcopy(composed.values)
        self._apply_choices(values, composed.config, overrides)
        if launcher := hydra.get_cluster_values():
            values["cluster"] = _with_launcher(values.get("cluster", {}), launcher, overrides)
        apply_overrides(values, edits)
        for group in PRESET_SUBJECTS:
            self._drop_stale_preset(group, values, composed.config, edits)
        must_agree = False
        if isinstance(run := values.get("run", {}), dict):
            folder, must_agree = hydra.choose_folder(run.get("dir"))
            if folder != run.get("dir"):
                values["run"] = run | {"dir": folder}
        return _Given(values, hydra, composed, must_agree)

    def _apply_choices(self, values: ConfigValues, config: DictConfig, overrides: Sequence[Override]) -> None:
        """A choice on the command line wins over the keys of a partial config. Several loggers get a joined name."""
        for override in filter(self._selects, overrides):
            if override.key in self._added_groups - {"experiment"} and isinstance(override.value, str):
                preset = self._load(f"{override.key}/{override.value}", ()).values
                values |= cast(ConfigValues, OmegaConf.to_container(OmegaConf.merge(values, preset)))
        has_one_logger = isinstance(config.hydra.runtime.choices.get("logger"), str)
        if not has_one_logger and len(choices := self._list_logger_choices(overrides)) > 1:
            names = (self._load(f"logger/{choice}", ()).values["logger"]["name"] for choice in choices)
            values["logger"]["name"] = LOGGER_SEPARATOR.join(dict.fromkeys(names))

    def _list_logger_choices(self, overrides: Sequence[Override]) -> list[str]:
        paths = [entry.config_path or "" for entry in self.compute_defaults_list(overrides).defaults]
        return [path.removeprefix("logger/") for path in paths if path.startswith("logger/")]

    def compute_defaults_list(self, overrides: Sequence[Override]) -> DefaultsList:
        """Returns Hydra's account of the files that these overrides compose."""
        return self._compute_defaults(self._composed_name, self._selections(overrides))

    def list_search_path(self) -> list[tuple[str, str]]:
        """Returns the provider and the path of each place where Hydra looks for configs."""
        return [(source.provider, source.full_path()) for source in self._loader.get_sources()]

    def describe_hydra(self, overrides: Sequence[Override], number: int | None = None) -> ConfigValues:
        """Returns the `hydra` node as `${hydra:...}` sees it."""
        return self._given(overrides, number).hydra_node()

    def settings(self, overrides: Sequence[Override], number: int | None = None) -> Settings:
        """Returns the settings of a single run or, given its `number`, of a run of a sweep."""
        given = self._given(overrides, number)
        settings = _to_settings(given)
        key = given.hydra.folder_key
        if given.folders_must_agree and to_absolute(_resolved(key, given, settings)) != settings.run.dir:
            raise UserError(f"run.dir and {key} name different folders. Keep one.")
        return settings

    def get_sweep_subdir(self, overrides: Sequence[Override], number: int, settings: Settings) -> str | None:
        """Returns the folder that `hydra.sweep.subdir` gives a run of a sweep, if that is set."""
        composed = self._load(self._composed_name, self._selections(overrides))
        if not HydraKeys(composed.hydra_keys, overrides, number).given().get(SWEEP_SUBDIR):
            return None
        return _resolved(SWEEP_SUBDIR, self._given(overrides, number), settings)

    def changed(self, stored: Mapping[str, object], overrides: Sequence[Override]) -> Settings:
        """Returns a run's stored settings with the overrides applied. Stored text is never interpolated."""
        for override in overrides:
            if is_hydra_key(override.key):
                raise UserError(f"{override.text}: Hydra's own keys do not apply to a stored run. See run.dir.")
        values = copy.deepcopy(dict(stored))
        for selection in filter(self._selects, overrides):
            values[selection.key] = self._given([selection]).values.get(selection.key, {})
        apply_overrides(values, [override for override in overrides if not self._selects(override)])
        return to_settings(values)

    def sweeper_params(self, overrides: Sequence[Override]) -> ConfigValues:
        composed = self._load(self._composed_name, self._selections(overrides))
        return dict(composed.config.hydra.sweeper.get("params") or {})

    def _selects(self, override: Override) -> bool:
        if is_hydra_key(override.key):
            return False
        return not isinstance(override.value, dict) and bool(self.options(override.key))

    def _selections(self, overrides: Sequence[Override]) -> tuple[str, ...]:
        selections = {}
        for override in filter(self._selects, overrides):
            options = self.options(override.key)
            is_several = override.key == "logger" and isinstance(override.value, list) and override.value
            unknown = [
                each for each in (override.value if is_several else [override.value]) if each not in (None, *options)
            ]
            if unknown and not override.deletes:
                hint = PRESET_SUBJECTS.get(override.key)
                raise UserError(
                    not_one_of(override.key, unknown[0], options)
                    + (f" For any other, set {override.key}.{hint}." if hint else "")
                )
            is_built_in = self.config_name == DEFAULT_CONFIG and (package_resource("conf") / override.key).is_dir()
            has_default = is_built_in or override.key in self._added_groups
            selections[override.key] = override.text.lstrip("+") if has_default else override.text
        return tuple(selections.values())

    def _drop_stale_preset(
        self, group: str, values: ConfigValues, hydra_config: DictConfig, edits: Sequence[Override]
    ) -> None:
        choice = hydra_config.hydra.runtime.choices.get(group)
        if choice is None or not isinstance(values.get(group), dict):
            return
        preset = self._load(f"{group}/{choice}", ()).values.get(group, {})
        subject = PRESET_SUBJECTS[group]
        if subject not in preset or values[group].get(subject) == preset[subject]:
            return
        edited = {edit.key for edit in edits}
        for key, value in preset.items():
            if values[group].get(key) == value and f"{group}.{key}" not in edited and key not in LASTING_KEYS:
                values[group].pop(key, None)


def _list_primary_files(name: str, folders: Sequence[Path]) -> list[Path]:
    return [] if name == DEFAULT_CONFIG else [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders]


def _with_launcher(cluster: ConfigValues, launcher: ConfigValues, overrides: Sequence[Override]) -> ConfigValues:
    """Returns the `cluster` group with the launcher's keys. `cluster=local` on the command line turns it off."""
    if cluster.get("name") == launcher["name"]:
        return cast(ConfigValues, OmegaConf.to_container(OmegaConf.merge(cluster, launcher)))
    return cluster if any(override.key == "cluster" for override in overrides) else launcher


def _to_settings(given: _Given) -> Settings:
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


def _resolved(key: str, given: _Given, settings: Settings) -> str:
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


def _check_user_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder}: there is no such folder.")
    if folder.resolve() == package_resource("conf"):
        return
    for built_in in package_resource("conf").rglob("*.yaml"):
        if (clashing := folder / built_in.relative_to(package_resource("conf"))).exists():
            raise UserError(f"{clashing} has the name of a built-in file, which would win over it. Rename it.")
