"""The contract of a logger, which receives a run's metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from harness.core.settings.base import RegisteredSettings


@dataclass(frozen=True)
class RunIdentity:
    """The description of a run that a logger is built with."""

    id: str
    """The run's id, which stays the same after every resume."""
    folder: Path
    """The run folder."""
    config: dict[str, Any]
    """All the settings of the run."""
    last_logged_step: int
    """The last step that was logged before this resume, or -1. A logger is not sent those steps again."""


class Logger(Protocol):
    """A destination for metrics and sampled completions, such as a file, the console or W&B."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None: ...

    def summarise(self, metrics: Mapping[str, float]) -> None: ...

    def close(self, error: BaseException | None) -> None: ...


class RunLogger:
    """The base class of what the `logger` group chooses. It runs on rank 0, and by itself does nothing."""

    def __init__(self, settings: RegisteredSettings, run: RunIdentity) -> None:
        self.settings = settings
        self.run = run

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Records the metrics of a step, under names such as `train/loss`."""

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        """Records completions for a person to read. `role` is `train`, `eval` or `test`."""

    def summarise(self, metrics: Mapping[str, float]) -> None:
        """Records the final metrics of the run. It is called just before `close`."""

    def close(self, error: BaseException | None) -> None:
        """Ends the log. `error` is what ended the run early, if anything did."""


PruneCallback = Callable[[float, Mapping[str, float]], bool]
"""Takes the fraction of the run that is done and a validation's metrics, and returns whether a search prunes it."""
