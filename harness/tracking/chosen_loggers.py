"""The loggers that the `logger` group chooses, as one."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from harness.core.errors import describe_error
from harness.core.logger import Logger, RunIdentity
from harness.tracking.settings import LoggerSettings

log = logging.getLogger(__name__)


class ChosenLoggers:
    """A logger that fails gives one warning and is dropped. That ends neither the run nor the other loggers."""

    def __init__(self, settings: LoggerSettings, run: RunIdentity) -> None:
        self._last_logged_step = run.last_logged_step
        self._loggers: dict[str, Logger] = {}
        for own in settings.split():
            with self._drop_on_failure(own.name):
                self._loggers[own.name] = own.build(run)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._last_logged_step:  # after a kill, the steps since the last checkpoint are trained again
            self._call_each(lambda logger: logger.log(step, dict(metrics)))

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        if step > self._last_logged_step:
            self._call_each(lambda logger: logger.log_samples(step, role, samples))

    def summarise(self, metrics: Mapping[str, float]) -> None:
        self._call_each(lambda logger: logger.summarise(dict(metrics)))

    def close(self, error: BaseException | None) -> None:
        self._call_each(lambda logger: logger.close(error))

    def _call_each(self, call: Callable[[Logger], None]) -> None:
        for name, logger in list(self._loggers.items()):
            with self._drop_on_failure(name):
                call(logger)

    @contextmanager
    def _drop_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.debug("A logger failed.", exc_info=True)
            log.warning("logger=%s failed (%s). metrics.jsonl has everything.", name, describe_error(error))
            self._loggers.pop(name, None)
