"""Console output: a progress bar in a terminal, plain lines anywhere else, and no messages from libraries."""

import functools
import io
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from harness.core.errors import HarnessError, Interrupted
from harness.core.library_variables import set_library_variables
from harness.tracking.metric_names import LM_EVAL_PREFIX

log = logging.getLogger(__name__)

# These are shown escaped, so that an example or a completion cannot control the terminal.
CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _ConsoleHandler(logging.Handler):
    """Prints this package's log messages. It also buffers all records, libraries' too, until there is a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.buffered_records: deque[logging.LogRecord] = deque(maxlen=1000)
        self.is_muted = False

    def emit(self, record: logging.LogRecord) -> None:
        self.buffered_records.append(record)
        if record.name.startswith("harness") and record.levelno >= logging.INFO and not self.is_muted:
            if record.levelno < logging.WARNING:
                _print_line(record.getMessage(), sys.stdout)
            else:
                _print_line(f"{record.levelname.title()}: {record.getMessage()}", sys.stderr)


def _print_line(text: str, stream: TextIO) -> None:
    with suppress(OSError):  # a reader that has gone, as after `| head`, must not end a run
        print(text, file=stream, flush=True)


@functools.cache
def _get_console_handler() -> _ConsoleHandler:
    return _ConsoleHandler()


def setup_logging(*, muted: bool = False) -> None:
    """Sets up console output. Call it before importing the libraries, which read their variables only once."""
    set_library_variables()
    if muted or not sys.stderr.isatty():  # in a terminal, a long download keeps its progress bar
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _get_console_handler().is_muted = muted
    logging.raiseExceptions = False  # a closed pipe or a full disk must not add tracebacks
    logging.captureWarnings(True)
    logging.getLogger("DeepSpeed").addFilter(_is_error)  # it has a handler of its own, and others import it too
    logging.getLogger().addHandler(_get_console_handler())
    logging.getLogger("harness").setLevel(logging.DEBUG)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Keeps log messages off the console within this context. They still reach the log file."""
    handler = _get_console_handler()
    was_muted = handler.is_muted
    handler.is_muted = True
    try:
        yield
    finally:
        handler.is_muted = was_muted


def run_with_exit_status(work: Callable[[], int]) -> int:
    """Calls `work`, and returns its exit status.

    A `HarnessError` becomes a short message. Any other exception is a bug, and keeps its traceback.
    """
    try:
        return work()
    except HarnessError as error:
        if not (error.on_all_ranks and _get_console_handler().is_muted):
            _print_line(str(error) if isinstance(error, Interrupted) else f"Error: {error}", sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        _print_line("Interrupted.", sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None
        return 128 + signal.SIGPIPE


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Writes all log records to a file within this context, starting with those that were buffered before it."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(LOG_FORMAT)
    for record in _get_console_handler().buffered_records:
        handler.handle(record)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        _get_console_handler().buffered_records.clear()
        with suppress(OSError):
            handler.close()


class ProgressLogger:
    """The logger that shows a run's progress and its main metrics on the console."""

    def __init__(self, first_step: int, total_steps: int, shown: Sequence[str]) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        self._total = total_steps
        self._shown = shown
        self._times: deque[tuple[int, float]] = deque(maxlen=50)
        self._bar = Progress(BarColumn(bar_width=None), TextColumn("{task.description}", markup=False), transient=True)
        self._task = self._bar.add_task("", total=total_steps, completed=first_step)
        self._has_bar = sys.stdout.isatty() and not _get_console_handler().is_muted

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._times.append((step, time.monotonic()))
        progress = f"step {step}/{self._total}"
        if values := self._format_metrics("train", metrics):
            line = f"{progress}  {values}  {metrics['perf/tokens_per_second']:,.0f} tokens/s{self._format_time_left()}"
            log.log(logging.DEBUG if self._has_bar else logging.INFO, line)
            if self._has_bar:
                self._bar.update(self._task, completed=step, description=line)
                self._bar.start()
        for role in ("eval", "test"):
            if values := self._format_metrics(role, metrics):
                log.info("%s  %s: %s", progress, role, values)
        for name, value in metrics.items():
            if name.startswith(LM_EVAL_PREFIX):
                log.info("%s  %s %.4f", progress, name, value)

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        pass

    def summarise(self, metrics: Mapping[str, float]) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        if self._has_bar:
            self._bar.stop()

    def _format_metrics(self, role: str, metrics: Mapping[str, float]) -> str:
        present = [name for name in self._shown if f"{role}/{name}" in metrics]
        return "  ".join(f"{name.rpartition('/')[2]} {metrics[f'{role}/{name}']:.4f}" for name in present)

    def _format_time_left(self) -> str:
        first_step, first_time = self._times[0]
        step, now = self._times[-1]
        if step == first_step:
            return ""
        seconds = (now - first_time) / (step - first_step) * (self._total - step)
        return f"  {timedelta(seconds=round(seconds))} left"
