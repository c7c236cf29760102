"""Collects a sweep's runs into seed groups. A seed group is one row of a report, and stored files call it a `cell`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

from harness.core.errors import UserError, not_one_of
from harness.reporting.example_scores import ExampleScores, read_example_scores, tabulate
from harness.reporting.stats import MeanCI
from harness.settings.aggregate import ABSENT, get_config_value
from harness.sweeps.arms import TRAINING_GROUPS
from harness.sweeps.manifest import FINAL, LATEST, UNTUNED, SweepManifest
from harness.sweeps.states import FINISHED, PRUNED, MemberStatus
from harness.tracking.metric_names import is_named_as_share

TRAINABLE = "parameters/trainable"
"""The name under which the number of trainable parameters is reported like a metric."""
NOT_APPLICABLE = "n/a"
UNBOUNDED_METRIC = re.compile(r".*(loss|/baseline|/rewards/(chosen|rejected|margin|desirable|undesirable))")
"""Matches the metrics that are no share, although all their values may be 0, as those of an untuned model are."""
HASH_COLUMN = "settings and inputs"
"""The column that distinguishes seed groups whose swept values are all equal."""

Seeds = tuple[int, ...]
ValuesBySeeds = dict[Seeds, float]
"""A metric's final value in each run, by the seeds of the run and of its ancestors."""


@dataclass(eq=False)
class SeedGroup:
    """The runs of one arm that differ only in their seed."""

    arm: str
    """The name of its arm, which is empty in a sweep without arms."""
    values: dict[str, object]
    """Its value for each key that differs between the sweep's groups."""
    members: list[MemberStatus]
    manifest: SweepManifest
    selected: bool = False
    """Whether it is the best group of its arm."""

    @property
    def role(self) -> str:
        """The `ManifestEntry.role` of its runs."""
        return self.members[0].entry.role

    @property
    def is_latest(self) -> bool:
        return any(member.entry.launch == LATEST for member in self.members)

    @cached_property
    def finished(self) -> list[MemberStatus]:
        return [member for member in self.members if member.state == FINISHED]

    @cached_property
    def metrics(self) -> dict[str, ValuesBySeeds]:
        """The final values of each metric in the finished runs."""
        metrics: dict[str, ValuesBySeeds] = {}
        for member in self.finished:
            for metric, value in get_final_metrics(member).items():
                metrics.setdefault(metric, {})[tuple(member.entry.seeds)] = value
        return metrics

    @cached_property
    def example_scores(self) -> dict[str, dict[Seeds, ExampleScores]]:
        """The per-example results of each metric for which every finished run has them."""
        scores: dict[str, dict[Seeds, ExampleScores]] = {}
        for member in self.finished:
            for metric, own in read_example_scores(self.manifest.run(member.entry), member.record).items():
                scores.setdefault(metric, {})[tuple(member.entry.seeds)] = own
        return {metric: by_seeds for metric, by_seeds in scores.items() if len(by_seeds) == self.count(metric)}

    def is_share(self, metric: str) -> bool:
        """Returns whether the metric is a score from 0 to 1, judging by its name or by its examples."""
        values = self.metrics.get(metric, {}).values()
        if not values or min(values) < 0 or max(values) > 1:
            return False
        scores = self.example_scores.get(metric, {}).values()
        has_such_examples = bool(scores) and all(each.is_share for each in scores)
        return is_named_as_share(metric) or (has_such_examples and not UNBOUNDED_METRIC.fullmatch(metric))

    @property
    def was_pruned(self) -> bool:
        return any(member.state == PRUNED for member in self.members)

    def estimate(self, metric: str) -> MeanCI | None:
        """Returns the metric's mean over the seeds, or None if no finished run has the metric."""
        return MeanCI.from_values(list(self.metrics.get(metric, {}).values()))

    def estimate_total(self, metric: str) -> MeanCI | None:
        """Returns the metric's mean over seeds and examples, or None if the examples' results were not kept."""
        scores = list(self.example_scores.get(metric, {}).values())
        estimate = MeanCI.from_table(tabulate(scores)) if scores else None
        # The logged mean is kept, of which the examples' own may differ in the last digits.
        over_seeds = self.estimate(metric)
        return (
            replace(estimate, mean=over_seeds.mean, is_share=self.is_share(metric)) if estimate and over_seeds else None
        )

    def estimate_shown(self, metric: str) -> MeanCI | None:
        """Returns the estimate for tables and plots, which covers the examples wherever it can."""
        estimate = self.estimate_total(metric) or self.estimate(metric)
        return estimate and replace(estimate, is_share=self.is_share(metric))

    def count(self, metric: str) -> int:
        """Returns the number of runs in the metric's mean."""
        return len(self.metrics.get(metric, ()))

    def get_excluded(self, metric: str) -> list[MemberStatus]:
        """Returns the runs that the metric's mean leaves out."""
        if self.role == UNTUNED:
            return [member for member in self.members if member.state != FINISHED]
        return [
            member for member in self.members if member.state != FINISHED or metric not in get_final_metrics(member)
        ]


def get_final_metrics(member: MemberStatus) -> dict[str, float]:
    """Returns a run's final metrics, and its number of trainable parameters."""
    metrics = dict(member.record["metrics"])
    if parameters := member.record.get("parameters"):
        metrics[TRAINABLE] = parameters["trainable"] if member.record["total_steps"] else 0
    return metrics


def build_seed_groups(
    manifest: SweepManifest, members: Sequence[MemberStatus], arms_key: str | None
) -> list[SeedGroup]:
    """Returns the seed groups, sorted by arm and then by their values. Each value of `arms_key` becomes an arm."""
    members_by_group: dict[tuple[str, str], list[MemberStatus]] = {}
    for member in members:
        for arm in member.entry.arms or [""]:
            members_by_group.setdefault((arm, member.entry.cell), []).append(member)
    keys = list(dict.fromkeys(key for member in members for key in member.entry.values if key != "seed"))
    groups = [
        SeedGroup(arm, _get_values(manifest, runs, keys), runs, manifest) for (arm, _), runs in members_by_group.items()
    ]
    if arms_key in keys:
        for group in (each for each in groups if each.role != UNTUNED):
            group.arm = " ".join(filter(None, [group.arm, format_value(group.values[arms_key])]))
    _keep_distinguishing_values(groups, keys)
    arm_order = {arm: index for index, arm in enumerate(dict.fromkeys(group.arm for group in groups))}
    return sorted(
        groups, key=lambda group: (arm_order[group.arm], group.role == FINAL, *map(_sort_key, group.values.values()))
    )


def check_is_swept(members: Sequence[MemberStatus], key: str) -> None:
    """Rejects a key for `--arms` that the sweep has not set."""
    keys = {name for member in members for name in member.entry.values} - {"seed"}
    if key not in keys:
        raise UserError(not_one_of("--arms", key, keys))


def _get_values(manifest: SweepManifest, members: Sequence[MemberStatus], keys: Sequence[str]) -> dict[str, object]:
    """Returns a group's value for each key. A run from before a key was swept has that key only in its config."""
    given = {key: value for member in members for key, value in member.entry.values.items()}
    started = [member for member in members if member.record]
    config = {}
    if started and any(key not in given for key in keys):
        with suppress(UserError):
            config = manifest.run(started[0].entry).read_config()
    values = {key: given[key] if key in given else get_config_value(config, key) for key in keys}
    if members[0].entry.role == UNTUNED:
        values |= {key: ABSENT for key in keys if key.partition(".")[0] in (*TRAINING_GROUPS, "train")}
    return {key: NOT_APPLICABLE if value is ABSENT else value for key, value in values.items()}


def _keep_distinguishing_values(groups: Sequence[SeedGroup], keys: Sequence[str]) -> None:
    trained = [group for group in groups if group.role != UNTUNED]
    varying = [key for key in keys if len({repr(group.values[key]) for group in trained or groups}) > 1]
    for group in groups:
        group.values = {key: group.values[key] for key in varying}
    # Groups can agree in every value, for example if a data file was edited between two launches.
    if len({repr((group.arm, group.role, group.values)) for group in groups}) < len(groups):
        for group in groups:
            group.values[HASH_COLUMN] = group.members[0].entry.cell_name


def is_number(value: object) -> TypeGuard[float]:
    """Returns whether a value is an int or a float. A bool is neither."""
    return type(value) in (int, float)


def _sort_key(value: object) -> tuple[float, str]:
    """Sorts numbers by size, and other values after them by their text."""
    return (value, "") if is_number(value) else (float("inf"), str(value))


def format_value(value: object) -> str:
    """Formats a value as it would be typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)
