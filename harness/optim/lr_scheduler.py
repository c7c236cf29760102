"""The one place that groups parameters and computes learning rates: the schedule times each group's own rules."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import nn
from torch.optim import Optimizer

from harness.core.errors import UserError
from harness.core.method import Method, ParameterPlan
from harness.core.settings.field_types import ParameterRole
from harness.optim.composite import CompositeOptimizer
from harness.optim.lr_scales import LinearRamp, LrRules
from harness.optim.optimizers import ParamGroup
from harness.optim.schedules import WarmupSchedule
from harness.optim.settings import OptimizerSettings, ScheduleSettings

TrainableParameters = list[tuple[str, nn.Parameter, ParameterRole]]


class LrScheduler:
    """Builds the optimizer's parameter groups, and sets their learning rate and weight decay at each step.

    It has no state to save, because every value follows from the step.
    """

    def __init__(
        self,
        optimizer: OptimizerSettings,
        schedule: ScheduleSettings,
        method: Method,
        steps: int,
        get_component: Callable[[str], str | None],
        scales: Mapping[str, LrRules] | None = None,
    ) -> None:
        """`get_component` gives the VLM component of a parameter's name, and `scales` its further multipliers."""
        self._settings = optimizer
        self._method = method
        self._get_component = get_component
        self._scales = scales or {}
        self.scheduled = WarmupSchedule(schedule, optimizer.lr or 0.0, steps)
        final_decay = optimizer.weight_decay if optimizer.final_weight_decay is None else optimizer.final_weight_decay
        self._weight_decay = LinearRamp(optimizer.weight_decay, final_decay, 1, max(steps, 2))
        self._group_plans: list[ParameterPlan] = []

    def build_optimizer(self, parameters: TrainableParameters) -> Optimizer:
        """Returns an optimizer with one group for each distinct plan and algorithm."""
        grouped: dict[tuple[ParameterPlan, OptimizerSettings], list[nn.Parameter]] = {}
        for name, parameter, role in parameters:
            key = (self._plan_parameter(name, parameter), self._settings.for_role(role))
            grouped.setdefault(key, []).append(parameter)
        self._group_plans = [plan for plan, _ in grouped]
        is_composite = self._settings.is_composite or any(plan.subspace or plan.eager for plan in self._group_plans)
        groups: list[ParamGroup] = []
        for (plan, settings), params in grouped.items():
            group = {"params": params, "lr": 0.0, "weight_decay": self._settings.weight_decay if plan.decays else 0.0}
            group |= settings.get_group_entries()
            groups.append(group | {"plan": plan, "optimizer": settings} if is_composite else group)
        return CompositeOptimizer(groups) if is_composite else self._settings.build(groups)

    def _plan_parameter(self, name: str, parameter: nn.Parameter) -> ParameterPlan:
        """Returns the method's plan for a parameter, with the learning rates that the settings give it."""
        plan = self._method.plan(name, parameter)
        if rules := self._scales.get(name):
            plan = replace(plan, lr_multiplier=_RuleProduct((plan.lr_multiplier, *rules)))
        peak_lr = self._find_peak_lr(name)
        return plan if peak_lr is None else replace(plan, peak_rate=peak_lr)

    def _find_peak_lr(self, name: str) -> float | None:
        """Returns the learning rate of the last pattern that matches, or else that of the parameter's VLM component."""
        for rule in reversed(self._settings.lr_by_pattern):
            if _matches(rule.pattern, name):
                return rule.lr
        by_component = {"tower": self._settings.tower_lr, "connector": self._settings.connector_lr}
        return by_component.get(self._get_component(name) or "")

    def apply(self, optimizer: Optimizer, step: int) -> None:
        """Sets each group's learning rate and weight decay for this step."""
        for group, plan in zip(optimizer.param_groups, self._group_plans, strict=True):
            ratio = 1.0 if plan.peak_rate is None else plan.peak_rate / (self._settings.lr or 1.0)
            group["lr"] = self.scheduled(step) * ratio * plan.lr_multiplier(step)
            group["weight_decay"] = self._weight_decay(step) if plan.decays else 0.0


@dataclass(frozen=True)
class _RuleProduct:
    """The product of several rules. Unlike closures, two of these can be equal, so their parameters share a group."""

    rules: LrRules

    def __call__(self, step: int) -> float:
        return math.prod(rule(step) for rule in self.rules)


def check_lr_patterns(settings: OptimizerSettings, trained: list[str]) -> None:
    """Raises `UserError` if a pattern of `optimizer.lr_by_pattern` matches none of the trainable parameters' names."""
    for rule in settings.lr_by_pattern:
        if not any(_matches(rule.pattern, name) for name in trained):
            examples = " and ".join(dict.fromkeys(map(_strip_wrappers, (trained[0], trained[-1]))))
            raise UserError(
                f"optimizer.lr_by_pattern: '{rule.pattern}' matches nothing that trains, such as {examples}."
            )


def _matches(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, _strip_wrappers(name)))


def _strip_wrappers(name: str) -> str:
    """Returns a parameter's name as the model's files have it, without the parts that the policy and PEFT add."""
    return re.sub(r"^(lm|embedder)\.|(?<=\.)(base_layer|modules_to_save|default)\.", "", name)
