"""Finds the run that is to be resumed, and checks that its settings and inputs are unchanged. It writes nothing."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UserError
from harness.models.io.results.recorded_paths import RecordedPaths
from harness.settings import plugins
from harness.settings.aggregate import Settings
from harness.settings.former_defaults import with_defaults_of_run, with_former_defaults
from harness.settings.revisions import get_pins, with_pins
from harness.settings.run import RESUME_MODES
from harness.settings.validation import to_settings
from harness.storage.cache import get_cache_root
from harness.storage.checkpoint import Checkpoint, DamagedCheckpointError
from harness.storage.result_manifest import find_run_model_damage
from harness.storage.run_folder import JsonObject, RunFolder, get_aux_model_names

log = logging.getLogger(__name__)

LENGTH_KEYS = ("train.epochs", "train.max_steps")
INPUT_NAMES = {
    "model": "the model's weights",
    "data": "the data, or its tokens",
}


@dataclass(frozen=True)
class ResumeState:
    """A run that this one continues."""

    path: Path
    settings: Settings
    record: JsonObject
    checkpoint: Checkpoint | None
    damage: str | None = None
    """What is wrong with its `model/`, which is then written again from the checkpoint."""

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def inherit_resolved_values(self, settings: Settings) -> Settings:
        """Returns the settings with what the run resolved when it began, such as its precision and hub commits."""
        if settings.train.precision == "auto":
            settings = settings.changed("train", precision=self.settings.train.precision)
        settings = self._with_same_weights(with_defaults_of_run(settings, self.settings))
        return with_pins(settings, get_pins(self.settings))

    def _with_same_weights(self, settings: Settings) -> Settings:
        """Points a key that names a run, which has since been made longer, at that run's earlier result."""
        recorded = RecordedPaths.from_run(RunFolder(self.path), self.record, {})
        given = settings.to_dict(defaults=False)
        updated = recorded.updated(given, get_cache_root(settings.data.cache_dir))
        return settings if updated == given else to_settings(updated)

    def has_finished(self, total_steps: int) -> bool:
        """Returns whether nothing is left to do. A run that stopped early would stop there again at any length."""
        if self.record.get("status") != "finished" or not RunFolder(self.path).model.exists() or self.damage:
            return False
        return bool(self.record["total_steps"] == total_steps or self._has_stopped_early)

    def describe_finished(self) -> str:
        """Returns the message for a run that has nothing left to do."""
        if not self._has_stopped_early:
            return f"{self.path} has already finished."
        return (
            f"{self.path} has already finished: it stopped early at step {self.record['metrics']['step']}, and would "
            f"stop there at any length. To train it further, start a new run with model.name={self.path}."
        )

    @property
    def _has_stopped_early(self) -> bool:
        return bool(self.record["metrics"]["step"] < self.record["total_steps"])

    def check_settings(self, settings: Settings) -> None:
        """Rejects settings that would change the result."""
        may_change = set(LENGTH_KEYS)
        if self.record.get("status") != "finished":  # the run may have failed in one of these
            may_change.update(self.settings.eval.measurement_only_keys())
        before = _get_compared_values(self.settings, may_change)
        after = _get_compared_values(settings, may_change)
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        self._reject([f"{key}: {_format_value(before.get(key))} -> {_format_value(after.get(key))}" for key in changed])

    def check_inputs(self, description: JsonObject) -> None:
        """Rejects other weights, other data or a shorter run. `description` is from `RunSpec.describe`."""
        self._warn_about_changed_code(description["user_code"])
        model = RunFolder(self.path).model
        if self.damage and not self.checkpoint:
            raise UserError(
                f"{model} is damaged ({self.damage}), and no whole checkpoint is left to rebuild it from. "
                "Copy it again, or train the run anew in another run.dir."
            )
        differences = self._compare_fingerprints(description)
        old_steps = self.record["total_steps"]
        new_steps = description["total_steps"]
        # A run that was made longer can be shortened again, as far as the steps already trained allow.
        first_length = next((change["from_steps"] for change in self.record.get("schedule_changes", ())), old_steps)
        if new_steps != old_steps and (new_steps < first_length or new_steps <= self.step):
            differences.append(f"steps: {old_steps} -> {new_steps} (a run can only be made longer)")
        if not self.checkpoint and model.exists() and not self.has_finished(new_steps):
            differences.append(
                "its checkpoints are gone, so it cannot go on, and starting over would replace its model"
            )
        self._reject(differences)

    def _warn_about_changed_code(self, user_code: Mapping[str, str]) -> None:
        """Changed code is no error, since the change may be the fix that lets the run continue."""
        before = self.record.get("plugins", {}) | self.record.get("user_code", {})
        after = plugins.versions(self.settings) | dict(user_code)
        for name in before:
            if name in after and before[name] != after[name]:
                log.warning("%s has changed since this run began (%s -> %s).", name, before[name], after[name])

    def _compare_fingerprints(self, description: JsonObject) -> list[str]:
        differences = []
        aux_models = [*get_aux_model_names(self.record), *get_aux_model_names(description)]
        for key in dict.fromkeys(["model", *aux_models, "data"]):
            before = (self.record.get(key) or {}).get("fingerprint", "none")
            after = (description.get(key) or {}).get("fingerprint", "none")
            if before != after:
                name = INPUT_NAMES.get(key, f"the {key.replace('_', ' ')}")
                differences.append(f"{name}: {before[:12]} -> {after[:12]}")
        return differences

    def _reject(self, differences: list[str]) -> None:
        if not differences:
            return
        lines = "".join(f"  {difference}\n" for difference in differences)
        hint = "`harness eval` measures a finished run. " if "  eval." in lines else ""
        raise UserError(
            f"{self.path} was made with other settings or inputs:\n{lines}{hint}"
            f"`harness resume {self.path}` goes on with the stored settings. "
            "For a new run, give another run.dir; model.name can start from this one."
        )


def _get_compared_values(settings: Settings, ignored: set[str]) -> dict[str, object]:
    """Returns the values that affect the result. Paths are left out, since their content is compared."""
    values = settings.result_affecting_values()
    return {key: value for key, value, is_path in values if not is_path and key not in ignored}


def find_resume_state(settings: Settings, folder: RunFolder) -> ResumeState | None:
    """Returns the run in the folder or the checkpoint that `run.resume` names, or None for a new run."""
    resume = settings.run.resume
    cache = get_cache_root(settings.data.cache_dir)
    if folder.holds_run():
        return _read_run_folder(resume, folder, cache)
    if folder.path.is_file():
        raise UserError(f"run.dir={folder.path} is a file. Name a new folder.")
    if entries := folder.find_conflicting_entries():
        raise UserError(f"run.dir={folder.path} is not a run, but holds {entries[0].name}. Name a new folder.")
    if resume == "must":
        raise UserError(f"run.resume=must, but {folder.path} holds no run. Check run.dir.")
    if resume in RESUME_MODES:
        return None
    try:
        checkpoint = Checkpoint.open(Path(resume), cache)
    except DamagedCheckpointError as error:
        raise UserError(f"run.resume takes {', '.join(RESUME_MODES)} or a checkpoint, and {error}.") from None
    return ResumeState(
        checkpoint.folder, with_former_defaults(to_settings(checkpoint.run["config"])), checkpoint.run, checkpoint
    )


def _read_run_folder(resume: str, folder: RunFolder, cache: Path) -> ResumeState | None:
    record = folder.read_record()
    if resume == "never":
        raise UserError(f"run.resume=never, but {folder.path} holds a run. Give another run.dir, or delete it.")
    checkpoint = _open_latest_checkpoint(folder, cache)
    if not checkpoint and not folder.config_file.exists() and record["status"] == "running":
        return None  # it was killed between writing its first two files
    if resume not in RESUME_MODES:
        # The command that branched from a checkpoint may be repeated, as a requeued job repeats it.
        is_latest = checkpoint is not None and checkpoint.folder.resolve() == Path(resume).resolve()
        if not is_latest and record.get("branched_from") != resume:
            raise UserError(f"run.resume={resume} would write over the run in {folder.path}. Give a new run.dir.")
    if checkpoint is None and record.get("branched_from"):
        checkpoint = _open_or_warn(Path(record["branched_from"]), cache)
    if checkpoint is None and resume == "must":
        raise UserError(f"run.resume=must, but {folder.path} has no whole checkpoint. run.resume=auto starts over.")
    damage = find_run_model_damage(folder, cache) if folder.model.is_dir() else None
    if damage and checkpoint:
        log.warning("%s is damaged (%s). It is rebuilt from %s.", folder.model, damage, checkpoint.folder)
    return ResumeState(folder.path, with_former_defaults(to_settings(folder.read_config())), record, checkpoint, damage)


def _open_latest_checkpoint(folder: RunFolder, cache: Path) -> Checkpoint | None:
    """Returns the latest checkpoint that is not damaged."""
    opened = (_open_or_warn(folder.checkpoint(step), cache) for step in reversed(folder.checkpoint_steps()))
    return next(filter(None, opened), None)


def _open_or_warn(path: Path, cache: Path) -> Checkpoint | None:
    try:
        return Checkpoint.open(path, cache)
    except DamagedCheckpointError as error:
        log.warning("%s. Going back to what came before it.", error)
        return None


def _format_value(value: object) -> str:
    return "null" if value is None else str(value)
