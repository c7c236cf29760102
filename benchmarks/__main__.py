"""Runs one benchmark. docs/benchmarks.md describes each of them, and has their results."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

# Each module has `add_arguments(parser)` and `run(options)`.
MODULES = {
    "trl": "benchmarks.trl_comparison.comparison",
    "distillation": "benchmarks.distillation",
    "scaling": "benchmarks.scaling",
    "repeated_work": "benchmarks.repeated_work",
    "counted_memory": "benchmarks.counted_memory",
    "counted_kernels": "benchmarks.counted_kernels",
    "methods": "benchmarks.methods",
    "learning": "benchmarks.learning",
    "vision": "benchmarks.vision",
    "embedding": "benchmarks.embedding",
    "pretraining": "benchmarks.pretraining",
    "submission": "benchmarks.submission",
    "report": "benchmarks.report",
    "large_files": "benchmarks.large_files",
}


def main(arguments: Sequence[str]) -> None:
    chooser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    chooser.add_argument("name", choices=MODULES, help="add --help after it for its own arguments")
    name = chooser.parse_args(arguments[:1]).name
    benchmark = import_module(MODULES[name])
    parser = argparse.ArgumentParser(prog=f"{chooser.prog} {name}", description=benchmark.__doc__)
    benchmark.add_arguments(parser)
    benchmark.run(parser.parse_args(arguments[1:]))


if __name__ == "__main__":
    main(sys.argv[1:])
