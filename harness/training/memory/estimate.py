"""Adds up the memory that the parts of a run report for one device, and the size of the files that the run writes."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from harness.core.method import Method, Subspace
from harness.engines.memory import EngineMemory, WeightBytes
from harness.models.adapters.pissa import get_fixed_halves
from harness.models.adapters.quantization import find_quantizable_layers, find_quantizable_stacks
from harness.models.adapters.quantized_layers import count_quantized_bytes
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings
from harness.optim.settings import AdamWSettings, OptimizerSettings
from harness.storage.tensors import SHARD_BYTES
from harness.training.memory.activations import ActivationEstimator, MicroBatchShape

# These three apply on a CPU, and were fitted to runs of `python -m benchmarks methods`.
FRAGMENTATION_FRACTION = 0.3
FRAGMENTATION_BYTES = 200 * 2**20
LIBRARY_BYTES = 120 * 2**20


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one device holds."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """Those of the largest micro-batch, or the sampler's memory if that is larger."""
    working: int
    """Gathered layers, reduction buckets, the optimizer's temporary tensors and, on a CPU, heap fragmentation."""
    peak: int
    """The most that is held at one time, which is less than the sum of the above."""
    offloaded: int
    """What each device keeps in CPU memory."""


@dataclass(frozen=True)
class DiskEstimate:
    """The bytes of one checkpoint, and of the saved result."""

    checkpoint: int
    model: int


@dataclass(frozen=True)
class MemoryEstimator:
    """Estimates the memory and disk of one run, whatever its engine, sampler and auxiliary models are."""

    engine: EngineMemory
    """Its policy is adapted, in its largest phase, and without weights."""
    method: Method
    optimizer: OptimizerSettings
    quantization: QuantizationSettings
    activations: ActivationEstimator
    aux_weights: WeightBytes
    sampler_bytes: int
    """What the sampler holds while it generates. That is freed before the update."""
    on_gpu: bool

    def estimate_memory(self, largest: MicroBatchShape, micro_batches: int) -> MemoryEstimate:
        """Returns the estimate for steps of up to `micro_batches` micro-batches on each device."""
        all_weights = self._count_policy_weights() + self.aux_weights
        state = self.engine.shard(all_weights, self._count_gradients(micro_batches), self._count_optimizer_state())
        dequantized = (
            max((weight.numel() for weight in self._quantized_bytes), default=0)
            * self.engine.precision.compute.itemsize
        )
        activations = max(self.activations.estimate(largest, dequantized), self.sampler_bytes)
        buffers = self.engine.count_buffers(self._parameter_bytes, state.gradients)
        temporaries = self._count_step_temporaries(state.gradients)
        if micro_batches > 1 or self.engine.preallocates_gradients:
            in_backward = activations + state.gradients
        else:  # the gradients grow only as the activations are freed
            in_backward = max(activations, state.gradients)
        transient = max(in_backward, state.gradients + temporaries)
        if not self.on_gpu:
            fragmentation = self._estimate_fragmentation(largest)
            # The heap does not shrink, so gradients reuse only about half of what the activations free.
            transient = max(transient, activations + state.gradients // 2) + fragmentation
            transient = max(transient, self._count_file_copies())
            buffers += LIBRARY_BYTES
            temporaries += fragmentation
        return MemoryEstimate(
            weights=state.weights,
            gradients=state.gradients,
            optimizer=state.optimizer,
            activations=activations,
            working=buffers + temporaries,
            peak=state.weights + state.optimizer + buffers + transient,
            offloaded=state.offloaded + self.activations.count_offloaded(largest),
        )

    def estimate_disk(self) -> DiskEstimate:
        policy = self._policy
        trained = self._count_pissa_start()
        for parameter in map(policy.get_parameter, policy.ever_trainable_names()):
            if parameter.requires_grad:
                trained += parameter.numel() * self.engine.precision.master.itemsize
            else:
                trained += self._parameter_bytes[parameter]
        if not has_adapter(policy):
            model = self._save_dtype.itemsize * sum(parameter.numel() for parameter in policy.parameters())
        elif policy.save_info.needs_own_base:
            model = sum(self._parameter_bytes.values())
        else:
            model = trained
        return DiskEstimate(checkpoint=trained + self._count_optimizer_state(), model=model)

    @property
    def _policy(self) -> Policy:
        return self.engine.policy

    @property
    def _save_dtype(self) -> torch.dtype:
        return self.engine.precision.get_save_dtype(bool(self._policy.inactive_params))

    @cached_property
    def _quantized_bytes(self) -> dict[Tensor, tuple[int, int]]:
        """The bytes of each quantized weight, and those of its scales."""
        if not self.quantization.bits:
            return {}
        layers = find_quantizable_layers(self._policy, self.quantization)
        stacks = find_quantizable_stacks(self._policy, self.quantization)
        weights = [*(layer.weight for _, layer in layers), *stacks.values()]
        return {weight: count_quantized_bytes(weight, self.quantization) for weight in weights}

    @cached_property
    def _parameter_bytes(self) -> dict[Tensor, int]:
        """The unsharded size of each parameter, as the engine stores it."""
        dtypes = self.engine.parameter_dtypes
        sizes = {parameter: parameter.numel() * dtype.itemsize for parameter, dtype in dtypes.items()}
        return sizes | {weight: size for weight, (size, _) in self._quantized_bytes.items()}

    def _count_policy_weights(self) -> WeightBytes:
        scales = sum(size for _, size in self._quantized_bytes.values())
        replicated = scales + self._count_pissa_start() + self.engine.count_fp32_copies()
        return WeightBytes(sum(self._parameter_bytes.values()), replicated)

    def _count_pissa_start(self) -> int:
        """PiSSA keeps its adapters' initial values, in memory and in checkpoints."""
        return sum(half.nbytes for _, half in get_fixed_halves(self._policy))

    def _count_gradients(self, micro_batches: int) -> int:
        """In a step of one micro-batch, the gradients of parameters that update eagerly exist only one at a time."""
        held = 0
        largest_freed = 0
        for name, parameter in self._policy.trainable_parameters():
            if micro_batches == 1 and self.method.plan(name, parameter).eager:
                largest_freed = max(largest_freed, parameter.numel())
            else:
                held += parameter.numel()
        return (held + largest_freed) * self.engine.precision.master.itemsize

    def _count_optimizer_state(self) -> int:
        total = 0
        for name, parameter, role in self._policy.trainable_with_roles():
            optimizer = self.optimizer.for_role(role)
            subspace = self.method.plan(name, parameter).subspace
            total += _count_parameter_state(optimizer, subspace, parameter.shape, self.engine.precision.master)
        return total

    def _count_step_temporaries(self, gradient_bytes: int) -> int:
        """Returns the bytes of the temporary tensors in an optimizer step."""
        trainable = self._policy.trainable_parameters()
        has_subspaces = any(self.method.plan(name, parameter).subspace for name, parameter in trainable)
        if self.on_gpu and isinstance(self.optimizer, AdamWSettings) and not has_subspaces:
            # Unless it is fused, AdamW takes the square roots for all parameters at once.
            return 0 if self.engine.fuses_adamw else gradient_bytes
        largest = max(parameter.numel() for _, parameter in trainable)
        return 2 * largest * self.engine.precision.master.itemsize

    def _estimate_fragmentation(self, largest: MicroBatchShape) -> int:
        """Returns the bytes of the holes in glibc's heap, which grow with all that a forward pass allocates."""
        allocated = replace(self.activations, gradient_checkpointing=False).estimate(largest)
        return int(FRAGMENTATION_FRACTION * allocated) + min(allocated, FRAGMENTATION_BYTES)

    def _count_file_copies(self) -> int:
        """Returns the CPU memory of the mapped files while loading, or of one shard of cast weights while saving."""
        parameters = list(self._policy.parameters())
        mapped = 2 * sum(parameter.numel() for parameter in parameters)  # published weights are in half precision
        if has_adapter(self._policy) or self._save_dtype == self.engine.precision.compute:
            return mapped
        frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
        return max(mapped, min(frozen * self._save_dtype.itemsize, SHARD_BYTES))


def _count_parameter_state(
    optimizer: OptimizerSettings, subspace: Subspace | None, shape: torch.Size, dtype: torch.dtype
) -> int:
    """Returns the bytes of one parameter's optimizer state, with what its subspace stores."""
    if subspace is None:
        return optimizer.state_bytes(shape, dtype.itemsize)
    memory: dict[str, object] = {}
    try:
        projected = subspace.project(torch.empty(shape, dtype=dtype, device="meta"), memory, 0)
    except (NotImplementedError, RuntimeError):  # a plug-in's projection may depend on the values
        projected = subspace.project(torch.randn(shape, dtype=dtype), memory, 0)
    stored = sum(value.nbytes for value in memory.values() if isinstance(value, Tensor))
    return stored + optimizer.state_bytes(projected.shape, dtype.itemsize)
