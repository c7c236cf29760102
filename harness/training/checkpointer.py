"""Saves and restores checkpoints, and decides when one is due and which are kept."""

import json
import logging
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from harness.core.errors import RunError, UserError, first_line
from harness.core.types import Stateful
from harness.distributed.context import DistContext
from harness.settings.run import TrainSettings
from harness.storage.atomic import atomic_write, remove
from harness.storage.checkpoint import Checkpoint, DamagedCheckpointError
from harness.storage.run_folder import RunFolder
from harness.training.callbacks.early_stopping import EarlyStopping
from harness.training.saving.checkpoint_writer import write_checkpoint

log = logging.getLogger(__name__)

SHARED_PARTS = ("weights", "optimizer")
"""The large parts, which every rank helps to write."""


class Checkpointer:
    """Writes and reads the state of a run's named parts. All ranks must call its methods together."""

    def __init__(
        self,
        folder: RunFolder,
        parts: Mapping[str, Stateful],
        run_description: Mapping[str, object],
        settings: TrainSettings,
        ranks: DistContext,
        early_stopping: EarlyStopping,
        cache: Path,
    ) -> None:
        self._folder = folder
        self._parts = parts
        self._run_description = run_description
        self._settings = settings
        self._ranks = ranks
        self._early_stopping = early_stopping
        self._cache = cache
        self._saved_at = time.monotonic()
        self._saved_step = 0

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, part in self._parts.items():
            part.restore(checkpoint.parts[name])
        if checkpoint.folder.resolve() == self._folder.checkpoint(checkpoint.step).resolve():
            self._saved_step = checkpoint.step
        elif best_step := self._early_stopping.best_step():
            self._ranks.run_on_main(lambda: self._copy_best_checkpoint(checkpoint.folder.parent, best_step))

    def _copy_best_checkpoint(self, source_root: Path, step: int) -> None:
        """Copies the best checkpoint of the run that this one branches from."""
        target = self._folder.checkpoint(step)
        if not target.exists():
            with atomic_write(target) as temporary:
                shutil.copytree(self._open_best(source_root / target.name).folder, temporary)

    def restore_best_weights(self, last_step: int) -> int:
        """Loads the weights that the run keeps, and returns their step. Training cannot continue afterwards."""
        best_step = self._early_stopping.best_step() or last_step
        if best_step != last_step:
            monitor = self._early_stopping.settings.monitor
            log.info("Keeping the weights of step %d, which had the best %s.", best_step, monitor)
            best = self._ranks.main_process_first(lambda: self._open_best(self._folder.checkpoint(best_step)))
            self._parts["weights"].restore(best.parts["weights"])
        return best_step

    def _open_best(self, folder: Path) -> Checkpoint:
        try:
            return Checkpoint.open(folder, self._cache)
        except DamagedCheckpointError as error:
            raise RunError(f"eval.keep=best needs the best step's checkpoint, and {error}.") from None

    def is_due(self, step: int) -> bool:
        every = self._settings.save_every
        if (every and step % every == 0) or step == self._early_stopping.best_step():
            return True
        minutes = self._settings.save_every_minutes
        if minutes is None:
            return False
        seconds_on_main = self._ranks.gather(time.monotonic() - self._saved_at)[0]
        return seconds_on_main > 60 * minutes

    def save(self, step: int) -> None:
        if step == self._saved_step:
            return
        states = {name: _get_state_items(part) for name, part in self._parts.items()}
        write_checkpoint(self._folder.checkpoint(step), step, self._run_description, states, self._ranks, SHARED_PARTS)
        self._ranks.run_on_main(
            self._remove_old_checkpoints
        )  # only now, so that a failed save leaves the last good one
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _remove_old_checkpoints(self) -> None:
        count = self._settings.keep_checkpoints
        if count is None:
            return
        latest = self._folder.checkpoint_steps()[-max(count, 1) :]
        # A run that is made longer forgets a last validation that was off its schedule, so the best step as of the
        # last scheduled validation is kept too.
        every = self._settings.eval_every or 1
        scheduled = [step - step % every for step in latest]
        best = [self._early_stopping.best_step(until=step) for step in (*latest, *scheduled)]
        for step in set(self._folder.removable_steps()) - {*latest, *best}:
            remove(self._folder.checkpoint(step))


def _get_state_items(part: Stateful) -> Iterable[tuple[str, object]]:
    state = part.state()
    return state.items() if isinstance(state, Mapping) else state


def check_state(name: str, part: Stateful) -> None:
    """Checks that a plug-in's state can be saved, so that the run does not fail at its first checkpoint."""
    try:
        json.dumps({key: value for key, value in _get_state_items(part) if not isinstance(value, Tensor)})
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The {name}'s `state` must map names to tensors or JSON values ({first_line(error)})."
        ) from None
