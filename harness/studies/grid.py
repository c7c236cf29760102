"""From a command line or a sweep file to the list of its members' overrides."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from harness.config.base import Section, shipped
from harness.config.compose import Composer
from harness.config.overrides import MAX_SWEEP_MEMBERS, Override
from harness.config.settings import GROUPS
from harness.errors import UserError, did_you_mean, not_one_of

Axes = dict[str, list[Override]]
"""For each key, the values that it takes."""


class Selection(Section):
    metric: str = "eval/loss"
    mode: Literal["min", "max"] = "min"


class SweepFile(Section):
    params: dict[str, Any] = {}
    arms: dict[str, dict[str, Any] | None] = {}
    select: Selection | None = None


@dataclass(frozen=True)
class Point:
    arm: str | None
    overrides: tuple[Override, ...]
    swept: tuple[str, ...]
    """The keys that set it apart from other members."""


@dataclass(frozen=True)
class Grid:
    name: str | None
    params: Axes
    arms: Mapping[str, Axes] = field(default_factory=dict)
    select: Selection | None = None

    def points(self) -> Iterator[Point]:
        arms: Mapping[Any, Axes] = self.arms or {None: {}}
        size = sum(math.prod(map(len, (self.params | own).values())) for own in arms.values())
        if size > MAX_SWEEP_MEMBERS:
            raise UserError(f"The sweep has {size:,} members; the limit is {MAX_SWEEP_MEMBERS:,}. Narrow it.")
        for arm, own in arms.items():
            axes = self.params | own
            swept = tuple(key for key, values in axes.items() if len(values) > 1 or key in own)
            yield from (Point(arm, overrides, swept) for overrides in product(*axes.values()))


def grid_of_command(composer: Composer, overrides: Sequence[str], *, use_config: bool) -> Grid:
    """With `use_config`, as under Hydra's -m, the config's `hydra.sweeper.params` are swept too."""
    typed = _axes(composer, overrides)
    configured = composer.sweeper_params([values[0] for values in typed.values()]) if use_config else {}
    return Grid(None, _axes_of_mapping(composer, configured) | typed)


def grid_of_file(composer: Composer, name: str, overrides: Sequence[str]) -> Grid:
    """The command line wins, over the arms too."""
    path = _find(name)
    file, typed = _read(path), _axes(composer, overrides)
    try:
        params = _axes_of_mapping(composer, file.params) | typed
        arms = {arm: _axes_of_mapping(composer, own or {}) for arm, own in file.arms.items()}
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    arms = {arm: {key: values for key, values in own.items() if key not in typed} for arm, own in arms.items()}
    return Grid(path.stem, params, arms, file.select)


def _axes(composer: Composer, overrides: Sequence[str]) -> Axes:
    axes: Axes = {}
    for values in map(composer.parse, overrides):
        first = values[0]
        if len(values) == 1 and first.key in GROUPS and isinstance(first.value, dict):
            settings = (_as_is(f"{first.key}.{key}", value) for key, value in first.value.items())
            axes |= {setting.key: [setting] for setting in settings}
        else:
            axes[first.key] = values
    return axes


def _axes_of_mapping(composer: Composer, params: Mapping[str, Any]) -> Axes:
    """Text is read as on the command line. A YAML list or mapping is one value, unless it is a group's keys."""
    axes: Axes = {}
    for key, value in params.items():
        if key in GROUPS and isinstance(value, dict):
            axes |= _axes_of_mapping(composer, {f"{key}.{inner}": item for inner, item in value.items()})
        elif isinstance(value, dict | list):
            axes[key.lstrip("+")] = [_as_is(key.lstrip("+"), value)]
        else:
            axes |= _axes(composer, [f"{key}={'null' if value is None else value}"])
    return axes


def _as_is(key: str, value: Any) -> Override:
    return Override(key, value, f"{key}={value}")


def _find(name: str) -> Path:
    folders = (Path("sweeps"), shipped("sweeps"))  # the user's own come first
    for path in (Path(name), *(folder / f"{name}.yaml" for folder in folders)):
        if path.is_file():
            return path
    raise UserError(not_one_of("sweep", name, {file.stem for folder in folders for file in folder.glob("*.yaml")}))


def _read(path: Path) -> SweepFile:
    try:
        with path.open("rb") as stream:  # YAML itself says how bytes are decoded
            return SweepFile.model_validate(OmegaConf.to_container(OmegaConf.load(stream)))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "the file"
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(key, SweepFile.model_fields)
            raise UserError(f"{path}: there is no key {key}.{hint} Settings go under params or arms.") from None
        raise UserError(f"{path}: {key}: {problem['msg']}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError) as error:
        raise UserError(f"{path} is not a YAML mapping in UTF-8: {' '.join(str(error).split())}") from None
