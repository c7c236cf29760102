"""Gives a parameter one owner rank, for updates that need the full tensor or that ranks could compute differently.

An SVD is such an update. Only the owner holds the parameter's optimizer state, and it sends the others the new weight.
"""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor, distributed
from torch.optim import Optimizer

from harness.distributed.context import DistContext
from harness.optim.composite import CompositeOptimizer, FullUpdate
from harness.optim.imported.optimizer import ImportedOptimizer


class TensorLayout(Protocol):
    """The part of an engine that converts between full tensors and a rank's shards."""

    @property
    def shards_weights(self) -> bool: ...

    def unshard(self, tensor: Tensor) -> Tensor: ...

    def shard_like(self, parameter: Tensor, full: Tensor) -> Tensor: ...


class ParamOwners:
    """Assigns an owner to each of an optimizer's parameters that needs one, and routes their updates to it."""

    def __init__(
        self, optimizer: Optimizer, ranks: DistContext, layout: TensorLayout, previous: Mapping[Tensor, int]
    ) -> None:
        """`previous` gives the owners that hold a parameter's state from an earlier phase, and so keep it."""
        self._ranks = ranks
        self._layout = layout
        self.owner_ranks: dict[Tensor, int] = {}
        is_alone = ranks.world_size == 1 and not layout.shards_weights
        if is_alone or not isinstance(optimizer, CompositeOptimizer | ImportedOptimizer):
            return
        owned: list[Tensor] = []
        for group in optimizer.param_groups:
            if optimizer.needs_owner(group, layout.shards_weights):
                owned += group["params"]
        # They are assigned in order of size, so that the ranks have about equal work in each round.
        for index, parameter in enumerate(sorted(owned, key=lambda parameter: -parameter.numel())):
            self.owner_ranks[parameter] = previous.get(parameter, index % ranks.world_size)
        optimizer.delegate(set(owned), self._iterate_own_updates)

    def _iterate_own_updates(self) -> Iterator[FullUpdate]:
        """Yields this rank's updates, one in each round. After a round, every owner broadcasts its new weight."""
        per_rank = [
            [parameter for parameter, owner in self.owner_ranks.items() if owner == rank]
            for rank in range(self._ranks.world_size)
        ]
        for parameters in zip_longest(*per_rank):
            gradients = {each: each.grad for each in parameters if each is not None and each.grad is not None}
            own = None
            for parameter, gradient in gradients.items():
                full_weight = self._layout.unshard(parameter.detach())
                full_gradient = self._layout.unshard(gradient)
                if self.owner_ranks[parameter] == self._ranks.rank:
                    own = FullUpdate(parameter, full_weight.to(parameter.device), full_gradient.to(parameter.device))
            if own:
                yield own
            for parameter in gradients:
                self._broadcast_weight(parameter, own.weight if own and own.parameter is parameter else None)

    def _broadcast_weight(self, parameter: Tensor, updated: Tensor | None) -> None:
        """Sets the parameter to its owner's updated weight. `updated` is None on every other rank."""
        device = self._ranks.device
        if updated is None:
            updated = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        full = updated.to(device)
        distributed.broadcast(full, self.owner_ranks[parameter])
        parameter.copy_(self._layout.shard_like(parameter, full))
