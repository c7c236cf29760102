"""Counts the kernels that a GPU would launch for Llama 8B under LoRA in bf16, and how often its host would wait.

It needs no GPU. Each function that a GPU compiles counts as one kernel.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measuring import print_table_header, print_table_row, run_in_new_process
from harness.tracking.console import setup_logging

LAYERS = 32


def count_training(folder: Path) -> tuple[int, float]:
    """Returns the kernels of one micro-batch on fake tensors, and the GB that those without a matmul move."""
    from harness.training.setup.run_spec import load_run_spec
    from tests.support.counting import KernelCounter, compare_with_the_plan, make_rows
    from tests.support.large_models import save_large_config
    from tests.support.runs import compose_settings

    config = save_large_config(folder / "large", "Llama 8B")
    spec = load_run_spec(compose_settings(f"model.name={config}", f"data.cache_dir={folder}"))
    counter = KernelCounter()
    compare_with_the_plan(spec, make_rows(8, 1024), counter)
    return counter.kernels.total(), counter.elementwise_bytes.total() / 1e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> None:
    from tests.support.counted_sampling import count_sampling

    setup_logging(muted=True)
    print_table_header("Work", "Kernels", "Besides")
    with tempfile.TemporaryDirectory() as folder:
        kernels, gigabytes = count_training(Path(folder))
        print_table_row("`sft`, 8 x 1,024 tokens", f"{kernels:,}", f"{gigabytes:.0f} GB through elementwise kernels")
        for method in ("lora", "full"):
            kernels, waits = run_in_new_process(count_sampling, Path(folder), LAYERS, method)
            print_table_row(f"Sampling a token, `method={method}`", f"{kernels:,.0f}", f"{waits:.2f} waits of the host")
