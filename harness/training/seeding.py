"""Every step starts from a seed of its own, so no generator's state needs saving."""

import random

import numpy as np
import torch


def seed_everything(seed: int, step: int, rank: int) -> None:
    state = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    # torch's own function notes a traceback for each kind of device that has not started, which takes milliseconds.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(state)
    np.random.seed(state)
    random.seed(state)
