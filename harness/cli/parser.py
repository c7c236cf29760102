"""The argument parser that every command builds on."""

import argparse
from pathlib import Path
from typing import NoReturn

from harness.core.errors import UserError, did_you_mean


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` on bad arguments, and suggests the nearest flag."""

    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(f"harness {command}", description=description, add_help=add_help, allow_abbrev=False)

    def add_model_arguments(self) -> None:
        """Adds the arguments of a command that loads a trained model."""
        self.add_argument("run", metavar="RUN", help="a finished run, a checkpoint, or any other model")
        self.add_loading_arguments()

    def add_loading_arguments(self) -> None:
        """Adds the flags that say where a run's plug-ins and its base model are."""
        self.add_argument(
            "-cd",
            "--config-dir",
            type=Path,
            action="append",
            default=[],
            metavar="DIR",
            help="a directory with the plug-ins that the run needs",
        )
        self.add_argument("--trust-remote-code", action="store_true", help="allow the base model's Python files to run")
        self.add_argument(
            "--base",
            action="append",
            default=[],
            metavar="MODEL",
            help="the new location of a base model that has moved; may be given several times",
        )

    def _suggest_key(self, flag: str) -> str:
        """A command that takes overrides says which key stands for another trainer's flag, such as `--lr`."""
        if not flag.startswith("--") or not any(action.dest == "overrides" for action in self._actions):
            return ""
        from harness.settings.validation import suggest_key

        name = flag.removeprefix("--").partition("=")[0].replace("-", "_")
        hint = (
            f" Did you mean {name}=VALUE?" if "." in name or name in ("seed", "method", "stage") else suggest_key(name)
        )
        return hint and f" Settings are written KEY=VALUE.{hint}"

    def error(self, message: str) -> NoReturn:
        flag = message.removeprefix("unrecognized arguments: ").split()[0]
        hint = did_you_mean(flag, self._option_string_actions) if flag.startswith("--") else ""
        raise UserError(f"{message}.{self._suggest_key(flag) or hint} See `{self.prog} --help`.")
