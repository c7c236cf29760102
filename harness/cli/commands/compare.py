"""`harness compare` tunes each arm of a comparison, runs its seeds, scores the untuned model, and prints the report."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from harness.cli.commands.sweep import launch
from harness.cli.config_args import ConfigArgsParser
from harness.core.errors import UserError
from harness.settings.composition.composer import Composer
from harness.settings.validation import to_section
from harness.sweeps.arms import make_override
from harness.sweeps.grid import SweepGrid, parse_command_grid
from harness.sweeps.schema import TEST_METRIC_ERROR, TIE_BREAKER, SelectSettings, TuneSettings

DESCRIPTION = (
    "Compare every combination of the swept keys, as in: harness compare method=lora,dora,full data.path=train.jsonl"
)
FLAGS_BY_FIELD = {"key": "--tune", "factor": "--factor", "max_values": "--max-values"}


def run(arguments: Sequence[str]) -> int:
    parser = _make_parser()
    options, composer = parser.read(arguments)
    if options.cfg:
        parser.error("--cfg shows a single run; use --dry-run to list the first runs of a comparison")
    if parser.print_help_or_config(options, composer):
        return 0
    grid = parse_command_grid(composer, options.overrides, is_multirun=True)
    grid = replace(
        grid,
        # The untuned model has a run of its own, so no other needs to validate it.
        params=grid.params
        if options.no_untuned
        else {"eval.at_start": [make_override("eval.at_start", False)]} | grid.params,
        select=_choose_selection(options, grid, composer),
        tune=_read_tuning(options),
        score_untuned=not options.no_untuned,
        is_from_compare=True,
    )
    return launch([grid], composer, options)


def _make_parser() -> ConfigArgsParser:
    parser = ConfigArgsParser("compare", DESCRIPTION, sweeps=True)
    defaults = TuneSettings()
    parser.add_argument(
        "--metric", metavar="NAME", help="the metric to tune on (default: the first of eval.metrics, or eval/loss)"
    )
    parser.add_argument("--mode", choices=["min", "max"], help="whether a lower or a higher metric is better")
    parser.add_argument("--tune", dest="key", metavar="KEY", help=f"the key to tune (default: {defaults.key})")
    parser.add_argument(
        "--factor", type=float, metavar="X", help=f"the ratio between the values tried (default: {defaults.factor:g})"
    )
    parser.add_argument(
        "--max-values",
        type=int,
        metavar="N",
        help=f"the most values to try for an arm (default: {defaults.max_values})",
    )
    parser.add_argument("--no-tune", action="store_true", help="run each arm with its settings as they are")
    parser.add_argument("--no-untuned", action="store_true", help="do not score the untuned model")
    return parser


def _choose_selection(options: argparse.Namespace, grid: SweepGrid, composer: Composer) -> SelectSettings:
    if str(options.metric).startswith("test/"):
        raise UserError(f"--metric {options.metric}: {TEST_METRIC_ERROR}.")
    metric = options.metric
    if not metric:
        values = composer.values([values[0] for values in grid.params.values()], 0)
        evaluation = to_section("eval", {"metrics": values["eval"]["metrics"]})
        metric = next((f"eval/{name}" for name in evaluation.metric_names), TIE_BREAKER)
    return SelectSettings(metric=metric if "/" in metric else f"eval/{metric}", mode=options.mode)


def _read_tuning(options: argparse.Namespace) -> TuneSettings | None:
    given = {field: getattr(options, field) for field in FLAGS_BY_FIELD if getattr(options, field) is not None}
    if options.no_tune:
        if given:
            raise UserError(f"--no-tune and {FLAGS_BY_FIELD[next(iter(given))]} contradict each other. Keep one.")
        return None
    try:
        return TuneSettings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = FLAGS_BY_FIELD[str(problem["loc"][0])]
        raise UserError(f"{flag} {problem['input']}: {problem['msg'].removeprefix('Input ')}.") from None
