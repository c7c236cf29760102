"""`tune`: widens each arm's grid of one key until the best value is inside it, and then runs the seeds there.

Nothing is stored. Which runs an arm has follows from the results so far, so any launch goes on where the last stood.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.core.errors import UserError
from harness.settings.aggregate import ABSENT, get_config_value
from harness.sweeps.arms import Arm, make_override
from harness.sweeps.grid import GridPoint
from harness.sweeps.manifest import FINAL, TUNING, UNTUNED
from harness.sweeps.schema import SelectSettings, TuneSettings
from harness.sweeps.search.history import WORST, SweepHistory
from harness.sweeps.search.sampling import SIGNIFICANT_DIGITS

FIRST_POWERS = (-1, 0, 1)
"""The powers of the factor by which an arm's own value is multiplied in the first wave."""

Costs = tuple[float, float]


def search_powers(
    get_costs: Callable[[int], Costs | None], is_valid: Callable[[int], bool], max_values: int
) -> tuple[list[int], int | None]:
    """Returns the powers to try so far, and the best. That is None while a result is missing, or if all diverged."""
    tried = [power for power in FIRST_POWERS if is_valid(power)]
    while True:
        results = {power: get_costs(power) for power in tried}
        costs = {power: each for power, each in results.items() if each is not None}
        if len(costs) < len(tried):
            return tried, None
        # Of equal results, one inside the grid wins, so that a flat metric does not widen it.
        best = min(tried, key=lambda power: (costs[power], power in (min(tried), max(tried)), abs(power)))
        all_diverged = costs[best] == WORST
        beyond = [min(tried) - 1] if all_diverged else [power for power in (best - 1, best + 1) if power not in tried]
        beyond = list(filter(is_valid, beyond))
        if not beyond or len(tried) >= max_values:
            return tried, None if all_diverged else best
        tried.append(beyond[0])


@dataclass(frozen=True)
class _ArmTuner:
    """The runs of one arm."""

    arm: Arm
    tune: TuneSettings
    select: SelectSettings
    history: SweepHistory
    start: float

    def points(self) -> Iterator[GridPoint]:
        tried, best = search_powers(self._get_costs, self._is_valid, self.tune.max_values)
        yield from map(self._make_tuning_point, tried)
        if best is not None:
            value = make_override(self.tune.key, self._get_value(best))
            yield from (self.arm.make_point(seed, value, role=FINAL) for seed in self.arm.seeds)

    def _get_value(self, power: int) -> float:
        """Returns a value that is rounded, so that a person can type it again."""
        if power == 0:
            return self.start
        value = self.start * self.tune.factor**power
        return round(value) if isinstance(self.start, int) else float(f"{value:.{SIGNIFICANT_DIGITS}g}")

    def _make_tuning_point(self, power: int) -> GridPoint:
        changes = (make_override(self.tune.key, self._get_value(power)), make_override("eval.test", False))
        return self.arm.make_point(make_override("seed", self.tune.seed), *changes, role=TUNING)

    def _get_costs(self, power: int) -> Costs | None:
        result = self.history.get_result(self._make_tuning_point(power))
        return result.get_costs(self.select) if result else None

    def _is_valid(self, power: int) -> bool:
        """Returns whether the value is new and allowed. A whole number runs out of values, and so does a fraction."""
        if power == 0:
            return True
        if self._get_value(power) in (0, self._get_value(power - 1 if power > 0 else power + 1)):
            return False
        try:
            self.history.get_settings(self._make_tuning_point(power))
        except UserError:
            return False
        return True


def list_tuned_points(
    arms: Sequence[Arm], tune: TuneSettings | None, select: SelectSettings, history: SweepHistory
) -> Iterator[GridPoint]:
    """Yields the runs that the results so far call for. An arm that lacks the tuned key only runs its seeds."""
    starts = [_get_start(arm, tune, select, history) if tune and arm.role != UNTUNED else None for arm in arms]
    if tune and all(start is None for start in starts):
        raise UserError(f"tune.key: no arm has a key {tune.key}. Name one that takes a number, such as optimizer.lr.")
    for arm, start in zip(arms, starts, strict=True):
        if tune and start is not None:
            yield from _ArmTuner(arm, tune, select, history, start).points()
        else:
            yield from map(arm.make_point, arm.seeds)


def _get_start(arm: Arm, tune: TuneSettings, select: SelectSettings, history: SweepHistory) -> float | None:
    """Returns the arm's own value of the tuned key, once it has checked that the arm can be tuned."""
    if tune.seed in [seed.value for seed in arm.seeds]:
        raise UserError(f"seed={tune.seed} is the seed of the tuning runs, and would bias the mean. Choose another.")
    settings = history.get_settings(arm.make_point(arm.seeds[0]))
    if select.metric.startswith("eval/") and not settings.data.has_validation_data:
        raise UserError(f"Tuning selects by {select.metric}, and there is no validation data. Set data.eval_fraction.")
    start = get_config_value(settings.to_dict(), tune.key)
    if start is ABSENT:
        return None
    if type(start) not in (int, float) or start <= 0:
        raise UserError(
            f"Tuning multiplies {tune.key}, which is {start} in the arm {arm.name}. Give it a positive number."
        )
    return start


def describe_run_count(arms: Sequence[Arm], tune: TuneSettings | None) -> str:
    """Returns a sentence that says how many runs a comparison may take."""
    trained = [arm for arm in arms if arm.role != UNTUNED]
    seeds = " or ".join(map(str, sorted({len(arm.seeds) for arm in trained})))
    certain = sum(len(arm.seeds) for arm in arms)
    each = f"{seeds} seeds" if seeds != "1" else "1 seed"
    total = f"{certain:,}"
    if tune:
        each = f"{len(FIRST_POWERS)} to {tune.max_values} values of {tune.key} and then {each}"
        total = f"{certain + len(trained) * len(FIRST_POWERS):,} to {certain + len(trained) * tune.max_values:,}"
    untuned = f", and {len(arms) - len(trained)} for the untuned model" if len(trained) < len(arms) else ""
    subject = f"each of {len(trained):,} arms" if len(trained) > 1 else "the one arm"
    return f"The comparison takes {total} runs: {each} for {subject}{untuned}."
