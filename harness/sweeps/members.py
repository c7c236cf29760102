"""Validates the runs of a sweep, and gives each an identity and a folder name that follow from its settings."""

import difflib
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.errors import UserError
from harness.core.settings.base import BaseSettings
from harness.distributed.settings import SlurmSettings
from harness.settings.aggregate import ABSENT, Settings, get_config_value, is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.former_defaults import former_defaults
from harness.storage.cache import hash_json
from harness.sweeps.grid import GridPoint, SweepGrid
from harness.sweeps.manifest import ManifestEntry
from harness.sweeps.prefetch import PrefetchResult

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 80
MAX_SUBDIR_BYTES = 220
"""A file name may have 255 bytes, and the names of logs and replaced folders add to the run's."""
RESERVED_NAMES = re.compile(r"\.sweep|replaced|plots|report(_\w+)?\.\w+")
"""The names that the sweep directory needs for itself."""


@dataclass(frozen=True)
class Member:
    """One run of a sweep, with its settings and its resolved inputs."""

    identity: str
    """A hash of everything that affects its result."""
    entry: ManifestEntry
    settings: Settings
    inputs: PrefetchResult
    label_parts: list[str]
    """Readable words for what distinguishes its seed group from the others."""
    parents: dict[str, "Member"]
    """The runs whose results it needs, by their step."""
    matched_seed: int | None
    """The seed that it or its parents sweep, by which children are matched to it."""


@dataclass(frozen=True)
class Lineage:
    """A run's position in a pipeline."""

    step: str | None
    links: dict[str, list[str]]
    """For each key that refers to parents, their steps."""
    parents: dict[str, Member]
    matched_seed: int | None
    hash_salt: tuple[str, ...] = ()
    """Its step, if an earlier step has a run with the same settings and the two hashes would otherwise be equal."""


def validate_point(grid: SweepGrid, point: GridPoint, number: int, composer: Composer) -> tuple[GridPoint, Settings]:
    """Returns the point with its folder, and its validated settings. `number` is Hydra's job number."""
    try:
        settings = composer.settings(point.overrides, None if grid.is_single_run else number)
        folder = None if grid.is_single_run else composer.get_sweep_subdir(point.overrides, number, settings)
        if folder is not None:
            _check_subdir(folder)
        _check_sweep_constraints(settings, grid)
    except UserError as error:
        raise UserError(_locate_error(error, grid, point)) from None
    return replace(point, folder=folder), settings


def _locate_error(error: UserError, grid: SweepGrid, point: GridPoint) -> str:
    """Returns the error's message with the step, the arm and the swept values for which it occurred."""
    message = f"In the step {grid.step}: {error}" if grid.step else str(error)
    for override in point.overrides:
        if grid.name and isinstance(override.value, list) and re.match(rf"{re.escape(override.key)}[=:]", str(error)):
            commas = ",".join(map(str, override.value))
            return f"{message}\nA YAML list is one value. To sweep, write commas, as in `{override.key}: {commas}`."
    swept = " ".join(override.text for override in point.overrides if override.key in point.swept)
    if not swept:
        return message
    arm = f" of the arm {point.arm}" if point.arm else ""
    return f"{message}\nThat is in the run{arm} with: {swept}"


def _check_subdir(folder: str) -> None:
    parts = Path(folder).parts
    if not parts or Path(folder).is_absolute() or ".." in parts or RESERVED_NAMES.fullmatch(parts[0]):
        raise UserError(
            f"hydra.sweep.subdir={folder}: name a folder inside the sweep directory that the sweep does not use itself."
        )
    if max(len(part.encode()) for part in parts) > MAX_SUBDIR_BYTES:
        raise UserError(
            f"hydra.sweep.subdir={folder} is longer than {MAX_SUBDIR_BYTES} bytes. Leave keys out with "
            "hydra.job.config.override_dirname.exclude_keys."
        )


def warn_of_mistyped_metric(metric: str, all_settings: Iterable[Settings]) -> None:
    """Warns of a near miss. It cannot be an error, since a stage may log metrics that its settings do not list."""
    known = {f"eval/{name}" for settings in all_settings for name in settings.shown_metrics()}
    if metric not in known and (near := difflib.get_close_matches(metric, known, n=1, cutoff=0.85)):
        log.warning("select.metric is %s, which may never be logged. Did you mean %s?", metric, near[0])


def _check_sweep_constraints(settings: Settings, grid: SweepGrid) -> None:
    eval_every = settings.train.eval_every or math.inf
    max_steps = settings.train.max_steps or math.inf
    if grid.search and grid.search.prune and eval_every >= max_steps:
        raise UserError("search.prune needs validation during training. Set train.eval_every, below train.max_steps.")
    if settings.run.resume in ("never", "must"):
        raise UserError(
            f"run.resume={settings.run.resume}: a sweep resumes its runs by itself. Use --rerun to repeat them."
        )
    cluster = settings.cluster
    if isinstance(cluster, SlurmSettings) and 0 < cluster.gpus_per_node < (settings.engine.processes or 0):
        raise UserError("engine.processes is more than cluster.gpus_per_node. Remove it.")


def get_default_root(grid: SweepGrid, config_name: str) -> Path:
    """Returns the sweep directory to use if `run.dir` is not set.

    It follows from the sweep file's name, or else from the swept keys and the fixed values, so that the same command
    with more values or seeds finds it again.
    """
    if grid.name:
        return Path.cwd() / "runs" / grid.name
    axes = {key: values for key, values in grid.params.items() if key != "seed"}
    swept = sorted(key for key, values in axes.items() if len(values) > 1)
    fixed = {key: values[0].value for key, values in axes.items() if key not in swept and not is_hash_exempt(key)}
    words = ["compare" if grid.is_from_compare else "sweep", *(key.rpartition(".")[2] for key in swept)]
    return Path.cwd() / "runs" / _make_folder_name(words, hash_json(config_name, swept, fixed))


def describe_member(
    point: GridPoint, settings: Settings, inputs: PrefetchResult, keys: Sequence[str], lineage: Lineage
) -> Member:
    """Computes a run's identity, its name and its manifest entry. `keys` are those that any point of the grid sets."""
    values = _get_values(point, settings, keys)
    parents = list(lineage.parents.values())
    cell = _hash_seed_group(point, settings, inputs, values, lineage)
    identity = hash_json(cell, settings.seed, *(parent.identity for parent in parents))[:16]

    arms = [point.arm] if point.arm else []
    swept_words = {
        key: f"{key.rpartition('.')[2]}_{_shorten(values.get(key))}"
        for key in point.swept
        if values.get(key) != point.arm
    }
    parent_words = [word for parent in parents for word in parent.label_parts]
    label_parts = [*arms, *(word for key, word in swept_words.items() if key != "seed"), *parent_words]
    name_parts = [lineage.step] if lineage.step else []
    name_parts += [*arms, *swept_words.values()]
    if parent_words:
        name_parts += ["from", *parent_words]

    reported = {key: value for key, value in values.items() if key in point.swept or not is_hash_exempt(key)}
    if point.role:
        reported.pop("eval.test", None)  # the role already says it
    entry = ManifestEntry(
        name=str(Path(point.folder))
        if point.folder
        else _make_folder_name(name_parts or [settings.stage.name], identity),
        arms=arms,
        cell=cell,
        values=reported | _get_parent_values(lineage.parents),
        seeds=[settings.seed, *(seed for parent in parents for seed in parent.entry.seeds)],
        cell_name=" ".join([*label_parts, f"({cell[:4]})"]),
        step=lineage.step or "",
        parents=[parent.identity for parent in parents],
        role=point.role,
    )
    return Member(identity, entry, settings, inputs, label_parts, lineage.parents, lineage.matched_seed)


def _hash_seed_group(
    point: GridPoint, settings: Settings, inputs: PrefetchResult, values: Mapping[str, object], lineage: Lineage
) -> str:
    """Hashes all that affects a run's result, except its seed. Stored sweeps depend on this staying the same."""
    hashed = {key: value for key, value, is_path in settings.result_affecting_values() if not is_path and key != "seed"}
    hashed |= {key: values.get(key) for key in point.extra_hashed_keys}
    parent_groups = {key: [lineage.parents[step].entry.cell for step in steps] for key, steps in lineage.links.items()}
    contents = [inputs.fingerprint]
    if inputs.images:
        contents.append(inputs.images)
    return hash_json(_drop_defaults(hashed, settings), *contents, *parent_groups.items(), *lineage.hash_salt)[:16]


def _get_values(point: GridPoint, settings: Settings, keys: Sequence[str]) -> dict[str, object]:
    """Returns the value of each key that the run's settings have. The value of a group is the preset that was named."""
    given = {override.key: override.value for override in point.overrides}
    resolved = settings.to_dict()
    values = {key: given[key] if key in given and "." not in key else get_config_value(resolved, key) for key in keys}
    return {key: value for key, value in values.items() if value is not ABSENT}


def _get_parent_values(parents: Mapping[str, Member]) -> dict[str, object]:
    """Returns the values and the arm of each parent, under keys of the form `STEP:KEY`."""
    values: dict[str, object] = {}
    for step, parent in parents.items():
        own = dict(parent.entry.values)
        if parent.entry.arms:
            own["arm"] = parent.entry.arms[0]
        values |= {f"{step}:{key}": value for key, value in own.items() if key != "seed"}
    return values


def _drop_defaults(values: Mapping[str, object], settings: Settings) -> dict[str, object]:
    """Leaves out the defaults, so that a key which a later version adds does not change the hash of every run.

    Where a default has changed, the former one is left out, so that a hash always stands for the same values.
    """
    former = former_defaults(settings)

    def is_default(key: str, value: object) -> bool:
        if key in former:
            return value == former[key]
        *path, name = key.split(".")
        section: object = settings
        for part in path:
            section = getattr(section, part, None)
        if not isinstance(section, BaseSettings) or name not in type(section).model_fields:
            return False
        return bool(value == type(section).model_fields[name].default)

    return {key: value for key, value in values.items() if not is_default(key, value)}


def _shorten(value: object) -> str:
    """Formats a value for a folder name. Only the last part of a path is kept."""
    return f"{value:g}" if isinstance(value, float) else str(value).rstrip("/").rpartition("/")[2]


def _make_folder_name(words: Iterable[str], identity: str) -> str:
    readable = "-".join(re.sub(r"[^A-Za-z0-9.-]+", "_", word).strip("_.-") for word in words)
    return f"{readable[:MAX_NAME_LENGTH].strip('-') or 'run'}-{identity[:8]}"
