"""The table of model families: what each `model_type` allows. This module needs no torch.

The table only permits. At start-up, `harness.models.packing.capabilities` compares each permitted optimization with the
model's own forward pass, and drops any that differs. A family that is not listed is permitted everything but fused
decoder layers, so that those probes alone decide for it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

LOGIT_SCALE = "logit_scale"
LOGIT_DIVISOR = "logits_scaling"
LOGIT_SOFTCAP = "final_logit_softcapping"
LOGIT_KEYS = (LOGIT_SCALE, LOGIT_DIVISOR, LOGIT_SOFTCAP)
EXPERTS = ("gate_up_proj", "down_proj")


class LayerNorms(NamedTuple):
    """The names of the norms in a decoder layer, by their place. None means that the place has none."""

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    after_mlp: str | None


LLAMA_NORMS = LayerNorms("input_layernorm", None, "post_attention_layernorm", None)
GEMMA_NORMS = LayerNorms(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
OLMO_NORMS = LayerNorms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


@dataclass(frozen=True)
class ModelFamily:
    """What the models of one `model_type` allow."""

    packing: bool = True
    """Whether sequences may be concatenated without padding, with our attention in place of the model's."""
    prefix_sharing: bool = True
    """Whether packed sequences that start alike may share one copy of their prefix."""
    fused_norm: bool = False
    """Whether it has RMSNorm layers that compute what Llama's or Gemma's do."""
    fused_mlp: bool = False
    """Whether it has gated MLPs that compute what Llama's do."""
    layer_norms: LayerNorms | None = None
    """Where its decoder layers have their norms, if they are otherwise like Llama's, and so can be fused as a whole."""
    expert_tensors: tuple[str, ...] | None = ()
    """The names of the 3-D parameters that each stack a layer's experts. None finds them by shape and module name."""
    logit_transforms: tuple[str, ...] = ()
    """The config keys by which it scales or soft-caps its logits, which a VLM that is built from it must repeat."""


def _padded(family: ModelFamily) -> ModelFamily:
    return replace(family, packing=False, prefix_sharing=False)


def _hybrid(family: ModelFamily) -> ModelFamily:
    return replace(family, prefix_sharing=False)


_PLAIN = ModelFamily()
_NORM = ModelFamily(fused_norm=True)
_GATED = replace(_NORM, fused_mlp=True)
_GATED_MOE = replace(_GATED, expert_tensors=EXPERTS)
_LLAMA = replace(_GATED, layer_norms=LLAMA_NORMS)
_LLAMA_MOE = replace(_LLAMA, expert_tensors=EXPERTS)
_GEMMA = replace(_GATED, layer_norms=GEMMA_NORMS, logit_transforms=(LOGIT_SOFTCAP,))
_OLMO = replace(_GATED, layer_norms=OLMO_NORMS)
_COHERE = ModelFamily(fused_mlp=True, logit_transforms=(LOGIT_SCALE,))
# In an encoder, a prefix attends to what follows it.
_ENCODER = ModelFamily(prefix_sharing=False)

MODEL_FAMILIES: dict[str, ModelFamily] = {
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "deepseek_v3": _GATED_MOE,
    "gemma": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": replace(_GEMMA, layer_norms=None, expert_tensors=EXPERTS),
    "glm4": _NORM,
    "glm4_moe": _LLAMA_MOE,
    "gpt2": _PLAIN,
    "gpt_neox": _PLAIN,
    "granite": replace(_LLAMA, logit_transforms=(LOGIT_DIVISOR,)),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA_MOE, fused_mlp=False),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "olmoe": ModelFamily(fused_norm=True, expert_tensors=EXPERTS),
    "phi": _PLAIN,
    "phi3": _NORM,
    "phimoe": ModelFamily(expert_tensors=EXPERTS),
    "qwen2": _LLAMA,
    "qwen2_moe": _LLAMA_MOE,
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA_MOE,
    "smollm3": _LLAMA,
    "gpt_oss": replace(_NORM, expert_tensors=EXPERTS),
    "llama4_text": replace(_NORM, expert_tensors=EXPERTS),
    # Hybrid models, which have recurrent or convolutional layers beside their attention.
    "granitemoehybrid": _hybrid(
        ModelFamily(fused_norm=True, expert_tensors=EXPERTS, logit_transforms=(LOGIT_DIVISOR,))
    ),
    "lfm2": _hybrid(_NORM),
    "nemotron_h": _hybrid(replace(_NORM, expert_tensors=("up_proj", "down_proj"))),
    "qwen3_5_text": _hybrid(_GATED),
    "qwen3_5_moe_text": _hybrid(_GATED_MOE),
    "qwen3_next": _hybrid(_GATED_MOE),
    # One has ALiBi, which our attention does not compute, and the other has no attention.
    "bloom": _padded(_PLAIN),
    "mamba": _padded(_NORM),
    # Encoders, for embedding models.
    "bert": _ENCODER,
    "modernbert": _ENCODER,
    "mpnet": _padded(_ENCODER),
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
}

REFUSED_FAMILIES = {"reformer": "it trains only on rows whose length is a multiple of its chunks"}
"""The reason for each family that cannot be trained, and that would pass the start-up probe."""

UNKNOWN_FAMILY = replace(_GATED, expert_tensors=None, logit_transforms=LOGIT_KEYS)


def get_family(config: PreTrainedConfig) -> ModelFamily:
    """Returns the family of a model. For a multimodal model, that is the family of its language model."""
    config = config.get_text_config()
    # A model's own code may reuse a listed `model_type` for another architecture.
    if not type(config).__module__.startswith("transformers."):
        return UNKNOWN_FAMILY
    return MODEL_FAMILIES.get(config.model_type, UNKNOWN_FAMILY)


class LogitTransforms(NamedTuple):
    """What a model does to its logits after the head, in this order. None leaves a step out."""

    scale: float | None
    divisor: float | None
    softcap: float | None


def get_logit_transforms(config: PreTrainedConfig) -> LogitTransforms:
    """Reads the transforms from a language model's config, and ignores the keys that its family ignores."""
    applied = get_family(config).logit_transforms
    return LogitTransforms(*(getattr(config, key, None) if key in applied else None for key in LOGIT_KEYS))
