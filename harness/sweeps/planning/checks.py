"""Checks that a plan can be followed, and that no other process is launching the same sweep."""

from contextlib import ExitStack

from harness.core.errors import RunError, UserError
from harness.storage.atomic import file_lock
from harness.sweeps import changed_code, preflight
from harness.sweeps.launchers import local, slurm
from harness.sweeps.manifest import LOCAL, SweepManifest
from harness.sweeps.planning.actions import SKIP_ACTIVE, SKIP_FINISHED
from harness.sweeps.planning.plan import LaunchPlan, uses_slurm


def check_can_launch(plan: LaunchPlan, *, is_dry_run: bool) -> None:
    """Makes the checks that come before any run starts, and downloads the inputs. A dry run downloads no weights."""
    manifest = plan.manifest
    if local.is_running(manifest):
        raise _make_busy_error(manifest)
    check_no_undecided_changes(plan)
    preflight.check_writable(manifest.state_dir)
    if plan.to_submit:
        slurm.check_can_submit(manifest)
    local.check_has_gpus([member.settings for member in plan.to_launch if not uses_slurm(member)])
    _check_parents_share_the_cluster(plan)
    preflight.check_no_test_leakage(plan.members, plan.to_launch, manifest.selections)
    plan.prefetcher.download(hub_weights=not is_dry_run)
    if plan.to_launch:
        preflight.check_disk_space(manifest.root, plan.to_launch)


def check_no_undecided_changes(plan: LaunchPlan) -> None:
    if plan.undecided:
        raise UserError(changed_code.describe_changes(plan.undecided))


def _make_busy_error(manifest: SweepManifest) -> UserError:
    return UserError(f"Another process is running {manifest.root}. See `harness status`.")


def _check_parents_share_the_cluster(plan: LaunchPlan) -> None:
    """Rejects a local run that would wait for a SLURM job, and the reverse."""
    for member in plan.to_launch:
        for step, parent in member.parents.items():
            action = plan.actions[parent.identity]
            if action == SKIP_FINISHED:
                continue
            parent_uses_slurm = parent.entry.job not in (None, LOCAL) if action == SKIP_ACTIVE else uses_slurm(parent)
            if parent_uses_slurm != uses_slurm(member):
                raise UserError(f"The step {member.entry.step} cannot wait for {step} on another cluster. Use one.")


def acquire_lock(manifest: SweepManifest, stack: ExitStack) -> None:
    """Locks the sweep until the stack is closed."""
    try:
        # Another submission releases the lock soon, but a local sweep holds it until it ends.
        stack.enter_context(file_lock(manifest.lock_file, wait=manifest.driver is None))
    except BlockingIOError:
        raise _make_busy_error(manifest) from None
    except RunError as error:
        raise UserError(f"run.dir: {error} Name a folder that you can write to.") from None
