"""The outcome of a batch's episodes, and the form in which a checkpoint holds it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.core.environment import Trajectory, Turn
from harness.core.types import Example

ARRAY_TYPES = {"prompt_ids": np.int32, "ids": np.int32, "log_probs": np.float32}


@dataclass(frozen=True)
class RolloutBatch:
    """The trajectories of some rows, with the scores of the reward functions."""

    trajectories: list[Trajectory]
    """Those of the episodes that did not fail, in the order of their rows."""
    failures: list[str]
    """What went wrong in each of the others."""
    logged: list[tuple[str, float]]
    """The values that the reward functions passed to `log_metric`."""

    @property
    def has_failed(self) -> list[bool]:
        """A value for each episode, whose mean is the fraction that failed."""
        return [False] * len(self.trajectories) + [True] * len(self.failures)

    def to_bytes(self) -> bytes:
        """Returns it as JSON, without the rows."""
        trajectories = [vars(each) | {"row": None, "turns": list(map(vars, each.turns))} for each in self.trajectories]
        return json.dumps([trajectories, self.failures, self.logged], default=_to_json).encode()

    @classmethod
    def from_bytes(cls, content: bytes, rows: Sequence[Example]) -> Self:
        stored, failures, logged = json.loads(content)
        trajectories = []
        for values in stored:
            arrays = [
                {name: np.array(turn[name], ARRAY_TYPES[name]) for name in ARRAY_TYPES} for turn in values["turns"]
            ]
            turns = tuple(Turn(**turn | own) for turn, own in zip(values["turns"], arrays, strict=True))
            trajectories.append(Trajectory(**values | {"row": rows[values["group"]], "turns": turns}))
        return cls(trajectories, failures, [(name, value) for name, value in logged])


def _to_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)
