"""The one place that computes learning rates: the schedule, times each group's own rule."""

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from harness.config.optim import OptimizerSettings, ScheduleSettings
from harness.contracts import Method, ParameterPlan
from harness.optim.schedules import Curve, Span


class Rates:
    def __init__(self, optimizer: OptimizerSettings, schedule: ScheduleSettings, method: Method, steps: int) -> None:
        self._settings, self._method = optimizer, method
        self._span = Span(optimizer.lr or 0.0, schedule.warmup_steps(steps), steps)
        self._curve: Curve = schedule.build(self._span)
        self._plans: list[ParameterPlan] = []

    def scheduled(self, step: int) -> float:
        """Steps count from 1. As in transformers, a warm-up starts at 0."""
        done, warmup = step - 1, self._span.warmup_steps
        return self._span.peak * done / warmup if done < warmup else self._curve(done - warmup)

    def make_optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> Optimizer:
        by_plan: dict[ParameterPlan, list[nn.Parameter]] = {}
        for name, parameter in parameters:
            by_plan.setdefault(self._method.plan(name, parameter), []).append(parameter)
        self._plans = list(by_plan)
        groups = [
            {"params": members, "lr": 0.0, "weight_decay": self._settings.weight_decay if plan.decays else 0.0}
            for plan, members in by_plan.items()
        ]
        optimizer: Optimizer = self._settings.build(groups)
        return optimizer

    def apply(self, optimizer: Optimizer, step: int) -> None:
        for group, plan in zip(optimizer.param_groups, self._plans, strict=True):
            group["lr"] = self.scheduled(step) * plan.rate_rule(step)
