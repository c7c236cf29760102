"""`method.trainable`: finds the size of adapter whose number of trainable parameters comes nearest to a budget."""

import copy
import functools
import logging
import math
from collections.abc import Callable

from harness.models.policy import Policy

log = logging.getLogger(__name__)

MAX_SIZE = 2**24
MAX_GROWTH = 8
"""The search multiplies the size by at most this much at a time, since the count may grow faster than it."""
NEAR_ENOUGH = 1.25
"""A count that misses the budget by more than this factor gets a warning."""


def choose_size(meta_model: Policy, attach: Callable[[Policy, int], None], budget: float, size_name: str) -> int:
    """Returns the size, such as a rank, with which `attach` gives the model about `budget` trainable parameters."""

    @functools.cache
    def count(size: int) -> int:
        policy = meta_model.with_lm(copy.deepcopy(meta_model.lm))
        attach(policy, size)
        return sum(parameter.numel() for _, parameter in policy.trainable_parameters())

    size = find_nearest(count, budget)
    is_near = 1 / NEAR_ENOUGH <= count(size) / budget <= NEAR_ENOUGH
    message = f"method.trainable={budget:g}: the nearest is {size_name}={size}, with {count(size):,} parameters."
    log.log(logging.INFO if is_near else logging.WARNING, "%s", message)
    return size


def find_nearest(count: Callable[[int], int], budget: float) -> int:
    """Returns a positive size whose count is nearest to the budget. The count must not fall as the size grows."""
    low = high = 1
    while count(high) < budget and high < MAX_SIZE:
        low = high
        high = math.ceil(high * min(max(budget / max(count(high), 1), 2), MAX_GROWTH))
        if low >= MAX_GROWTH**2 and count(high) == count(low):  # some adapters stop growing at a layer's width
            budget = count(high)
            low = 1
    while high - low > 1:
        middle = (low + high) // 2
        if count(middle) < budget:
            low = middle
        else:
            high = middle
    return min((low, high), key=lambda size: abs(count(size) - budget))
