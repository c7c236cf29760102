"""Builds each optimizer from its settings and from parameter groups, which carry the learning rate and weight decay."""

from typing import Any

import torch
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from harness.optim.settings import AdafactorSettings, AdamWSettings, MuonSettings, SgdSettings

ParamGroup = dict[str, Any]
"""One of an optimizer's parameter groups, as torch types it."""
FUSING_DEVICES = ("cuda",)


def has_gpu() -> bool:
    return bool(torch.cuda.is_initialized())


def build_adamw(settings: AdamWSettings, groups: list[ParamGroup]) -> Optimizer:
    devices = {tensor.device.type for group in groups for tensor in group["params"]}
    is_offloaded = devices == {"cpu"} and has_gpu()
    is_dense = all(
        tensor.is_contiguous() for group in groups for tensor in group["params"]
    )  # as a CPU's kernel assumes
    can_fuse = devices <= set(FUSING_DEVICES) or (is_offloaded and is_dense)
    return torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=can_fuse or None)


def build_sgd(settings: SgdSettings, groups: list[ParamGroup]) -> Optimizer:
    return torch.optim.SGD(groups, momentum=settings.momentum)


def build_adafactor(settings: AdafactorSettings, groups: list[ParamGroup]) -> Optimizer:
    # torch's own Adafactor scales each step by the parameter's size, which stalls LoRA's zero matrices.
    optimizer: Optimizer = Adafactor(groups, lr=settings.lr, scale_parameter=False, relative_step=False)
    return optimizer


def build_muon(settings: MuonSettings, groups: list[ParamGroup]) -> Optimizer:
    # Updates are scaled to the size of AdamW's, so that one learning rate suits the parameters of both.
    return torch.optim.Muon(groups, momentum=settings.momentum, adjust_lr_fn="match_rms_adamw")
