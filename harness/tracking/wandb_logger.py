"""Weights & Biases. Trouble with it costs one warning, never the run."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.config.run import WandbSettings
from harness.errors import Interrupted, Pruned, first_line
from harness.tracking.metrics import RunIdentity

log = logging.getLogger(__name__)

DEFAULT_PROJECT = "tuneharness"
START_SECONDS = 30
LEFT_OUT = "left_out"
"""In the config of a run that a report's means leave out."""


def start_run(mode: Any, run_id: str, name: str, config: Mapping[str, Any], folder: Path) -> Any:
    """Or continue it. `config` is a run's, and its `logger` keys say where it goes."""
    import wandb

    logger = config["logger"]
    run = wandb.init(
        mode=mode,
        id=run_id,
        resume="allow" if mode == "online" else None,
        name=name,
        dir=folder,
        project=project_of(logger),
        entity=logger.get("entity"),
        group=logger.get("group"),
        tags=logger.get("tags"),
        job_type=config["stage"]["name"],
        config={LEFT_OUT: False, **logger.get("labels", {}), **config},
        allow_val_change=True,
        reinit="create_new",
        settings=wandb.Settings(
            console="off", silent=True, init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", START_SECONDS))
        ),
    )
    # W&B's own step starts again when an offline run resumes, so ours is the x axis.
    run.define_metric("*", step_metric="step")
    return run


def project_of(logger: Mapping[str, Any]) -> str:
    return str(logger.get("project") or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT))


def log_samples(run: Any, step: int, role: str, samples: Sequence[Mapping[str, Any]]) -> None:
    """They go out with the step's metrics."""
    import wandb

    table = wandb.Table(["step", *samples[0]], [[step, *sample.values()] for sample in samples], allow_mixed_types=True)
    run.log({"step": step, f"{role}/samples": table}, commit=False)


class WandbLogger:
    def __init__(self, settings: WandbSettings, identity: RunIdentity) -> None:
        self._identity = identity
        self._run: Any = None
        with self._tolerating_trouble():
            self._run = self._start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._run and step > self._identity.last_logged_step:
            with self._tolerating_trouble():
                self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, role: str, samples: Sequence[Mapping[str, Any]]) -> None:
        if self._run and step > self._identity.last_logged_step:
            with self._tolerating_trouble():
                log_samples(self._run, step, role, samples)

    def summarise(self, metrics: Mapping[str, float]) -> None:
        if self._run:
            with self._tolerating_trouble():
                self._run.summary.update(dict(metrics))

    def close(self, error: BaseException | None) -> None:
        if self._run:
            with self._tolerating_trouble():
                if isinstance(error, Interrupted):
                    self._run.mark_preempting()
                self._run.finish(exit_code=0 if error is None or isinstance(error, Pruned) else 1)

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        mode = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            log.info("W&B is offline, as no key is set. `wandb login` sets one; logger=none turns W&B off.")
            return self._init("offline")
        if mode != "online":
            log.info("W&B is %s, as WANDB_MODE says.", mode)
            return self._init(mode)
        try:
            run = self._init("online")
        except wandb.Error as error:
            log.warning("W&B did not start (%s), so it logs offline.", first_line(error))
            wandb.teardown()
            return self._init("offline")
        log.info("W&B: %s", run.url)
        return run

    def _init(self, mode: str) -> Any:
        identity = self._identity
        return start_run(mode, identity.id, identity.folder.name, identity.settings.to_dict(), identity.folder)

    @contextmanager
    def _tolerating_trouble(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("W&B failed (%s). The run goes on; metrics.jsonl has everything.", first_line(error))
            run, self._run = self._run, None
            with suppress(Exception):
                run.finish(exit_code=1)
