"""`harness cancel`"""

from collections.abc import Sequence

from harness.cli.status import open_ledger
from harness.studies import local, slurm, states


def run(arguments: Sequence[str]) -> int:
    ledger = open_ledger("cancel", "Stop a sweep's members. Those that are training save first.", arguments)
    queue = states.ask_slurm(ledger)
    active = sum(member.state in states.ACTIVE for member in states.standings(ledger, queue).values())
    if queue:
        slurm.cancel(ledger)
    local.cancel(ledger)
    print(f"Cancelled {active:,} members. The sweep's command continues them." if active else "Nothing is under way.")
    return 0
