"""Hydra's own keys: those that are supported, the errors for the others, and the values of `${hydra:...}`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from harness.core.errors import UserError
from harness.core.settings.base import ConfigValues, to_absolute
from harness.settings.composition.launcher_keys import is_launcher_key, to_cluster_values
from harness.settings.composition.overrides import Override
from harness.settings.composition.partial_config import COMPLETED_PREFIX

RUN_DIR = "hydra.run.dir"
SWEEP_DIR = "hydra.sweep.dir"
SWEEP_SUBDIR = "hydra.sweep.subdir"
DIRNAME = "hydra.job.config.override_dirname"
# Those that a file or the command line may set, with their defaults.
DEFAULTS: ConfigValues = {
    RUN_DIR: None,
    SWEEP_DIR: None,
    SWEEP_SUBDIR: None,
    "hydra.job.name": "train",
    f"{DIRNAME}.kv_sep": "=",
    f"{DIRNAME}.item_sep": ",",
    f"{DIRNAME}.exclude_keys": [],
}
ONLY_IN_FILES = ("hydra.sweeper.params", "hydra.searchpath")
# These values ask for what we do anyway.
HARMLESS = {"hydra.job.chdir": False, "hydra.output_subdir": None, "hydra.verbose": False, "hydra.mode": "RUN"}
# Hydra fills these in as it composes.
FILLED_IN = ("hydra.runtime.", "hydra.overrides.", "hydra.job.override_dirname", "hydra.job.config_name")
FIXES = {
    "hydra.sweeper.params": "Put it in a config file, or give the values themselves as overrides",
    "hydra.sweeper": "For a search, use a sweep file",
    "hydra.searchpath": "Use --config-dir",
    "hydra.job.chdir": "The working directory never changes. Remove it",
    "hydra.job.env": "Export the variable in the shell, or in cluster.setup",
    "hydra.output_subdir": "A run keeps its settings in config.yaml. Remove it",
    "hydra.mode": "For a sweep, add -m",
}
OUTPUT_DIR = ("${hydra:runtime.output_dir}", "${hydra.runtime.output_dir}")


def is_hydra_key(key: str) -> bool:
    return key.partition(".")[0].partition("/")[0] == "hydra"


def set_in_files(composed: DictConfig, untouched: DictConfig) -> ConfigValues:
    """Returns the keys that a user's files set, by comparing their config with one that sets none."""
    given = dict(_flat("hydra", OmegaConf.to_container(composed.hydra)))
    usual = dict(_flat("hydra", OmegaConf.to_container(untouched.hydra)))
    changed = [key for key in given | usual if given.get(key, "???") != usual.get(key, "???")]
    return {key: given.get(key) for key in changed if not key.startswith((*FILLED_IN, *ONLY_IN_FILES))}


@dataclass(frozen=True)
class HydraKeys:
    """Hydra's keys for one run, or for one of the runs of a sweep."""

    in_files: Mapping[str, object]
    overrides: Sequence[Override]
    number: int | None
    """Its place in a sweep, or None for a single run."""

    def __post_init__(self) -> None:
        for key, value in self.given().items():
            if not is_launcher_key(key):
                self._check(key, value)
        other_mode_keys = (SWEEP_DIR, SWEEP_SUBDIR) if self.number is None else (RUN_DIR,)
        unused = [key for key in other_mode_keys if key in self._typed()]
        if unused and not self.given().get(self.folder_key):
            key = unused[0]
            kind = "a sweep" if self.number is None else "a single run"
            raise UserError(f"{key} is for {kind}, and would have no effect here. Set {self.folder_key} or run.dir.")

    @property
    def folder_key(self) -> str:
        return RUN_DIR if self.number is None else SWEEP_DIR

    def given(self) -> ConfigValues:
        """Returns the keys that the user has set."""
        deleted = {override.key for override in self.overrides if override.deletes}
        return {key: value for key, value in {**self.in_files, **self._typed()}.items() if key not in deleted}

    def get_cluster_values(self) -> ConfigValues:
        """Returns the `cluster` keys that Hydra's launcher stands for. As in Hydra, one in a file waits for -m."""
        values = to_cluster_values(self.given())
        return values if self.number is not None or any(map(is_launcher_key, self._typed())) else {}

    def choose_folder(self, run_dir: object) -> tuple[object, bool]:
        """Returns the value of `run.dir`, and whether Hydra's key for the folder must agree with it.

        Either key names the folder, and the command line wins over the files.
        """
        run_dir = None if run_dir in OUTPUT_DIR else run_dir
        if not self.given().get(self.folder_key):
            return run_dir, False
        is_typed = self.folder_key in self._typed()
        run_dir_is_typed = any(override.key in ("run", "run.dir") for override in self.overrides)
        if run_dir is None or (is_typed and not run_dir_is_typed):
            return f"${{{self.folder_key}}}", False
        return run_dir, is_typed == run_dir_is_typed

    def node(self, composed: DictConfig, *, has_folder: bool) -> ConfigValues:
        """Returns the `hydra` node that interpolations read. It holds only what is true of this run."""
        values = DEFAULTS | {key: value for key, value in self.given().items() if key in DEFAULTS}
        texts = [override.text for override in self.overrides if not is_hydra_key(override.key)]
        values |= {
            "hydra.mode": "RUN" if self.number is None else "MULTIRUN",
            "hydra.job.num": self.number,
            "hydra.job.override_dirname": self._override_dirname(values),
            "hydra.job.config_name": composed.hydra.job.config_name.removeprefix(COMPLETED_PREFIX),
            "hydra.overrides.task": [text.replace("${", "\\${") for text in texts],
            "hydra.runtime.cwd": str(Path.cwd()).replace("${", "\\${"),
            "hydra.runtime.version": composed.hydra.runtime.version,
            "hydra.runtime.choices": OmegaConf.to_container(composed.hydra.runtime.choices),
            "hydra.runtime.output_dir": "${run.dir}" if has_folder and self.number is None else None,
        }
        return _nested(values)

    def shown(self) -> ConfigValues:
        """Returns the keys that take effect, as a config file would set them."""
        return _nested({key: value for key, value in self.given().items() if key in DEFAULTS})

    def text(self) -> str:
        """Returns the user's values as JSON, in which to look for interpolations."""
        return json.dumps(self.given(), default=str)

    def _typed(self) -> ConfigValues:
        typed = (override for override in self.overrides if is_hydra_key(override.key) and not override.deletes)
        return {key: value for each in typed for key, value in _flat(each.key.replace("/", "."), each.value)}

    def _check(self, key: str, value: object) -> None:
        if key in DEFAULTS:
            takes_list = isinstance(DEFAULTS[key], list)
            if not isinstance(value, list if takes_list else str) and (value is not None or DEFAULTS[key] is not None):
                raise UserError(f"{key}={value}: should be {'a list of keys' if takes_list else 'text'}.")
            return
        value = getattr(value, "name", value)  # hydra.mode is an enum
        is_multirun = (key, value) == ("hydra.mode", "MULTIRUN") and self.number is not None
        if not is_multirun and (key not in HARMLESS or value != HARMLESS[key]):
            fix = next((text for start, text in FIXES.items() if key.startswith(start)), "Remove it")
            raise UserError(f"{key} cannot be honoured, because Hydra only composes the config here. {fix}.")

    def _override_dirname(self, values: ConfigValues) -> str:
        """Returns Hydra's name for the overrides, without those that name the folder or refer to this name."""
        excluded = {"run.dir", *values[f"{DIRNAME}.exclude_keys"]}
        texts = [
            override.text
            for override in self.overrides
            if not is_hydra_key(override.key)
            and override.key not in excluded
            and "override_dirname" not in override.text
        ]
        return str(values[f"{DIRNAME}.item_sep"].join(sorted(texts)).replace("=", values[f"{DIRNAME}.kv_sep"]))


def look_up_in_hydra(key: str, *, _root_: DictConfig) -> object:
    """Resolves `${hydra:KEY}`. OmegaConf passes the whole config as `_root_`."""
    absent = object()
    value = OmegaConf.select(_root_, f"hydra.{key}", default=absent)
    if value is absent:
        raise ValueError(f"${{hydra:{key}}} has no value for this run")
    return to_absolute(value) if key == "runtime.output_dir" else value


def _flat(key: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(f"{key}.{name}", inner)
    else:
        yield key, value


def _nested(values: Mapping[str, object]) -> ConfigValues:
    """Returns the `hydra` node that holds those of the dotted keys that have a value."""
    node: ConfigValues = {}
    for key, value in values.items():
        if value is not None:
            _, *parents, name = key.split(".")
            reduce(lambda within, parent: within.setdefault(parent, {}), parents, node)[name] = value
    return node
