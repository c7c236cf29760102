"""Compares the planner's activation memory with a count on fake tensors, for large models under LoRA in bf16.

It needs no GPU and no weights. The count is the peak of the tensors that one micro-batch makes, on a GPU's kernels.
"""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks.measuring import print_table_header, print_table_row
from harness.tracking.console import setup_logging

CHECKPOINTING = "train.gradient_checkpointing=true"
OFFLOADING = "train.offload_activations=true"
CASES = [
    ("Llama 8B", (8, 1024), ""),
    ("Llama 8B", (4000, 16, 256), ""),
    ("Llama 8B", (8, 1024), "model.quantization.bits=4"),
    ("Gemma 2 9B", (1, 4096), ""),
    ("gpt-oss-20b", (4, 1024), ""),
    ("Qwen3-30B-A3B", (4, 1024), ""),
    ("Qwen3-30B-A3B", (4, 1024), "model.quantization.bits=4"),
    ("Qwen3.5-9B", (4, 1024), ""),
    ("Qwen3-30B-A3B", (1, 32000), CHECKPOINTING),
    ("Llama 8B", (1, 128000), CHECKPOINTING),
    ("Llama 8B", (1, 128000), OFFLOADING),
    ("Llama 70B", (1, 128000), f"{CHECKPOINTING} engine.context_parallel=8"),
    ("Llama 8B", (8, 1024), f"{CHECKPOINTING} method=dora"),
]
"""A model, the overrides, and between them either (rows, tokens) or (prompt tokens, completions, their tokens)."""


def compare(folder: Path, model: str, sizes: tuple[int, ...], overrides: str, layers: int | None = None):
    from harness.training.setup.run_spec import load_run_spec
    from tests.support.counting import compare_with_the_plan, make_group, make_rows
    from tests.support.large_models import save_large_config
    from tests.support.runs import compose_settings

    config = save_large_config(folder / "large", model, layers)
    spec = load_run_spec(compose_settings(f"model.name={config}", f"data.cache_dir={folder}", *overrides.split()))
    return compare_with_the_plan(spec, (make_rows if len(sizes) == 2 else make_group)(*sizes))


def describe(sizes: tuple[int, ...]) -> str:
    rows = f"{sizes[-2]} x {sizes[-1]:,}"
    return rows if len(sizes) == 2 else f"a prompt of {sizes[0]:,}, and {rows}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases that contain this")
    parser.add_argument("--layers", type=int, help="fewer layers than the models have, for speed")


def run(options: argparse.Namespace) -> None:
    setup_logging(muted=True)
    print_table_header("Model", "Tokens", "Settings", "Planned GiB", "Counted GiB", "Difference")
    for model, sizes, overrides in CASES:
        if re.search(options.match, f"{model} {describe(sizes)} {overrides}"):
            with tempfile.TemporaryDirectory() as folder:
                result = compare(Path(folder), model, sizes, overrides, options.layers)
            gibibytes = (f"{size / 2**30:.1f}" for size in (result.planned, result.counted))
            settings = " ".join(f"`{override}`" for override in overrides.split())
            print_table_row(model, describe(sizes), settings, *gibibytes, f"{result.planned / result.counted - 1:+.0%}")
