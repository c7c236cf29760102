"""Turns overrides into settings: those that choose files go to Hydra, and the others are applied on top."""

import copy
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import cast

from hydra import version
from hydra._internal.defaults_list import DefaultsList
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from harness.core.errors import UserError, not_one_of
from harness.core.settings.base import ConfigValues, package_resource, to_absolute
from harness.settings import plugins
from harness.settings.aggregate import GROUPS, Settings
from harness.settings.composition.config_files import (
    DEFAULT_CONFIG,
    ConfigFiles,
    check_user_folder,
    get_built_in_files,
    list_primary_files,
)
from harness.settings.composition.hydra_keys import (
    SWEEP_SUBDIR,
    HydraKeys,
    is_hydra_key,
    look_up_in_hydra,
)
from harness.settings.composition.interpolation import UnresolvedConfig, resolve_hydra_key, resolve_settings
from harness.settings.composition.overrides import Override, apply_overrides, parse_override
from harness.settings.composition.partial_config import complete_config
from harness.settings.validation import to_settings, with_defaults
from harness.tracking.settings import LOGGER_SEPARATOR

# A preset describes the model or dataset that this key names. It no longer applies once the key names another.
PRESET_SUBJECTS = {"model": "name", "data": "path"}
LASTING_KEYS = {"vision_tower"}  # a vision encoder is attached to whichever model is named


def make_parent_placeholder(step: str) -> str:
    """Returns the value of `${run:STEP}`, which a pipeline later replaces with a run of that step."""
    return f"<run:{step}>"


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
            check_user_folder(folder)
            plugins.import_files(plugins.list_plugin_files(folder))
        file = Path(config_name) if Path(config_name).is_file() else None
        self.config_name = file.name if file else config_name
        self.primary_file = file
        self.config_dirs = list(config_dirs)
        files = ConfigFiles(folders, file) if folders or file else get_built_in_files()
        self._loader = files.loader
        self._load = files.load
        self._compute_defaults = files.compute_defaults
        self.options = files.options
        self._composed_name = self.config_name
        self._added_groups: set[str] = set()
        own_file = file or next((each for each in list_primary_files(config_name, folders) if each.is_file()), None)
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

    def _given(self, overrides: Sequence[Override], number: int | None = None) -> UnresolvedConfig:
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
        return UnresolvedConfig(values, hydra, composed, must_agree)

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
        settings = resolve_settings(given)
        key = given.hydra.folder_key
        if given.folders_must_agree and to_absolute(resolve_hydra_key(key, given, settings)) != settings.run.dir:
            raise UserError(f"run.dir and {key} name different folders. Keep one.")
        return settings

    def get_sweep_subdir(self, overrides: Sequence[Override], number: int, settings: Settings) -> str | None:
        """Returns the folder that `hydra.sweep.subdir` gives a run of a sweep, if that is set."""
        composed = self._load(self._composed_name, self._selections(overrides))
        if not HydraKeys(composed.hydra_keys, overrides, number).given().get(SWEEP_SUBDIR):
            return None
        return resolve_hydra_key(SWEEP_SUBDIR, self._given(overrides, number), settings)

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


def _with_launcher(cluster: ConfigValues, launcher: ConfigValues, overrides: Sequence[Override]) -> ConfigValues:
    """Returns the `cluster` group with the launcher's keys. `cluster=local` on the command line turns it off."""
    if cluster.get("name") == launcher["name"]:
        return cast(ConfigValues, OmegaConf.to_container(OmegaConf.merge(cluster, launcher)))
    return cluster if any(override.key == "cluster" for override in overrides) else launcher
