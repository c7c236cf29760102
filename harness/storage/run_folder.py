"""The layout of a run folder, and its small files. docs/reference/run-folder.md describes the format."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.core.errors import UserError, first_line
from harness.storage.atomic import write_text
from harness.storage.backups import has_backup, read_or_backup, warn_of_damage, write_with_backup

FORMAT = 2
CHECKPOINT_MANIFEST = "checkpoint.json"
SWEEP_FOLDER = ".sweep"
EARLIER_FOLDER = "earlier"
BUILT_IN_AUX_MODELS = ("reference", "reward_model")
"""The keys that every `run.json` has, also where it has no list of `aux_models`."""

JsonObject = dict[str, Any]
"""A stored JSON or YAML object, as its parser returns it. Its fields depend on the version that wrote it."""


def check_format(stored: Mapping[str, Any], path: Path) -> None:
    """Raises `UserError` if a file was written in a newer format than this version reads."""
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}; this version reads up to {FORMAT}. Upgrade it.")


def get_aux_model_names(record: Mapping[str, object]) -> list[str]:
    """Returns the keys of `run.json` that describe auxiliary models. The value of a built-in one may be null."""
    listed = record.get("aux_models")
    return list(dict.fromkeys([*BUILT_IN_AUX_MODELS, *(listed if isinstance(listed, list) else [])]))


def read_checkpoint_manifest(checkpoint: Path) -> JsonObject:
    manifest: JsonObject = json.loads((checkpoint / CHECKPOINT_MANIFEST).read_text(encoding="utf-8"))
    check_format(manifest, checkpoint)
    return manifest


def parse_jsonl(lines: Iterable[str]) -> list[JsonObject]:
    """Parses lines of JSON, and skips broken ones: a kill may truncate the last, and a server crash leaves zeros."""
    parsed = []
    for line in lines:
        with suppress(ValueError):
            parsed.append(json.loads(line))
    return parsed


def read_jsonl(file: Path) -> list[JsonObject]:
    """Returns the objects in a JSON Lines file, or none if there is no such file."""
    return parse_jsonl(file.read_text(errors="replace").split("\n")) if file.exists() else []


def write_jsonl(file: Path, lines: Iterable[Mapping[str, object]]) -> None:
    """Writes a JSON Lines file atomically."""
    write_text(file, "".join(json.dumps(line) + "\n" for line in lines))


def _check_record(record: JsonObject) -> None:
    """Raises `ValueError` or `TypeError` unless the record has what every reader relies on."""
    if not {"status", "total_steps", "metrics"} <= record.keys():
        raise ValueError("a field is missing")
    if not all(map(math.isfinite, dict(record["metrics"]).values())):
        raise ValueError("a metric is not finite")


@dataclass(frozen=True)
class RunFolder:
    """The paths in one run's folder, and the reading and writing of its record and config."""

    path: Path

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
    def examples(self) -> Path:
        """The folder with the result of each validation and test example."""
        return self.path / "example_results"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def server_log_file(self) -> Path:
        return self.path / "vllm.log"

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
        """Returns the steps that have a checkpoint, in order. File times would be misleading after a copy."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoint_root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    @property
    def earlier(self) -> Path:
        """The folder that keeps the results which this run had before its present one."""
        return self.path / EARLIER_FOLDER

    def earlier_results(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.earlier.glob("*/"))]

    @property
    def owner(self) -> "RunFolder":
        """The run that this folder is an earlier result of. Any other run is its own owner."""
        outer = RunFolder(self.path.parent.parent)
        return outer if self.path.parent.name == EARLIER_FOLDER and outer.holds_run() else self

    def removable_steps(self) -> list[int]:
        """Returns the steps of all checkpoints but those at which an earlier result ended or took its weights."""
        records = [result.read_record() for result in self.earlier_results() if result.holds_run()]
        kept = {step for record in records for step in (record["metrics"].get("step"), record.get("model_step"))}
        return [step for step in self.checkpoint_steps() if step not in kept]

    def holds_run(self) -> bool:
        return self.record_file.exists()

    def find_conflicting_entries(self) -> list[Path]:
        """Returns what a new run here would overwrite, and what shows that this is a model, a checkpoint or a sweep."""
        outputs = (self.config_file, self.metrics_file, self.samples_file, self.model, self.checkpoint_root, self.plots)
        others = (
            "config.json",
            "adapter_config.json",
            CHECKPOINT_MANIFEST,
            SWEEP_FOLDER,
            self.predictions.name,
            self.examples.name,
        )
        return [path for path in (*outputs, *(self.path / name for name in others)) if path.exists()]

    def read_record(self) -> JsonObject:
        """Returns the content of `run.json`. Raises `UserError` if it is not a run's record."""
        try:
            record = self._read_or_rebuild_record()
            check_format(record, self.path)
            _check_record(record)
        except (OSError, ValueError, KeyError, TypeError):
            fix = "Name another folder or, in a sweep, repeat it with --rerun."
            raise UserError(f"{self.record_file} is not the record of a run. {fix}") from None
        return record

    def _read_or_rebuild_record(self) -> JsonObject:
        """Without an intact backup, the run counts as interrupted at its latest checkpoint, and can be resumed."""
        try:
            return dict(json.loads(read_or_backup(self.record_file)))
        except ValueError:
            run = self._read_run_from_checkpoints(self.record_file)
        del run["config"]
        return {"format": FORMAT, "status": "interrupted", "metrics": {}, **run}

    def _read_run_from_checkpoints(self, damaged: Path) -> JsonObject:
        """Returns what the latest readable checkpoint says about the run. Raises `ValueError` if there is none."""
        for step in reversed(self.checkpoint_steps()):
            with suppress(OSError, ValueError):
                run: JsonObject = read_checkpoint_manifest(self.checkpoint(step))["run"]
                warn_of_damage(damaged, str(self.checkpoint(step)))
                return run
        raise ValueError("it is damaged, and no checkpoint is intact")

    def write_record(self, record: Mapping[str, object]) -> None:
        values = {"format": FORMAT} | {key: value for key, value in record.items() if key != "format"}
        write_with_backup(self.record_file, json.dumps(values, indent=2) + "\n")

    def read_config(self) -> JsonObject:
        """Returns the content of `config.yaml`."""
        try:
            return self._read_or_rebuild_config()
        except (OSError, ValueError) as error:
            raise UserError(f"{self.config_file} cannot be read ({first_line(error)}). Name another run.") from None

    def _read_or_rebuild_config(self) -> JsonObject:
        """Returns the config from its file or its backup, or else from the latest readable checkpoint."""
        content = read_or_backup(self.config_file)
        with suppress(TypeError, ValueError, yaml.YAMLError):
            config = dict(yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
            # Truncated YAML may still parse. Where no backup shows it, the lack of the last key does.
            if has_backup(self.config_file) or config.get("seed") is not None:
                return config
        return dict(self._read_run_from_checkpoints(self.config_file)["config"])

    def write_config(self, values: Mapping[str, object]) -> None:
        write_with_backup(self.config_file, yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True))

    def repair(self) -> None:
        """Writes the record and the config again from their backups, if they are damaged."""
        for file in filter(Path.exists, (self.record_file, self.config_file)):
            intact = read_or_backup(file)
            if intact != file.read_bytes():
                write_text(file, intact.decode())

    def read_metrics(self) -> list[dict[str, float]]:
        return read_jsonl(self.metrics_file)
