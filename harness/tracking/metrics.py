"""`metrics.jsonl`, the record that everything else is derived from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.settings import Settings
from harness.storage.files import reporting_write_errors


@dataclass(frozen=True)
class RunIdentity:
    """What a logger is made with."""

    id: str
    """The same after every resume."""
    folder: Path
    settings: Settings
    last_logged_step: int
    """Before this resume. A kill makes the steps since the last checkpoint come again."""


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with reporting_write_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def close(self, error: BaseException | None) -> None:
        pass


class NoLogger:
    def __init__(self, *_: Any) -> None:
        pass

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        pass


def final_values(lines: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The last value of each metric."""
    return {name: value for line in lines for name, value in line.items()}
