"""The training loop. It decides when; the stage, the method and the engine decide what and how."""

import math
import time
from dataclasses import dataclass

from harness.config.settings import Settings
from harness.contracts import Logger, Method, Stage
from harness.data.dataset import Dataset
from harness.data.order import Batches, in_batches
from harness.errors import DivergedError, Interrupted
from harness.optim.rates import Rates
from harness.training.checkpoints import Checkpointer, Position
from harness.training.executor import Executor
from harness.training.seeding import seed_everything
from harness.training.services import RunServices
from harness.training.stopping import Stop
from harness.training.tally import Tally


@dataclass
class Loop:
    settings: Settings
    total_steps: int
    position: Position
    dataset: Dataset
    batches: Batches
    stage: Stage
    method: Method
    executor: Executor
    rates: Rates
    checkpointer: Checkpointer
    stop: Stop
    services: RunServices

    def run(self, logger: Logger) -> None:
        self.services.logger = logger
        try:
            self._close_step(logger)
            while self.position.step < self.total_steps:
                self.stop.check()
                self.position.unlogged = self._train_step(self.position.step + 1)
                self.position.step += 1
                self._close_step(logger)
        except Interrupted:
            self.checkpointer.save(self.position.step)
            raise
        self.checkpointer.save(self.position.step)

    def _train_step(self, step: int) -> dict[str, float]:
        started, engine, tally = time.perf_counter(), self.executor.engine, self.services.begin("train", step)
        seed_everything(self.settings.seed, step, engine.ranks.rank)
        engine.enter(self.method.phase(step))
        self.method.before_step(step)
        self.rates.apply(engine.optimizer, step)
        tokens = 0
        for update in self.stage.updates(self.batches.at(step)):
            self.executor.train(update, tally)
            norm = engine.step()
            tokens += sum(len(sequence.ids) for example in update.examples for sequence in example.sequences)
        self.method.after_step(step)
        values = self._means(tally) | ({} if norm is None else {"grad_norm": norm})
        values |= {"lr": self.rates.scheduled(step), "epoch": step / self.batches.steps_per_epoch}
        seconds = time.perf_counter() - started
        return _checked("train", values, step) | {
            "perf/step_seconds": seconds,
            "perf/tokens_per_second": tokens / seconds,
        }

    def _close_step(self, logger: Logger) -> None:
        """Evaluate, log and save, as each is due."""
        step, metrics, train = self.position.step, self.position.unlogged, self.settings.train
        if metrics is None:
            return
        is_last = step == self.total_steps
        held_out = self._evaluate("eval") if is_last or step == 0 or _is_multiple(step, train.eval_every) else {}
        held_out |= self._evaluate("test") if is_last else {}
        if held_out or is_last or step == 1 or _is_multiple(step, train.log_every):
            logger.log(step, metrics | held_out)
        self.position.unlogged = None
        if self.checkpointer.is_due(step):
            self.checkpointer.save(step)

    def _evaluate(self, role: str) -> dict[str, float]:
        tally = self.services.begin(role, self.position.step)
        for batch in in_batches(self.dataset.examples(role), self.settings.train.batch_size):
            self.stop.check()
            self.executor.evaluate(self.stage.objective(batch), tally)
        return _checked(role, self._means(tally), self.position.step)

    def _means(self, tally: Tally) -> dict[str, float]:
        means = tally.means(self.executor.ranks)
        return means and means | self.stage.summarise(means)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0


def _checked(prefix: str, values: dict[str, float], step: int) -> dict[str, float]:
    for name, value in values.items():
        if not math.isfinite(value):
            raise DivergedError(
                f"The run diverged: {prefix}/{name} is {value} at step {step}. Try a lower optimizer.lr."
            )
    return {f"{prefix}/{name}": value for name, value in values.items()}
