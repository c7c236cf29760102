"""Reads the run folders of a sweep into a `Report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UserError, not_one_of
from harness.reporting.comparison import Comparison
from harness.reporting.discover import open_folder
from harness.reporting.groups import build_seed_groups, check_is_swept
from harness.reporting.warnings import get_warnings
from harness.sweeps import states
from harness.sweeps.manifest import OUTDATED, SweepManifest
from harness.sweeps.schema import TEST_METRIC_ERROR, SelectSettings
from harness.tracking.metric_names import Mode


@dataclass
class Report:
    """The results of a sweep, with one comparison for each step of a pipeline."""

    manifest: SweepManifest
    members: list[states.MemberStatus]
    comparisons: list[Comparison]
    outdated: list[states.MemberStatus]
    """The runs that a later launch has replaced. They are in neither `members` nor `comparisons`."""

    @property
    def name(self) -> str:
        return self.manifest.root.name

    def warnings(self) -> list[str]:
        """Returns the reasons to read the results with care."""
        warnings = []
        if unfinished := [member for member in self.members if member.state not in (*states.COMPLETED, states.FAILED)]:
            counts = states.format_state_counts(unfinished)
            warnings.append(f"The sweep is not complete ({counts}), so its selection may change.")
        warnings += states.get_code_warnings(self.members)
        if self.outdated:
            warnings.append(
                f"{len(self.outdated):,} runs are left out: a later launch has others in their place, on other inputs "
                "or with other parents, or their code has changed. --all shows them."
            )
        for comparison in self.comparisons:
            warnings += get_warnings(comparison)
        return warnings


def read_report(
    root: Path,
    metric: str | None = None,
    mode: Mode | None = None,
    arms_key: str | None = None,
    include_outdated: bool = False,
) -> Report:
    """Reads a sweep directory or any folder of runs. `metric` and `mode` override the sweep's `select`."""
    manifest = open_folder(root)
    members = []
    outdated = []
    for member in states.ignore_model_damage(states.get_current_statuses(manifest)):
        if member.entry.launch == OUTDATED and not include_outdated:
            outdated.append(member)
        else:
            members.append(member)
    if metric:
        _check_can_select_on(members, metric)
    if arms_key:
        check_is_swept(members, arms_key)
    comparisons = []
    for step in dict.fromkeys(member.entry.step for member in members):
        step_members = [member for member in members if member.entry.step == step]
        select = _resolve_select(manifest, step_members, metric, mode)
        comparisons.append(
            Comparison(step, select, build_seed_groups(manifest, step_members, arms_key), manifest.tuned_key)
        )
    return Report(manifest, members, comparisons, outdated)


def _resolve_select(
    manifest: SweepManifest, members: Sequence[states.MemberStatus], metric: str | None, mode: Mode | None
) -> SelectSettings:
    """Returns the selection metric for the runs of one step. A step that lacks `metric` keeps its own."""
    step = members[0].entry.step
    known = _get_metric_names(members)
    default = "train/loss" if known and "eval/loss" not in known else "eval/loss"
    stored = SelectSettings.model_validate(manifest.selections.get(step, {"metric": default}))
    if metric is None or metric == stored.metric:
        return SelectSettings(metric=stored.metric, mode=mode or stored.mode)
    if step and metric not in known:
        return stored
    return SelectSettings(metric=metric, mode=mode)


def _get_metric_names(members: Sequence[states.MemberStatus]) -> set[str]:
    return {metric for member in members if member.state == states.FINISHED for metric in member.record["metrics"]}


def _check_can_select_on(members: Sequence[states.MemberStatus], metric: str) -> None:
    if metric.startswith("test/"):
        raise UserError(f"--metric {metric}: {TEST_METRIC_ERROR}.")
    known = _get_metric_names(members)
    if known and metric not in known:
        raise UserError(not_one_of("--metric", metric, (name for name in known if not name.startswith("test/"))))
