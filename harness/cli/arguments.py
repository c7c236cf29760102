"""The flags that every command with overrides shares. They are Hydra's."""

import argparse
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from harness.config.compose import DEFAULT_CONFIG, Composer
from harness.config.overrides import quoted
from harness.errors import UserError, did_you_mean, not_one_of


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(f"harness {command}", description=description, add_help=add_help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        flag = message.removeprefix("unrecognized arguments: ").split()[0]
        hint = did_you_mean(flag, self._option_string_actions) if flag.startswith("--") else ""
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")


class ConfigParser(Parser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description, add_help=False)
        self.add_argument("-h", "--help", action="store_true", help="show this, the groups and the keys")
        self.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
        self.add_argument("--resolve", action="store_true", help="with --cfg: as the run would see it")
        self.add_argument("-p", "--package", metavar="GROUP", help="with --cfg: only this group")
        self.add_argument(
            "-cn",
            "--config-name",
            default=DEFAULT_CONFIG,
            metavar="NAME",
            help="another primary config, by name or as a file",
        )
        self.add_argument(
            "-cd",
            "--config-dir",
            "-cp",
            "--config-path",
            type=Path,
            action="append",
            default=[],
            metavar="DIR",
            help="a folder of your own configs",
        )

    def read(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Composer]:
        self.add_argument("overrides", nargs="*", help="GROUP=CHOICE or KEY=VALUE")
        options = self.parse_intermixed_args(arguments)
        if (options.resolve or options.package) and not (options.cfg or options.help):
            self.error("--resolve and --package go with --cfg job")
        return options, Composer(options.config_name, options.config_dir)

    def answered(self, options: argparse.Namespace, composer: Composer) -> bool:
        """Print the help or the config, if that is all that was asked for."""
        if options.help:
            print(self.format_help(), _groups(composer), sep="\n")
            print("\nkeys, as these arguments set them:")
        if options.help or options.cfg:
            overrides = composer.parse_single(options.overrides)
            values = composer.values(overrides)
            if options.cfg:
                settings = composer.settings(overrides)
                values = settings.to_dict() if options.resolve else values
            print(_as_yaml(values, options.package), end="")
        return bool(options.help or options.cfg)


def _groups(composer: Composer) -> str:
    lines = [
        textwrap.fill(
            ", ".join(composer.options(group)), 100, initial_indent=f"  {group + ':':<12}", subsequent_indent=" " * 14
        )
        for group in composer.groups()
    ]
    return "\n".join(["groups (GROUP=CHOICE):", *lines])


def _as_yaml(values: dict[str, Any], group: str | None) -> str:
    if group and group not in values:
        raise UserError(not_one_of("--package", group, values))
    return yaml.safe_dump(values[group] if group else values, sort_keys=False, allow_unicode=True)


def command_line(command: str, arguments: Sequence[str]) -> str:
    """A command that works in the user's shell, whether or not our environment is active there."""
    program = Path(sys.argv[0])
    if program.name == "train.py" and command == "train":
        words = [_shortest(Path(sys.executable)), shown(program.absolute())]
    elif (script := Path(sys.executable).with_name("harness")).exists():
        words = [_shortest(script), command]
    else:
        words = [_shortest(Path(sys.executable)), "-m", "harness", command]
    return shlex.join([*words, *arguments])


def path_override(key: str, path: Path) -> str:
    text = shown(path)
    return f"{key}={text if all(c.isalnum() or c in '/._-' for c in text) else quoted(text)}"


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)


def _shortest(program: Path) -> str:
    on_path = shutil.which(program.name)
    return program.name if on_path and os.path.abspath(on_path) == str(program) else shown(program)  # noqa: PTH100
