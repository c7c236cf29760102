"""Checks that a distillation suits the data. It runs before any weights load."""

from collections.abc import Mapping, Sequence

from harness.core.errors import UserError
from harness.core.settings.stage import StageSettings
from harness.data.dataset import DatasetSlice
from harness.stages.distill.settings import DistillSettings


def check_teachers(stage: StageSettings, parts: Sequence[DatasetSlice]) -> None:
    """Raises `UserError` if the stage has a teacher for each source, and some held-out rows belong to none."""
    if isinstance(stage, DistillSettings) and isinstance(stage.teacher, Mapping):
        for origin in (part.origin for part in parts if part.origin.source not in stage.teacher):
            raise UserError(
                f"stage.teacher names a teacher for each source, and {origin.resolved.name} belongs to none. "
                f"Give it as the eval_path or the test_path of a source in data.sources."
            )
