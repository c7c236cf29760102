"""An engine's account of the memory that it holds on each device, computed from a model without weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness.engines.fp32_copies import count_fp32_copy_bytes
from harness.engines.precision import Precision
from harness.engines.settings import EngineSettings
from harness.models.introspection import get_linear_layers
from harness.models.moe.experts import get_expert_stacks
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings


@dataclass(frozen=True)
class WeightBytes:
    """The size of a model's weights, before an engine shards them."""

    shardable: int = 0
    replicated: int = 0
    """What every device holds in full under any engine, such as quantization scales. It is never offloaded."""

    def __add__(self, other: "WeightBytes") -> "WeightBytes":
        return WeightBytes(self.shardable + other.shardable, self.replicated + other.replicated)


class StateBytes(NamedTuple):
    """The bytes of the training state that belong to one device."""

    weights: int
    gradients: int
    optimizer: int
    offloaded: int
    """What the device keeps in CPU memory. The other three leave it out."""


@dataclass(frozen=True)
class EngineMemory:
    """How an engine holds a policy. Each engine overrides what differs from a plain module on one device."""

    settings: EngineSettings
    policy: Policy
    precision: Precision
    world_size: int
    parameter_dtypes: Mapping[Tensor, torch.dtype]

    @property
    def autocasts_weights(self) -> bool:
        """Whether trainable weights are in fp32 when their layer runs, so that matmuls keep half-precision copies."""
        return False

    @property
    def preallocates_gradients(self) -> bool:
        """Whether gradients take their memory while all activations are still held, even with one micro-batch."""
        return self.settings.zero_stage > 0

    @property
    def fuses_adamw(self) -> bool:
        """Whether AdamW runs on a GPU as one kernel, which needs no temporary tensors."""
        return True

    def count_fp32_copies(self) -> int:
        """Returns the bytes of the policy's `Fp32Copies` on each device."""
        return 0

    def count_master_weights(self) -> int:
        """Returns the bytes, over all devices, of fp32 master weights that are kept apart from the parameters."""
        return 0

    def count_buffers(self, weight_bytes: Mapping[Tensor, int], gradient_bytes: int) -> int:
        """Returns the bytes on each device of gathered layers and of buffers for reducing gradients.

        `weight_bytes` gives each parameter's unsharded size, and `gradient_bytes` is this device's share.
        """
        return 0

    def count_frozen_weights(
        self, meta_model: Policy, quantization: QuantizationSettings, copies_head: bool = False
    ) -> WeightBytes:
        """Returns the size of a frozen model that stays in memory beside the policy.

        `copies_head` says that every rank keeps a full copy of its LM head if the model is sharded.
        """
        quantized = {layer.weight for layer in get_linear_layers(meta_model.lm).values()}
        quantized |= set(get_expert_stacks(meta_model.lm).values()) if quantization.experts else set()
        bits = quantization.bits
        total = 0.0
        for parameter in meta_model.parameters():
            itemsize = bits / 8 if bits and parameter in quantized else self.precision.compute.itemsize
            total += parameter.numel() * itemsize
        if not self.settings.shards_weights:
            return WeightBytes(int(total))
        # Beside a sharded policy, a frozen model runs under FSDP.
        replicated = count_fp32_copy_bytes(meta_model, self.precision.compute)
        if copies_head:
            head = meta_model.lm.get_output_embeddings()
            replicated += sum(parameter.numel() for parameter in head.parameters()) * self.precision.compute.itemsize
        return WeightBytes(int(total), replicated)

    def shard(self, weights: WeightBytes, gradients: int, optimizer: int) -> StateBytes:
        """Returns one device's share of the training state, given the size of all of it."""
        stage = self.settings.zero_stage
        shards = self.settings.get_shard_size(self.world_size)
        optimizer += self.count_master_weights()
        own_optimizer = optimizer // shards if stage >= 1 else optimizer
        own_gradients = gradients // shards if stage >= 2 else gradients
        own_weights = weights.shardable // shards if stage >= 3 else weights.shardable
        if not self.settings.offloads:
            return StateBytes(own_weights + weights.replicated, own_gradients, own_optimizer, offloaded=0)
        if not self.settings.shards_weights:
            return StateBytes(own_weights + weights.replicated, own_gradients, 0, offloaded=own_optimizer)
        return StateBytes(weights.replicated, 0, 0, offloaded=own_weights + own_gradients + own_optimizer)

    def _count_gathered_layers(self, weight_bytes: Mapping[Tensor, int]) -> int:
        """Returns the bytes that an engine with sharded weights has gathered at any one time, with their gradients.

        Those are the parameters outside the layers, the layer that is running, and the next layer.
        """
        itemsize = self.precision.compute.itemsize

        def count_gathered(parameters: Iterable[Tensor]) -> int:
            total = 0
            for parameter in parameters:
                total += min(weight_bytes[parameter], parameter.numel() * itemsize)
                if parameter.requires_grad:
                    total += parameter.numel() * itemsize
            return total

        layers = [count_gathered(block.parameters()) for block in self.policy.blocks()]
        return count_gathered(weight_bytes) - sum(layers) + 2 * max(layers, default=0)
