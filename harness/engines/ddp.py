"""Every rank holds the whole model. With one rank, that is all there is to it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness.engines.base import Engine
from harness.models.policy import Policy


class Ddp(Engine):
    def _distribute(self, policy: Policy) -> nn.Module:
        self._place(policy, self.ranks.device)
        if self.ranks.size == 1 or not policy.trainable_parameters():
            return policy
        return DistributedDataParallel(
            policy,
            init_sync=False,  # all ranks read the same files and drew from the same seed
            broadcast_buffers=False,
            find_unused_parameters=True,  # such as an expert that no token chose
        )

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        if is_last or not isinstance(self.module, DistributedDataParallel):
            return nullcontext()
        return self.module.no_sync()
