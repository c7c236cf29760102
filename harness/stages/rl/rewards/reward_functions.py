"""Calling users' reward functions in the way that TRL calls them."""

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping

from harness.core.errors import RunError, first_line

Scores = Iterable[float | None]
RewardFunction = Callable[..., Scores | Coroutine[None, None, Scores]]

PROVIDED_KEYWORDS = {
    "prompts",
    "completions",
    "parsed_completions",
    "completion_ids",
    "transcripts",
    "environments",
    "trainer_state",
    "log_metric",
    "log_extra",
}
"""What a function may take besides the columns of the data."""


def call_reward_function(
    name: str, function: RewardFunction, arguments: Mapping[str, object], count: int, step: int
) -> list[float]:
    """Returns its `count` scores, with NaN for None. A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        result = function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})
        scores = asyncio.run(result) if isinstance(result, Coroutine) else result
        values = [None if score is None else float(score) for score in scores]
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise RunError(f"The reward {name} failed at step {step}: {cause}") from error
    if len(values) != count:
        raise RunError(f"The reward {name} gave {len(values)} values for {count} completions at step {step}.")
    if not all(value is None or math.isfinite(value) for value in values):
        raise RunError(f"The reward {name} is not finite at step {step}. Where it does not apply, return None.")
    return [math.nan if value is None else value for value in values]
