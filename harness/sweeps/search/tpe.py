"""Samples a search's trials with Optuna's TPE, in waves.

A wave is drawn once all earlier trials have ended, and Optuna is told those in their order. So the draws do not depend
on which run ends first.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.settings.composition.overrides import Interval, Override
from harness.storage.cache import hash_json, hash_to_int
from harness.sweeps.arms import make_override
from harness.sweeps.grid import GridPoint
from harness.sweeps.schema import SearchSettings, SelectSettings
from harness.sweeps.search.history import SweepHistory
from harness.sweeps.search.sampling import MAX_SAMPLES_PER_TRIAL, Axes, get_searched_axes, round_within, sample_trials

if TYPE_CHECKING:
    import optuna

RANDOM_TRIALS = 8
"""TPE draws at random until it has this many results."""

Draw = dict[str, float]
"""One trial: for each searched key, its value from an interval, or the index of its value in a list."""


@dataclass(frozen=True)
class TpeSearch:
    """The search of one sweep, which runs separately for each arm."""

    search: SearchSettings
    select: SelectSettings
    history: SweepHistory

    def __call__(self, axes: Axes, list_points: Callable[[Axes], list[GridPoint]]) -> Iterator[Axes]:
        """Yields the trials of all the waves that the results so far allow."""
        searched = get_searched_axes(axes)
        size = self.search.wave_size
        first_wave = list(sample_trials(axes, self.search.model_copy(update={"trials": size})))
        draws = [_to_draw(trial, searched) for trial in first_wave]
        if identity := self.history.get_identity(list_points(first_wave[0])[0]):
            texts = {key: [override.text for override in values] for key, values in searched.items()}
            name = hash_json(identity, texts, size, self.search.seed, self.select.model_dump())[:16]
            draws = self.history.draws.setdefault(name, draws)
        costs: list[float | None] = []
        for start in range(0, self.search.trials, size):
            if start >= len(draws):
                if None in costs:
                    return
                draws += self._draw_wave(searched, draws, [cost for cost in costs if cost is not None])
            for draw in draws[start : min(start + size, self.search.trials)]:
                trial = axes | {key: [_to_override(values, draw[key])] for key, values in searched.items()}
                costs.append(self._get_cost(list_points(trial)))
                yield trial

    def _get_cost(self, points: Sequence[GridPoint]) -> float | None:
        """Returns the mean over a trial's seeds, signed so that lower is better, or None until all have ended."""
        results = [result for result in map(self.history.get_result, points) if result]
        if len(results) < len(points):
            return None
        return statistics.fmean(result.get_costs(self.select)[0] for result in results)

    def _draw_wave(self, searched: Axes, draws: Sequence[Draw], costs: Sequence[float]) -> list[Draw]:
        """Returns the next trials, which differ from all earlier ones. They are fewer if the values run out."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = hash_to_int(f"{self.search.seed} {len(draws)}".encode()) % 2**32
        # With the constant liar, a trial that has been drawn counts as poor, so that a wave spreads out.
        tpe = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True)
        study = optuna.create_study(sampler=tpe)
        distributions = {key: _to_distribution(values) for key, values in searched.items()}
        for draw, cost in zip(draws, costs, strict=True):
            study.add_trial(optuna.trial.create_trial(params=draw, distributions=distributions, value=cost))
        wave: list[Draw] = []
        for attempt in range(2 * MAX_SAMPLES_PER_TRIAL * self.search.wave_size):
            if attempt == MAX_SAMPLES_PER_TRIAL * self.search.wave_size:  # TPE keeps to values that have been tried
                study.sampler = optuna.samplers.RandomSampler(seed)
            draw = {key: _round(value, searched[key]) for key, value in study.ask(distributions).params.items()}
            if draw not in draws and draw not in wave:
                wave.append(draw)
            if len(wave) == self.search.wave_size:
                break
        return wave


def _to_draw(trial: Axes, searched: Axes) -> Draw:
    return {
        key: trial[key][0].value if isinstance(values[0].value, Interval) else values.index(trial[key][0])
        for key, values in searched.items()
    }


def _to_override(values: list[Override], drawn: float) -> Override:
    return make_override(values[0].key, drawn) if isinstance(values[0].value, Interval) else values[int(drawn)]


def _to_distribution(values: list[Override]) -> "optuna.distributions.BaseDistribution":
    from optuna import distributions

    interval = values[0].value
    if not isinstance(interval, Interval):
        return distributions.CategoricalDistribution(range(len(values)))
    kind = distributions.IntDistribution if isinstance(interval.low, int) else distributions.FloatDistribution
    return kind(interval.low, interval.high, log=interval.is_log)


def _round(value: float, values: list[Override]) -> float:
    return round_within(value, values[0].value) if isinstance(value, float) else value
