"""Resolves `engine=auto` to DDP or FSDP."""

import torch

from harness.core.errors import UserError
from harness.distributed.context import DistContext
from harness.distributed.devices import DeviceSpec
from harness.engines.precision import Precision
from harness.engines.settings import DdpSettings, EngineSettings, FsdpSettings, ShardingSettings
from harness.models.adapters.quantization import find_quantizable_layers, find_quantizable_stacks
from harness.models.policy import Policy
from harness.models.settings import QuantizationSettings

COPIES_IN_TRAINING = 5  # the weight, its gradient, DDP's bucket for it, and Adam's two states
MAX_STATE_FRACTION = 0.6  # of a device's memory; the rest is for activations
GIB = 2**30


def choose_engine(
    settings: EngineSettings,
    policy: Policy,
    precision: Precision,
    ranks: DistContext,
    quantization: QuantizationSettings,
) -> tuple[EngineSettings, str]:
    """Returns the engine for the devices of this run, and the reason for the choice. All ranks must call it."""
    offloads_under_fsdp = settings.offloads and settings.name in ("auto", "fsdp")
    if offloads_under_fsdp and precision.compute == torch.float16 and ranks.device.type == "cuda":
        # torch's loss scaler would read its scale on the CPU before the copy from the GPU has arrived.
        raise UserError("engine.offload under fsdp does not work with train.precision=fp16. Use engine=zero3.")
    return resolve_auto_engine(settings, policy, precision, ranks.describe_devices(), quantization)


def resolve_auto_engine(
    settings: EngineSettings,
    policy: Policy,
    precision: Precision,
    devices: DeviceSpec,
    quantization: QuantizationSettings,
) -> tuple[EngineSettings, str]:
    """Returns the engine for these devices, and the reason for the choice."""
    if not isinstance(settings, ShardingSettings):
        return settings, "as set"
    if devices.count % (settings.shard_size or 1):
        raise UserError(
            f"engine.shard_size={settings.shard_size} does not divide the run's {devices.count} ranks. Remove it."
        )
    needed = _estimate_ddp_state(policy, precision, quantization)
    room = MAX_STATE_FRACTION * devices.memory
    ddp = DdpSettings(name="ddp", **settings.model_dump(include={"processes", "device", "context_parallel"}))
    if settings.name != "auto":
        reason = "as set"
    elif settings.offload or settings.shard_size:
        reason = "chosen to offload" if settings.offload else "chosen to shard"
    elif devices.count == 1:
        return ddp, "chosen for one process"
    else:
        sizes = f"{needed / GIB:.2g} of a device's {devices.memory / GIB:.3g} GiB"
        reason = f"chosen because weights and optimizer take {sizes}"
        if needed <= room:
            return ddp, reason
    fsdp = FsdpSettings(**dict(settings) | {"name": "fsdp"})
    has_whole_nodes = 1 < devices.per_node < devices.count and devices.count % devices.per_node == 0
    if not fsdp.shard_size and has_whole_nodes and needed / devices.per_node <= room:
        return fsdp.model_copy(update={"shard_size": devices.per_node}), f"{reason}; each node holds a copy"
    return fsdp, reason


def _estimate_ddp_state(policy: Policy, precision: Precision, quantization: QuantizationSettings) -> float:
    """Returns the bytes that DDP would hold on each device, whether or not the policy has been quantized yet."""
    bytes_per_element: dict[torch.Tensor, float] = {}
    for parameter in policy.parameters():
        if not parameter.is_floating_point():
            bytes_per_element[parameter] = 1
        elif parameter.requires_grad:
            bytes_per_element[parameter] = COPIES_IN_TRAINING * precision.master.itemsize
        else:
            bytes_per_element[parameter] = precision.compute.itemsize
    if quantization.bits:
        bytes_per_element |= dict.fromkeys(
            find_quantizable_stacks(policy, quantization).values(), quantization.bits / 8
        )
        for _, layer in find_quantizable_layers(policy, quantization):
            bytes_per_element[layer.weight] = quantization.bits / 8
    return sum(parameter.numel() * size for parameter, size in bytes_per_element.items())
