"""What `engine=auto` stands for."""

import os

import torch

from harness.config.engines import DdpSettings, EngineSettings, FsdpSettings
from harness.engines.precision import Precision
from harness.engines.ranks import Ranks
from harness.errors import UserError
from harness.models.policy import Policy

COPIES_IN_TRAINING = 5  # the weight, its gradient, DDP's bucket for it, and two moments
USABLE_SHARE = 0.6  # the rest is for activations


def choose_engine(
    settings: EngineSettings, policy: Policy, precision: Precision, ranks: Ranks, needs: set[str]
) -> tuple[EngineSettings, str]:
    """Returns the engine's settings, and the reason for them. `needs` are those of the run's other parts."""
    offloads_shards = getattr(settings, "offload", False) and settings.name in ("auto", "fsdp")
    if offloads_shards and precision.compute == torch.float16 and ranks.device.type == "cuda":
        # torch's loss scaler would read its scale on the host before the copy from the GPU has landed.
        raise UserError("engine.offload under fsdp does not work with train.precision=fp16. Use engine=zero3.")
    if settings.name != "auto":
        return settings, "as set"
    ddp = DdpSettings(name="ddp", processes=settings.processes, device=settings.device)
    fsdp = FsdpSettings(**dict(settings) | {"name": "fsdp"})
    if fsdp.offload:
        return fsdp, "chosen to offload"
    if ranks.size == 1:
        return ddp, "chosen for one process"
    if needs & (ddp.offers() - fsdp.offers()):
        return ddp, "chosen because the run needs whole gradients"
    needed, available = _bytes_unsharded(policy, precision), min(ranks.gather(_device_bytes(ranks)))
    reason = f"chosen because weights and optimizer take {needed / 2**30:.2g} of a device's {available / 2**30:.3g} GiB"
    return (ddp if needed <= USABLE_SHARE * available else fsdp), reason


def _bytes_unsharded(policy: Policy, precision: Precision) -> int:
    each = {True: COPIES_IN_TRAINING * precision.master.itemsize, False: precision.compute.itemsize}
    return sum(parameter.numel() * each[parameter.requires_grad] for parameter in policy.parameters())


def _device_bytes(ranks: Ranks) -> int:
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_properties(ranks.device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks.local_size
