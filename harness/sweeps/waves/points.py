"""Lists the runs that a grid calls for, given the results so far."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from harness.settings.aggregate import Settings
from harness.settings.composition.composer import Composer
from harness.sweeps import states
from harness.sweeps.arms import list_arms
from harness.sweeps.grid import GridPoint, SweepGrid, check_size
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.members import validate_point, warn_of_mistyped_metric
from harness.sweeps.pipeline import ValidatedStep, identify_point
from harness.sweeps.prefetch import Prefetcher
from harness.sweeps.schema import SelectSettings
from harness.sweeps.search.history import RunResult, SweepHistory
from harness.sweeps.search.tpe import TpeSearch
from harness.sweeps.search.tuning import describe_run_count, list_tuned_points


@dataclass(frozen=True)
class _History:
    """The `SweepHistory` of a sweep directory. Without `identify`, it is that of a sweep with no runs yet."""

    validate: Callable[[GridPoint], tuple[GridPoint, Settings]]
    identify: Callable[[GridPoint, Settings], str] | None = None
    statuses: Mapping[str, states.MemberStatus] = field(default_factory=dict)
    draws: dict[str, list[dict[str, float]]] = field(default_factory=dict)

    def get_settings(self, point: GridPoint) -> Settings:
        return self.validate(point)[1]

    def get_identity(self, point: GridPoint) -> str | None:
        return self.identify(*self.validate(point)) if self.identify else None

    def get_result(self, point: GridPoint) -> RunResult | None:
        status = self.statuses.get(self.get_identity(point) or "")
        if status and status.state == states.FINISHED:
            return RunResult(status.record["metrics"])
        return RunResult(None) if status and status.outcome in (states.DIVERGED, states.PRUNED) else None


class GridRuns:
    """The runs of one grid. Creating it validates all that are known at the start, before anything is downloaded."""

    def __init__(self, grid: SweepGrid, composer: Composer) -> None:
        self.grid = grid
        self._composer = composer
        self._validated: dict[str, tuple[GridPoint, Settings]] = {}
        self._arms = list_arms(grid, composer) if grid.is_comparison else []
        tuning_runs = grid.tune.max_values if grid.tune else 0
        check_size(sum(len(arm.seeds) + tuning_runs for arm in self._arms))
        self.first_wave = self._list(_History(self._validate))
        if grid.select:
            warn_of_mistyped_metric(grid.select.metric, (settings for _, settings in self.first_wave[1]))

    def describe_size(self) -> str | None:
        """Returns how many runs a comparison may take. Any other sweep has them all from the start."""
        return describe_run_count(self._arms, self.grid.tune) if self._arms else None

    def list_so_far(
        self, manifest: SweepManifest, statuses: Mapping[str, states.MemberStatus], prefetcher: Prefetcher
    ) -> ValidatedStep:
        """Returns the runs of every wave that the results in the sweep directory allow."""

        def identify(point: GridPoint, settings: Settings) -> str:
            return identify_point(point, settings, manifest, prefetcher)

        return self._list(_History(self._validate, identify, statuses, manifest.draws))

    def _list(self, history: SweepHistory) -> ValidatedStep:
        grid = self.grid
        select = grid.select or SelectSettings()
        points: Iterable[GridPoint]
        if grid.is_comparison:
            points = list_tuned_points(self._arms, grid.tune, select, history)
        elif grid.search and grid.has_waves:
            points = grid.points(TpeSearch(grid.search, select, history))
        else:
            return grid, [
                validate_point(grid, point, number, self._composer) for number, point in enumerate(grid.points())
            ]
        return grid, list(map(self._validate, points))

    def _validate(self, point: GridPoint) -> tuple[GridPoint, Settings]:
        """Each run has the job number 0, since a later wave would change any other."""
        key = repr(point)
        if key not in self._validated:
            self._validated[key] = validate_point(self.grid, point, 0, self._composer)
        return self._validated[key]
