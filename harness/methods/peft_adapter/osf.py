"""Orthogonal subspace fine-tuning (OSF), which keeps each gradient away from the weight's top singular vectors."""

from typing import cast

from torch import Tensor

from harness.core.method import UpdateTensors
from harness.methods.peft_adapter.adapter import PeftAdapter
from harness.models.policy import Policy


class Osf(PeftAdapter):
    """The method for `method.type=osf`.

    PEFT projects the gradients in hooks on the parameters, which FSDP replaces. The projections are linear, so they
    are applied here once, to each whole gradient.
    """

    def adapt(self, policy: Policy) -> None:
        super().adapt(policy)
        self._projections = {}
        for name, parameter in policy.trainable_parameters():
            if hooks := parameter._backward_hooks:
                (self._projections[name],) = hooks.values()
                hooks.clear()

    def before_update(self, step: int, tensors: UpdateTensors) -> None:
        for name, project in self._projections.items():
            tensors.write_gradient(name, cast(Tensor, project(tensors.read_gradient(name))))
