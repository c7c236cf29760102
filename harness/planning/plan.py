"""A run's size, on devices that need not be here."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from harness.config.compatibility import check_compatibility
from harness.config.settings import Settings
from harness.contracts import Example, Method
from harness.engines.choosing import auto_engine
from harness.engines.precision import PRECISIONS, choose_precision
from harness.models import fast_path
from harness.models.batches import Layout, Packed, Padded
from harness.models.patches import attach_saved_adapter
from harness.models.policy import Policy
from harness.planning.activations import Pass
from harness.planning.footprint import Disk, Footprint, Memory
from harness.training.executor import deal, token_budget
from harness.training.inputs import Inputs

STEPS_SAMPLED = 100
USABLE_SHARE = 0.95  # the driver and the allocator take some


@dataclass(frozen=True)
class Devices:
    count: int
    memory: int
    """Of each, in bytes."""
    are_gpus: bool


@dataclass(frozen=True)
class Plan:
    settings: Settings
    devices: Devices
    trainable: int
    total: int
    largest_pass: Pass
    memory: Memory
    disk: Disk

    @property
    def fits(self) -> bool:
        return self.memory.peak <= USABLE_SHARE * self.devices.memory


class Planner:
    """For the settings of `inputs`, and for others that have the same model and data."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._adapted: dict[str, tuple[Policy, Method]] = {}
        self._batches = [inputs.batches.at(step) for step in range(1, min(inputs.total_steps, STEPS_SAMPLED) + 1)]
        if inputs.total_steps > STEPS_SAMPLED:  # the longest row will come some time
            self._batches.append([self._longest_example(), *self._batches[0][1:]])

    def plan(self, settings: Settings, devices: Devices) -> Plan:
        settings = settings.changed("train", precision=_precision_name(settings, devices))
        check_compatibility(settings.changed("engine", processes=devices.count))
        policy, method = self._adapt(settings)
        precision = PRECISIONS[settings.train.precision]
        engine, _ = auto_engine(settings, policy, precision, devices.count, devices.memory)
        settings = replace(settings, engine=engine)
        footprint = Footprint(settings, policy, method, devices.count, devices.are_gpus)
        passes = list(self._passes(settings, policy, devices))
        largest = max((one for _, one in passes), key=lambda one: one.tokens)
        memory = footprint.memory(largest, max(count for count, _ in passes))
        trainable = sum(policy.get_parameter(name).numel() for name in policy.tuned_names())
        total = sum(parameter.numel() for parameter in policy.parameters())
        return Plan(settings, devices, trainable, total, largest, memory, footprint.disk())

    def _adapt(self, settings: Settings) -> tuple[Policy, Method]:
        if repr(settings.method) not in self._adapted:
            skeleton = self._inputs.skeleton
            policy = Policy(copy.deepcopy(skeleton.lm), skeleton.tokenizer, skeleton.source)
            policy.new_token_ids = skeleton.new_token_ids
            saved = skeleton.source.last_adapter_config if settings.method.continues_adapter else None
            if saved:
                attach_saved_adapter(policy, saved)
            policy.needs_own_base = len(skeleton.source.patches) > bool(saved) or bool(skeleton.source.growth.layers)
            method: Method = settings.method.build()
            method.adapt(policy)
            policy.enter(method.phase(1))
            self._adapted[repr(settings.method)] = policy, method
        return self._adapted[repr(settings.method)]

    def _passes(self, settings: Settings, policy: Policy, devices: Devices) -> Iterator[tuple[int, Pass]]:
        """Each pass of the sampled steps, with how many its step has."""
        is_packed = settings.model.fast_path and not fast_path.obstacle_in_config(
            policy, self._inputs.dataset.longest_row()
        )
        layout: Layout = Packed() if is_packed else Padded()
        budget = token_budget(settings.train, on_cpu=not devices.are_gpus)
        for batch in self._batches:
            for share in deal(batch, layout, devices.count, budget):
                for examples in filter(None, share):
                    targets = sum(example.target_count for example in examples)
                    yield len(share), Pass(layout.cost(examples), targets, is_packed)

    def _longest_example(self) -> Example:
        parts = [part for part in self._inputs.dataset.parts["train"] if len(part.rows)]
        part = max(parts, key=lambda part: part.table.lengths[part.rows].max())
        return part.table[part.rows[part.table.lengths[part.rows].argmax()]]


def _precision_name(settings: Settings, devices: Devices) -> str:
    name = settings.train.precision
    if devices.are_gpus and not torch.cuda.is_available():
        return "bf16" if name == "auto" else name
    return choose_precision(name, torch.device("cuda" if devices.are_gpus else "cpu")).name
