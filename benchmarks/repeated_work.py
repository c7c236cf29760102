"""Measures the work that is shared or spread out: a common system prompt, tokenizing, and the imports of a sweep.

The model is the default one. Each measurement is from a new process, with an empty cache.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measuring import (
    compose_settings,
    format_median,
    print_table_header,
    print_table_row,
    read_jsonl,
    run_alternating,
    run_in_new_process,
    write_jsonl,
)
from harness.tracking.console import setup_logging

QUIET = ("logger=none", "data.eval_fraction=0", "engine.processes=1")
WORDS = ("time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family")
"""Each is one token."""
SYSTEM_TOKENS = 500
STEPS = 2
CHATS = 20_000
SWEEP_RUNS = 9


def time_steps(has_one_prompt: bool) -> float:
    """Returns the seconds of a step on eight short examples behind a long system prompt."""
    setup_logging(muted=True)
    from harness.sweeps.launchers.worker import train

    def make_row(index: int) -> dict[str, object]:
        system = random.Random(0 if has_one_prompt else index).choices(WORDS, k=SYSTEM_TOKENS)
        words = random.Random(f"row {index}").choices(WORDS, k=40)
        return {"system": " ".join(system), "prompt": " ".join(words[:20]), "completion": " ".join(words[20:])}

    with tempfile.TemporaryDirectory() as folder:
        file = write_jsonl(Path(folder, "rows.jsonl"), map(make_row, range(8 * STEPS)))
        paths = (f"data.path={file}", f"data.cache_dir={folder}/cache", f"run.dir={folder}/run")
        settings = compose_settings(*QUIET, *paths, f"train.max_steps={STEPS}")
        train(settings)
        lines = read_jsonl(Path(folder, "run", "metrics.jsonl"))
        return statistics.fmean(line["perf/step_seconds"] for line in lines if "perf/step_seconds" in line)


def time_tokenizing(file: Path, is_plain: bool) -> float:
    """Returns the seconds from the file to the tokens, by the harness or by a loop over `apply_chat_template`."""
    setup_logging(muted=True)
    from transformers import AutoTokenizer

    from harness.data.chat.renderer import Renderer
    from harness.data.loading import load_dataset
    from harness.data.sources.split_sources import resolve_split_sources

    with tempfile.TemporaryDirectory() as cache:
        settings = compose_settings(*QUIET, f"data.path={file}", f"data.cache_dir={cache}")
        tokenizer = AutoTokenizer.from_pretrained(settings.model.name)
        started = time.perf_counter()
        if is_plain:
            for row in read_jsonl(file):
                tokenizer.apply_chat_template(row["messages"])
        else:
            sources = resolve_split_sources(settings.data)
            load_dataset(settings.data, sources, settings.stage.view(), Renderer(tokenizer, 8192))
        return time.perf_counter() - started


def time_launch(runs: int) -> float:
    """Returns the seconds for each run of a command that trains so many for one step, imports and report included."""
    with tempfile.TemporaryDirectory() as folder:
        seeds = ["-m", f"seed=range({runs})"] if runs > 1 else []
        paths = (f"data.cache_dir={folder}/cache", f"run.dir={folder}/run")
        overrides = (*seeds, *QUIET, *paths, "train.max_steps=1", "train.batch_size=1")
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "harness", "train", *overrides], check=True, stdout=subprocess.DEVNULL)
        return (time.perf_counter() - started) / runs


def compare(title: str, measurements: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Prints the seconds of two measurements, and the ratio of the first to the second."""
    first, second = run_alternating(measurements, rounds).values()
    print_table_header("Benchmark", *(f"{name}, s" for name in measurements), "Ratio")
    ratios = [one / other for one, other in zip(first, second, strict=True)]
    print_table_row(title, *map(format_median, (first, second, ratios)))
    print()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ["prompt", "tokenizing", "sweep"]
    parser.add_argument("chats", type=Path, help="a JSONL file with a `messages` column, whose rows are repeated")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)


def run(options: argparse.Namespace) -> None:
    if "prompt" in options.only:
        steps = partial(run_in_new_process, time_steps)
        compare(
            "A step", {"Distinct prompts": partial(steps, False), "One prompt": partial(steps, True)}, options.rounds
        )
    if "tokenizing" in options.only:
        with tempfile.TemporaryDirectory() as folder:
            file = write_jsonl(Path(folder, "chats.jsonl"), islice(cycle(read_jsonl(options.chats)), CHATS))
            timed = partial(run_in_new_process, time_tokenizing, file)
            compare(
                f"{CHATS:,} chats", {"Harness": partial(timed, False), "Plain": partial(timed, True)}, options.rounds
            )
    if "sweep" in options.only:
        launches = {"In a sweep": partial(time_launch, SWEEP_RUNS), "Alone": partial(time_launch, 1)}
        compare("A run of one step", launches, options.rounds)
