"""The built-in rewards, and users' own, called as TRL calls them."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from harness.config.rewards import BUILT_IN_KEYS, Reward
from harness.config.user_code import load_named
from harness.errors import RunError, UserError, first_line

OUR_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?")


def last_number(text: Any) -> Decimal | None:
    numbers = [number for number in NUMBER.findall(str(text)) if number.strip("-")]
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def built_in(reward: Reward, text: str, tokens: int, limit: int, row: Mapping[str, Any]) -> float | None:
    """None where the row has no answer to compare with."""
    if reward.name == "regex":
        return float(bool(re.search(str(reward.pattern), text)))
    if reward.name == "length":
        return -abs(tokens - reward.target) / limit
    answer = answer_of(reward, row)
    if reward.name == "exact_match":
        return None if answer is None else float(text.strip() == str(answer).strip())
    expected = Decimal(str(answer)) if type(answer) in (int, float) else last_number(answer)
    return None if expected is None else float(last_number(text) == expected)


def answer_of(reward: Reward, row: Mapping[str, Any]) -> Any:
    by_lower_case = {name.strip().lower(): value for name, value in row.items()}
    return row.get(reward.column, by_lower_case.get(reward.column.lower()))


def check_rewards(key: str, rewards: Sequence[Reward], rows: Sequence[Mapping[str, Any]]) -> None:
    """Before any weights load. `rows` are the first few."""
    for reward in rewards:
        if reward.name not in BUILT_IN_KEYS:
            _check_parameters(key, reward, {name for row in rows for name in row})
        elif "column" in BUILT_IN_KEYS[reward.name] and all(built_in(reward, "", 0, 1, row) is None for row in rows):
            raise UserError(
                f"{key}: {reward.name} finds no answer in the column '{reward.column}'. The rows have "
                f"{', '.join(rows[0])}. Name another, as in {key}=[{{name:{reward.name},column:NAME}}]."
            )


def _check_parameters(key: str, reward: Reward, columns: set[str]) -> None:
    for name, parameter in inspect.signature(load_named(key, reward.name)).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and name not in (columns - {"prompt"}) | OUR_KEYWORDS:
            found = ", ".join(sorted(columns))
            raise UserError(f"{key}: {reward.name} takes '{name}', which is no column. The rows have {found}.")


def call(name: str, function: Callable[..., Any], arguments: dict[str, Any], step: int) -> list[float]:
    """NaN stands for its None. A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        result = function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        values = [None if value is None else float(value) for value in result]
    except Exception as error:
        raise RunError(
            f"The reward {name} failed at step {step}: {type(error).__name__}: {first_line(error)}"
        ) from error
    if len(values) != (count := len(arguments["completions"])):
        raise RunError(f"The reward {name} gave {len(values)} values for {count} replies at step {step}.")
    if not all(value is None or math.isfinite(value) for value in values):
        raise RunError(f"The reward {name} is not finite at step {step}. Where it does not apply, return None.")
    return [math.nan if value is None else value for value in values]
