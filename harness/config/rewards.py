"""Functions that score a reply: the rewards of `ppo` and `grpo`, and the metrics on generated text."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, NonNegativeInt, model_validator

from harness.config.base import Section, split_at_commas
from harness.config.user_code import anchored, file_of
from harness.errors import not_one_of

BUILT_IN_KEYS = {"exact_number": ("column",), "exact_match": ("column",), "regex": ("pattern",), "length": ("target",)}


class Reward(Section):
    name: str
    """A built-in reward, `FILE.py:FUNCTION`, or `MODULE:FUNCTION`."""
    weight: float = 1.0
    """Multiplies it."""
    column: str = "answer"
    """Holds the right answer. For `exact_number` and `exact_match`."""
    pattern: str | None = None
    """For `regex`."""
    target: NonNegativeInt = 0
    """The best number of tokens. For `length`."""

    @model_validator(mode="before")
    @classmethod
    def _anchor_file(cls, given: Any) -> Any:
        values = {"name": given} if isinstance(given, str) else given
        name = values.get("name") if isinstance(values, dict) else None
        return values | {"name": anchored(name)} if isinstance(name, str) else values

    @model_validator(mode="after")
    def _check_keys_suit_it(self) -> Self:
        if ":" not in self.name and self.name not in BUILT_IN_KEYS:
            raise ValueError(f"{not_one_of('the name', self.name, BUILT_IN_KEYS)} Your own is FILE.py:FUNCTION")
        for key in set(self.changed_keys("column", "pattern", "target")) - set(BUILT_IN_KEYS.get(self.name, ())):
            raise ValueError(f"{key} does not apply to this reward. Remove it")
        if self.name == "regex":
            try:
                re.compile(self.pattern)  # type: ignore[type-var]
            except (TypeError, re.error):
                raise ValueError("needs a regular expression, as in {name:regex,pattern:'^Yes'}") from None
        return self

    @property
    def file(self) -> Path | None:
        return file_of(self.name)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(":")[2]


def _as_list(rewards: Any) -> Any:
    return [rewards] if isinstance(rewards, dict) else split_at_commas(rewards)


Rewards = Annotated[list[Reward], BeforeValidator(_as_list)]


def numbered_apart(names: Iterable[str]) -> list[str]:
    """The second `regex` is logged as `regex_2`."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct
