"""A config that the tests' tokenizer fits, for any family of transformers, from its default config."""

import copy

import torch
from transformers import AutoConfig, PretrainedConfig

from tests.support.tiny.language_models import VOCABULARY

ROWS = VOCABULARY + 8
GLM_VISION_TEXT = {
    "head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}  # fmt: skip
NARROW = {"hidden_size": 32, "num_attention_heads": 2}
SPARSE_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}  # fmt: skip
# The default configs of these families lack a value, or leave out the layers that their published models have.
OPTIONS = {
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "ministral": {"head_dim": 16},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "nemotron": {"num_key_value_heads": 8},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "hrm_text": {"num_hidden_layers": 2},
    "zamba2": {
        "num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"], "hidden_size": 32, "num_attention_heads": 2,
    },
    "mamba2": {"hidden_size": 32, "num_heads": 4, "head_dim": 16},
    "rwkv": {"hidden_size": 32},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_hidden_layers": 2, "num_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "hidden_size": 40, "lru_width": 40, "num_attention_heads": 2},
    "dbrx": {
        "d_model": 32, "n_heads": 2, "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32},
    },
    "blt": {
        "encoder_hash_byte_group_vocab": 64, "global_config": NARROW,
        **dict.fromkeys(("encoder_config", "decoder_config"), NARROW | {"hidden_size_global": 32}),
    },
    **{family: {"text_config": GLM_VISION_TEXT} for family in ("glm46v", "glm4v", "glm4v_moe", "glmga")},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "chameleon": {"vocabulary_map": {"<image>": ROWS - 2}},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zamba": {
        "num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "hidden_size": 32, "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
    "dory": {"num_hidden_layers": 2, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "kolibri1_1": {
        "num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"], "index_layers": [1],
        "kv_source_layers": [0, 1], "index_num_heads": 1,
    },
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "qwen4_exp_text": SPARSE_INDEXER,
    "qwen4_exp": {"text_config": SPARSE_INDEXER},
    "emu3": {"vocabulary_map": dict.fromkeys(("<image>", "<|extra_200|>", "<|visual token 000000|>"), ROWS - 2)},
    **{family: {"adapter_config": {"vision_feature_layer": [-1]}} for family in ("molmo2", "molmo3")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "idefics2": {"perceiver_config": {"hidden_size": 256, "resampler_depth": 1}},
}  # fmt: skip


def make_config(family):
    config = AutoConfig.for_model(family, **copy.deepcopy(OPTIONS.get(family, {})))
    _fit_to_tokenizer(config)
    return config


def _fit_to_tokenizer(config):
    """Special tokens get the last ids, which the tokenizer never gives."""
    for key, value in list(vars(config).items()):
        if isinstance(value, PretrainedConfig):
            _fit_to_tokenizer(value)
        elif "vocab_size" in key and isinstance(value, int):
            setattr(config, key, ROWS)
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            setattr(config, key, ROWS - 1 if key.startswith("pad") else ROWS - 2)
        elif key == "is_decoder":
            config.is_decoder = True


@torch.no_grad()
def randomise(model):
    """Makes the weights large enough that attention matters, and that no router has ties."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.ndim:
            parameter.add_(torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1))
    return model
