"""Times the steps of a trainer that is built on that of transformers."""

import time

import torch
from transformers import TrainerCallback


class StepTimer(TrainerCallback):
    """A callback that records the duration of each step, and what the trainer has logged."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.state = None

    def on_train_end(self, _: object, state: object, *__: object, **___: object) -> None:
        self.state = state

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)
