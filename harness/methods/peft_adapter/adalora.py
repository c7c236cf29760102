"""AdaLoRA, which keeps its factors near orthogonal, and prunes their singular values to a budget as it trains.

PEFT does both in its own wrapper, on unsharded parameters. Here its rank allocator runs on gathered copies.
"""

from collections.abc import Iterator, Mapping

import torch
from peft import AdaLoraConfig
from peft.tuners.adalora import RankAllocator
from torch import Tensor

from harness.core.errors import UserError
from harness.core.method import Course, UpdateTensors
from harness.core.types import State
from harness.methods.peft_adapter.adapter import PeftAdapter
from harness.methods.peft_adapter.config import make_adapter_config
from harness.methods.peft_adapter.settings import PeftSettings
from harness.models.policy import Policy

# The defaults for the first steps, without pruning, and the last, with fixed ranks, as fractions of the run.
WARMUP_FRACTION = 0.04
FINAL_FRACTION = 0.1
UNKNOWN_LENGTH = 10**9
"""The number of steps with which the options are checked, before the data has been read."""
AVERAGES = ("exp_avg_ipt", "exp_avg_unc")
"""The allocator's running averages of each entry's importance and of its uncertainty."""


class _GatheredModel:
    """Stands in for the model, of which the allocator reads only the parameters and their gradients."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.parameters.items())


class AdaLora(PeftAdapter):
    """The method for `method.type=adalora`. A pruned singular value is zero, and stays in the saved adapter."""

    def __init__(self, settings: PeftSettings) -> None:
        super().__init__(settings)
        self._total_steps = UNKNOWN_LENGTH
        self._kept: dict[str, list[bool]] = {}
        """For each layer's singular values, which were kept at the latest pruning."""
        self._penalty = 0.0

    def follow(self, course: Course, meta_model: Policy) -> None:
        super().follow(course, meta_model)
        self._total_steps = max(course.total_steps, 1)
        self.make_config(meta_model)  # `tinit` and `tfinal` must fit the run

    def check(self, meta_model: Policy) -> None:
        super().check(meta_model)
        config = self.make_config(meta_model)
        if config.target_r >= config.init_r:
            raise UserError("AdaLoRA prunes from method.options.init_r down to target_r. Make init_r the larger.")

    def make_config(self, policy: Policy) -> AdaLoraConfig:
        if "r" in self.settings.options:
            raise UserError("AdaLoRA ignores method.options.r. Set method.options.init_r and target_r.")
        defaults: dict[str, object] = {}
        if isinstance(initial_rank := self.settings.options.get("init_r"), int):
            defaults["target_r"] = max(1, initial_rank * 2 // 3)
        if self._total_steps != UNKNOWN_LENGTH:
            defaults["tinit"] = int(WARMUP_FRACTION * self._total_steps)
            defaults["tfinal"] = int(FINAL_FRACTION * self._total_steps)
        return make_adapter_config(self.settings, policy, defaults, required={"total_step": self._total_steps})

    def adapt(self, policy: Policy) -> None:
        super().adapt(policy)
        self._config = policy.adapter.active_peft_config
        self._names = [name for name, _ in policy.trainable_parameters() if ".lora_" in name]
        self._allocator = RankAllocator(policy, self._config, "default")

    def before_update(self, step: int, tensors: UpdateTensors) -> None:
        """Adds the gradient of the mean distance of AAᵀ and BᵀB from the identity."""
        names = [name for name in self._names if ".lora_E." not in name]
        distances = []
        for name in names:
            factor = tensors.read_weight(name).float().clone().requires_grad_()
            with torch.enable_grad():
                gram = factor @ factor.T if ".lora_A." in name else factor.T @ factor
                distance = torch.linalg.matrix_norm(gram - torch.eye(len(gram), device=gram.device))
            (gradient,) = torch.autograd.grad(distance, factor)
            weight = self._config.orth_reg_weight / len(names)
            tensors.write_gradient(name, tensors.read_gradient(name) + weight * gradient)
            distances.append(distance.detach())
        self._penalty = float(torch.stack(distances).mean())

    def after_update(self, step: int, tensors: UpdateTensors) -> None:
        """Updates the importance scores, and sets the least important singular values to zero."""
        model = _GatheredModel({name: tensors.read_weight(name).clone() for name in self._names})
        for name, weight in model.named_parameters():
            weight.grad = tensors.read_gradient(name)
        self._move_averages(model.parameters)
        last_pruning = self._config.total_step - self._config.tfinal
        if step > last_pruning and self._kept:
            self._allocator.mask_using_rank_pattern(model, self._kept)
        else:
            if step >= last_pruning and not self._allocator.exp_avg_ipt:  # no earlier step had an update
                self._allocator.update_ipt(model)
            _, kept = self._allocator.update_and_allocate(model, step, force_mask=step >= last_pruning)
            self._kept = kept or self._kept
        for name in self._names:
            if ".lora_E." in name:
                tensors.write_weight(name, model.parameters[name])

    def _move_averages(self, parameters: Mapping[str, Tensor]) -> None:
        """Moves averages that came from a checkpoint to the device."""
        for averages in (getattr(self._allocator, kind) for kind in AVERAGES):
            averages.update({name: value.to(parameters[name].device) for name, value in averages.items()})

    def after_step(self, step: int) -> Mapping[str, float]:
        kept = sum(map(sum, self._kept.values())) / len(self._kept) if self._kept else self._config.init_r
        return {"orthogonality_penalty": self._penalty, "mean_rank": kept}

    def state(self) -> Iterator[tuple[str, object]]:
        yield "kept", self._kept
        for kind in AVERAGES:
            for name, value in getattr(self._allocator, kind).items():
                yield f"{kind}/{name}", value

    def restore(self, state: State) -> None:
        self._kept = state["kept"]
        for key in state.keys() - {"kept"}:
            kind, _, name = key.partition("/")
            getattr(self._allocator, kind)[name] = state[key].clone()
            self._allocator.ipt[name] = None  # or the allocator would take the parameter for new, and reset it
