"""Tokenizers, weightless skeletons and weights, from a `ModelSource`."""

import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from harness.errors import HarnessError, UserError, first_line
from harness.models.patches import Spill, apply_patches
from harness.models.policy import Policy
from harness.models.sources import ModelSource


def load_tokenizer(source: ModelSource) -> Any:
    with _explaining(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=source.trust_remote_code)
    # Given only a config, transformers makes up a tokenizer that knows no text.
    if not set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise UserError(f"{source.key}: {source.tokenizer_folder} holds no tokenizer. Save the model's there.")
    tokenizer.chat_template = source.chat_template or tokenizer.chat_template
    return tokenizer


def load_skeleton(source: ModelSource, tokenizer: Any) -> Policy:
    """The model's modules and buffers, with no weights: enough to check settings against."""
    with _explaining(source, "config"), init_empty_weights(include_buffers=False):
        lm = AutoModelForCausalLM.from_config(
            _config(source), dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )
    if type(lm.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(lm.config, "is_decoder", False):
        raise UserError(f"{source.key}: {source.base.name} is an encoder, which sees its targets. Name a causal model.")
    return Policy(lm, tokenizer, source)


def load_policy(skeleton: Policy, *, keep_last_adapter: bool, spill: Spill, **options: Any) -> Policy:
    """On the host, mapped from the files in their own dtype. The engine casts and moves it piece by piece.

    What has to be computed instead, joined experts and merged layers, goes through `spill` one tensor at a time.
    """
    source = skeleton.source
    source.fetch_weights()
    patches = list(source.patches)
    kept = patches.pop() if keep_last_adapter and patches and patches[-1].adapter_config else None
    if patches and "quantization_config" in options:
        raise UserError(f"{source.key}: a quantized model takes one adapter, and nothing merged. Drop the bits.")
    with _explaining(source, "weights"), _spilling_experts(spill):
        lm, report = AutoModelForCausalLM.from_pretrained(
            source.base.folder,
            **{"dtype": "auto", **options},
            config=_config(source),
            use_safetensors=True,
            use_kernels=False,  # they are downloaded, which fails on an offline node
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.key}: {source.base.name} lacks {missing[0]}. Name a whole causal language model.")
    _copy_computed_buffers(skeleton.lm, lm)
    policy = Policy(lm, skeleton.tokenizer, source)
    apply_patches(policy, patches, kept, spill)
    return policy


def quantization_options(bits: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `load_policy`. bitsandbytes quantizes as it loads, so the model goes straight to the device."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("Loading in 4 or 8 bits needs bitsandbytes. Run: pip install bitsandbytes")
    config = BitsAndBytesConfig(
        load_in_8bit=bits == 8,
        load_in_4bit=bits == 4,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}, "dtype": dtype}


def _config(source: ModelSource) -> Any:
    config = AutoConfig.from_pretrained(source.base.folder, trust_remote_code=source.trust_remote_code)
    # A config may name a kernel to download. And SDPA cannot cap scores; some versions skip that in silence.
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    config._attn_implementation = "eager" if caps_scores else None
    return config


def _spilling_experts(spill: Spill) -> AbstractContextManager[Any]:
    """Most files keep a layer's experts apart, and transformers stacks them as it loads."""

    def on_arrival(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        if parameter is not None and parameter.ndim == 3 and parameter.device.type == "cpu":
            parameter.data = spill(parameter.data)

    return torch.nn.modules.module.register_module_parameter_registration_hook(on_arrival)


def _copy_computed_buffers(skeleton: torch.nn.Module, lm: torch.nn.Module) -> None:
    """Buffers that no file holds, such as Gemma's embedding scale, were rounded to the files' dtype."""
    stored = skeleton.state_dict().keys()
    for name, buffer in skeleton.named_buffers():
        if name not in stored and not buffer.is_meta:
            owner, _, attribute = name.rpartition(".")
            setattr(lm.get_submodule(owner), attribute, buffer.to(lm.get_buffer(name).device, copy=True))


@contextmanager
def _explaining(source: ModelSource, what: str) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # tokenizers and configs raise kinds of their own
        if "trust_remote_code" in str(error):
            remedy = "If you have read and trust it, set model.trust_remote_code=true."
            raise UserError(f"{source.key}: {source.base.name} comes with its own code. {remedy}") from None
        raise UserError(
            f"{source.key}: transformers cannot load the {what} of {source.base.name} as a causal language "
            f"model: {first_line(error)[:300]}"
        ) from None
