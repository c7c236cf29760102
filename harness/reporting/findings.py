"""What a sweep shows: each arm's best cell by validation, how those differ on the test rows, and what to beware of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

from harness.config.evaluation import BENCHMARKS, Mode
from harness.errors import UserError, not_one_of
from harness.reporting.cells import Cell, as_text, cells_of, check_is_swept, is_number
from harness.reporting.estimates import Estimate
from harness.reporting.loose import open_folder
from harness.studies import states
from harness.studies.ledger import Ledger
from harness.studies.sweep_file import NEVER_ON_TEST, Selection

ALL_PAIRS_UP_TO = 8  # arms. With more, each is compared with the best.
# A stage's diagnostics, which the CSV has, and the tables leave out.
DETAILS = ("reply_length", "cut_off", "kl", "router_loss")


@dataclass(frozen=True)
class Difference:
    first: Cell
    second: Cell
    metric: str
    estimate: Estimate | None
    """Of the first minus the second, over the seeds that both have."""


@dataclass
class Comparison:
    """The cells of a sweep, or of one step of a pipeline."""

    step: str
    select: Selection
    cells: list[Cell]

    def __post_init__(self) -> None:
        for cells in self.arms.values():
            for best in self.ranked([cell for cell in cells if not cell.was_pruned])[:1]:
                best.selected = True

    @cached_property
    def arms(self) -> dict[str, list[Cell]]:
        arms: dict[str, list[Cell]] = {}
        for cell in self.cells:
            arms.setdefault(cell.arm, []).append(cell)
        return arms

    @cached_property
    def selected(self) -> list[Cell]:
        return self.ranked([cell for cell in self.cells if cell.selected])

    @cached_property
    def varied_keys(self) -> list[str]:
        """Those that take several values within some arm."""
        return [key for key in self.cells[0].values if any(_varies(key, cells) for cells in self.arms.values())]

    def ranked(self, cells: Sequence[Cell]) -> list[Cell]:
        """Those that have the metric, the best first."""
        sign = 1 if self.select.mode == "min" else -1
        means = {cell: sign * estimate.mean for cell in cells if (estimate := cell.estimate(self.select.metric))}
        return sorted(means, key=means.__getitem__)

    def is_test(self, metric: str) -> bool:
        return metric.startswith(("test/", BENCHMARKS)) and metric != self.select.metric

    def may_show(self, cell: Cell, metric: str) -> bool:
        return cell.selected or not self.is_test(metric)

    @cached_property
    def test_metrics(self) -> list[str]:
        """The main ones, starting with the counterpart of what was selected on."""
        counterpart = f"test/{self.select.metric.removeprefix('eval/')}"
        found = dict.fromkeys(metric for cell in self.selected for metric in cell.figures if self.is_test(metric))
        added = {name for cell in self.selected for each in cell.finished for name in _evaluated_later(each)}
        main = [metric for metric in found if metric == counterpart or _is_main(metric, metric in added)]
        return sorted(main, key=lambda metric: metric != counterpart)

    def differences(self) -> Iterator[Difference]:
        """Without test rows, on the metric that was selected on."""
        best = self.selected
        pairs = list(combinations(best, 2)) if len(best) <= ALL_PAIRS_UP_TO else [(best[0], each) for each in best[1:]]
        for metric in self.test_metrics or [self.select.metric]:
            for first, second in pairs:
                ours, theirs = first.figures.get(metric, {}), second.figures.get(metric, {})
                gaps = [value - theirs[seeds] for seeds, value in ours.items() if seeds in theirs]
                yield Difference(first, second, metric, Estimate.of(gaps))

    def warnings(self) -> Iterator[str]:
        if not self.selected and (known := _metrics_of([each for cell in self.cells for each in cell.finished])):
            yield not_one_of("select.metric", self.select.metric, (name for name in known if not self.is_test(name)))
        for cell in self.selected:
            place = " ".join(filter(None, [self.step, cell.arm]))
            yield from (f"{place}: {text}" if place else text[0].upper() + text[1:] for text in self._doubts(cell))
        split = self.select.metric.partition("/")[0]
        for role, cells in ((split, self.cells), ("test", self.selected)):
            if len({_rows_of(member, role) for cell in cells for member in cell.finished} - {None}) > 1:
                where = f"{self.step}: the" if self.step else "The"
                yield f"{where} {role}/ figures come from different rows or tokens, and may not be comparable."

    def _doubts(self, cell: Cell) -> Iterator[str]:
        for key in self.varied_keys:
            value, tried = cell.values[key], {each.values[key] for each in self._with_numbers(cell.arm, key)}
            if is_number(value) and value and len(tried) > 1 and value in (min(tried), max(tried)):
                edge = "lowest" if value == min(tried) else "highest"
                yield f"the selected {key}={as_text(value)} is the {edge} that was tried. Widen the grid."
        if missing := cell.not_counted(self.select.metric):
            yield f"the selected cell's mean leaves out {len(missing)} of its {len(cell.members)} members."

    def _with_numbers(self, arm: str, key: str) -> list[Cell]:
        return [cell for cell in self.arms[arm] if is_number(cell.values[key])]


@dataclass
class Report:
    ledger: Ledger
    members: list[states.Standing]
    comparisons: list[Comparison]

    @property
    def name(self) -> str:
        return self.ledger.root.name

    def warnings(self) -> list[str]:
        unfinished = [member for member in self.members if member.state not in (*states.ENDED_WELL, states.FAILED)]
        opening = [f"The sweep is not complete ({states.tally(unfinished)}), so its selection may change."]
        own = [warning for comparison in self.comparisons for warning in comparison.warnings()]
        return [*(opening if unfinished else []), *own, *filter(None, [states.code_warning(self.members)])]


def read_report(root: Path, metric: str | None = None, mode: Mode | None = None, arms_key: str | None = None) -> Report:
    """`metric` and `mode` win over the sweep's `select`."""
    ledger = open_folder(root)
    members = states.current_standings(ledger)
    if metric:
        _check_can_select_on(members, metric)
    if arms_key:
        check_is_swept(members, arms_key)
    comparisons = []
    for step in dict.fromkeys(member.entry.step for member in members):
        own = [member for member in members if member.entry.step == step]
        comparisons.append(Comparison(step, _selection(ledger, own, metric, mode), cells_of(ledger, own, arms_key)))
    return Report(ledger, members, comparisons)


def _selection(ledger: Ledger, members: Sequence[states.Standing], metric: str | None, mode: Mode | None) -> Selection:
    """A step of a pipeline that lacks the metric keeps its own."""
    step, known = members[0].entry.step, _metrics_of(members)
    usual = "train/loss" if known and "eval/loss" not in known else "eval/loss"
    own = Selection.model_validate(ledger.selections.get(step, {"metric": usual}))
    if metric in (None, own.metric):
        return Selection(metric=own.metric, mode=mode or own.mode)
    return Selection(metric=str(metric), mode=mode) if metric in known or not step else own


def _metrics_of(members: Sequence[states.Standing]) -> set[str]:
    return {metric for member in members if member.state == states.FINISHED for metric in member.record["metrics"]}


def _check_can_select_on(members: Sequence[states.Standing], metric: str) -> None:
    if metric.startswith("test/"):
        raise UserError(f"--metric {metric}: {NEVER_ON_TEST}.")
    if (known := _metrics_of(members)) and metric not in known:
        raise UserError(not_one_of("--metric", metric, (name for name in known if not name.startswith("test/"))))


def _varies(key: str, cells: Sequence[Cell]) -> bool:
    return len({repr(cell.values[key]) for cell in cells}) > 1


def _is_main(metric: str, was_asked_for: bool) -> bool:
    if metric.startswith(BENCHMARKS) or metric == "test/rewards/accuracy":
        return True
    *places, name = metric.split("/")
    return name not in DETAILS and (len(places) == 1 or (was_asked_for and not {"rewards", "logps"} & set(places)))


def _evaluated_later(member: states.Standing) -> Iterator[str]:
    return (metric for evaluation in member.record.get("evaluations", ()) for metric in evaluation["metrics"])


def _rows_of(member: states.Standing, role: str) -> str | None:
    rows: str | None = member.record.get("data", {}).get("splits", {}).get(role)
    return rows
