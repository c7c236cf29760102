"""What `engine=auto` stands for."""

import os

import torch

from harness.config.engines import DdpSettings, EngineSettings, FsdpSettings
from harness.config.model import Quantization
from harness.config.settings import Settings
from harness.engines.precision import Precision
from harness.engines.ranks import Ranks
from harness.errors import UserError
from harness.models.policy import Policy
from harness.models.quantizing import quantizable_layers

COPIES_IN_TRAINING = 5  # the weight, its gradient, DDP's bucket for it, and two moments
USABLE_SHARE = 0.6  # the rest is for activations


def choose_engine(settings: Settings, policy: Policy, precision: Precision, ranks: Ranks) -> tuple[EngineSettings, str]:
    """Returns the engine's settings, and the reason for them."""
    offloads_shards = settings.engine.offloads and settings.engine.name in ("auto", "fsdp")
    if offloads_shards and precision.compute == torch.float16 and ranks.device.type == "cuda":
        # torch's loss scaler would read its scale on the host before the copy from the GPU has landed.
        raise UserError("engine.offload under fsdp does not work with train.precision=fp16. Use engine=zero3.")
    return auto_engine(settings, policy, precision, ranks.size, min(ranks.gather(device_bytes(ranks))))


def auto_engine(
    settings: Settings, policy: Policy, precision: Precision, size: int, available: int
) -> tuple[EngineSettings, str]:
    given = settings.engine
    if given.name != "auto":
        return given, "as set"
    ddp = DdpSettings(name="ddp", processes=given.processes, device=given.device)
    fsdp = FsdpSettings(**dict(given) | {"name": "fsdp"})
    if fsdp.offload:
        return fsdp, "chosen to offload"
    if size == 1:
        return ddp, "chosen for one process"
    needed = _bytes_unsharded(policy, precision, settings.model.quantization)
    reason = f"chosen because weights and optimizer take {needed / 2**30:.2g} of a device's {available / 2**30:.3g} GiB"
    return (ddp if needed <= USABLE_SHARE * available else fsdp), reason


def _bytes_unsharded(policy: Policy, precision: Precision, quantization: Quantization) -> float:
    """The same whether or not the policy has been quantized yet."""
    each = {True: COPIES_IN_TRAINING * precision.master.itemsize, False: precision.compute.itemsize}
    sizes: dict[torch.Tensor, float] = {
        tensor: each[tensor.requires_grad] if tensor.is_floating_point() else 1 for tensor in policy.parameters()
    }
    if bits := quantization.bits:
        sizes |= {layer.weight: bits / 8 for _, layer in quantizable_layers(policy, quantization)}
    return sum(tensor.numel() * size for tensor, size in sizes.items())


def device_bytes(ranks: Ranks) -> int:
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_properties(ranks.device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks.local_size
