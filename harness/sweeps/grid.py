"""Expands a command line or a sweep file into the overrides of each run."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

from harness.core.errors import UserError, not_one_of
from harness.settings.aggregate import GROUPS, is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.composition.hydra_keys import is_hydra_key
from harness.settings.composition.overrides import MAX_SWEEP_RUNS, Override
from harness.sweeps.schema import PipelineStep, SearchSettings, SelectSettings, SweepFile, TuneSettings, read_sweep_file
from harness.sweeps.search.sampling import Axes, is_swept, sample_trials

STEP_OVERRIDE = re.compile(r"([\w-]+):(.*)", re.DOTALL)
"""Matches `STEP:KEY=VALUE`, an override for one step of a pipeline."""


@dataclass(frozen=True)
class GridPoint:
    """One combination of values in a grid."""

    arm: str | None
    overrides: tuple[Override, ...]
    swept: tuple[str, ...]
    """The keys that distinguish it from the other points."""
    extra_hashed_keys: tuple[str, ...]
    """The swept keys that do not affect the result, such as `engine`, but are hashed so that the runs stay distinct."""
    folder: str | None = None
    """The folder within the sweep directory that `hydra.sweep.subdir` gives it."""
    role: str = ""
    """Its `ManifestEntry.role`."""


SampleTrials = Callable[[Axes, Callable[[Axes], list[GridPoint]]], Iterable[Axes]]
"""Yields the trials of one arm, given its values and a function that returns the points of a trial."""


@dataclass(frozen=True)
class SweepGrid:
    """The values that a sweep, or one step of a pipeline, gives each key. Every arm is crossed with `params`."""

    name: str | None
    """The name of the sweep file, or None for a sweep on the command line."""
    params: Axes
    arms: Mapping[str, Axes] = field(default_factory=dict)
    select: SelectSettings | None = None
    search: SearchSettings | None = None
    step: str | None = None
    """Its name in a pipeline."""
    only_arms: frozenset[str] = frozenset()
    """The arms to run. If it is empty, all are run."""
    is_single_run: bool = False
    """Whether the command describes a single run, which is a sweep only because it is submitted to a cluster."""

    tune: TuneSettings | None = None
    score_untuned: bool = False
    is_from_compare: bool = False
    """Whether `harness compare` made it, which also holds out validation and test data where there is none."""

    @property
    def is_comparison(self) -> bool:
        """Whether each combination of swept values is an arm of its own."""
        return self.is_from_compare or self.tune is not None or self.score_untuned

    @property
    def has_waves(self) -> bool:
        """Whether some of its runs follow from the results of others."""
        return self.tune is not None or (self.search is not None and self.search.sampler == "tpe")

    def points(self, sample: SampleTrials | None = None) -> Iterator[GridPoint]:
        """Yields every combination of values, or those that the search samples: at random, unless `sample` is given."""
        arms: list[tuple[str | None, Axes]] = [*self.arms.items()] or [(None, {})]
        check_size(sum(self._count_points(self.params | arm_axes) for _, arm_axes in arms))
        result_values = [_get_result_affecting_values(arm_axes) for _, arm_axes in arms]
        for arm, arm_axes in arms:
            if self.only_arms and arm not in self.only_arms:
                continue
            axes = self.params | arm_axes
            swept = tuple(key for key, values in axes.items() if is_swept(values) or key in arm_axes)
            # Arms that compare engines, for example, agree in everything that affects the result.
            has_equal_arm = result_values.count(_get_result_affecting_values(arm_axes)) > 1
            hashed = tuple(key for key in swept if is_hash_exempt(key) and (has_equal_arm or is_swept(axes[key])))
            list_points = partial(_list_points, GridPoint(arm, (), swept, hashed))
            if sample:
                trials = sample(axes, list_points)
            else:
                trials = sample_trials(axes, self.search) if self.search else [axes]
            for trial in trials:
                yield from list_points(trial)

    def _count_points(self, axes: Axes) -> int:
        if self.search:
            return self.search.trials * len(axes.get("seed", [0]))
        return math.prod(map(len, axes.values()))


def _list_points(template: GridPoint, axes: Axes) -> list[GridPoint]:
    return [replace(template, overrides=overrides) for overrides in product(*axes.values())]


def _get_result_affecting_values(axes: Axes) -> dict[str, list[object]]:
    return {key: [override.value for override in values] for key, values in axes.items() if not is_hash_exempt(key)}


def filter_arms(grids: Sequence[SweepGrid], names: Sequence[str]) -> list[SweepGrid]:
    """Restricts the grids to the named arms. A step that has none of them runs in full."""
    known = {arm for grid in grids for arm in grid.arms}
    for name in names:
        if name not in known:
            raise UserError(not_one_of("--arm", name, known))
    return [replace(grid, only_arms=frozenset(names).intersection(grid.arms)) for grid in grids]


def check_size(runs: int) -> None:
    """Rejects a sweep with too many runs."""
    if runs > MAX_SWEEP_RUNS:
        raise UserError(f"The sweep has {runs:,} runs; the limit is {MAX_SWEEP_RUNS:,}. Sweep fewer values.")


def parse_command_grid(composer: Composer, overrides: Sequence[str], *, is_multirun: bool) -> SweepGrid:
    """Returns the grid of a command line. Under -m, the config's `hydra.sweeper.params` are swept too, as in Hydra."""
    given = _parse_overrides(composer, overrides)
    configured = composer.sweeper_params([values[0] for values in given.values()]) if is_multirun else {}
    return SweepGrid(None, _parse_params(composer, configured) | given, is_single_run=not is_multirun)


def load_grids(composer: Composer, name: str, overrides: Sequence[str]) -> list[SweepGrid]:
    """Returns the grid of a sweep file, or one for each step of a pipeline, with the overrides applied."""
    path, file = read_sweep_file(name)
    overrides_by_step = _group_by_step(overrides, path, file)
    common = _parse_overrides(composer, overrides_by_step[None])
    steps: list[tuple[str | None, PipelineStep]] = [*file.steps.items()] or [(None, file)]
    grids = []
    for step_name, step in steps:
        try:
            params = _parse_params(composer, file.params) | _parse_params(composer, step.params)
            arms = {arm: _parse_params(composer, values or {}) for arm, values in step.arms.items()}
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        grid = SweepGrid(path.stem, params, arms, step.select or file.select, step.search, step_name)
        grid = replace(grid, tune=file.tune, score_untuned=file.score_untuned)
        grid = _apply_overrides(grid, common, keep_parent_links=True)
        if step_name:
            own = _parse_overrides(composer, overrides_by_step[step_name])
            grid = _apply_overrides(grid, own, keep_parent_links=False)
        grids.append(grid)
    return grids


def override_grids(composer: Composer, grids: Sequence[SweepGrid], overrides: Sequence[str]) -> list[SweepGrid]:
    """Returns the grids of an earlier launch with further overrides. A new choice drops the keys of its group."""
    given = _parse_overrides(composer, overrides)
    dropped = tuple(f"{key}." for key in given if key in GROUPS)
    if "cluster" in given:
        dropped += ("hydra/launcher", "hydra.launcher")
    kept = [{key: values for key, values in grid.params.items() if not key.startswith(dropped)} for grid in grids]
    pairs = zip(grids, kept, strict=True)
    return [_apply_overrides(replace(grid, params=params), given, keep_parent_links=True) for grid, params in pairs]


def _group_by_step(overrides: Sequence[str], path: Path, file: SweepFile) -> dict[str | None, list[str]]:
    """Returns the overrides for each step, with those for all steps under None."""
    by_step: dict[str | None, list[str]] = {step: [] for step in (None, *file.steps)}
    for text in overrides:
        match = STEP_OVERRIDE.fullmatch(text)
        if not match:
            by_step[None].append(text)
        elif match[1] in file.steps:
            by_step[match[1]].append(match[2])
        elif file.steps:
            raise UserError(not_one_of(text, match[1], file.steps))
        else:
            raise UserError(f"{text}: {path} has no steps.")
    return by_step


def _apply_overrides(grid: SweepGrid, given: Axes, *, keep_parent_links: bool) -> SweepGrid:
    """Returns the grid with the command line's values in place of the file's, in the arms too.

    With `keep_parent_links`, a `${run:...}` is not replaced, so that `model.name=...` sets only the pipeline's start.
    """

    def is_kept(values: list[Override]) -> bool:
        return keep_parent_links and any("${run:" in str(override.value) for override in values)

    _check_arms_keep_their_meaning(grid, given)
    links = {key: values for key, values in grid.params.items() if is_kept(values)}
    arms = {
        arm: {key: values for key, values in axes.items() if key not in given or is_kept(values)}
        for arm, axes in grid.arms.items()
    }
    return replace(grid, params=grid.params | given | links, arms=arms)


def _check_arms_keep_their_meaning(grid: SweepGrid, given: Axes) -> None:
    """Rejects an override of the key that defines an arm, so that an arm named lora never reports full fine-tuning."""
    for arm, axes in grid.arms.items():
        for key in axes.keys() & given.keys():
            values = [override.value for override in axes[key]]
            defines_arm = values == [arm] or (key in GROUPS and not is_hash_exempt(key))
            if defines_arm and values != [override.value for override in given[key]]:
                raise UserError(f"{key} defines the arm {arm}. To run only some arms, use --arm NAME.")


def _parse_overrides(composer: Composer, overrides: Sequence[str]) -> Axes:
    axes: Axes = {}
    for values in map(composer.parse, overrides):
        first = values[0]
        if is_hydra_key(first.key) and is_swept(values):
            raise UserError(f"{first.key} cannot be swept. Give it one value; text with commas needs quotes.")
        if len(values) == 1 and first.key in GROUPS and isinstance(first.value, dict):
            for name, value in first.value.items():
                key = f"{first.key}.{name}"
                axes[key] = [_make_override(key, value)]
        else:
            axes[first.key] = values
    return axes


def _parse_params(composer: Composer, params: Mapping[str, object]) -> Axes:
    """Parses the `params` of a YAML file.

    Text is read as on the command line. A list or a mapping is a single value, unless it holds the keys of a group.
    """
    axes: Axes = {}
    for key, value in params.items():
        if key in GROUPS and isinstance(value, dict):
            axes |= _parse_params(composer, {f"{key}.{inner}": item for inner, item in value.items()})
        elif isinstance(value, dict | list):
            axes[key.lstrip("+")] = [_make_override(key.lstrip("+"), value)]
        else:
            axes |= _parse_overrides(composer, [f"{key}={'null' if value is None else value}"])
    return axes


def _make_override(key: str, value: object) -> Override:
    return Override(key, value, f"{key}={value}")
