"""The Weights & Biases logger. A failure of W&B gives one warning, and never ends the run."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.errors import Interrupted, Pruned, first_line
from harness.core.logger import RunIdentity
from harness.tracking.metrics import format_cell
from harness.tracking.settings import WandbSettings
from harness.tracking.wandb_timeouts import call_with_timeout, read_timeout, shut_down

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

DEFAULT_PROJECT = "tuneharness"
START_VARIABLE = "WANDB_INIT_TIMEOUT"
START_SECONDS = 30
FINISH_VARIABLE = "WANDB_FINISH_TIMEOUT"
FINISH_SECONDS = 30
"""This must fit well inside `cluster.signal_seconds`, or a job would miss its requeue."""
LAUNCH_SECONDS = 45
"""W&B's background process gets this long to start, which is slow on some shared disks."""
LEFT_OUT = "left_out"
"""The key of a W&B run's config that says whether a report's means leave the run out."""


def has_api_key() -> bool:
    """Returns whether the user has logged in, without asking them or the server."""
    import wandb

    return bool(call_with_timeout(LAUNCH_SECONDS, partial(wandb.login, prompt=False, verify=False)))


def start_run(mode: str, run_id: str, name: str, config: Mapping[str, Any], folder: Path) -> "Run":
    """Starts or resumes a W&B run. `config` holds a run's settings, whose `logger` keys say where it is logged."""
    import wandb

    logger = config["logger"]
    seconds = read_timeout(START_VARIABLE, START_SECONDS)
    start = partial(
        wandb.init,
        mode=mode,  # type: ignore[arg-type]  # it comes from the environment, and W&B validates it
        id=run_id,
        resume="allow" if mode == "online" else None,
        name=name,
        dir=folder,
        project=get_project(logger),
        entity=logger.get("entity"),
        group=logger.get("group"),
        tags=logger.get("tags"),
        job_type=config["stage"]["name"],
        config={LEFT_OUT: False, **logger.get("labels", {}), **config},
        allow_val_change=True,
        reinit="create_new",
        # W&B's own limit on finishing is off, because it would give up without telling us.
        settings=wandb.Settings(console="off", silent=True, init_timeout=seconds, finish_timeout=0),
    )
    run = call_with_timeout(LAUNCH_SECONDS + seconds, start)
    # W&B's own step starts again when an offline run resumes, so our step is the x axis.
    run.define_metric("*", step_metric="step")
    return run


def get_project(logger: Mapping[str, object]) -> str:
    """Returns the W&B project, given the `logger` group of a run's config."""
    return str(logger.get("project") or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT))


def log_samples(run: "Run", step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
    """Adds a table of samples to a W&B run. It is sent with the step's metrics."""
    import wandb

    rows = [[step, *map(format_cell, sample.values())] for sample in samples]
    table = wandb.Table(["step", *samples[0]], rows, allow_mixed_types=True)
    run.log({"step": step, f"{role}/samples": table}, commit=False)


class WandbLogger:
    """Sends a run's metrics to W&B. No call waits for it longer than a fixed time."""

    def __init__(self, settings: WandbSettings, identity: RunIdentity) -> None:
        self._identity = identity
        self._seconds = read_timeout(FINISH_VARIABLE, FINISH_SECONDS)
        self._run: Run | None = None
        with self._warn_on_failure():
            self._run = self._start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._send(lambda run: run.log({"step": step, **metrics}))

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, object]]) -> None:
        self._send(lambda run: log_samples(run, step, role, samples))

    def summarise(self, metrics: Mapping[str, float]) -> None:
        self._send(lambda run: run.summary.update(dict(metrics)))

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, Interrupted):
            self._send(lambda run: run.mark_preempting())
        exit_code = 0 if error is None or isinstance(error, Pruned) else 1
        self._send(lambda run: run.finish(exit_code=exit_code))
        if self._run:
            self._run = None
            shut_down()

    def _send(self, action: Callable[["Run"], object]) -> None:
        """Calls the action with W&B's run, unless W&B has failed before."""
        if self._run:
            with self._warn_on_failure():
                call_with_timeout(self._seconds, partial(action, self._run))

    def _start(self) -> "Run":
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        mode = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not has_api_key():
            log.info("W&B is offline, as no key is set. `wandb login` sets one; logger=none turns W&B off.")
            return self._init("offline")
        if mode != "online":
            log.info("W&B is %s, as WANDB_MODE says.", mode)
            return self._init(mode)
        try:
            run = self._init("online")
        except (wandb.Error, TimeoutError) as error:
            log.warning("W&B did not start (%s), so it logs offline.", first_line(error))
            shut_down(exit_code=1)
            return self._init("offline")
        log.info("W&B: %s", run.url)
        return run

    def _init(self, mode: str) -> "Run":
        identity = self._identity
        return start_run(mode, identity.id, identity.folder.name, identity.config, identity.folder)

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                "W&B failed (%s). metrics.jsonl has everything, and `harness dashboard` sends what W&B lacks.",
                first_line(error),
            )
            self._run = None
            with suppress(ImportError):  # the failure may be that W&B cannot be imported
                shut_down(exit_code=1)
