"""Chooses the rows to hold out for validation and testing."""

import numpy as np

from harness.core.errors import UserError


def choose_held_out_keys(split_keys: np.ndarray, fractions: dict[str, float], seed: int) -> dict[str, np.ndarray]:
    """Returns for each split random keys whose rows make up about its fraction. Rows with one key stay together.

    The splits take their keys in turn, so a test split does not change the validation split.
    """
    keys, sizes = np.unique(split_keys, return_counts=True)
    if len(keys) <= len(fractions):
        problem = "all rows share one prompt or group" if len(keys) == 1 else "the rows have only two prompts or groups"
        raise UserError(f"data.{[*fractions][-1]}_fraction: {problem}, so none can be held out. Set it to 0.")
    order = np.random.default_rng(seed).permutation(len(keys))
    chosen = {}
    for index, (role, fraction) in enumerate(fractions.items()):
        rows_taken = np.cumsum(sizes[order])[: index - len(fractions)]  # at least one key stays for each other split
        count = 1 + int(np.abs(rows_taken - fraction * len(split_keys)).argmin())
        chosen[role] = keys[order[:count]]
        order = order[count:]
    return chosen


def find_tail_start(sizes: np.ndarray, keys: np.ndarray, fraction: float) -> int:
    """Returns the index of the first row in the last `fraction`, by size. Neighbours with one key stay together."""
    starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    before = np.cumsum(sizes)[starts - 1]
    return int(starts[np.abs(before - (1 - fraction) * sizes.sum()).argmin()]) if len(starts) else len(sizes)
