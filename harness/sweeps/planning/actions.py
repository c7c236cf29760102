"""Chooses what a launch does with each run of a sweep, from the run's state."""

from collections.abc import Collection, Mapping, Sequence

from harness.core.errors import UserError
from harness.sweeps import states
from harness.sweeps.members import Member

# --dry-run prints these as they are.
START = "start"
RESUME = "resume"
RETRY = "retry"
RERUN = "rerun"
SKIP_FINISHED = "skip (finished)"
SKIP_ACTIVE = "skip (under way)"
SKIP_PRUNED = "skip (pruned)"
SKIP_DIVERGED = "skip (diverged)"
SKIP_EARLIER_WAVE = "skip (launched before)"
LAUNCHING_ACTIONS = (START, RESUME, RETRY, RERUN)
ACTION_BY_STATE = {
    states.FINISHED: SKIP_FINISHED,
    states.PRUNED: SKIP_PRUNED,
    states.RUNNING: SKIP_ACTIVE,
    states.QUEUED: SKIP_ACTIVE,
    states.INTERRUPTED: RESUME,
    states.FAILED: RETRY,
    states.NOT_STARTED: START,
    states.BLOCKED: START,
}


def choose_actions(
    members: Sequence[Member],
    statuses: Mapping[str, states.MemberStatus],
    reruns: Collection[str],
    pruning_steps: Collection[str],
) -> dict[str, str]:
    """Returns what a launch does with each run."""
    actions: dict[str, str] = {}
    for member in members:  # parents come first
        actions[member.identity] = _choose_action(
            statuses[member.identity],
            parent_actions=[actions[parent] for parent in member.entry.parents],
            rerun=member.identity in reruns,
            is_pruning=member.entry.step in pruning_steps,
        )
    return actions


def _choose_action(status: states.MemberStatus, *, parent_actions: Sequence[str], rerun: bool, is_pruning: bool) -> str:
    if SKIP_PRUNED in parent_actions:
        return SKIP_PRUNED
    has_new_parent = RERUN in parent_actions
    if status.state in states.ACTIVE and (rerun or has_new_parent):
        raise UserError(f"{status.entry.name} would be repeated, but is queued or running. Wait for it, or cancel it.")
    if rerun or (has_new_parent and status.record):
        return RERUN
    if status.state == states.PRUNED and not (is_pruning and status.record):
        return RESUME if status.record else START
    if status.is_diverged_tuning_run:
        return SKIP_DIVERGED
    return ACTION_BY_STATE[status.state]


def choose_next_wave_action(status: states.MemberStatus) -> str:
    """A run that failed or was cancelled is left for the user to launch again."""
    return START if status.state == states.NOT_STARTED and status.entry.job is None else SKIP_EARLIER_WAVE
