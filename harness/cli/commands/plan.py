"""`harness plan` estimates what a run needs, without loading any weights."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from harness.cli.config_args import ConfigArgsParser
from harness.cli.output import print_table
from harness.distributed.visible_gpus import list_visible_gpus
from harness.settings.aggregate import Settings
from harness.sweeps.launchers.spawn import count_processes, uses_gpus

if TYPE_CHECKING:
    from harness.distributed.devices import DeviceSpec
    from harness.training.memory.plan import MemoryPlan
    from harness.training.memory.suggestions import Suggestion
    from harness.training.setup.run_spec import RunSpec

GIB = 2**30
DEFAULT_GPU_BYTES = 80 * GIB
DEFAULT_GPUS_PER_NODE = 8


def run(arguments: Sequence[str]) -> int:
    description = "Estimate a run's tokens, steps, memory and disk space, without loading any weights."
    parser = ConfigArgsParser("plan", description)
    parser.add_argument(
        "--memory", type=_parse_gib, metavar="GIB", help="plan for GPUs with this much memory, such as 24 or 80"
    )
    parser.add_argument(
        "--devices", type=int, metavar="N", help="the total number of devices (default: what the settings imply)"
    )
    options, composer = parser.read(arguments)
    if parser.print_help_or_config(options, composer):
        return 0
    if options.devices is not None and options.devices < 1:
        parser.error("--devices must be at least 1")
    settings = composer.settings(composer.parse_single(options.overrides))
    from harness.tracking.console import suppress_logs
    from harness.training.memory.plan import MemoryPlanner
    from harness.training.memory.suggestions import suggest_changes
    from harness.training.setup.resolve import resolve_sources
    from harness.training.setup.run_spec import load_run_spec

    spec = load_run_spec(settings)
    sources = resolve_sources(settings)
    planner = MemoryPlanner(spec)
    plan = planner.plan(spec.settings, _choose_devices(settings, options))
    for label, text in _describe_run(spec, plan):
        print(f"{label:<7} {text}")
    print()
    _print_memory(plan)

    def replan(changes: Sequence[str], devices: "DeviceSpec") -> "MemoryPlan":
        # Another choice in a group has other keys, so the overrides of the former choice's keys are dropped.
        replaced = tuple(f"{change.partition('=')[0]}." for change in changes)
        kept = [text for text in options.overrides if not text.lstrip("+~").startswith(replaced)]
        return planner.plan(
            sources.resolve_settings(composer.settings(composer.parse_single([*kept, *changes]))), devices
        )

    with suppress_logs():
        suggestions = [] if plan.fits else suggest_changes(plan, replan)
    _print_verdict(plan, suggestions)
    return 0


def _print_verdict(plan: "MemoryPlan", suggestions: Sequence["Suggestion"]) -> None:
    """Prints whether the run fits in memory and, if not, which changes would make it fit."""
    capacity = "the node's cluster.mem_gb" if plan.exceeds_cpu_memory else _format_bytes(plan.devices.memory)
    if plan.fits:
        print(f"\nIt fits in {capacity}.")
        return
    outlook = "It would fit with any of these changes:" if suggestions else "No change that was tried is enough."
    print(f"\nIt does not fit in {capacity}. {outlook}")
    rows = []
    for changes, new in suggestions:
        offloaded = _format_bytes(new.offloaded_per_node) if new.memory.offloaded else None
        rows.append((" ".join(changes) or None, new.devices.count, _format_bytes(new.memory.peak), offloaded))
    if rows:
        print_table(["change", "devices", "peak", "CPU memory per node"], rows)
    if not plan.devices.are_gpus:
        print("To plan for GPUs, add --memory GIB and --devices N.")


def _parse_gib(text: str) -> int:
    """Returns the bytes in a size that is given in GiB."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *(?:g|gb|gib)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size. Give it in GiB, such as 24 or 80GB")
    return round(float(match[1]) * GIB)


def _choose_devices(settings: Settings, options: argparse.Namespace) -> "DeviceSpec":
    """Returns the devices to plan for: this machine's, unless the flags or the settings describe others."""
    from harness.distributed.devices import DeviceSpec, get_device_memory, select_device

    gpus = list_visible_gpus()
    engine = settings.engine
    is_local = settings.cluster.name == "local"
    count = options.devices or (count_processes(settings, gpus) if is_local else settings.rank_count())
    is_other_machine = options.memory or settings.cluster.has_gpus or (engine.device == "cuda" and not gpus)
    runs = settings.cluster.count_runs_on_gpu()
    if is_other_machine:
        per_node = getattr(settings.cluster, "gpus_per_node", 0) or DEFAULT_GPUS_PER_NODE
        return DeviceSpec(count, (options.memory or DEFAULT_GPU_BYTES) // runs, engine.device != "cpu", per_node)
    memory = get_device_memory(select_device(engine.device, 0), count if is_local else 1)
    are_gpus = uses_gpus(engine, gpus)
    return DeviceSpec(count, memory // runs if are_gpus else memory, are_gpus, per_node=count)


def _describe_run(spec: "RunSpec", plan: "MemoryPlan") -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line of the overview."""
    from harness.training.setup.summary import (
        describe_data,
        describe_memory_savings,
        describe_method,
        describe_model,
        describe_steps,
    )

    settings = plan.settings
    yield "model", describe_model(spec.meta_model.source)
    yield "method", describe_method(settings, plan.trainable, plan.total)
    for line in describe_data(spec.dataset):
        yield "data", line
    tokens, supervised = spec.dataset.count_epoch_tokens()
    total = round(tokens * spec.batches.epochs_at(spec.total_steps))
    yield "tokens", f"{tokens:,} in an epoch, of which {supervised:,} are trained on; about {total:,} in the run"
    if spec.dataset.image_count("train"):
        yield "tokens", f"{spec.dataset.count_epoch_image_tokens():,} of those in an epoch are image tokens"
    yield "steps", describe_steps(spec)
    devices = plan.devices
    hardware = f"{devices.count} x {'GPU' if devices.are_gpus else 'CPU'} of {_format_bytes(devices.memory)}"
    yield "device", f"{hardware}, {settings.train.precision}, {settings.engine.name}"
    if settings.engine.shards_weights and settings.engine.get_shard_size(devices.count) < devices.count:
        yield "device", f"each group of {settings.engine.get_shard_size(devices.count)} holds a copy of the model"
    if savings := describe_memory_savings(settings):
        yield "savings", savings
    if plan.turned_on:
        yield "savings", f"the run would set {' '.join(plan.describe_turned_on())} by itself"
    disk = plan.disk
    checkpoints = settings.max_checkpoints_on_disk()
    sizes = f"{_format_bytes(disk.model)} for the result, {_format_bytes(disk.checkpoint)} for a checkpoint"
    if checkpoints:
        yield "disk", f"{sizes}; at most {_format_bytes(checkpoints * disk.checkpoint + disk.model)} in all"
    else:
        yield "disk", f"{sizes}, and all are kept"


def _print_memory(plan: "MemoryPlan") -> None:
    memory = plan.memory
    parts = [
        ("weights", memory.weights, ""),
        ("gradients", memory.gradients, ""),
        ("optimizer state", memory.optimizer, ""),
        ("activations", memory.activations, f"for a micro-batch of {plan.largest_micro_batch.tokens:,} tokens"),
        ("temporary buffers", memory.working, "for all-gathers, gradient reduction and the optimizer step"),
        ("peak", memory.peak, "not all of these are held at once"),
    ]
    if memory.offloaded:
        parts.append(
            ("offloaded", memory.offloaded, f"in CPU memory: {_format_bytes(plan.offloaded_per_node)} per node")
        )
    rows = [(part, _format_bytes(size).rjust(11), note) for part, size, note in parts]
    print_table(["memory", "each device", ""], rows)


def _format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
