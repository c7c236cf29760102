"""`harness resume` continues a run or a sweep from its stored settings, or makes it longer."""

import argparse
from collections.abc import Sequence

from harness.cli.commands.sweep import launch_sweep
from harness.cli.commands.train import train_here
from harness.cli.run_args import RunArgsParser, load_stored_config, reset_inherited_keys
from harness.core.errors import UserError
from harness.settings.aggregate import is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.settings.former_defaults import with_former_defaults
from harness.settings.validation import to_section
from harness.storage.run_folder import RunFolder
from harness.sweeps import states
from harness.sweeps.grid import SweepGrid, override_grids
from harness.sweeps.manifest import LATEST, SweepManifest
from harness.sweeps.sweep import Sweep
from harness.sweeps.waves.stored_launch import StoredLaunch

LENGTH_KEYS = ("train.max_steps", "train.epochs")


def run(arguments: Sequence[str]) -> int:
    parser = RunArgsParser("resume", "Continue a run or a sweep, as in: harness resume RUN train.epochs=5")
    parser.add_argument(
        "--changed-code",
        choices=["rerun", "keep"],
        help="what a sweep does with runs whose reward function has changed since they ran",
    )
    options, composer, overrides = parser.read(arguments, "a run folder or a sweep directory")
    if any(override.key.partition(".")[0] == "run" for override in overrides):
        parser.error("RUN is the folder, so the keys of `run` do not apply")
    folder = RunFolder(options.run.expanduser().absolute())
    if folder.holds_run():
        return _resume_run(folder, options, composer, overrides)
    if not SweepManifest(folder.path).file.exists():
        raise UserError(f"{options.run} holds no run and no sweep. Name the run.dir of one.")
    return _resume_sweep(SweepManifest.open(folder.path), options, overrides)


def _resume_run(
    folder: RunFolder, options: argparse.Namespace, composer: Composer, overrides: Sequence[Override]
) -> int:
    if "evaluated_model" in folder.read_record():
        raise UserError(f"{options.run} holds only an evaluation, and no training. Use `harness eval`.")
    keys = [override.key for override in overrides]
    config = load_stored_config(folder, options) | {"run": {"dir": str(folder.path)}}
    config["data"] = reset_inherited_keys(config["data"], keys)
    if "train.epochs" in keys:  # which a stored number of steps would otherwise override
        config["train"] = config["train"] | {"max_steps": None}
    settings = with_former_defaults(composer.changed(config, overrides))
    if settings.cluster.name != "local":
        raise UserError(
            f"{options.run} is a run for SLURM. Resume its sweep directory, which submits it, or add cluster=local."
        )
    return train_here(settings)


def _resume_sweep(manifest: SweepManifest, options: argparse.Namespace, overrides: Sequence[Override]) -> int:
    if not manifest.last_launch:
        raise UserError(f"An earlier release launched {options.run}, and stored no command. Run that command again.")
    if others := [each.key for each in overrides if not is_hash_exempt(each.key) and each.key not in LENGTH_KEYS]:
        raise UserError(
            f"{others[0]} would make other runs. To add those, launch the sweep with run.dir={options.run}."
        )
    folder = manifest.launches_dir / manifest.last_launch
    stored = StoredLaunch.read(folder)
    length = _read_length(overrides, manifest, stored.grids)
    composer = stored.make_composer(folder, manifest.root)
    grids = override_grids(composer, stored.grids, [each.text for each in overrides if each.key not in LENGTH_KEYS])
    sweep = Sweep(grids, composer, stored.config_name, rerun=[], changed_code=options.changed_code)
    sweep.root = manifest.root
    sweep.length = length
    return launch_sweep(sweep, is_dry_run=False)


def _read_length(
    overrides: Sequence[Override], manifest: SweepManifest, grids: Sequence[SweepGrid]
) -> dict[str, float]:
    """Returns the new length of every run, if one is given."""
    given = {each.key.removeprefix("train."): each.value for each in overrides if each.key in LENGTH_KEYS}
    if not given:
        return {}
    train = to_section("train", given)
    key = "epochs" if train.max_steps is None else "max_steps"
    if any(grid.step or grid.is_comparison or grid.search for grid in grids):
        raise UserError(
            f"train.{key}: this sweep has runs that follow from the results of others, which would then change. "
            "Launch it with that length and a new run.dir."
        )
    for member in states.get_current_statuses(manifest):
        if member.state in states.ACTIVE:
            raise UserError(f"{member.entry.name} is queued or running. Wait for it, or cancel it.")
        if member.entry.launch == LATEST and member.record:
            _check_can_lengthen(member, manifest, key, getattr(train, key))
    if any(set(point.swept).intersection(LENGTH_KEYS) for point in grids[0].points()):
        raise UserError(f"train.{key}: the sweep compares lengths, and all its runs would get this one. Remove it.")
    return {key: getattr(train, key)}


def _check_can_lengthen(member: states.MemberStatus, manifest: SweepManifest, key: str, length: float) -> None:
    record = member.record
    present = record.get("total_steps", 0) if key == "max_steps" else record.get("metrics", {}).get("train/epoch", 0)
    if length < present and length != manifest.length.get(key):
        raise UserError(f"train.{key}={length:g} is less than the {present:g} of {member.entry.name}. Raise it.")
    if member.state == states.FINISHED and not manifest.run(member.entry).checkpoint_steps():
        raise UserError(f"{member.entry.name} has no checkpoint left, so the sweep cannot be made longer.")
