"""`harness train` fine-tunes a model. Under -m, or on a cluster, it launches a sweep."""

import logging
from collections.abc import Sequence

from harness.cli.config_args import ConfigArgsParser
from harness.cli.next_steps import format_next_steps
from harness.cli.output import format_command, format_path_override
from harness.core.errors import Interrupted
from harness.distributed.settings import LocalSettings
from harness.settings.aggregate import Settings
from harness.storage.run_folder import RunFolder
from harness.sweeps.launchers.single import assign_run_dir, run_locally

log = logging.getLogger(__name__)

RUN_LOCATION_OVERRIDES = ("run.dir=", "run.resume=", "hydra.run.dir=")


def run(arguments: Sequence[str]) -> int:
    parser = ConfigArgsParser("train", "Fine-tune a model, as in: python train.py method=lora stage=dpo", sweeps=True)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values that are separated by commas")
    options, composer = parser.read(arguments)
    if parser.print_help_or_config(options, composer):
        return 0
    if not options.multirun:
        settings = composer.settings(composer.parse_single(options.overrides))
        if isinstance(settings.cluster, LocalSettings):
            if options.dry_run or options.rerun or options.changed_code or settings.cluster.max_parallel:
                parser.error("--dry-run, --rerun, --changed-code and cluster.max_parallel are for sweeps; add -m")
            if settings.cluster.runs_per_gpu > 1:
                parser.error("cluster.runs_per_gpu is for sweeps; add -m")
            return train_here(assign_run_dir(settings), arguments)
    from harness.cli.commands.sweep import launch
    from harness.sweeps.grid import parse_command_grid

    # A single run on a cluster is submitted as a sweep of one run.
    grid = parse_command_grid(composer, options.overrides, is_multirun=options.multirun)
    return launch([grid], composer, options)


def train_here(settings: Settings, arguments: Sequence[str] = ()) -> int:
    """Trains on this machine. `arguments` are those of the command, for the line that says how to continue."""
    folder = settings.run.folder
    try:
        status = run_locally(settings)
    except Interrupted as stop:
        raise Interrupted(stop.signal_number, f"{stop} {_format_resume_hint(folder, arguments)}".lstrip()) from None
    if status == 0:
        log.info(format_next_steps(folder, settings))
    return status


def _format_resume_hint(folder: RunFolder, arguments: Sequence[str]) -> str:
    kept = [argument for argument in arguments if not argument.lstrip("+").startswith(RUN_LOCATION_OVERRIDES)]
    command = format_command("train", [*kept, format_path_override("run.dir", folder.path)])
    steps = folder.checkpoint_steps()
    saved = f"Step {steps[-1]} is saved." if steps else "No step was trained yet."
    return f"{saved} To continue:\n  {command}"
