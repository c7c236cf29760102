"""The built-in scores, which serve as rewards and as metrics."""

import re
from dataclasses import dataclass

from harness.data.completions.parser import Completion
from harness.stages.rl.rewards.exact_numbers import find_last_number, parse_plain_number
from harness.stages.rl.rewards.math_answers import VERIFIER
from harness.stages.rl.rewards.settings import OVERLAP_PACKAGES, RewardSettings
from harness.stages.rl.rewards.text_overlap import compute_overlap


@dataclass(frozen=True)
class ScoreInput:
    """One completion, as the built-in scores see it."""

    text: str
    """All that the model wrote, without special tokens."""
    parsed: Completion
    token_count: int

    def get_part(self, name: str) -> str:
        return {"content": self.parsed.content, "reasoning": self.parsed.reasoning, "text": self.text}[name]


def compute_built_in_score(
    reward: RewardSettings, completion: ScoreInput, reference: Completion | None, max_new_tokens: int
) -> float | None:
    """Returns the score, or None if the row has no reference answer to compare with."""
    if reward.name == "length":
        return -abs(completion.token_count - reward.target) / max_new_tokens
    text = completion.get_part(reward.part_read)
    if reward.name == "regex":
        # A pattern such as ^[^!]*$ must not reward a completion that never got past its reasoning.
        is_missing = not text and bool(completion.parsed.reasoning)
        return float(not is_missing and bool(re.search(str(reward.pattern), text)))
    if reward.name in OVERLAP_PACKAGES:
        has_reference = reference and reference.content.strip()
        return compute_overlap(reward.name, text, reference.content) if reference and has_reference else None
    verdict = None if reference is None else _is_right(reward.name, text, completion.parsed, reference)
    return None if verdict is None else float(verdict)


def _is_right(name: str, text: str, parsed: Completion, reference: Completion) -> bool | None:
    if name == "exact_match":
        has_same_calls = not reference.tool_calls or _get_functions(parsed) == _get_functions(reference)
        return has_same_calls and text.strip() == reference.content.strip()
    if name == "math":
        return VERIFIER.is_equivalent(reference.content, text) if reference.content.strip() else None
    expected = parse_plain_number(reference.content)
    return None if expected is None else find_last_number(text) == expected


def _get_functions(completion: Completion) -> list[object]:
    """Returns the name and arguments of each call. Its id is arbitrary."""
    return [call["function"] for call in completion.tool_calls]
