"""Builds a tiny random model with the architecture of a large one, for checks that must be quick."""

import copy
import re
from itertools import product

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTextEncoding,
    PretrainedConfig,
    PreTrainedModel,
)

from harness.core.errors import UserError, first_line
from harness.models.dropout import DROPOUT_SETTING
from harness.models.vlm.families import VLM_FAMILIES
from harness.models.vlm.modeling_llava import get_vision_configs

ATTENTION_HEADS = 2
NOT_PER_LAYER = re.compile(r"architectures|.*_token_ids?")
# The largest value of each config key. The sliding window is short, so that examples are longer than it.
MAX_VALUES = {
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4, "num_local_experts": 4,
    "n_routed_experts": 4, "moe_num_experts": 4, "zero_expert_num": 2, "num_experts_per_tok": 2, "moe_k": 2,
    "moe_topk": 2, "top_k_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "sliding_window": 16, "attention_chunk_size": 16, "floor_scale": 8, "num_kv_shared_layers": 0,
    "q_lora_rank": 32, "kv_lora_rank": 32, "decoder_layers": 2, "encoder_layers": 2, "depth": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "mamba_d_state": 8, "ssm_state_size": 8, "state_size": 8, "mamba_chunk_size": 16, "chunk_size": 16,
    "mamba_n_groups": 1, "n_groups": 1, "mamba_num_heads": 2, "linear_num_heads": 2, "linear_head_dim": 16,
}  # fmt: skip
MLP_WIDTH = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|[nd]_inner|dff|d_ff|dim_ff")
MAX_MLP_WIDTH = 64
TEXT_WIDTH_KEYS = ("out_hidden_size", "text_hidden_size")
"""The keys by which an encoder's config repeats the width of the language model."""


def get_auto_class(config: PretrainedConfig, *, embeds: bool = False) -> type[AutoModel]:
    """Returns the transformers class that builds or loads a model with this config."""
    if embeds:  # of T5 and its variants, only the encoder is used
        return AutoModelForTextEncoding if "T5" in type(config).__name__ else AutoModel
    has_causal_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    is_image_text = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not has_causal_class
    return AutoModelForImageTextToText if is_image_text or config.model_type in VLM_FAMILIES else AutoModelForCausalLM


def build_shallow_transformer(model: PreTrainedModel, *, dropout: bool) -> PreTrainedModel:
    """Returns an embedding model's encoder with fewer layers. It keeps its width, which the later modules need."""
    config = copy.deepcopy(model.config)
    _shrink_config(config, dropout=dropout, narrow=False)
    return type(model)(config).float()


def build_tiny_model(config: PretrainedConfig, trust_remote_code: bool, seed: int, *, dropout: bool) -> PreTrainedModel:
    """Returns a language model or VLM with few, narrow layers, and with a layer of each type that the config has."""
    config = shrink_config(config, dropout=dropout)
    torch.manual_seed(seed)
    try:
        model = get_auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception as error:
        raise UserError(f"model.name: we cannot shrink a {config.model_type} model ({first_line(error)}).") from None
    return model


def shrink_config(config: PretrainedConfig, *, dropout: bool) -> PretrainedConfig:
    """Returns a copy of the config with few, narrow layers."""
    config = copy.deepcopy(config)
    parts = _list_parts(config)
    for part in parts:
        _shrink_config(part, dropout=dropout)
    for part, key in product(parts, TEXT_WIDTH_KEYS):
        if _read(part, key):
            setattr(part, key, config.get_text_config().hidden_size)
    if getattr(config, "second_vision_config", None):
        second = get_vision_configs(config)[1]
        _shrink_config(second, dropout=dropout)
        config.second_vision_config = second.to_dict()
    if isinstance(layer := getattr(config, "vision_feature_layer", None), int):
        config.vision_feature_layer = max(-2, min(layer, config.vision_config.num_hidden_layers))
    return config


def _list_parts(config: PretrainedConfig) -> list[PretrainedConfig]:
    """Returns the configs with layers of their own: the language model's, and those of any encoders."""
    children = (value for value in vars(config).values() if isinstance(value, PretrainedConfig))
    return [*(part for child in children for part in _list_parts(child)), config]


def _shrink_config(config: PretrainedConfig, *, dropout: bool, narrow: bool = True) -> None:
    """Changes the config in place. The size of an attention head stays, since rotary embeddings depend on it."""
    limits = {key: MAX_MLP_WIDTH for key in vars(config) if MLP_WIDTH.fullmatch(key)} | MAX_VALUES
    values: dict[str, object] = {
        key: min(value, limit) for key, limit in limits.items() if isinstance(value := _read(config, key), int)
    }
    kept = _choose_layers(config)
    overrides = config.to_dict().get("per_layer_config") or {}
    if overrides:
        config.per_layer_config = None
    if kept:
        values |= {key: [value[index] for index in kept] for key, value in get_per_layer_settings(config).items()}
        values["num_hidden_layers"] = len(kept)
    if narrow:
        values |= _narrow(config)
    if not dropout:
        values |= {
            key: 0.0
            for key, value in vars(config).items()
            if isinstance(value, float) and DROPOUT_SETTING.fullmatch(key)
        }
    for key, value in values.items():
        if not isinstance(getattr(type(config), key, None), property):
            setattr(config, key, value)
    if overrides:
        config.per_layer_config = {
            kept.index(int(index)): _shrink_overrides(own, values)
            for index, own in overrides.items()
            if int(index) in kept
        }
    if hasattr(config, "stage_names"):  # DINOv2 names the layers whose outputs it can give
        config.stage_names = config.stage_names[: len(kept) + 1]
        config.set_output_features_output_indices(None, None)


def _shrink_overrides(overrides: dict[str, object], shrunk: dict[str, object]) -> dict[str, object]:
    """Keeps those of a layer's own values that shrinking has not set for all layers."""
    return {key: value for key, value in overrides.items() if key not in shrunk}


def _read(config: PretrainedConfig, key: str) -> object:
    """Returns a key's value, or None. A config whose layers differ would raise an error for the attribute."""
    return vars(config).get(config.attribute_map.get(key, key))


def _choose_layers(config: PretrainedConfig) -> list[int]:
    """Returns the indices of at least two layers, among which is the first of each type."""
    count = getattr(config, "num_hidden_layers", None)
    if not isinstance(count, int):
        return []
    kept = set()
    for key, types in get_per_layer_settings(config).items():
        if key.endswith(("_type", "_types")):
            kept |= {types.index(each) for each in types}
    others = [index for index in range(count) if index not in kept]
    return sorted([*kept, *others[: max(0, 2 - len(kept))]])


def _narrow(config: PretrainedConfig) -> dict[str, object]:
    """Returns the values that leave a layer two attention heads."""
    heads = _read(config, "num_attention_heads")
    width = _read(config, "hidden_size")
    if not isinstance(heads, int) or not isinstance(width, int) or heads <= ATTENTION_HEADS:
        return {}
    narrow_width = width // heads * ATTENTION_HEADS
    if _read(config, "head_dim"):  # then any width will do, and the experts' kernel needs a multiple of this
        narrow_width += -narrow_width % 8
    values: dict[str, object] = {"num_attention_heads": ATTENTION_HEADS, "hidden_size": narrow_width}
    if _read(config, "decoder_attention_heads"):
        values["decoder_attention_heads"] = ATTENTION_HEADS
    if key_heads := _read(config, "num_key_value_heads"):
        values["num_key_value_heads"] = ATTENTION_HEADS if key_heads == heads else 1
    if isinstance(expansion := _read(config, "mamba_expand"), int) and _read(config, "mamba_n_heads"):
        values |= {"mamba_n_heads": 2, "mamba_d_head": expansion * narrow_width // 2}
        values |= {"mamba_d_ssm": expansion * narrow_width} if _read(config, "mamba_d_ssm") else {}
    return values


def get_per_layer_settings(config: PretrainedConfig) -> dict[str, list[object]]:
    """Returns the config's lists that have an entry for each layer."""
    return {
        key: value
        for key, value in vars(config).items()
        if isinstance(value, list) and len(value) == config.num_hidden_layers and not NOT_PER_LAYER.fullmatch(key)
    }
