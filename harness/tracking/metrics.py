"""The loggers that need no service, and what every logger is told about its run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.storage.atomic import wrap_write_errors
from harness.storage.run_folder import RunFolder


class JsonlLogger:
    """The logger that writes `samples.jsonl` and `metrics.jsonl`, from which all reports are derived."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        _append(self._folder.metrics_file, [{"step": step, **metrics}])

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        _append(self._folder.samples_file, [{"step": step, "split": role, **sample} for sample in samples])

    def summarise(self, metrics: Mapping[str, float]) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        pass


def _append(path: Path, lines: list[dict[str, object]]) -> None:
    with wrap_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line, default=str) + "\n" for line in lines)


class NoLogger:
    """The logger that discards everything."""

    def __init__(self, *_: object) -> None:
        pass

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        pass

    def summarise(self, metrics: Mapping[str, float]) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        pass


def format_cell(value: object) -> object:
    """Returns a sample's value as a table can show it. A transcript becomes a line of JSON for each message."""
    if isinstance(value, list):
        return "\n".join(json.dumps(item, ensure_ascii=False, default=str) for item in value)
    return value


def get_final_values(lines: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the last value of each metric."""
    return {name: value for line in lines for name, value in line.items()}
