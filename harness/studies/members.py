"""A sweep's members, known by their settings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.base import Section
from harness.config.cluster import SlurmSettings
from harness.config.compose import Composer
from harness.config.settings import GROUPS, INCIDENTAL_GROUPS, Settings
from harness.errors import UserError
from harness.storage.cache import digest
from harness.studies.fetching import Found
from harness.studies.grid import Grid, Point
from harness.studies.ledger import Entry

NAME_LENGTH = 80


@dataclass(frozen=True)
class Member:
    identity: str
    entry: Entry
    settings: Settings
    found: Found


def validated(grid: Grid, composer: Composer) -> list[tuple[Point, Settings]]:
    """All of them, before anything is fetched or submitted."""
    members = []
    for point in grid.points():
        try:
            settings = composer.settings(point.overrides)
            _check_suits_a_sweep(settings)
        except UserError as error:
            which = " ".join(override.text for override in point.overrides if override.key in point.swept)
            arm = f" of the arm {point.arm}" if point.arm else ""
            raise UserError(f"{error}\nThat is in the member{arm} with: {which}" if which else str(error)) from None
        members.append((point, settings))
    if len({settings.run.dir for _, settings in members}) > 1:
        raise UserError("run.dir is the root of a sweep, and must be the same for all its members.")
    return members


def _check_suits_a_sweep(settings: Settings) -> None:
    if settings.run.resume in ("never", "must"):
        raise UserError(f"run.resume={settings.run.resume}: a sweep runs what is missing. --rerun repeats members.")
    cluster = settings.cluster
    if isinstance(cluster, SlurmSettings) and 0 < cluster.gpus_per_node < (settings.engine.processes or 0):
        raise UserError("engine.processes is more than cluster.gpus_per_node. Remove it.")


def default_root(grid: Grid, config_name: str) -> Path:
    """From the file's name, or from what the command holds fixed, so that a wider grid finds it again."""
    if grid.name:
        return Path.cwd() / "runs" / grid.name
    deciding = {key: values for key, values in grid.params.items() if key != "seed"}
    swept = sorted(key for key, values in deciding.items() if len(values) > 1)
    fixed = {key: values[0].value for key, values in deciding.items() if key not in swept and not _is_incidental(key)}
    words = ["sweep", *(key.rpartition(".")[2] for key in swept)]
    return Path.cwd() / "runs" / _folder_name(words, digest(config_name, swept, fixed))


def describe_member(point: Point, settings: Settings, found: Found, columns: Sequence[str]) -> Member:
    """`columns` are the keys that any member of the grid was given."""
    given = {override.key: override.value for override in point.overrides}
    resolved = settings.to_dict()
    values = {key: given[key] if key in given and "." not in key else _look_up(resolved, key) for key in columns}
    deciding = {key: value for key, value, locates in settings.deciding_values() if not locates and key != "seed"}
    # What does not affect the result still sets members apart when it is swept.
    deciding |= {key: values[key] for key in point.swept if _is_incidental(key)}
    cell = digest(_without_defaults(deciding, settings), found.fingerprint)[:16]
    identity = digest(cell, settings.seed)[:16]
    words = [f"{key.rpartition('.')[2]}_{_short(values[key])}" for key in point.swept if values[key] != point.arm]
    name = _folder_name([point.arm, *words] if point.arm else words or [settings.stage.name], identity)
    shown = {key: value for key, value in values.items() if key in point.swept or not _is_incidental(key)}
    return Member(identity, Entry(name, [point.arm] if point.arm else [], cell, shown), settings, found)


def _without_defaults(values: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """So that a key which a later version adds does not turn every finished member into a new one."""

    def is_default(key: str, value: Any) -> bool:
        *parents, name = key.split(".")
        section: Any = settings
        for part in parents:
            section = getattr(section, part, None)
        return (
            isinstance(section, Section) and name in dict(section) and value == type(section).model_fields[name].default
        )

    return {key: value for key, value in values.items() if not is_default(key, value)}


def _is_incidental(key: str) -> bool:
    group, _, name = key.partition(".")
    return group in INCIDENTAL_GROUPS or (group in GROUPS and name in GROUPS[group].incidental)


def _look_up(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values.get("name", values) if isinstance(values, dict) else values


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).rstrip("/").rpartition("/")[2]


def _folder_name(words: Iterable[str], identity: str) -> str:
    readable = "-".join(re.sub(r"[^A-Za-z0-9.-]+", "_", word).strip("_.-") for word in words)
    return f"{readable[:NAME_LENGTH].strip('-') or 'run'}-{identity[:8]}"
