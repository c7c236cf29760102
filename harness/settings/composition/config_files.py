"""Finds the config files, and has Hydra compose those that are chosen."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.core.errors import UserError
from harness.core.settings.base import ConfigValues, package_resource
from harness.settings.composition.hydra_keys import (
    set_in_files,
)
from harness.settings.composition.yaml_files import FileConfigSource, check_size

DEFAULT_CONFIG = "config"


class ComposedConfig(NamedTuple):
    """The result of Hydra's composition of the chosen files."""

    values: ConfigValues
    """The values of all keys but Hydra's own."""
    config: DictConfig
    hydra_keys: ConfigValues
    """Those of Hydra's own keys that the files set."""


class ConfigFiles:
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

    def _load_uncached(self, name: str, selections: tuple[str, ...]) -> ComposedConfig:
        try:
            with warnings.catch_warnings(action="ignore"):  # about the order of `_self_`
                config = self.loader.load_configuration(name, list(selections), RunMode.RUN, from_shell=False)
        except Exception as error:  # Hydra raises many kinds of error for a malformed file
            reason = str(error.__cause__ or error).partition("Config search path")[0].strip()
            raise UserError(f"Cannot compose '{name}': {reason}") from None
        values: Any = OmegaConf.to_container(config)
        del values["hydra"]
        is_built_in = self._is_built_in and name == DEFAULT_CONFIG and not selections
        untouched = config if is_built_in else get_built_in_files().load(DEFAULT_CONFIG, ()).config
        return ComposedConfig(values, config, set_in_files(config, untouched))


@functools.cache
def get_built_in_files() -> ConfigFiles:
    """A user's files may be edited between two calls in a notebook, so only the built-in ones are cached."""
    return ConfigFiles([], None)


def list_primary_files(name: str, folders: Sequence[Path]) -> list[Path]:
    return [] if name == DEFAULT_CONFIG else [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders]


def check_user_folder(folder: Path) -> None:
    """Checks that a config folder exists, and that no built-in file would hide one of its files."""
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder}: there is no such folder.")
    if folder.resolve() == package_resource("conf"):
        return
    for built_in in package_resource("conf").rglob("*.yaml"):
        if (clashing := folder / built_in.relative_to(package_resource("conf"))).exists():
            raise UserError(f"{clashing} has the name of a built-in file, which would win over it. Rename it.")
