"""What every engine does, written for plain PyTorch. Each changes only what it must."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.config.engines import EngineSettings
from harness.contracts import Outputs, Stateful
from harness.engines.precision import Precision
from harness.engines.ranks import Ranks
from harness.models.batches import Batch
from harness.models.policy import Policy

MakeOptimizer = Callable[[list[tuple[str, nn.Parameter]]], Optimizer]


class Engine(Stateful):
    """Runs one model. Its methods are collective: every rank makes the same calls, in the same order.

    Tensors go in and out whole, under the policy's own parameter names, whatever the engine does with them.
    """

    policy: Policy
    optimizer: Optimizer
    shards_weights = False

    def __init__(self, settings: EngineSettings, ranks: Ranks, precision: Precision) -> None:
        self.settings, self.ranks, self.precision = settings, ranks, precision
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=precision.compute == torch.float16)

    def prepare(self, policy: Policy, make_optimizer: MakeOptimizer | None, max_grad_norm: float | None) -> None:
        """Take the model from the host. Without an optimizer, it is only ever run forward."""
        self.policy, self.max_grad_norm = policy, max_grad_norm
        self._unplaced = {parameter: name for name, parameter in policy.named_parameters()}
        self._start(make_optimizer)

    def _start(self, make_optimizer: MakeOptimizer | None) -> None:
        self.module = self._distribute(self.policy)
        if make_optimizer:
            self.optimizer = make_optimizer(self.policy.trainable_parameters())

    def _distribute(self, policy: Policy) -> nn.Module:
        """Place the model, and return what to call."""
        raise NotImplementedError

    def _place(self, part: nn.Module, device: torch.device) -> None:
        """Cast and move whatever of `part` is still as it was loaded. Copied, so that nothing rests on the files."""
        for parameter in part.parameters():
            name = self._unplaced.pop(parameter, None)
            if name is not None and parameter.is_floating_point():  # quantized weights are where they belong
                parameter.data = parameter.data.to(device, self._dtype_of(name, parameter), copy=True)
        for module in part.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def _dtype_of(self, name: str, parameter: nn.Parameter) -> torch.dtype:
        delicate = set(self.policy.lm._keep_in_fp32_modules_strict or ())
        if self.precision.compute == torch.float16:
            delicate |= set(self.policy.lm._keep_in_fp32_modules or ())
        keeps_master = parameter.requires_grad or delicate & set(name.split("."))
        return self.precision.master if keeps_master else self.precision.compute

    def forward(self, batch: Batch) -> Outputs:
        with self.precision.autocast(self.ranks.device):
            outputs: Outputs = self.module(batch)
        return outputs

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds the forward and backward of each micro-batch of a step."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Gradients add up, over micro-batches and over ranks."""
        self._scaler.scale(loss.float() * self.ranks.size).backward()  # the libraries average over ranks

    def step(self) -> float | None:
        """Clip and update. Returns the norm before clipping, or None if an fp16 overflow skipped the update."""
        self._scaler.unscale_(self.optimizer)
        norm = self._clip([parameter for parameter in self.policy.parameters() if parameter.grad is not None])
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return None if self._scaler.is_enabled() and not math.isfinite(norm) else norm

    def _clip(self, parameters: list[nn.Parameter]) -> float:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self._whole(nn.utils.get_total_norm(gradients))
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        return float(norm)

    def gather_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that no rank holds them all."""
        return ((name, self._whole(self.policy.get_parameter(name).detach())) for name in names)

    @torch.no_grad()
    def scatter_weights(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self.policy.trainable_parameters():
            parameter.copy_(self._laid_out_like(parameter, state[name]))

    def gather_optimizer(self) -> Iterator[tuple[str, Any]]:
        """Keys are `parameter/slot`."""
        for name, parameter in self.policy.trainable_parameters():
            for slot, value in self.optimizer.state.get(parameter, {}).items():
                yield f"{name}/{slot}", self._whole(value) if isinstance(value, Tensor) else value

    def scatter_optimizer(self, state: Mapping[str, Any]) -> None:
        """Not `load_state_dict`, which would cast every slot to its parameter's dtype."""
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            parameter = self.policy.get_parameter(name)
            if isinstance(value, Tensor):  # torch counts steps on the host
                value = value.clone() if slot == "step" else self._laid_out_like(parameter, value)
            self.optimizer.state[parameter][slot] = value

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _laid_out_like(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return whole.to(parameter.device, copy=True)

    def state(self) -> Iterable[tuple[str, Any]]:
        return self._scaler.state_dict().items()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._scaler.load_state_dict(dict(state))
