"""The base classes and field types from which every group of settings is built."""

import glob
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from harness.core.errors import UserError

T = TypeVar("T")
ConfigValues = dict[str, Any]
"""Nested keys and values before validation, or as JSON. OmegaConf and pydantic give them no narrower type."""
SCRATCH = "scratch:"
"""The prefix of the name of a model that is trained from scratch."""
MANIFEST = "manifest:"
"""The prefix of the path of a file that lists token shards."""


@dataclass(frozen=True)
class SettingsContext:
    """The facts about a run's other groups that can leave one group's keys without effect."""

    stage_name: str
    allows_dropout: bool
    clipping_keys: tuple[str, ...]
    """The keys of gradient clipping that are in use, such as `train.max_grad_norm`."""
    has_weight_decay: bool


class BaseSettings(BaseModel):
    """The typed keys of one group. A key's default is written here, and nowhere else."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    hash_exempt: ClassVar[frozenset[str]] = frozenset()
    """Keys that change cost or bookkeeping, but not the trained model."""
    path_keys: ClassVar[frozenset[str]] = frozenset()
    """Keys that say where something is. Runs are compared by what is found there."""

    def needs(self) -> Mapping[str, str]:
        """Returns the capabilities that another part must offer, each with the reason."""
        return {}

    def offers(self) -> frozenset[str]:
        """Returns the capabilities that this part offers to the others."""
        return frozenset()

    def packages(self) -> Mapping[str, str]:
        """Returns the optional packages that must be installed, each with the setting that needs it."""
        return {}

    def code_files(self) -> dict[Path, str]:
        """Returns the user's files that its keys name, each with that key."""
        return {}

    def get_path_keys(self) -> frozenset[str]:
        """Returns the keys that say where something is, including any that follow from the values."""
        return self.path_keys

    def named_code(self) -> list[str]:
        """Returns the values of its keys that may name the user's code, as `FILE.py:NAME` or `MODULE:NAME`."""
        return []

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        """Yields a warning for each key without effect. That is no error, as a sweep may set it for all its runs."""
        return iter(())

    @classmethod
    def defaults(cls, *keys: str) -> dict[str, object]:
        """Returns the default of each of the keys."""
        return {key: cls.model_fields[key].get_default() for key in keys}

    def get_value(self, key: str) -> Any:
        """Returns the value of a key, or of the entry `KEY.NAME` of a mapping. It is None if there is none."""
        name, _, entry = key.partition(".")
        value = getattr(self, name, None)
        return (value or {}).get(entry) if entry else value

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Returns a copy with other values, which are not validated. Their keys are those of `get_value`."""
        update: dict[str, Any] = {}
        for key, value in values.items():
            name, _, entry = key.partition(".")
            if entry:
                entries = {**(update.get(name, getattr(self, name)) or {}), entry: value}
                value = {each: item for each, item in entries.items() if item is not None}
            update[name] = value
        return self.model_copy(update=update)

    def changed_keys(self, *keys: str) -> list[str]:
        """Returns those of the keys whose values are not the defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]


class RegisteredSettings(BaseSettings):
    """Settings that select one registered implementation of a group."""

    group_name: ClassVar[str]
    default_choice: ClassVar[str | None] = None
    """The choice for a config that lacks the group, as one from before the group existed does."""
    implementation: ClassVar[str | Callable[..., Any]]
    """The class or function that these settings build. A `module:attribute` string avoids importing torch until a run
    needs it.
    """

    name: str

    def build(self, *arguments: object) -> Any:
        """Calls the implementation with these settings and the arguments."""
        if not hasattr(type(self), "implementation"):
            raise UserError(f"{self.group_name}={self.name} names no `implementation`. Set one in its settings class.")
        return import_implementation(type(self).implementation)(self, *arguments)

    @property
    def display_name(self) -> str:
        """What the choice is called in a run's summary."""
        return self.name

    def chosen_parts(self) -> list[tuple[str, str]]:
        """Returns the key and the name of each registered part that these settings choose."""
        return [(self.group_name, self.name)]

    def distance_to(self, other: Self) -> float:
        """Returns how unlike another choice is. An error message suggests the nearest alternatives first."""
        return 0


def import_implementation(implementation: str | Callable[..., Any]) -> Any:
    """Returns the object that a `module:attribute` string names. Any other value is returned as it is."""
    if not isinstance(implementation, str):
        return implementation
    module, _, attribute = implementation.partition(":")
    return getattr(importlib.import_module(module), attribute)


def find_nested_settings(annotation: object) -> type[BaseSettings] | None:
    """Returns the settings class that a field holds, alone or in a list or a mapping. Any other field gives None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseSettings):
        return annotation
    return next(filter(None, map(find_nested_settings, get_args(annotation))), None)


def as_list(value: T) -> T | list[str]:
    """Returns a lone string as a list of one, and any other value as it is."""
    return [value] if isinstance(value, str) else value


def split_at_commas(value: T) -> T | list[str]:
    """Returns the comma-separated items of a string, and any other value as it is."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def to_absolute(path: str) -> str:
    if not path.strip() or "\0" in path:
        raise ValueError("is not a usable path")
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (no symlink is followed)


def to_absolute_if_local(name: str) -> str:
    """Makes a name absolute if it exists on disk, so that stored settings work from any folder."""
    if prefix := next(filter(name.startswith, (SCRATCH, MANIFEST)), None):
        return prefix + to_absolute_if_local(name.removeprefix(prefix))
    path = to_absolute(name)
    return path if os.path.lexists(path) or next(glob.iglob(path, recursive=True), None) else name  # noqa: PTH207


def package_resource(name: str) -> Path:
    """Returns the folder `conf` or `sweeps`, which lies beside the package in a checkout and inside it in a wheel."""
    package = Path(__file__).resolve().parents[2]
    in_wheel = package / "resources" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


Names = Annotated[list[str], BeforeValidator(split_at_commas)]
LocalPath = Annotated[str, AfterValidator(to_absolute)]
Location = Annotated[str, AfterValidator(to_absolute_if_local)]
"""The type of a key that holds a local path or a Hub id. A local path is made absolute."""
Locations = Annotated[list[Location], BeforeValidator(as_list)]
