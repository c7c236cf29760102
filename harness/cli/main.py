"""The `harness` entry point. It runs the named command, and turns errors into a message and an exit status."""

import importlib
import sys
from collections.abc import Sequence

import harness
from harness.core.errors import UserError, not_one_of
from harness.distributed.env import read_dist_env
from harness.tracking.console import run_with_exit_status, setup_logging

COMMANDS = {
    "train": "Fine-tune a model",
    "resume": "Continue a run or a sweep from its stored settings, or make it longer",
    "compare": "Compare methods or settings, each at its own best learning rate",
    "sweep": "Run a sweep file, or submit it to SLURM",
    "status": "Show the state of each run in a sweep",
    "cancel": "Stop a sweep",
    "report": "Print a sweep's results, and write them to files",
    "dashboard": "Upload a sweep to W&B, with its result tables and a workspace",
    "eval": "Evaluate a run, a sweep or any model, and record the metrics",
    "repeat": "Train a run again, and compare the two runs",
    "verify": "Check that micro-batching, ranks and resuming do not change the result",
    "plan": "Estimate the memory and disk space that a run needs",
    "chat": "Chat with a trained model",
    "predict": "Write a model's completions, scores or embeddings for the rows of a file",
    "export": "Export a run's adapter or merged model, with a model card, or push it to the Hub",
    "preview": "Show tokenized examples and their supervised tokens",
    "import": "Convert a config of LLaMA-Factory, TRL or Axolotl to an experiment config",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, which defaults to that of this process, and returns the exit status."""
    launch = read_dist_env()
    setup_logging(muted=launch is not None and launch.rank > 0)
    return run_with_exit_status(lambda: _dispatch(list(sys.argv[1:] if arguments is None else arguments)))


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        listing = "\n".join(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: harness COMMAND [arguments]\n\n{listing}\n\n`harness COMMAND --help` describes each command.")
        return 0
    if command == "--version":
        print(harness.__version__)
        return 0
    if command not in COMMANDS:
        raise UserError(not_one_of("command", command, COMMANDS))
    # Only the chosen command is imported, so that it does not pay for the libraries of the others.
    status: int = importlib.import_module(f"harness.cli.commands.{command}").run(arguments[1:])
    return status
