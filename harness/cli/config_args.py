"""The arguments of the commands that compose a config from overrides. The flags follow Hydra's."""

import argparse
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from harness.cli.completion import handle_shell_completion
from harness.cli.hydra_info import TOPICS, print_info
from harness.cli.parser import CommandParser
from harness.core.errors import UserError, not_one_of
from harness.core.settings.registry import get_choices
from harness.settings.aggregate import GROUPS
from harness.settings.composition.composer import Composer
from harness.settings.composition.config_files import DEFAULT_CONFIG
from harness.settings.composition.overrides import Override
from harness.settings.key_descriptions import describe_keys
from harness.settings.validation import section_class

HELP_WIDTH = 100


class ConfigArgsParser(CommandParser):
    """A parser for Hydra's flags and overrides. With `sweeps`, it also takes the flags for launching a sweep."""

    def __init__(self, command: str, description: str, *, sweeps: bool = False) -> None:
        super().__init__(command, description, add_help=False)
        self.formatter_class = lambda prog: argparse.HelpFormatter(prog, max_help_position=36, width=HELP_WIDTH)
        self.add_argument(
            "-h", "--help", nargs="?", const="", metavar="GROUP", help="show this help, or a group's keys"
        )
        self.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config instead of running")
        self.add_argument(
            "-i", "--info", nargs="?", const="all", metavar="TOPIC", help="show which files the config comes from"
        )
        self.add_argument("-sc", "--shell-completion", metavar="ACTION", help="print a script, as for install=bash")
        self.add_argument("--resolve", action="store_true", help="with --cfg: fill in every value as the run would")
        self.add_argument("-p", "--package", metavar="GROUP", help="with --cfg: print only this group")
        self.add_argument(
            "-cn",
            "--config-name",
            default=DEFAULT_CONFIG,
            metavar="NAME",
            help="use another primary config, given by name or as a file",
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
            help="a directory of your own configs and plug-ins",
        )
        if sweeps:
            self._add_sweep_arguments()

    def _add_sweep_arguments(self) -> None:
        self.add_argument(
            "--dry-run", action="store_true", help="check the sweep and list its runs and batch scripts, but start none"
        )
        self.add_argument(
            "--rerun",
            action="append",
            default=[],
            metavar="NAME",
            help="repeat the runs whose names match, as in 'lora-*'; their old folders move to replaced/",
        )
        self.add_argument(
            "--changed-code",
            choices=["rerun", "keep"],
            help="what to do with runs whose plug-in or reward function has changed since they ran",
        )

    def read(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Composer]:
        """Parses the arguments. Returns them, and a composer for the configs that they name."""
        self.add_argument("overrides", nargs="*", help="GROUP=CHOICE or KEY=VALUE")
        options = self.parse_intermixed_args(arguments)
        for flag, default in (("help", ""), ("info", "all")):
            if "=" in (getattr(options, flag) or ""):  # an override that follows the flag
                options.overrides.append(getattr(options, flag))
                setattr(options, flag, default)
        if options.info not in (None, *TOPICS):
            raise UserError(not_one_of("--info", options.info, TOPICS))
        if (options.resolve or options.package) and not (options.cfg or options.info or options.help is not None):
            self.error("--resolve and --package require --cfg job")
        return options, Composer(options.config_name, options.config_dir)

    def print_help_or_config(self, options: argparse.Namespace, composer: Composer) -> bool:
        """Handles the flags that only print. Returns whether one was given, so that the command should not run."""
        if options.shell_completion:
            handle_shell_completion(options.shell_completion)
        elif options.help or (options.help == "" and options.package):
            _print_group(options.help or options.package, composer, _list_first_overrides(options, composer))
        elif options.help == "":
            print(self.format_help(), _format_groups(composer), sep="\n")
            print(f"\n`{self.prog} --help GROUP` lists a group's choices and keys. So do train, eval and run.")
        elif options.info:
            overrides = _list_first_overrides(options, composer)
            print_info(options.info, composer, overrides, lambda: _print_config(options, composer))
        elif options.cfg:
            _print_config(options, composer)
        else:
            return False
        return True


def _list_first_overrides(options: argparse.Namespace, composer: Composer) -> list[Override]:
    """Under --multirun, these are the overrides of the sweep's first run."""
    if getattr(options, "multirun", False):
        return [composer.parse(text)[0] for text in options.overrides]
    return composer.parse_single(options.overrides)


def _print_config(options: argparse.Namespace, composer: Composer) -> None:
    overrides = _list_first_overrides(options, composer)
    job_number = 0 if getattr(options, "multirun", False) else None
    settings = composer.settings(overrides, job_number)  # validates, with or without --resolve
    values = settings.to_dict() if options.resolve else composer.values(overrides, job_number)
    if options.cfg in ("hydra", "all"):
        values = (values if options.cfg == "all" else {}) | composer.describe_hydra(overrides, job_number)
    if job_number is not None and (swept := [text for text in options.overrides if len(composer.parse(text)) > 1]):
        print(f"# The first run of the sweep over {' '.join(swept)!r}")
    print(_format_yaml(values, options.package), end="")


def _print_group(group: str, composer: Composer, overrides: Sequence[Override]) -> None:
    """Prints a group's choices, and its keys with the values that the overrides give them."""
    if group not in (known := dict.fromkeys([*GROUPS, *composer.groups()])):
        raise UserError(not_one_of("--help", group, known))
    if choices := composer.options(group):
        print(textwrap.fill(f"{group}=CHOICE: {', '.join(choices)}", HELP_WIDTH, subsequent_indent="  "))
    if group in GROUPS:
        values = composer.values(overrides)[group]
        print(
            f"\nThe keys of {group}={values['name']}:" if choices and get_choices(group) else f"\nThe keys of {group}:"
        )
        for key, value, description in describe_keys(section_class(group, values), values):
            print(f"  {group}.{key}={json.dumps(value, default=str)}")
            print(textwrap.fill(description, HELP_WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6))


def _format_groups(composer: Composer) -> str:
    lines = ["groups (GROUP=CHOICE):"]
    for group in composer.groups():
        choices = textwrap.shorten(", ".join(composer.options(group)), HELP_WIDTH - 14, placeholder=" ...")
        lines.append(f"  {group + ':':<12}{choices}")
    return "\n".join(lines)


class _NoAliasDumper(yaml.SafeDumper):
    """A YAML dumper that writes a shared value out each time, rather than as an anchor and aliases."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _format_yaml(values: Mapping[str, object], group: str | None) -> str:
    if group and group not in values:
        raise UserError(not_one_of("--package", group, values))
    return yaml.dump(values[group] if group else values, Dumper=_NoAliasDumper, sort_keys=False, allow_unicode=True)
