"""Makes a run fit its devices before any weights load, or stops it with the remedy."""

import logging
from dataclasses import replace

from harness.core.errors import CannotPlanError, UserError
from harness.distributed.context import DistContext
from harness.distributed.devices import DeviceSpec
from harness.settings.aggregate import Settings
from harness.tracking.console import suppress_logs
from harness.training.memory.plan import PLAN_ERROR, USABLE_FRACTION, MemoryPlan, MemoryPlanner
from harness.training.setup.run_spec import RunSpec

log = logging.getLogger(__name__)

MIN_PLANNED_CPU_TOKENS = 4096
"""On a CPU, only a run with longer sequences than this is planned. Shorter ones hardly add to its weights."""
LENGTH_STEP = 512
GIB = 2**30
Changes = dict[str, dict[str, object]]
"""New values of keys, by group."""


def fit_to_memory(spec: RunSpec, ranks: DistContext) -> RunSpec:
    """Returns the run with the keys that decide its memory resolved for its devices. All ranks must call it."""
    devices = ranks.describe_devices()
    if not devices.are_gpus and spec.max_sequence_length <= MIN_PLANNED_CPU_TOKENS:
        return spec
    settings = spec.settings
    for group, values in ranks.run_on_main(lambda: _choose_changes(spec, devices)).items():
        settings = settings.changed(group, **values)
    return replace(spec, settings=settings)


def _choose_changes(spec: RunSpec, devices: DeviceSpec) -> Changes:
    given = spec.settings
    planner = MemoryPlanner(spec)
    try:
        with suppress_logs():
            plan = planner.plan(given, devices)
    except CannotPlanError:
        return {}
    if not plan.fits and given.train.check_memory:
        with suppress_logs():
            raise UserError(_explain_misfit(planner, plan))
    changes: Changes = {"train": {"micro_batch_tokens": plan.settings.train.micro_batch_tokens}}
    if plan.turned_on:
        log.info(
            "The longest example would not fit otherwise, so this run sets %s.", " ".join(plan.describe_turned_on())
        )
    for key, value in plan.turned_on.items():
        group, _, name = key.partition(".")
        changes.setdefault(group, {})[name] = value
    return changes


def _explain_misfit(planner: MemoryPlanner, plan: MemoryPlan) -> str:
    if plan.exceeds_cpu_memory:
        needed = plan.offloaded_per_node / GIB
        problem = f"This run offloads about {needed:.3g} GiB to each node's CPU memory. Raise cluster.mem_gb."
    else:
        sizes = f"about {plan.memory.peak / GIB:.3g} GiB on each device, which has {plan.devices.memory / GIB:.3g}"
        tried = f", even with {' '.join(plan.describe_turned_on())}" if plan.turned_on else ""
        problem = f"This run needs {sizes}{tried}.\nTo make it fit, {', or '.join(_list_remedies(planner, plan))}."
    return f"{problem}\n`harness plan` compares other changes, and train.check_memory=false tries the run as it is."


def _list_remedies(planner: MemoryPlanner, plan: MemoryPlan) -> list[str]:
    """Returns the remedies for long rows where those are the cause, and otherwise the remedies for a large state."""
    settings = plan.settings
    memory = plan.memory
    room = USABLE_FRACTION * plan.devices.memory - (memory.peak - memory.activations)
    longest = plan.largest_micro_batch.longest
    length = int(longest * room / ((1 + PLAN_ERROR) * max(memory.activations, 1))) // LENGTH_STEP * LENGTH_STEP
    if length <= 0:
        return _list_state_remedies(settings)
    remedies = []
    if settings.train.gradient_checkpointing is False and planner.can_recompute(settings):
        remedies.append("remove train.gradient_checkpointing=false")
    if plan.largest_micro_batch.is_divisible:
        remedies.append("lower train.micro_batch_tokens")
    if split := _find_context_parallel(planner, plan):
        remedies.append(split)
    return [*remedies, f"set data.max_length={length}"]


def _find_context_parallel(planner: MemoryPlanner, plan: MemoryPlan) -> str | None:
    for size in plan.larger_cp_sizes:
        devices = plan.devices if plan.devices.count % size == 0 else replace(plan.devices, count=size)
        if planner.plan(plan.settings.changed("engine", context_parallel=size), devices).fits:
            return f"set engine.context_parallel={size}" + ("" if devices is plan.devices else f" on {size} devices")
    return None


def _list_state_remedies(settings: Settings) -> list[str]:
    remedies = ["use more devices" if settings.engine.shards_weights else "use engine=fsdp on more devices"]
    if not settings.engine.offloads:
        remedies.append("set engine.offload=true")
    if settings.model.quantization.bits != 4:
        remedies.append("use method=qlora")
    return remedies
