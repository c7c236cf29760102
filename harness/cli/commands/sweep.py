"""`harness sweep` launches a sweep file. `harness train -m` and `harness compare` share its `launch`."""

import argparse
from collections.abc import Sequence

from harness.cli.config_args import ConfigArgsParser
from harness.cli.output import display_path, format_command, print_table
from harness.core.errors import UserError
from harness.distributed.env import read_dist_env
from harness.settings.composition.composer import Composer
from harness.sweeps import states
from harness.sweeps.grid import SweepGrid, filter_arms, load_grids
from harness.sweeps.launchers import slurm
from harness.sweeps.manifest import FINAL, TUNING
from harness.sweeps.planning.checks import check_can_launch
from harness.sweeps.polling import finish_sweep
from harness.sweeps.sweep import Sweep

FOLLOW_UP_COMMANDS = {"Follow it": "status", "See results": "report", "Stop it": "cancel"}


def run(arguments: Sequence[str]) -> int:
    description = "Run a sweep, or submit it to SLURM. Runs that have already finished are skipped."
    parser = ConfigArgsParser("sweep", description, sweeps=True)
    parser.add_argument("sweep", nargs="?", metavar="NAME|FILE", help="a sweep file, or the name of one in sweeps/")
    parser.add_argument(
        "--arm",
        action="append",
        default=[],
        metavar="NAME",
        help="run only this arm (an entry under `arms` in the file); may be given several times",
    )
    options, composer = parser.read(arguments)
    if options.cfg:
        parser.error("--cfg shows a single run; use --dry-run to list the runs of a sweep")
    if parser.print_help_or_config(options, composer):
        return 0
    if options.sweep is None:
        parser.error("name a sweep")
    grids = load_grids(composer, options.sweep, options.overrides)
    return launch(filter_arms(grids, options.arm), composer, options)


def launch(grids: Sequence[SweepGrid], composer: Composer, options: argparse.Namespace) -> int:
    """Launches a sweep, prints its report if the command waits for it, and returns the exit status."""
    return launch_sweep(
        Sweep(grids, composer, options.config_name, options.rerun, options.changed_code), options.dry_run
    )


def launch_sweep(sweep: Sweep, is_dry_run: bool) -> int:
    distributed = read_dist_env()
    if distributed and distributed.world_size > 1:
        raise UserError("A sweep starts its own processes. Launch it without torchrun or srun.")
    if size := sweep.describe_size():
        print(size, flush=True)
    if is_dry_run:
        _dry_run(sweep)
        return 0
    plan = sweep.launch()
    if not plan.is_blocking:
        for purpose, command in FOLLOW_UP_COMMANDS.items():
            print(f"  {purpose + ':':<13}{format_command(command, [display_path(sweep.root)])}")
        return 0
    members = finish_sweep(sweep, plan)
    from harness.cli.commands.report import print_and_write_report
    from harness.reporting.report import read_report

    print_and_write_report(read_report(sweep.root))
    return 0 if _has_succeeded(members) else 1


def _has_succeeded(members: Sequence[states.MemberStatus]) -> bool:
    """Returns whether every run has a result, and tuning has selected a value for every arm."""
    tuned, final = (
        {arm for each in members if each.entry.role == role for arm in each.entry.arms} for role in (TUNING, FINAL)
    )
    return tuned <= final and all(each.state in states.COMPLETED or each.is_diverged_tuning_run for each in members)


def _dry_run(sweep: Sweep) -> None:
    """Prints what a launch would do. The checks come afterwards, so that an error follows what it is about."""
    plan = sweep.plan()
    print(f"{display_path(sweep.root)}: {len(plan.to_launch):,} of {len(plan.members):,} runs would be launched.")
    print_table(["member", "would"], [(member.entry.name, plan.actions[member.identity]) for member in plan.members])
    scripts = plan.batch_scripts()
    for number, (_, text) in enumerate(scripts, start=1):
        print(f"\nBatch script {number} of {len(scripts)}:\n\n{text}", flush=True)
    check_can_launch(plan, is_dry_run=True)
    if scripts:
        slurm.check_would_be_accepted(scripts)
