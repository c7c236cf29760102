"""Compares `stage=distill` with TRL's tuned `GKDTrainer`, with the teacher in memory and with its tokens cached."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import MIB, format_median, print_table_header, print_table_row, run_alternating, write_jsonl
from benchmarks.trl_comparison.comparison import FIRST_LOSS_TOLERANCE, MAX_TOKENS, did_the_same_job
from benchmarks.trl_comparison.measurement import HARNESS, TRL_TUNED, Measurement, measure_in_new_process
from benchmarks.trl_comparison.workload import Workload, select_rows

CACHED = "a later run of a sweep, with `stage.top_k=64`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", type=Path, help="JSON Lines with prompt, chosen and rejected, as lists of messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", choices=list(FIRST_LOSS_TOLERANCE), default="fp32")
    parser.add_argument("--device", choices=list(MAX_TOKENS), default="cpu")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)


def measure(options: argparse.Namespace, folder: Path) -> dict[str, list[Measurement]]:
    from transformers import AutoTokenizer

    selected = select_rows(options.pairs, AutoTokenizer.from_pretrained(options.model), MAX_TOKENS[options.device])
    rows = str(write_jsonl(folder / "rows.jsonl", selected))
    workload = Workload(
        options.model, rows, "distill", options.precision, options.device, options.steps, options.teacher
    )
    cached = ["stage.top_k=64", f"data.cache_dir='{folder / 'cache'}'"]
    measure_in_new_process(workload, HARNESS, cached, sys.executable)  # the sweep's first run
    contestants = {HARNESS: (HARNESS, []), TRL_TUNED: (TRL_TUNED, []), CACHED: (HARNESS, cached)}
    runs = {name: partial(measure_in_new_process, workload, *how, sys.executable) for name, how in contestants.items()}
    return run_alternating(runs, options.rounds)


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = measure(options, Path(folder))
    print_table_header("The harness", "Speed, whole run", "Speed, steps", "Peak memory ratio")
    for name in (HARNESS, CACHED):
        pairs = list(zip(results[TRL_TUNED], results[name], strict=True))
        print_table_row(
            name,
            format_median([other["seconds"] / own["seconds"] for other, own in pairs]),
            format_median([sum(other["step_seconds"]) / sum(own["step_seconds"]) for other, own in pairs]),
            format_median([other["peak_bytes"] / own["peak_bytes"] for other, own in pairs]),
        )
    for name, (first, *_) in results.items():
        size = f"{first['peak_bytes'] / MIB:,.0f} MiB"
        print(f"{name}: {first['seconds']:.1f} s, {size}, first loss {first['first_loss']:.6f}")
    if not did_the_same_job({name: results[name] for name in (HARNESS, TRL_TUNED)}, options.precision):
        sys.exit("The first losses differ by more than rounding, so the trainers did not do the same job.")
