"""What the name of a metric says about it."""

import re
from typing import Literal

Mode = Literal["min", "max"]
LM_EVAL_SPLIT = "lm_eval"
LM_EVAL_PREFIX = f"{LM_EVAL_SPLIT}/"
"""The prefix of the metrics that come from lm-evaluation-harness."""
LOWER_IS_BETTER = (
    "loss",
    "perplexity",
    "bits_per_byte",
    "kl",
    "error",
    "wer",
    "cer",
    "distance",
    "cut_off",
    "unscored",
    "failed",
    "seconds",
    "hours",
    "gib",
)
SHARE_NAME = re.compile(
    r"((\w+_)?accuracy|\w+(?=_pass@)|acc(_norm)?|exact_(match|number)|math|regex|rouge[12]?|(recall|ndcg|mrr|pass)@\d+)(_\w+)?(_pass@\d+)?"
)


def infer_mode(metric: str) -> Mode:
    """Returns whether a metric is better when it is lower or higher, judging by its name."""
    name = metric.rpartition("/")[2]
    return "min" if any(name == word or name.endswith(f"_{word}") for word in LOWER_IS_BETTER) else "max"


def is_named_as_share(metric: str) -> bool:
    """Returns whether a metric's name says that it is a score from 0 to 1."""
    return bool(SHARE_NAME.fullmatch(metric.rpartition("/")[2]))
