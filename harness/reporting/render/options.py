"""The user's choices of what a report shows, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RenderOptions:
    """The flags of `harness report` that change no statistic."""

    columns: Sequence[str] = ()
    """The metrics, keys and costs that the paper's table has. Without any, it has a default choice."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The names to show for arms and columns, in the paper's table and in the plots."""
    digits: Mapping[str, int] = field(default_factory=dict)
    """The number of decimals for each metric. The empty name stands for all."""
    by: str | None = None
    """The column of the data by which the scores are split."""
    pair: tuple[str, str] | None = None
    """The two arms whose disagreements are listed."""

    def get_digits(self, metric: str) -> int | None:
        return self.digits.get(metric, self.digits.get(""))
