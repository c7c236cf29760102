"""The layout of a run folder, and its small files. docs/runs.md describes the format."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import yaml

from harness.config.settings import Settings
from harness.errors import UserError, first_line
from harness.storage.files import write_text

FORMAT = 1
CHECKPOINT_MANIFEST = "checkpoint.json"
SWEEP_FOLDER = ".sweep"


def check_format(stored: Mapping[str, Any], path: Path) -> None:
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}; this version reads up to {FORMAT}. Upgrade it.")


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((checkpoint / CHECKPOINT_MANIFEST).read_text(encoding="utf-8"))
    check_format(manifest, checkpoint)
    return manifest


def parse_metrics(lines: Iterable[str]) -> list[dict[str, float]]:
    """Whole lines only: a kill may cut the last one short, and a crashed file server leaves zeros."""
    parsed = []
    for line in lines:
        with suppress(ValueError):
            parsed.append(json.loads(line))
    return parsed


def read_lines(file: Path) -> list[dict[str, Any]]:
    return parse_metrics(file.read_text(errors="replace").split("\n")) if file.exists() else []


def write_lines(file: Path, lines: list[dict[str, Any]]) -> None:
    write_text(file, "".join(json.dumps(line) + "\n" for line in lines))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(Path(str(settings.run.dir)))

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.jsonl"

    def predictions_file(self, split: str, step: int) -> Path:
        return self.predictions / f"{split}-step-{step}.jsonl"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def plots(self) -> Path:
        return self.path / "plots"

    @property
    def checkpoint_root(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_root / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        """In order of step. File times say nothing after a copy."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoint_root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def holds_run(self) -> bool:
        return self.record_file.exists()

    def foreign_entries(self) -> list[Path]:
        """What a new run here would write over, or what shows that this is a model, a checkpoint or a sweep."""
        ours = (self.config_file, self.metrics_file, self.samples_file, self.model, self.checkpoint_root, self.plots)
        others = ("config.json", "adapter_config.json", CHECKPOINT_MANIFEST, SWEEP_FOLDER, self.predictions.name)
        return [path for path in (*ours, *(self.path / name for name in others)) if path.exists()]

    def read_record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record_file.read_text(encoding="utf-8"))
            check_format(record, self.path)
            *_, metrics = itemgetter("status", "total_steps", "metrics")(record)
            if not all(map(math.isfinite, dict(metrics).values())):
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            remedy = "Name another folder or, in a sweep, repeat it with --rerun."
            raise UserError(f"{self.record_file} is not the record of a run. {remedy}") from None
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_text(self.record_file, json.dumps({"format": FORMAT, **record}, indent=2) + "\n")

    def read_config(self) -> dict[str, Any]:
        try:
            return dict(yaml.load(self.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise UserError(f"{self.config_file} cannot be read ({first_line(error)}). Name another run.") from None

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True))

    def read_metrics(self) -> list[dict[str, float]]:
        return read_lines(self.metrics_file)
