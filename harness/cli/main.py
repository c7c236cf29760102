"""`harness COMMAND ...`: finds the command, and turns errors into a few lines and an exit status."""

import importlib
import signal
import sys
from collections.abc import Sequence

import harness
from harness.errors import HarnessError, UserError, not_one_of
from harness.tracking.console import take_over_output

COMMANDS = {
    "train": "Fine-tune a model",
    "preview": "Show rows as the model sees them",
}


def main(arguments: Sequence[str] | None = None) -> int:
    take_over_output()
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except HarnessError as error:
        print(f"Error: {error}" if error.exit_status < 128 else error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None
        return 128 + signal.SIGPIPE


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        listing = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: harness COMMAND [arguments]\n\n{listing}\n\n`harness COMMAND --help` says more.")
        return 0
    if command == "--version":
        print(harness.__version__)
        return 0
    if command not in COMMANDS:
        raise UserError(not_one_of("command", command, COMMANDS))
    status: int = importlib.import_module(f"harness.cli.{command}").run(arguments[1:])
    return status
