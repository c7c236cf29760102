"""Draws a report's plots: the results, the training curves, and the metric against each swept key and each cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.reporting.comparison import Comparison
from harness.reporting.groups import HASH_COLUMN, NOT_APPLICABLE, SeedGroup, format_value
from harness.reporting.render.figures import STYLE, Plot, add_legend, make_axes, set_up_x_axis, shorten_label
from harness.reporting.render.options import RenderOptions
from harness.reporting.render.tables import COSTS
from harness.reporting.stats import MeanCI
from harness.sweeps.manifest import FINAL, TUNING, UNTUNED

MAX_CURVES = 10
MAX_KEYS = 6
MAX_METRICS = 3
MAX_ROWS = 20
MAX_POINTS = 200
NUM_COLOURS = 10
"""The length of matplotlib's default colour cycle."""
FAR_OFF = 2
"""The untuned model is left off an axis if it lies further from the trained arms than this many times their spread."""

History = Sequence[Mapping[str, float]]
"""The lines of one run's `metrics.jsonl`."""


def draw_plots(comparison: Comparison, options: RenderOptions) -> Iterator[Plot]:
    """Yields the plots for which there is something to show."""
    if not comparison.winners:
        return
    plotter = _Plotter(comparison, options)
    with matplotlib.style.context(STYLE):
        plots = [
            *map(plotter.draw_results, comparison.compared_metrics[:MAX_METRICS]),
            *map(plotter.draw_against_key, [key for key in comparison.varied_keys if key != HASH_COLUMN][:MAX_KEYS]),
            *map(plotter.draw_curves, dict.fromkeys([comparison.select.metric, "train/loss"])),
            *map(plotter.draw_against_cost, COSTS),
        ]
    yield from filter(None, plots)


@dataclass(frozen=True)
class _Scale:
    """How a metric is drawn: the factor on its values, and the range that it cannot leave."""

    factor: float
    low: float
    high: float

    def to_arrays(self, estimates: Sequence[MeanCI | None]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the means and the ends of the intervals. A missing mean is NaN, and a missing interval is a point."""
        rows = [(each.mean, *(each.bounds or (each.mean,) * 2)) if each else (math.nan,) * 3 for each in estimates]
        means, lows, highs = np.clip(self.factor * np.array(rows).reshape(-1, 3), self.low, self.high).T
        return means, lows, highs

    def limit(self, limits: tuple[float, float]) -> tuple[float, float]:
        return max(limits[0], self.low), min(limits[1], self.high)


@dataclass(frozen=True)
class _Plotter:
    """Draws the plots of one comparison. Each method returns None if its plot would show nothing."""

    comparison: Comparison
    options: RenderOptions

    def draw_results(self, metric: str) -> Plot | None:
        groups = [group for group in self.comparison.selected if metric in group.metrics][:MAX_ROWS]
        if len(groups) < 2:
            return None
        scale = self._get_scale(metric)
        means, lows, highs = scale.to_arrays([group.estimate_shown(metric) for group in groups])
        is_trained = np.array([group.role != UNTUNED for group in groups])
        left, right = (lows[is_trained].min(), highs[is_trained].max()) if is_trained.any() else (-math.inf, math.inf)
        margin = FAR_OFF * (right - left) or math.inf
        axes = make_axes()
        for row, (group, mean, low, high) in enumerate(zip(groups, means, lows, highs, strict=True)):
            if left - margin <= mean <= right + margin:
                axes.plot([low, high], [row, row], color=self._get_colour(group.arm))
                axes.plot(mean, row, "o", color=self._get_colour(group.arm), clip_on=False)
            else:
                place = axes.get_yaxis_transform()
                axes.text(0.5, row, f"{mean:.3g}, off this scale", transform=place, ha="center", va="center")
        axes.set_yticks(range(len(groups)), [shorten_label(self._get_name(group.arm)) for group in groups])
        axes.set(xlabel=self._label(metric), xlim=scale.limit(axes.get_xlim()), ylim=(len(groups) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(6))
        caption = (
            f"{metric} of each arm, with 95% intervals. Arms whose intervals overlap may still differ when paired."
        )
        return self._finish(axes, f"results_{metric}", caption)

    def draw_curves(self, metric: str) -> Plot | None:
        """Draws the best group of each arm, or the best few groups of a single arm."""
        comparison = self.comparison
        trained = [group for group in comparison.selected if group.role != UNTUNED]
        has_arms = len(comparison.arms) > 1 or comparison.tuned_key
        groups = trained[:MAX_CURVES] if has_arms else comparison.rank(comparison.groups)[: MAX_CURVES // 2]
        bands = {
            group: _compute_band([group.manifest.run(each.entry).read_metrics() for each in group.finished], metric)
            for group in groups
        }
        if all(len(steps) < 2 for steps, _ in bands.values()):
            return None
        scale = self._get_scale(metric)
        axes = make_axes()
        handles = []
        for index, (group, (steps, estimates)) in enumerate(bands.items()):
            means, lows, highs = scale.to_arrays(estimates)
            colour = self._get_colour(group.arm) if has_arms and len(comparison.arms) <= NUM_COLOURS else f"C{index}"
            (line,) = axes.plot(steps, means, color=colour, marker="." if len(steps) < 20 else None)
            axes.fill_between(steps, lows, highs, color=colour, alpha=0.12, linewidth=0)
            handles.append((self._get_name(group.arm) if has_arms else self._describe_values(group), line))
        axes.set(xlabel="step", ylabel=self._label(metric), ylim=scale.limit(axes.get_ylim()))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        add_legend(axes, handles)
        caption = f"{metric} of the best seed groups during training, with 95% bands over seeds."
        return self._finish(axes, f"curves_{metric}", caption)

    def draw_against_key(self, key: str) -> Plot | None:
        comparison = self.comparison
        metric = comparison.select.metric
        ranked = comparison.rank([group for group in comparison.groups if group.role not in (FINAL, UNTUNED)])
        groups = [group for group in ranked if group.values[key] != NOT_APPLICABLE]
        if not groups:
            return None
        axes = make_axes()
        positions = dict(zip(groups, set_up_x_axis(axes, [group.values[key] for group in groups]), strict=True))
        for arm, arm_groups in comparison.arms.items():
            # The best group at each position comes last, and so replaces the others.
            best = {positions[group]: group for group in reversed(comparison.rank(arm_groups)) if group in positions}
            if len(best) > 1:
                means, _, _ = self._get_scale(metric).to_arrays([best[x].estimate(metric) for x in sorted(best)])
                axes.plot(sorted(best), means, color=self._get_colour(arm), linewidth=1)
        self._scatter(axes, positions, metric, has_rings=True)
        axes.set(xlabel=shorten_label(self._get_name(key)))
        subject = "every tuning run" if groups[0].role == TUNING else "every seed group"
        return self._finish(axes, f"settings_{key}", f"{metric} of {subject}. A ring marks the best of each arm.")

    def draw_against_cost(self, cost: str) -> Plot | None:
        """Draws a test metric of the selected groups if the arms were tuned, and else the selection metric of all."""
        comparison = self.comparison
        metric = comparison.compared_metrics[0] if comparison.tuned_key else comparison.select.metric
        candidates = comparison.selected if comparison.tuned_key else comparison.rank(comparison.groups)
        groups = [group for group in candidates if group.role != UNTUNED and metric in group.metrics]
        costs = [estimate.mean for group in groups if (estimate := group.estimate(cost))]
        if len(costs) < len(groups) or len(set(costs)) < 2:
            return None
        axes = make_axes()
        positions = dict(zip(groups, set_up_x_axis(axes, costs), strict=True))
        self._scatter(axes, positions, metric, has_rings=not comparison.tuned_key)
        axes.set(xlabel=self.options.names.get(cost, COSTS[cost]))
        return self._finish(axes, f"cost_{COSTS[cost]}", f"{metric} against {COSTS[cost]}.")

    def _scatter(self, axes: Axes, positions: Mapping[SeedGroup, float], metric: str, *, has_rings: bool) -> None:
        """Draws each group's mean and interval. Arms of one colour take one call, since there may be hundreds."""
        groups_by_colour: dict[str, list[SeedGroup]] = {}
        for group in filter(positions.__contains__, self.comparison.groups):
            groups_by_colour.setdefault(self._get_colour(group.arm), []).append(group)
        scale = self._get_scale(metric)
        handles: dict[str, Artist] = {}
        alpha = 0.8 if len(positions) < 60 else 0.35
        for colour, groups in groups_by_colour.items():
            x = np.array([positions[group] for group in groups])
            y, lows, highs = scale.to_arrays([group.estimate_shown(metric) for group in groups])
            axes.vlines(x, lows, highs, color=colour, alpha=alpha / 2, linewidth=1)
            points = axes.scatter(x, y, s=14, color=colour, alpha=alpha, clip_on=False)
            handles |= {self._get_name(group.arm): points for group in groups}
            ringed = [has_rings and self.comparison.winners.get(group.arm) is group for group in groups]
            if any(ringed):
                axes.scatter(x[ringed], y[ringed], s=80, facecolors="none", edgecolors=colour, zorder=3, clip_on=False)
        axes.set(ylabel=self._label(metric), ylim=scale.limit(axes.get_ylim()))
        add_legend(axes, list(handles.items()))

    def _get_scale(self, metric: str) -> _Scale:
        if self.comparison.is_share(metric):
            return _Scale(100, 0, 100)
        values = [value for group in self.comparison.groups for value in group.metrics.get(metric, {}).values()]
        floor = {"perplexity": 1, "loss": 0}.get(metric.rpartition("/")[2], -math.inf)
        # The loss of a policy gradient, or of a reward, can be negative.
        can_be_negative = any("train/reward" in group.metrics for group in self.comparison.groups)
        return _Scale(1, -math.inf if can_be_negative or min(values, default=0) < floor else floor, math.inf)

    def _label(self, metric: str) -> str:
        return self.options.names.get(metric) or (f"{metric} (%)" if self.comparison.is_share(metric) else metric)

    def _get_name(self, name: str) -> str:
        return self.options.names.get(name, name)

    def _get_colour(self, arm: str) -> str:
        if self.comparison.arms[arm][0].role == UNTUNED:
            return "grey"
        trained = [name for name, groups in self.comparison.arms.items() if groups[0].role != UNTUNED]
        return f"C{trained.index(arm) % NUM_COLOURS}"

    def _describe_values(self, group: SeedGroup) -> str:
        keys = self.comparison.varied_keys
        return " ".join(f"{key.rpartition('.')[2]}={format_value(group.values[key])}" for key in keys)

    def _finish(self, axes: Axes, name: str, caption: str) -> Plot:
        return Plot.from_axes(axes, "_".join(filter(None, ["report", self.comparison.step, name])), caption)


def _compute_band(runs: Sequence[History], metric: str) -> tuple[np.ndarray, list[MeanCI | None]]:
    """Returns the steps that all runs logged, and the estimate at each. Those of a long run are averaged in bins."""
    series = [{line["step"]: line[metric] for line in lines if metric in line} for lines in runs]
    steps = sorted(set.intersection(*map(set, series)))
    bins = np.array_split(steps, min(len(steps), MAX_POINTS)) if steps else []
    estimates = [MeanCI.from_values([float(np.mean([run[step] for step in each])) for run in series]) for each in bins]
    return np.array([each.mean() for each in bins]), estimates
