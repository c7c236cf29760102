"""The TensorBoard logger, which writes event files into the run's `tensorboard/`."""

import textwrap
from collections.abc import Mapping, Sequence

import yaml
from torch.utils.tensorboard import SummaryWriter

from harness.core.logger import RunIdentity, RunLogger
from harness.tracking.metrics import format_cell
from harness.tracking.settings import TensorBoardSettings


class TensorBoardLogger(RunLogger):
    """Writes each metric as a scalar, and the config and the samples as text."""

    def __init__(self, settings: TensorBoardSettings, run: RunIdentity) -> None:
        super().__init__(settings, run)
        self._writer = SummaryWriter(run.folder / "tensorboard")
        self._add_text("config", yaml.safe_dump(run.config, sort_keys=False), max(0, run.last_logged_step))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # a resumed run does not send this step again

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        blocks = ("\n".join(f"{name}: {format_cell(value)}" for name, value in sample.items()) for sample in samples)
        self._add_text(f"{role}/samples", "\n\n".join(blocks), step)

    def close(self, error: BaseException | None) -> None:
        self._writer.close()

    def _add_text(self, tag: str, text: str, step: int) -> None:
        """TensorBoard renders Markdown, in which indented text stays text."""
        self._writer.add_text(tag, textwrap.indent(text, "    "), step)
