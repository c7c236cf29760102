"""Checks every row of the table of families against a tiny model of that family, as transformers builds it."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig

from harness.core.types import Example, Tokens
from harness.models.embedding.routes import get_position_offset
from harness.models.families import LOGIT_KEYS, MODEL_FAMILIES, UNKNOWN_FAMILY, get_family
from harness.models.fused.mlp import is_fusable_mlp
from harness.models.fused.norms import is_fusable_norm
from harness.models.introspection import get_base_model, get_expert_tensors
from harness.models.packing.attention import PACKED_ATTENTION
from harness.models.packing.collate import PackedCollator
from harness.models.packing.sequence_layers import prepare_sequence_layers
from harness.models.vlm.modeling_llava import scale_and_softcap
from tests.support.tiny.language_models import DECODER, FAMILIES, LINEAR_ATTENTION, ROUTED, WINDOWED

ENCODERS = ("bert", "modernbert", "mpnet", "roberta", "xlm-roberta")
TOKENS = {"vocab_size": 64, "bos_token_id": 2, "eos_token_id": 0, "pad_token_id": 1}
SHARED = ROUTED | {"shared_expert_intermediate_size": 16}
OPTIONS = dict(reversed(FAMILIES.values())) | {
    "cohere2": DECODER | WINDOWED,
    "gemma3_text": DECODER | WINDOWED,
    "olmo3": DECODER | WINDOWED,
    "olmoe": DECODER | ROUTED,
    "qwen2_moe": DECODER | SHARED,
    "qwen3_5_moe_text": DECODER | LINEAR_ATTENTION | SHARED,
}
LISTED = list(MODEL_FAMILIES)


def build(model_type, **changes):
    config = AutoConfig.for_model(model_type, **OPTIONS.get(model_type, DECODER) | TOKENS | changes)
    torch.manual_seed(0)
    auto_class = AutoModel if model_type in ENCODERS else AutoModelForCausalLM
    return auto_class.from_config(config, attn_implementation="eager").eval()


tiny = functools.cache(build)


@torch.no_grad()
def packs_correctly(model, examples):
    """Returns whether one packed pass gives each sequence the hidden states that it has alone."""
    base = get_base_model(model)
    batch = PackedCollator().collate(examples, torch.device("cpu"))
    sequences = [torch.tensor(ids[:-1])[None] for example in examples for ids, _ in example.sequences]
    alone = torch.cat([base(input_ids=ids, use_cache=False).last_hidden_state[0] for ids in sequences])
    prepare_sequence_layers(model, uses_kernels=False)
    model.config._attn_implementation = PACKED_ATTENTION
    try:
        packed = base(
            input_ids=batch.input_ids,
            position_ids=batch.position_ids + get_position_offset(base),
            attention_mask=torch.ones_like(batch.input_ids),
            segments=batch.segments,
            use_cache=False,
        ).last_hidden_state[0]
    except (NotImplementedError, TypeError, AttributeError, ValueError):
        return False
    finally:
        model.config._attn_implementation = "eager"
    return torch.allclose(packed[np.concatenate(batch.targets.places)], alone, atol=1e-4)


@pytest.mark.parametrize("model_type", LISTED)
def test_a_family_allows_packing_and_prefix_sharing_exactly_where_they_change_nothing(model_type):
    ids = np.arange(3, 20)
    first, second, other = (Tokens(each, each > each[0]) for each in (ids, np.delete(ids, [6, 7, 8]), ids[4:]))
    family = MODEL_FAMILIES[model_type]
    assert packs_correctly(tiny(model_type), [Example((first,)), Example((other,))]) == family.packing
    assert packs_correctly(tiny(model_type), [Example((first, second))]) == family.prefix_sharing


@pytest.mark.parametrize("model_type", LISTED)
def test_a_family_lists_the_fusable_layers_and_expert_tensors_that_it_has(model_type):
    model = tiny(model_type)
    family = get_family(model.config)
    assert family is MODEL_FAMILIES[model_type]
    assert any(map(is_fusable_norm, model.modules())) == family.fused_norm
    assert any(map(is_fusable_mlp, model.modules())) == family.fused_mlp
    stacked = {name for name, tensor in model.named_parameters() if tensor.ndim == 3 and "expert" in name}
    assert {name.rpartition(".")[2] for name in stacked} == set(family.expert_tensors)
    assert set(get_expert_tensors(model)) == stacked


@pytest.mark.parametrize("model_type", [model_type for model_type in LISTED if model_type not in ENCODERS])
@torch.no_grad()
def test_a_family_lists_exactly_the_logit_transforms_that_it_applies(model_type):
    model = build(model_type, **dict(zip(LOGIT_KEYS, (3.0, 7.0, 0.5), strict=True)))
    ids = torch.arange(3, 9)[None]
    logits = model.get_output_embeddings()(get_base_model(model)(input_ids=ids, use_cache=False).last_hidden_state)
    assert torch.allclose(scale_and_softcap(logits, model.config), model(ids, use_cache=False).logits, atol=1e-5)


def test_an_unlisted_model_type_and_a_models_own_config_class_are_unknown():
    class OwnConfig(LlamaConfig):
        pass

    assert get_family(AutoConfig.for_model("stablelm")) is UNKNOWN_FAMILY
    assert OwnConfig.model_type == "llama" and get_family(OwnConfig()) is UNKNOWN_FAMILY
