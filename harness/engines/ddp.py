"""The engines in which every rank holds the whole model: DDP, and a single process."""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from harness.core.errors import UserError
from harness.distributed.context import DistContext
from harness.engines.base import Engine
from harness.engines.memory import EngineMemory
from harness.engines.precision import Precision
from harness.engines.settings import EngineSettings
from harness.models.policy import Policy
from harness.optim.composite import CompositeOptimizer

log = logging.getLogger(__name__)


class DdpMemory(EngineMemory):
    """The memory of `DdpEngine`."""

    @property
    def autocasts_weights(self) -> bool:
        return self.precision.compute != self.precision.master

    def count_buffers(self, weight_bytes: Mapping[Tensor, int], gradient_bytes: int) -> int:
        """DDP's buckets hold a second copy of the gradients."""
        return gradient_bytes if self.world_size > 1 else 0


class DdpEngine(Engine):
    """Runs the policy under `DistributedDataParallel`, or as a plain module if there is one process."""

    memory_class = DdpMemory
    can_record_passes = True

    def _distribute(self, policy: Policy) -> nn.Module:
        self._place(policy)
        if self.ranks.world_size == 1 or not policy.trainable_parameters():
            return policy
        return DistributedDataParallel(
            policy,
            init_sync=False,  # all ranks read the same files, and got any new weights from rank 0
            broadcast_buffers=False,
            find_unused_parameters=True,  # such as an expert that no token chose
        )

    @property
    def can_repeat_passes(self) -> bool:
        return self.ranks.world_size == 1

    def _recast(self) -> None:
        """DDP reduces only the parameters that were trainable when it was built, so this builds it again."""
        if self.module is not self.policy:
            self.module = self.policy
            gc.collect()  # removes the old wrapper's hooks
        for name, parameter in self.policy.named_parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self._choose_dtype(self.precision, self.policy, name, parameter))
        self.module = self._distribute(self.policy)

    def generating(self, needed_bytes: int) -> AbstractContextManager[object]:
        """Within one autocast context, each trainable weight is cast once, and not again for every token."""
        return self.precision.autocast(self.ranks.device)

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        if is_last or not isinstance(self.module, DistributedDataParallel):
            return nullcontext()
        return self.module.no_sync()


class OptimizerInBackwardEngine(DdpEngine):
    """A single process that updates parameters during a step's last backward pass, and frees each gradient at once."""

    def __init__(self, settings: EngineSettings, ranks: DistContext, precision: Precision) -> None:
        super().__init__(settings, ranks, precision)
        self._hooks: list[RemovableHandle] = []
        self._freed_gradient_norms: list[Tensor] = []
        self._is_last_micro_batch = False
        self._has_warned = False

    @property
    def can_repeat_passes(self) -> bool:
        return False

    def _create_optimizer(self) -> None:
        super()._create_optimizer()
        for hook in self._hooks:
            hook.remove()
        eager = [tensor for group in self.optimizer.param_groups if group["plan"].eager for tensor in group["params"]]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._update) for parameter in eager]
        self._freed_gradient_norms = []

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        if not is_last and not self._has_warned:
            log.warning(
                "A step takes several micro-batches, so all of its gradients are held at once. To save their memory, "
                "raise train.micro_batch_tokens or lower train.batch_size."
            )
            self._has_warned = True
        self._is_last_micro_batch = is_last
        return nullcontext()

    def _update(self, parameter: Tensor) -> None:
        if self._is_last_micro_batch:
            assert isinstance(self.optimizer, CompositeOptimizer) and parameter.grad is not None
            self._freed_gradient_norms.append(torch.linalg.vector_norm(parameter.grad))
            self.optimizer.update(parameter, parameter, parameter.grad)
            parameter.grad = None

    def _clip_gradients(self, parameters: list[nn.Parameter]) -> float:
        """Only returns the norm. Most parameters have been updated already, so nothing can be clipped."""
        remaining = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm([*self._freed_gradient_norms, *remaining])
        self._freed_gradient_norms = []
        return float(norm)

    def gather_gradients(self) -> Iterator[tuple[str, Tensor]]:
        raise UserError(
            "A callback reads the gradients, but this method frees them during the backward pass. "
            "Remove the callback, or set method.layerwise=false."
        )
