"""Compares the harness with TRL and others: LoRA of rank 8 on all linear layers, with the same 8 examples a step.

The trainers alternate, each in a new process, and ratios are taken within a round, since a machine's speed drifts.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.measuring import MIB, format_median, print_table_header, print_table_row, write_jsonl
from benchmarks.trl_comparison.measurement import (
    HARNESS,
    LLAMA_FACTORY,
    TRL_DEFAULTS,
    TRL_TUNED,
    UNSLOTH,
    Measurement,
    measure_in_new_process,
)
from benchmarks.trl_comparison.workload import Workload, select_rows

MAX_TOKENS = {"cpu": 320, "cuda": 2048}
FIRST_LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}  # relative
TITLES = ("Stage", "Against", "Speed, whole run", "Speed, steps", "Peak memory ratio", "First losses differ by")
Measurements = dict[str, list[Measurement]]
"""For each trainer, its measurement of each round."""


def measure_rounds(
    workload: Workload,
    rounds: Mapping[str, int],
    changes: Mapping[str, list[str]],
    pythons: Mapping[str, str] | None = None,
) -> Measurements:
    """Measures each trainer in its number of rounds, with its changes to the settings, and in its own Python if any."""
    measurements: Measurements = {trainer: [] for trainer, count in rounds.items() if count}
    for index in range(max(rounds.values())):
        trainers = [trainer for trainer in measurements if index < rounds[trainer]]
        if index % 2:
            trainers.reverse()
        for trainer in trainers:
            python = (pythons or {}).get(trainer) or sys.executable
            result = measure_in_new_process(workload, trainer, changes.get(trainer, []), python)
            measurements[trainer].append(result)
            times = f"{result['seconds']:.1f} s, {sum(result['step_seconds']):.1f} in steps"
            print(f"{workload.stage}, {trainer}: {times}, {result['peak_bytes'] / MIB:,.0f} MiB", file=sys.stderr)
    return measurements


def compare_first_losses(measurements: Measurements, baseline: str) -> float | None:
    """Returns the relative difference between the baseline's first loss and the harness's, if they have one."""
    own = measurements[HARNESS][0]["first_loss"]
    other = measurements[baseline][0]["first_loss"]
    if own is None or other is None:
        return None
    return abs(other / own - 1)


def did_the_same_job(measurements: Measurements, precision: str) -> bool:
    differences = (compare_first_losses(measurements, trainer) or 0 for trainer in measurements)
    return max(differences) <= FIRST_LOSS_TOLERANCE[precision]


def build_table_rows(stage: str, measurements: Measurements) -> Iterator[list[str]]:
    for baseline in measurements:
        if baseline == HARNESS:
            continue
        pairs = list(zip(measurements[baseline], measurements[HARNESS], strict=False))
        difference = compare_first_losses(measurements, baseline)
        yield [
            f"`{stage}`",
            baseline,
            format_median([other["seconds"] / own["seconds"] for other, own in pairs]),
            format_median([sum(other["step_seconds"]) / sum(own["step_seconds"]) for other, own in pairs]),
            format_median([other["peak_bytes"] / own["peak_bytes"] for other, own in pairs]),
            "" if difference is None else f"{difference:.0e}",
        ]


def format_flops_utilization(measurements: Measurements) -> str:
    """Returns the harness's FLOP/s as a fraction of the device's best matmul rate."""
    best = max(result["matmul_rate"] for result in measurements[HARNESS])
    fractions = [result["flops"] / sum(result["step_seconds"]) / best for result in measurements[HARNESS]]
    return f"{format_median(fractions)} of {best / 1e9:,.0f} GFLOP/s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", type=Path, help="JSON Lines with prompt, chosen and rejected, as lists of messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stages", nargs="+", choices=["sft", "dpo", "grpo"], default=["sft", "dpo", "grpo"])
    parser.add_argument("--precision", choices=list(FIRST_LOSS_TOLERANCE), default="fp32")
    parser.add_argument("--device", choices=list(MAX_TOKENS), help="by default, a GPU if there is one")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--default-rounds", type=int, default=1, help="rounds in which TRL also runs with its defaults")
    parser.add_argument("--ours", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for the harness")
    parser.add_argument("--trl", nargs="+", default=[], metavar="KEY=VALUE", help="further tuning for TRL")
    parser.add_argument("--llama-factory", metavar="PYTHON", help="also LLaMA-Factory, which this Python has")
    parser.add_argument("--unsloth", metavar="PYTHON", help="also Unsloth, which this Python has; it needs a GPU")
    parser.add_argument("--json", type=Path, help="a file for every measurement")


def _copy_in_fp32(model: str, folder: Path) -> str:
    """LLaMA-Factory computes in the dtype that a model is stored in. All the trainers then read this copy."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(model).save_pretrained(folder / "model")
    return str(folder / "model")


def measure_stages(options: argparse.Namespace) -> dict[str, Measurements]:
    import torch
    from transformers import AutoTokenizer

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    rounds = {
        HARNESS: options.rounds,
        TRL_TUNED: options.rounds,
        TRL_DEFAULTS: min(options.default_rounds, options.rounds),
    }
    selected = select_rows(options.pairs, AutoTokenizer.from_pretrained(options.model), MAX_TOKENS[device])
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        rows = write_jsonl(Path(folder) / "rows.jsonl", selected)
        model = _copy_in_fp32(options.model, Path(folder)) if options.precision == "fp32" else options.model
        changes = {HARNESS: options.ours, TRL_TUNED: options.trl}
        for stage in options.stages:
            workload = Workload(model, str(rows), stage, options.precision, device, options.steps)
            pythons = {LLAMA_FACTORY: options.llama_factory if stage != "grpo" else None, UNSLOTH: options.unsloth}
            peers = {trainer: options.rounds for trainer, python in pythons.items() if python}
            results[stage] = measure_rounds(workload, rounds | peers, changes, pythons)
    return results


def run(options: argparse.Namespace) -> None:
    results = measure_stages(options)
    print_table_header(*TITLES)
    for stage, measurements in results.items():
        for row in build_table_rows(stage, measurements):
            print_table_row(*row)
    for stage, measurements in results.items():
        print(f"{stage}: the harness's steps run at {format_flops_utilization(measurements)}.")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2), "utf-8")
    if not all(did_the_same_job(measurements, options.precision) for measurements in results.values()):
        sys.exit("The first losses differ by more than rounding, so the trainers did not do the same job.")
