"""Waits for the runs of a sweep to end."""

import logging
import time

from harness.core.errors import RunError
from harness.sweeps import states
from harness.sweeps.launchers import slurm
from harness.sweeps.planning.plan import LaunchPlan
from harness.sweeps.sweep import Sweep

log = logging.getLogger(__name__)

WAIT_SECONDS = 10.0
"""The time between two polls of the run folders."""
MAX_POLLS_PER_QUERY = 12
"""The most polls of the run folders between two queries to SLURM."""


def finish_sweep(sweep: Sweep, plan: LaunchPlan) -> list[states.MemberStatus]:
    """Waits for the plan's runs, and for every later wave. Returns the statuses of them all."""
    statuses = wait_for_members(plan)
    while sweep.has_waves:
        count = len(plan.members)
        plan = sweep.launch_next_wave()  # on SLURM, the jobs have usually done that already
        statuses = wait_for_members(plan)
        if len(plan.members) == count and not plan.to_launch:
            break
    return statuses


def wait_for_members(plan: LaunchPlan) -> list[states.MemberStatus]:
    """Returns the statuses of the plan's runs, once none is queued or running.

    A run that finishes says so in its folder. SLURM is needed only for those that do not, and all of a cluster's users
    share its controller, so it is queried less and less often.
    """
    polls = 1
    while True:
        try:
            if statuses := _poll_folders(plan, states.query_slurm(plan.manifest), polls):
                return statuses
        except RunError as error:  # the controller may be restarting
            log.warning("%s Trying again.", error)
            time.sleep(polls * WAIT_SECONDS)
        polls = min(2 * polls, MAX_POLLS_PER_QUERY)


def _poll_folders(plan: LaunchPlan, queue: slurm.Queue, polls: int) -> list[states.MemberStatus] | None:
    """Returns the statuses if all runs end within this number of polls, and otherwise None."""
    for _ in range(polls):
        by_identity = states.get_statuses(plan.manifest, queue, runs_locally=False)
        statuses = [by_identity[member.identity] for member in plan.members]
        if not any(status.state in states.ACTIVE for status in statuses):
            return statuses
        time.sleep(WAIT_SECONDS)
    return None
