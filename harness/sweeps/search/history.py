"""What tuning and TPE may ask about the runs of a sweep, to decide which come next."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from harness.core.errors import UserError, not_one_of
from harness.settings.aggregate import Settings
from harness.sweeps.grid import GridPoint
from harness.sweeps.schema import SelectSettings

WORST = (float("inf"), float("inf"))


class RunResult(NamedTuple):
    """How a run has ended."""

    metrics: Mapping[str, float] | None
    """Its final metrics, or None if it diverged or was pruned."""

    def get_costs(self, select: SelectSettings) -> tuple[float, float]:
        """Returns what orders results from best to worst. A run without metrics is the worst."""
        if self.metrics is None:
            return WORST
        if select.metric not in self.metrics:
            raise UserError(not_one_of("select.metric", select.metric, self.metrics))
        return select.get_costs(self.metrics)


class SweepHistory(Protocol):
    """The runs of a sweep so far."""

    @property
    def draws(self) -> dict[str, list[dict[str, float]]]:
        """The manifest's record of what TPE has drawn, to which new draws are added."""

    def get_settings(self, point: GridPoint) -> Settings:
        """Returns the settings of a run. Raises `UserError` if they are invalid."""

    def get_identity(self, point: GridPoint) -> str | None:
        """Returns the hash of a run, or None before the sweep's inputs have been resolved."""

    def get_result(self, point: GridPoint) -> RunResult | None:
        """Returns how a run has ended, or None if it has not. A failure other than divergence is no result."""
