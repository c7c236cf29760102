"""Which changes would make a run fit its devices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from harness.config.settings import Settings
from harness.errors import UserError
from harness.planning.plan import Devices, Plan

MOST_DEVICES = 1024
LEAST_BUDGET = 512
Replan = Callable[[Sequence[str], Devices], Plan]
"""Plans the run with these overrides added."""


class Remedy(NamedTuple):
    overrides: tuple[str, ...]
    plan: Plan


def remedies(plan: Plan, replan: Replan) -> list[Remedy]:
    """The fewest changes that fit, for each method from the run's own to QLoRA; and the fewest devices."""
    found = []
    for method in _cheaper_methods(plan.settings):
        found += _first_that_fits(method, list(_same_result(plan)), plan.devices, replan)
        if found and not method:
            break
    sharding = ("engine=fsdp",) if plan.settings.engine.name not in ("fsdp", "zero3") else ()
    saving = [change for change in _same_result(plan) if not change.startswith("engine")]
    count = plan.devices.count
    while (count := 2 * count) <= MOST_DEVICES:
        if more := _first_that_fits(sharding, saving, replace(plan.devices, count=count), replan):
            return found + more
    return found


def _same_result(plan: Plan) -> Iterator[str]:
    """From what costs least time."""
    settings = plan.settings
    if plan.devices.count > 1 and settings.engine.name not in ("fsdp", "zero3"):
        yield "engine=fsdp"
    if plan.largest_pass.tokens > LEAST_BUDGET:
        yield f"train.micro_batch_tokens={max(LEAST_BUDGET, 2 ** (plan.largest_pass.tokens.bit_length() - 2))}"
    if not settings.train.gradient_checkpointing:
        yield "train.gradient_checkpointing=true"


def _cheaper_methods(settings: Settings) -> Iterator[tuple[str, ...]]:
    yield ()
    if settings.method.name == "lora":
        yield from [("model.quantization.bits=4",)] * (settings.model.quantization.bits != 4)
    else:
        yield from [("optimizer=adamw_8bit",)] * (settings.optimizer.name == "adamw")
        yield from [("method=lora",), ("method=qlora",)]


def _first_that_fits(fixed: tuple[str, ...], optional: list[str], devices: Devices, replan: Replan) -> list[Remedy]:
    try:
        if not replan((*fixed, *optional), devices).fits:
            return []
        choices = ((*fixed, *chosen) for size in range(len(optional) + 1) for chosen in combinations(optional, size))
        remedies = (Remedy(overrides, replan(overrides, devices)) for overrides in choices)
        return [next(remedy for remedy in remedies if remedy.plan.fits)]
    except UserError:  # the run's other settings rule this change out
        return []
