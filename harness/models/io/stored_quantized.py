"""Loads weights that are published in FP8, MXFP4 or bitsandbytes' formats, as ordinary half-precision tensors."""

import copy
from collections.abc import Callable
from importlib.util import find_spec

import torch
from transformers import PretrainedConfig, PreTrainedModel

from harness.core.errors import UserError
from harness.models.io.sources import ModelSource

FORMAT_NAMES = {"fp8": "FP8", "mxfp4": "MXFP4", "bitsandbytes": "bitsandbytes' format"}
"""The values of `quant_method` that can be dequantized."""
StoredQuantization = dict[str, object]
"""The `quantization_config` in a model's files."""


def take_stored_quantization(source: ModelSource, config: PretrainedConfig) -> StoredQuantization | None:
    """Removes the stored quantization from a config, and returns it. Raises `UserError` if it cannot be undone."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    stored: StoredQuantization | None = next(filter(None, found), None)
    if not stored:
        return None
    is_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else stored.get("quant_method")
    if method not in FORMAT_NAMES:
        raise UserError(
            f"{source.key}: {source.base.name} is stored quantized by {method}, and only FP8, MXFP4 and bitsandbytes' "
            "formats are read. Name the original, and to quantize it as it loads, set model.quantization.bits."
        )
    if is_bitsandbytes and not find_spec("bitsandbytes"):
        raise UserError(f"{source.key}: {source.base.name} needs bitsandbytes. Run `pip install bitsandbytes`.")
    return stored | {"quant_method": method}


def load_dequantized(
    load: Callable[..., tuple[PreTrainedModel, dict[str, list[str]]]],
    config: PretrainedConfig,
    stored: StoredQuantization,
) -> tuple[PreTrainedModel, dict[str, list[str]]]:
    """Calls `load`, which is `from_pretrained` with its loading report, and returns a model with no quantized layer."""
    config = copy.deepcopy(config)
    dtype = config.dtype or torch.bfloat16
    if stored["quant_method"] == "bitsandbytes":
        config.quantization_config = stored
        lm, report = load(config=config, dtype=dtype, device_map="cpu")
        lm.dequantize(dtype)
        vars(lm).pop("is_loaded_in_4bit", None)  # or PEFT would look for the layers of bitsandbytes
        vars(lm).pop("is_loaded_in_8bit", None)
    else:
        config.quantization_config = stored | {"dequantize": True}
        lm, report = load(config=config, dtype=dtype)
    lm._weight_conversions = None  # or saving would try to undo the dequantizing, in transformers 5.17
    return lm.requires_grad_(True), report
