"""`harness report`"""

import logging
from collections.abc import Sequence

from harness.cli.status import current_standings, open_ledger
from harness.cli.tables import print_table
from harness.studies import report, states
from harness.studies.ledger import Ledger

log = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> int:
    ledger = open_ledger("report", "Print a sweep's results, as means over seeds.", arguments)
    print_report(ledger, current_standings(ledger))
    return 0


def print_report(ledger: Ledger, members: Sequence[states.Standing]) -> None:
    metric = ledger.select["metric"] if ledger.select else report.default_metric(members)
    cells = report.cells(members, metric)
    rows = [
        [
            *cell.labels.values(),
            len(cell.values),
            None if cell.mean is None else f"{cell.mean:.4f}",
            None if cell.half_width is None else f"± {cell.half_width:.4f}",
            states.tally(cell.missing).replace(states.FINISHED, f"without {metric}"),
        ]
        for cell in cells
    ]
    print_table([*(cells[0].labels if cells else ()), "n", metric, "95% interval", "not counted"], rows)
    if warning := states.code_warning(members):
        log.warning(warning)
