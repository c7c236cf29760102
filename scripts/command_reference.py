"""Renders docs/reference/commands.md from the argument parsers. scripts/write_reference.py writes it."""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness.cli.config_args import ConfigArgsParser
from harness.cli.main import COMMANDS
from harness.cli.parser import CommandParser
from source_text import format_table, join_blocks

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
OPENING = """# Commands

Every command has the form `harness COMMAND [arguments]`. `python train.py` is the same as `harness train`.
`harness COMMAND --help` describes a command, and `harness --version` prints the version.
`scripts/write_reference.py` generates this page from the argument parsers.
"""
CONFIG_FLAGS = """## Config flags

The commands that compose a config from [keys](keys.md) share these flags, which follow Hydra's.
"""
CODE_IN_HELP = re.compile(r"--[a-z-]+|'\S+'|[A-Z]+=[A-Z]+|\b[a-z]+\.[a-z_]+|\w*/[\w/]*")
GUIDES = {
    "train": "training",
    "resume": "runs",
    "compare": "comparisons",
    "sweep": "sweeps",
    "status": "sweeps",
    "cancel": "sweeps",
    "report": "reports",
    "dashboard": "reports",
    "eval": "evaluation",
    "repeat": "evaluation",
    "verify": "engines",
    "plan": "engines",
    "chat": "results",
    "predict": "results",
    "export": "results",
    "preview": "data",
    "import": "migrating",
}
"""The guide that explains each command."""


class ParserBuilt(Exception):
    """Stops a command when it is about to parse its arguments."""


def get_parser(command: str) -> CommandParser:
    """Returns the parser that a command builds, without running the command."""

    def stop(parser: CommandParser, arguments: object) -> None:
        raise ParserBuilt(parser)

    with mock.patch.multiple(CommandParser, parse_args=stop, parse_intermixed_args=stop):
        try:
            importlib.import_module(f"harness.cli.commands.{command}").run([])
        except ParserBuilt as built:
            return built.args[0]
    raise AssertionError(f"harness {command} parses no arguments")


def format_argument(action: argparse.Action) -> str:
    """Returns an argument as its usage shows it, such as `--mode {min,max}`."""
    value = "{" + ",".join(action.choices) + "}" if action.choices else str(action.metavar or action.dest.upper())
    if action.option_strings:
        flags = [f"`{flag}`" for flag in action.option_strings[:-1]]
        last = action.option_strings[-1] if action.nargs == 0 else f"{action.option_strings[-1]} {value}"
        return ", ".join([*flags, f"`{last}`"])
    return " or ".join(f"`{option}`" for option in value.split("|"))


def format_usage(parser: CommandParser) -> str:
    words = [parser.prog]
    for action in parser._actions:
        if not action.option_strings:
            name = str(action.metavar or action.dest.upper())
            words.append(f"[{name} ...]" if action.nargs == "*" else name)
    if any(action.option_strings and action.dest != "help" for action in parser._actions):
        words.append("[flags]")
    return " ".join(words)


def format_help(text: str) -> str:
    """Returns a text of `--help` with its flags, keys and paths as code."""
    return text if "`" in text else CODE_IN_HELP.sub(r"`\g<0>`", text)


def render_arguments(actions: list[argparse.Action]) -> str:
    rows = []
    for action in sorted(actions, key=lambda action: bool(action.option_strings)):
        description = format_help(str(action.help))
        if not description.startswith("cuda "):
            description = description[0].upper() + description[1:]
        rows.append((format_argument(action), f"{description}."))
    return format_table(("Argument", "Description"), rows)


def render_command(command: str, config_flags: list[argparse.Action]) -> Iterator[str]:
    parser = get_parser(command)
    description, _, example = str(parser.description).partition(", as in: ")
    has_config_flags = isinstance(parser, ConfigArgsParser)
    shared = {action.dest for action in config_flags} if has_config_flags else {"help"}
    yield f"## harness {command}"
    yield f"```text\n{format_usage(parser)}\n```"
    yield f"{description}, as in `{example}`." if example else format_help(description)
    yield render_arguments([action for action in parser._actions if action.dest not in shared])
    also = "It also takes the [config flags](#config-flags). " if has_config_flags else ""
    yield f"{also}The guide is [{GUIDES[command].title()}](../guides/{GUIDES[command]}.md)."


def render_page() -> str:
    config_flags = ConfigArgsParser("", "")._actions
    overview = [(f"[`harness {name}`](#harness-{name})", purpose) for name, purpose in COMMANDS.items()]
    blocks = [OPENING, format_table(("Command", "Purpose"), overview)]
    for command in COMMANDS:
        blocks += render_command(command, config_flags)
    return join_blocks([*blocks, CONFIG_FLAGS, render_arguments(config_flags)])
