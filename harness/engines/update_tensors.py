"""Gives a method the weights and the gradients of an update, however the engine shards them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engines.base import Engine


@dataclass(frozen=True)
class EngineTensors:
    """The engine's side of `harness.core.method.UpdateTensors`."""

    engine: Engine

    def read_weight(self, name: str) -> Tensor:
        return self.engine.unshard(self.engine.policy.get_parameter(name).detach())

    def read_gradient(self, name: str) -> Tensor:
        parameter = self.engine.policy.get_parameter(name)
        return self.engine.unshard(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)

    @torch.no_grad()
    def write_weight(self, name: str, value: Tensor) -> None:
        parameter = self.engine.policy.get_parameter(name)
        parameter.copy_(self.engine.shard_like(parameter, value))

    def write_gradient(self, name: str, value: Tensor) -> None:
        parameter = self.engine.policy.get_parameter(name)
        parameter.grad = self.engine.shard_like(parameter, value.to(parameter.dtype))
