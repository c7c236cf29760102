"""The settings of a function that scores completions, as a reward or as a metric on generated text."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from harness.core.errors import not_one_of
from harness.core.settings.base import BaseSettings, split_at_commas
from harness.core.user_code import get_ref_file, to_absolute_ref

ENVIRONMENT_REWARD = "environment"
"""The name of the sum of the rewards that an environment gives."""
OVERLAP_PACKAGES = {
    "rouge": "rouge-score",
    "rouge1": "rouge-score",
    "rouge2": "rouge-score",
    "bleu": "sacrebleu",
    "chrf": "sacrebleu",
}
"""The scores of how much a completion overlaps with the reference answer, each with the package that computes it."""
BUILT_IN_KEYS = {
    "exact_number": ("column", "part"),
    "exact_match": ("column", "part"),
    "math": ("column", "part"),
    **dict.fromkeys(OVERLAP_PACKAGES, ("column", "part")),
    "regex": ("pattern", "part"),
    "length": ("target",),
    ENVIRONMENT_REWARD: (),
}
"""The keys that each built-in score takes, besides `name` and `weight`."""
TAGS_OUTSIDE_CONTENT = re.compile(r"(think|tool_call)\\?>")


class RewardSettings(BaseSettings):
    """One entry of `stage.rewards` or `eval.metrics`."""

    name: str
    """The reward function: `exact_number`, `exact_match`, `math`, `rouge`, `rouge1`, `rouge2`, `bleu`, `chrf`,
    `regex`, `length`, `environment`, or your own as `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
    """
    weight: float = 1.0
    """The weight of a reward function in the total reward."""
    column: str = "answer"
    """The column or dotted path from which a built-in reward reads the reference answer."""
    part: Literal["content", "reasoning", "text"] | None = None
    """The part of a completion that a built-in reward reads; `text` is the whole completion. Null is `content`, or
    `text` if `pattern` names a reasoning or tool-call tag.
    """
    pattern: str | None = None
    """The regular expression that the `regex` reward searches for."""
    target: NonNegativeInt = 0
    """The completion length, in tokens, that the `length` reward scores best."""

    @model_validator(mode="before")
    @classmethod
    def _make_name_absolute(cls, given: object) -> object:
        values = {"name": given} if isinstance(given, str) else given
        if isinstance(values, dict) and isinstance(values.get("name"), str):
            return values | {"name": to_absolute_ref(values["name"])}
        return values

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if ":" not in self.name and self.name not in BUILT_IN_KEYS:
            raise ValueError(f"{not_one_of('the name', self.name, BUILT_IN_KEYS)} Your own is FILE.py:FUNCTION")
        for key in self.changed_keys("column", "part", "pattern", "target"):
            if key not in BUILT_IN_KEYS.get(self.name, ()):
                raise ValueError(f"{key} does not apply to this reward. Remove it")
        if self.name == "regex":
            try:
                re.compile(self.pattern)  # type: ignore[type-var]
            except (TypeError, re.error):
                raise ValueError("needs a regular expression, as in {name:regex,pattern:'^Yes'}") from None
        return self

    @model_serializer(mode="wrap")
    def _without_null_part(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        """A sweep hashes a list of rewards as a whole, so a new key at its default would give its runs new hashes."""
        return {key: value for key, value in serialize(self).items() if key != "part" or value}

    @property
    def needs_answer(self) -> bool:
        return "column" in BUILT_IN_KEYS.get(self.name, ())

    @property
    def part_read(self) -> str:
        """The part that is scored. A pattern that names `<think>` or `<tool_call>` could never match the content."""
        return self.part or ("text" if TAGS_OUTSIDE_CONTENT.search(self.pattern or "") else "content")

    @property
    def file(self) -> Path | None:
        return get_ref_file(self.name)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(":")[2]


def _as_list(rewards: object) -> object:
    return [rewards] if isinstance(rewards, dict) else split_at_commas(rewards)


RewardList = Annotated[list[RewardSettings], BeforeValidator(_as_list)]


def list_packages(key: str, rewards: Iterable[RewardSettings]) -> dict[str, str]:
    """Returns the optional packages that the rewards need, each with the setting that needs it."""
    return {OVERLAP_PACKAGES[each.name]: f"{key}={each.name}" for each in rewards if each.name in OVERLAP_PACKAGES}


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Numbers the names that repeat, so that the second `regex` becomes `regex_2`."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct
