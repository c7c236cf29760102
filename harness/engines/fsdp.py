"""The FSDP2 engine. Weights, gradients and optimizer state are sharded, and each layer is gathered when it runs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from harness.core.types import Outputs, Wants
from harness.engines.base import Engine, UpdateHook
from harness.engines.fp32_copies import Fp32Copies, count_fp32_copy_bytes
from harness.engines.memory import EngineMemory
from harness.engines.precision import FP32_BYTES, Precision
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.packing.collate import Batch
from harness.models.packing.decoding import DecodingBatch
from harness.models.policy import Policy

CAN_SHARD_INTEGERS = torch.__version__ >= "2.12"
MAX_DEFERRED_GRADIENTS = 2**28  # elements, which take 1 GiB in fp32
SAMPLING_MEMORY_FRACTION = 0.8
"""The part of a device that may be in use while the weights stay gathered. The rest is for buffers and fragments."""


class FsdpMemory(EngineMemory):
    """The memory of `FsdpEngine`."""

    def count_fp32_copies(self) -> int:
        return count_fp32_copy_bytes(self.policy, self.precision.compute)

    def count_buffers(self, weight_bytes: Mapping[Tensor, int], gradient_bytes: int) -> int:
        deferred = _count_trainable(self.policy) if _defers_reduction(self.policy) else 0
        return deferred * FP32_BYTES + self._count_gathered_layers(weight_bytes)


class FsdpEngine(Engine):
    """Runs the policy under `fully_shard`, sharded within each group of `shard_size` ranks."""

    memory_class = FsdpMemory

    def _distribute(self, policy: Policy) -> nn.Module:
        device = self.ranks.device
        self.ranks.ensure_process_group()
        self._fp32_copies = Fp32Copies(policy, self.precision.compute, device)
        mesh = self._build_mesh()
        mp_policy = MixedPrecisionPolicy(self.precision.compute, torch.float32, cast_forward_inputs=False)
        offload_policy = CPUOffloadPolicy(device.type == "cuda") if self.settings.offloads else OffloadPolicy()
        shared = _find_shared_by_blocks(policy)
        if shared:  # the root does not look inside the layers, so it gets the modules that hold these as its own
            holders = [module for module in policy.modules() if not shared.isdisjoint(module.parameters(recurse=False))]
            policy.add_module("shared_by_layers", nn.ModuleList(holders))
        for block in (*policy.blocks(), policy):  # one at a time, so that only one is ever unsharded
            self._place(block)
            fully_shard(
                block,
                mesh=mesh,
                # The root too, or its parameters would not be the shards after a forward pass without gradients.
                reshard_after_forward=True,
                mp_policy=mp_policy,
                offload_policy=offload_policy,
                ignored_params=_find_unshardable(block) | (set() if block is policy else shared),
            )
        return policy

    def _build_mesh(self) -> DeviceMesh:
        """Consecutive ranks are on one node, and share a copy of the model. The groups only add up their gradients."""
        replicas = self.ranks.world_size // self.shard_size
        if replicas == 1:
            return init_device_mesh(self.ranks.device.type, (self.shard_size,))
        shape = (replicas, self.shard_size)
        return init_device_mesh(self.ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))

    @staticmethod
    def _choose_dtype(precision: Precision, policy: Policy, name: str, parameter: Tensor) -> torch.dtype:
        """FSDP needs one dtype for all trainable parameters of a layer, so in pure_bf16 none of them stays in fp32."""
        if parameter.requires_grad:
            return precision.master
        return precision.get_parameter_dtype(policy.lm, name, parameter)

    def _recast(self) -> None:
        """FSDP records each parameter's dtype at the first forward pass, and has no public way to update that."""
        for name, parameter in self.policy.named_parameters():
            dtype = self._choose_dtype(self.precision, self.policy, name, parameter)
            if dtype != parameter.dtype:
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad))
        for block in (*self.policy.blocks(), self.policy):
            if group := fully_shard.state(block)._fsdp_param_group:  # type: ignore[attr-defined]
                for parameter in group.fsdp_params:
                    parameter.reset_sharded_param()
                group._init_mp_dtypes()

    @contextmanager
    def generating(self, needed_bytes: int) -> Iterator[None]:
        """Gathers the weights once if every rank has room for them, and otherwise again for every token."""
        module = cast(FSDPModule, self.module)
        module.set_reshard_after_forward(not self._has_room_for_all_weights(needed_bytes))
        try:
            yield
        finally:
            module.set_reshard_after_forward(True)
            for block in (*self.policy.blocks(), self.policy):
                cast(FSDPModule, block).reshard()

    def _has_room_for_all_weights(self, needed_bytes: int) -> bool:
        device = self.ranks.device
        memory = self.ranks.describe_devices().memory
        in_use = torch.cuda.memory_allocated(device) if device.type == "cuda" else memory // 2
        itemsize = self.precision.compute.itemsize
        weights = sum(each.numel() * min(each.element_size(), itemsize) for each in self.policy.parameters())
        return all(self.ranks.gather(in_use + weights + needed_bytes <= SAMPLING_MEMORY_FRACTION * memory))

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        module = cast(FSDPModule, self.module)
        module.set_requires_gradient_sync(is_last or not _defers_reduction(self.policy))
        if self.shard_size < self.ranks.world_size and not self.settings.offloads:
            module.set_requires_all_reduce(is_last)  # between the nodes, once for a step
        return nullcontext()

    def forward(self, batch: Batch | DecodingBatch, wants: Wants = Wants()) -> Outputs:
        with self._fp32_copies.in_use():
            return super().forward(batch, wants)

    def backward(self, loss: Tensor) -> None:
        with self._fp32_copies.in_use():
            super().backward(loss)

    def step(self, before_update: UpdateHook = None, after_update: UpdateHook = None) -> float | None:
        norm = super().step(before_update, after_update)
        self._on_weights_changed()
        return norm

    @torch.no_grad()
    def _on_weights_changed(self) -> None:
        for name, weight in self.gather_weights(self._fp32_copies.trainable_names()):
            self._fp32_copies.update([(name, weight)])
            # In pure_bf16, the shard must be the copy's rounded value, as it is after a resume.
            parameter = self.policy.get_parameter(name)
            if parameter.dtype != weight.dtype:
                parameter.copy_(self.shard_like(parameter, weight))

    def gather_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in super().gather_weights(names):
            yield name, self._fp32_copies.get_unrounded(name, weight)

    def scatter_weights(self, state: Mapping[str, Tensor]) -> None:
        super().scatter_weights(state)
        self._fp32_copies.restore(state)

    def unshard(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        return cast(DTensor, tensor.to(self.ranks.device)).full_tensor()

    def shard_like(self, parameter: Tensor, full: Tensor) -> Tensor:
        sharded = cast(DTensor, parameter)
        shard = distribute_tensor(full, sharded.device_mesh, sharded.placements, src_data_rank=None)
        return shard.to(parameter.device, copy=True)


def _defers_reduction(policy: Policy) -> bool:
    """Returns whether gradients stay unsharded on each rank until a step's last micro-batch.

    That saves communication, and only an adapter's gradients are small enough for it.
    """
    return has_adapter(policy) and _count_trainable(policy) <= MAX_DEFERRED_GRADIENTS


def _count_trainable(policy: Policy) -> int:
    return sum(parameter.numel() for _, parameter in policy.trainable_parameters())


def _find_shared_by_blocks(policy: Policy) -> set[nn.Parameter]:
    """Returns the parameters that several layers use, as some adapters have. The root module shards those."""
    uses = Counter(parameter for block in policy.blocks() for parameter in block.parameters())
    return {parameter for parameter, count in uses.items() if count > 1}


def _find_unshardable(block: nn.Module) -> set[nn.Parameter]:
    """Before torch 2.12, FSDP cannot shard quantized weights, so every rank holds them in full."""
    if CAN_SHARD_INTEGERS:
        return set()
    return {parameter for parameter in block.parameters() if not parameter.is_floating_point()}
