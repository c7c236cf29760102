"""Attaches a vision encoder and a new projector to a language model. The result has LLaVA's own class if that fits."""

import torch
import transformers
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    BaseImageProcessor,
    LlavaConfig,
    LlavaNextConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from harness.core.errors import UserError, first_line
from harness.core.types import IMAGE_TOKEN
from harness.models.families import get_logit_transforms
from harness.models.introspection import get_vocabulary_module_names, is_tied
from harness.models.io.expansion import init_token_embeddings
from harness.models.io.sources import ModelRepo, VlmSpec
from harness.models.policy import Policy
from harness.models.tiny_model import build_tiny_model
from harness.models.vlm.families import HAS_CLASS_TOKEN
from harness.models.vlm.image_processing import ImageTiler, get_tile_side, load_image_processor
from harness.models.vlm.modeling_llava import (
    CustomLlavaConfig,
    get_embedding_width,
    init_image_newline,
    init_projector,
    scale_and_softcap,
)
from harness.models.vlm.vision_encoders import DualVisionEncoder

ENCODER_KEYS = ("model.vision_tower", "model.second_tower")
PIXEL_SETTINGS = (
    "do_resize", "size", "resample", "do_center_crop", "crop_size", "do_rescale", "rescale_factor", "do_normalize",
    "image_mean", "image_std",
)  # fmt: skip


def assemble_vlm(policy: Policy, spec: VlmSpec | None) -> None:
    """Turns the policy into a VLM, if there is a spec. The new parts have weights only if the language model has."""
    if not spec:
        return
    causal = policy.lm
    embedding = causal.get_input_embeddings().weight
    token_id = policy.tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
    if token_id >= len(embedding):  # transformers embeds the image token before it replaces it
        init_token_embeddings(causal, [token_id])
    image_processor = _make_image_processor(spec)
    side = get_tile_side(image_processor)
    configs = [_load_encoder_config(key, repo) for key, repo in zip(ENCODER_KEYS, spec.towers, strict=False)]
    _check_encoders(configs, spec, side)
    config = _make_vlm_config(causal, configs, spec, token_id, side)
    with init_empty_weights(include_buffers=False):
        vlm = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    vlm.config.text_config = causal.config
    vlm.generation_config = causal.generation_config
    vlm.model.language_model = causal.base_model
    vlm.lm_head = causal.get_output_embeddings()
    if not embedding.is_meta:
        encoders = [_load_encoder(*each) for each in zip(ENCODER_KEYS, spec.towers, configs, strict=False)]
        vlm.model.vision_tower = DualVisionEncoder(*encoders) if len(encoders) > 1 else encoders[0]
        _init_new_parts(vlm, spec.seed)
    policy.attach_vision(vlm.eval(), ImageTiler(vlm.config, image_processor))


def _init_new_parts(vlm: PreTrainedModel, seed: int) -> None:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        vlm.model.multi_modal_projector = init_projector(vlm.config, get_embedding_width(vlm))
        if hasattr(vlm.model, "image_newline"):
            vlm.model.image_newline = init_image_newline(get_embedding_width(vlm))


def _make_vlm_config(
    causal: PreTrainedModel, encoders: list[PreTrainedConfig], spec: VlmSpec, token_id: int, side: int
) -> PreTrainedConfig:
    """Returns LLaVA's or LLaVA-NeXT's config if that class computes the same, and otherwise the custom one."""
    vision = spec.vision
    drops_first = vision.features == "patch" and HAS_CLASS_TOKEN[encoders[0].model_type]
    values = {
        "text_config": causal.config,
        "vision_config": encoders[0],
        "image_token_index": token_id,
        "vision_feature_layer": vision.layer,
        "vision_feature_select_strategy": "default" if drops_first else "full",
        "tie_word_embeddings": is_tied(causal),
        "joined": spec.describe(),
    }
    if len(encoders) > 1:
        values["second_vision_config"] = encoders[1].to_dict()
    if vision.aspect == "anyres":
        values["image_grid_pinpoints"] = _get_resolutions(spec, side)
    if spec.connector == "mlp2x_gelu" and _has_llava_head(causal):
        if vision.aspect != "anyres" and vision.merge != "spatial_unpad":
            return LlavaConfig(**values)
        if vision.aspect == "anyres" and vision.merge == "spatial_unpad" and side == encoders[0].image_size:
            return LlavaNextConfig(**values)
    return CustomLlavaConfig(**values)


def _has_llava_head(causal: PreTrainedModel) -> bool:
    """Returns whether LLaVA's class would build, tie and apply the head as the language model does."""
    is_plain = causal.get_output_embeddings().bias is None and not any(get_logit_transforms(causal.config))
    is_tied_as_usual = not is_tied(causal) or get_vocabulary_module_names(causal)[0] == "model.embed_tokens"
    return is_plain and is_tied_as_usual and get_embedding_width(causal) == causal.config.hidden_size


def _get_resolutions(spec: VlmSpec, side: int) -> list[list[int]]:
    return [[rows * side, columns * side] for rows, columns in spec.vision.grid]


def _make_image_processor(spec: VlmSpec) -> BaseImageProcessor:
    """Returns the first encoder's image processor, changed as `model.vision.aspect` asks."""
    repo = spec.towers[0]
    try:
        original = load_image_processor(repo.folder)
    except (OSError, ValueError) as error:
        raise UserError(f"{ENCODER_KEYS[0]}: {repo.name} has no image processor ({first_line(error)[:200]}).") from None
    if spec.vision.aspect == "square":
        return original
    values = {key: value for key, value in original.to_dict().items() if key in PIXEL_SETTINGS}
    # The whole square or tile is kept, where the encoder's own processor would crop a margin.
    side = get_tile_side(original)
    values |= {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}, "do_center_crop": True}
    if spec.vision.aspect == "pad":
        return transformers.LlavaImageProcessorPil(**values, do_pad=True)
    return transformers.LlavaNextImageProcessorPil(**values, image_grid_pinpoints=_get_resolutions(spec, side))


def _load_encoder_config(key: str, repo: ModelRepo) -> PreTrainedConfig:
    try:
        stored = AutoConfig.from_pretrained(repo.folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot read the config of {repo.name} ({first_line(error)[:200]}).") from None
    config = stored.vision_config if stored.model_type in ("clip", "siglip") else stored
    if config.model_type not in HAS_CLASS_TOKEN:
        raise UserError(f"{key}: {repo.name} is a {stored.model_type} model. Name a CLIP, SigLIP or DINOv2 one.")
    if config.model_type == "siglip_vision_model":
        config.vision_use_head = False  # the head pools the last layer, and only hidden states are used
    return config


def _check_encoders(encoders: list[PreTrainedConfig], spec: VlmSpec, side: int) -> None:
    """Checks that each encoder has the chosen layer and takes the tiles, and that two give equally many features."""
    layer = spec.vision.layer
    counts = []
    for key, config in zip(ENCODER_KEYS, encoders, strict=False):
        depth = config.num_hidden_layers
        if not -depth - 1 <= layer <= depth:
            raise UserError(f"model.vision.layer={layer}: {key} has {depth} layers. Choose one of them.")
        if config.model_type != "dinov2" and config.image_size != side:
            raise UserError(f"{key} takes {config.image_size} pixels a side, and is given {side}. Name another.")
        keeps_class_token = spec.vision.features == "cls_patch" and HAS_CLASS_TOKEN[config.model_type]
        counts.append((side // config.patch_size) ** 2 + keeps_class_token)
    if len(set(counts)) > 1:
        raise UserError(
            f"{ENCODER_KEYS[1]} gives {counts[1]} features, and the first {counts[0]}. Name one with equal patches."
        )


def _load_encoder(key: str, repo: ModelRepo, config: PreTrainedConfig) -> PreTrainedModel:
    repo.fetch_weights(key)
    try:
        model, report = AutoModel.from_pretrained(
            repo.folder, config=config, dtype="auto", use_safetensors=True, use_kernels=False, output_loading_info=True
        )
    except Exception as error:  # safetensors has an error class of its own
        raise UserError(f"{key}: cannot load {repo.name} ({first_line(error)[:200]}). Name another.") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{key}: {repo.name} lacks {missing[0]}. Name a whole model.")
    return model


@torch.no_grad()
def check_can_attach_vision(causal: PreTrainedModel) -> None:
    """A VLM keeps only the language model's backbone and head. Checks on a tiny copy that they give its logits."""
    config = causal.config
    is_known = config.model_type in transformers.CONFIG_MAPPING and type(config).__module__.startswith("transformers.")
    if is_known and config.get_text_config() is config:
        tiny = build_tiny_model(config, False, seed=0, dropout=False).eval()
        ids = torch.arange(4)[None]
        hidden = tiny.base_model(inputs_embeds=tiny.get_input_embeddings()(ids), use_cache=False).last_hidden_state
        logits = scale_and_softcap(tiny.get_output_embeddings()(hidden), tiny.config)
        if torch.allclose(logits, tiny(input_ids=ids, use_cache=False).logits, atol=1e-5):
            return
    raise UserError(
        f"{ENCODER_KEYS[0]}: a vision encoder cannot be attached to a {config.model_type} model, which is more than a "
        "backbone and a head. Name another model."
    )
