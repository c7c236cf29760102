"""Samples the trials of a random search. All are sampled at launch, so that they can be queued at once."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.core.errors import UserError
from harness.core.settings.override_text import as_override
from harness.settings.composition.overrides import Interval, Override
from harness.sweeps.schema import SearchSettings

if TYPE_CHECKING:
    import optuna

Axes = dict[str, list[Override]]
"""The values that each key takes in a sweep."""

SIGNIFICANT_DIGITS = 3
"""Sampled numbers are rounded, so that a person can type them again."""
MAX_SAMPLES_PER_TRIAL = 20
"""Duplicates are sampled again, up to this many times the number of trials."""


def is_swept(values: list[Override]) -> bool:
    """Returns whether a key has several values, or an interval to sample from."""
    return len(values) > 1 or isinstance(values[0].value, Interval)


def get_searched_axes(axes: Axes) -> Axes:
    """Returns the keys that a search samples, in a fixed order."""
    swept = {key: axes[key] for key in sorted(axes) if key != "seed" and is_swept(axes[key])}
    if not swept:
        raise UserError("search has nothing to sample. Give a key interval(LOW, HIGH), or several values.")
    return swept


def sample_trials(axes: Axes, search: SearchSettings) -> Iterator[Axes]:
    """Yields distinct trials, each with a single value for every key but `seed`.

    A search with more trials yields the same ones first, so it can be extended.
    """
    import optuna

    swept = get_searched_axes(axes)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(search.seed))
    wanted = min(search.trials, math.prod(map(_count_values, swept.values())))
    seen = set()
    for _ in range(MAX_SAMPLES_PER_TRIAL * search.trials):
        trial = study.ask()
        sampled = {key: _sample_value(trial, key, values) for key, values in swept.items()}
        texts = tuple(override.text for override in sampled.values())
        if texts not in seen:
            seen.add(texts)
            yield axes | {key: [override] for key, override in sampled.items()}
        if len(seen) == wanted:
            return


def _count_values(values: list[Override]) -> float:
    interval = values[0].value
    if not isinstance(interval, Interval):
        return len(values)
    return interval.high - interval.low + 1 if isinstance(interval.low, int) else math.inf


def _sample_value(trial: "optuna.Trial", key: str, values: list[Override]) -> Override:
    interval = values[0].value
    if not isinstance(interval, Interval):
        return values[trial.suggest_int(key, 0, len(values) - 1)]
    if isinstance(interval.low, int):
        value = trial.suggest_int(key, interval.low, interval.high, log=interval.is_log)
    else:
        value = round_within(trial.suggest_float(key, interval.low, interval.high, log=interval.is_log), interval)
    return Override(key, value, as_override(key, value))


def round_within(value: float, interval: Interval) -> float:
    width = interval.high - interval.low
    scale = min(abs(value), width) if interval.is_log else width
    rounded = round(value, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale)))
    return min(max(rounded, interval.low), interval.high)
