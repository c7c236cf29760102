"""The training loop. It decides when things happen; the stage, the method and the engine decide what and how."""

from dataclasses import dataclass
from functools import partial

from harness.core.errors import Interrupted, Pruned
from harness.core.method import Method
from harness.core.types import Update
from harness.engines.update_tensors import EngineTensors
from harness.optim.lr_scheduler import LrScheduler
from harness.settings.run import TrainSettings
from harness.training.callbacks.callback_list import CallbackList
from harness.training.checkpointer import Checkpointer
from harness.training.evaluation.evaluator import assert_finite
from harness.training.runtime import Runtime
from harness.training.seeding import seed_everything
from harness.training.state import TrainState


@dataclass
class Trainer:
    """Runs the steps of a run, and evaluates, logs and saves between them."""

    settings: TrainSettings
    runtime: Runtime
    method: Method
    lr_scheduler: LrScheduler
    checkpointer: Checkpointer
    callbacks: CallbackList
    state: TrainState

    def train(self) -> None:
        """Trains from the current state to the end. A run that is interrupted or pruned saves a checkpoint first."""
        try:
            self.callbacks.on_train_begin()
            while not self._evaluate_log_and_save():
                self.runtime.signals.check()
                self.state.unlogged = self.step(self.state.step + 1)
                self.state.step += 1
            self.runtime.engine.finish_training()
        except (Interrupted, Pruned):
            self.checkpointer.save(self.state.step)
            raise
        finally:
            self.callbacks.on_train_end()

    def step(self, step: int) -> dict[str, float]:
        """Trains on the batch of this step, and returns its metrics. It does not evaluate, log or save."""
        runtime = self.runtime
        engine = runtime.engine
        accumulator = runtime.services.begin("train", step)
        seed_everything(runtime.services.seed, step, engine.ranks.rank)
        self.callbacks.on_step_begin(step)
        engine.enter_phase(self.method.phase(step))
        self.method.before_step(step)
        self.lr_scheduler.apply(engine.optimizer, step)
        grad_norm = None  # a stage may find nothing to learn from in a step
        for update in runtime.stage.updates(runtime.batches.take(step, on_prefetch=runtime.executor.expect)):
            runtime.executor.train(update, accumulator)
            grad_norm = self._update_weights(step, update)
        method_metrics = self.method.after_step(step) or {}
        metrics = runtime.evaluator.compute_means(accumulator) | dict(method_metrics)
        if grad_norm is not None:
            metrics["grad_norm"] = grad_norm
        metrics |= {"lr": self.lr_scheduler.scheduled(step), "epoch": runtime.batches.epochs_at(step)}
        return self.callbacks.on_step_end(step, assert_finite("train", metrics, step))

    def _update_weights(self, step: int, update: Update) -> float | None:
        """Steps the optimizer, with the method's and the callbacks' hooks around it. Returns the gradient norm."""
        tensors = EngineTensors(self.runtime.engine)

        def before_update() -> None:
            self.method.before_update(step, tensors)
            self.callbacks.on_pre_optimizer_step(step, update)

        return self.runtime.engine.step(before_update, partial(self.method.after_update, step, tensors))

    def _evaluate_log_and_save(self) -> bool:
        """Does whichever of these is due after the latest step, and returns whether the run has ended."""
        step = self.state.step
        is_last = step == self.runtime.services.total_steps
        if (metrics := self.state.unlogged) is None:  # the run was resumed after this step had been logged
            return is_last or self.callbacks.should_stop()
        has_ended = is_last or self.callbacks.should_stop()
        is_first = step == 0 and self.runtime.evaluator.validates_at_start
        is_eval_due = is_first or has_ended or _is_multiple(step, self.settings.eval_every)
        eval_metrics = self._validate(step) if is_eval_due else {}
        if eval_metrics:
            self.callbacks.on_evaluate(step, eval_metrics)
            has_ended = has_ended or self.callbacks.should_stop()
        if has_ended:
            self.checkpointer.save(step)  # saved as unlogged, so a resumed run decides again whether this is the end
            self.runtime.engine.finish_training()
            kept_step = self.checkpointer.restore_best_weights(step)
            eval_metrics |= self.runtime.evaluator.evaluate_final(kept_step)
        self.state.unlogged = None
        if eval_metrics or has_ended or step == 1 or _is_multiple(step, self.settings.log_every):
            self.callbacks.on_log(step, metrics | eval_metrics)
        if self.checkpointer.is_due(step):
            self.checkpointer.save(step)
        return has_ended

    def _validate(self, step: int) -> dict[str, float]:
        with self.runtime.engine.evaluation_weights():
            return self.runtime.evaluator.evaluate("eval", step)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0
