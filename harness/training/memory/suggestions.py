"""Suggests changes that would make a run fit its devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from harness.core.errors import UserError
from harness.distributed.devices import DeviceSpec
from harness.settings.aggregate import Settings
from harness.training.memory.plan import MemoryPlan

MAX_DEVICES = 1024
MIN_TOKEN_BUDGET = 128

Overrides = tuple[str, ...]
Replan = Callable[[Sequence[str], DeviceSpec], MemoryPlan]
"""Plans the run with these overrides added."""


class Suggestion(NamedTuple):
    """Overrides with which a run fits, and the plan that shows it."""

    overrides: Overrides
    plan: MemoryPlan


def suggest_changes(plan: MemoryPlan, replan: Replan) -> list[Suggestion]:
    """Returns the fewest changes that fit, for each of three approaches.

    The first keeps the devices, and tries cheaper methods only if the run's own cannot fit. The second offloads to CPU
    memory. The third doubles the number of devices until the run fits.
    """
    settings = plan.settings
    devices = plan.devices
    sharding: Overrides = () if settings.engine.shards_weights else ("engine=fsdp",)
    savings = _list_savings(plan, devices)
    on_same_devices = [sharding, *savings] if devices.count > 1 else savings
    suggestions = _find_fewest_changes((), on_same_devices, devices, replan)
    if not suggestions:
        for method in _list_cheaper_methods(settings):
            suggestions += _find_fewest_changes((method,), on_same_devices, devices, replan)
    if devices.are_gpus and not settings.engine.offloads:
        suggestions += _find_fewest_changes((*sharding, "engine.offload=true"), savings, devices, replan)
    while 2 * devices.count <= MAX_DEVICES:
        devices = replace(devices, count=2 * devices.count)
        if on_more_devices := _find_fewest_changes(sharding, _list_savings(plan, devices), devices, replan):
            return suggestions + on_more_devices
    return suggestions


def _list_savings(plan: MemoryPlan, devices: DeviceSpec) -> list[Overrides]:
    """Returns the ways to save memory without changing the result. Each lists its alternatives, the mildest first."""
    half = 2 ** max(0, plan.largest_micro_batch.tokens.bit_length() - 2)
    candidates = dict.fromkeys((half, half // 4, MIN_TOKEN_BUDGET))
    budgets = [budget for budget in candidates if MIN_TOKEN_BUDGET <= budget <= half]
    is_off = plan.settings.train.gradient_checkpointing is False
    sizes = [size for size in plan.larger_cp_sizes if devices.count % size == 0]
    return [
        tuple(f"train.micro_batch_tokens={budget}" for budget in budgets if plan.largest_micro_batch.is_divisible),
        ("train.gradient_checkpointing=true",) if is_off else (),
        tuple(f"engine.context_parallel={size}" for size in sizes),
    ]


def _list_cheaper_methods(settings: Settings) -> list[str]:
    """Returns the overrides that save memory by changing what is trained, or how."""
    if settings.method.name == "lora":
        return [] if settings.model.quantization.bits == 4 else ["model.quantization.bits=4"]
    optimizers = ["optimizer=adamw_8bit"] if settings.optimizer.name == "adamw" else []
    return [*optimizers, "method=lora", "method=qlora"]


def _find_fewest_changes(
    required: Overrides, optional: list[Overrides], devices: DeviceSpec, replan: Replan
) -> list[Suggestion]:
    """Returns the shortest suggestion that fits, if any does, with at most one alternative of each optional change."""
    combinations = product(*((None, *alternatives) for alternatives in optional))
    candidates = [(*required, *filter(None, chosen)) for chosen in combinations]
    try:
        if not replan(candidates[-1], devices).fits:  # the last one saves the most
            return []
        for overrides in sorted(candidates, key=len):
            plan = replan(overrides, devices)
            if plan.fits:
                return [Suggestion(overrides, plan)]
    except UserError:
        pass  # The run's other settings rule this change out.
    return []
