"""Small random multimodal models, in their published layouts. The harness trains only their language model."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny.language_models import DECODER, LINEAR_ATTENTION, VOCABULARY, make_tokenizer

TEXT = DECODER | {"vocab_size": VOCABULARY + 8, "bos_token_id": 2, "eos_token_id": 0, "pad_token_id": None}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
SHAPES = {
    "qwen3_5": {
        "text_config": TEXT | LINEAR_ATTENTION,
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    },
    "llama4": {
        "text_config": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 48},
        "vision_config": TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8},
    },
    "qwen3_vl": {
        "text_config": TEXT
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []},
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
}


def make_multimodal_model(models, family):
    folder = models._folder / f"multimodal-{family}"
    if not folder.exists():
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(family, **copy.deepcopy(SHAPES[family]))
        ).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    return folder
