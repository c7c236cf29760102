"""`harness import` converts a training config of LLaMA-Factory, TRL or Axolotl to an experiment config."""

import sys
from collections.abc import Sequence
from pathlib import Path

from harness.cli.parser import CommandParser
from harness.importers.convert import import_file
from harness.importers.trl import LEARNING_RATES
from harness.tracking.console import CONTROL_CHARACTERS


def run(arguments: Sequence[str]) -> int:
    description = "Print another trainer's config as an experiment config, and list the options left out."
    parser = CommandParser("import", description)
    parser.add_argument("file", metavar="FILE", type=Path, help="a YAML file of LLaMA-Factory, TRL or Axolotl")
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="the number of devices that it was run on (default: 1)"
    )
    parser.add_argument(
        "--stage",
        choices=list(LEARNING_RATES),
        help="the command of TRL that reads the file, if the file does not show it",
    )
    options = parser.parse_args(arguments)
    if options.devices < 1:
        parser.error("--devices must be at least 1")
    experiment = import_file(options.file, options.devices, options.stage)
    sys.stdout.write(experiment.text)
    _print_notes(experiment.notes)
    print("Save it as DIR/experiment/NAME.yaml, and train with --config-dir DIR experiment=NAME.", file=sys.stderr)
    return 0


def _print_notes(notes: Sequence[tuple[str, str]]) -> None:
    """Prints each distinct note once, after the options that it concerns."""
    options_by_note: dict[str, list[str]] = {}
    for name, note in dict.fromkeys(notes):
        options_by_note.setdefault(note, []).append(name)
    for note, names in options_by_note.items():
        line = f"{', '.join(names)}: {note}{'' if note.endswith('?') else '.'}"
        print(line.translate(CONTROL_CHARACTERS), file=sys.stderr)
