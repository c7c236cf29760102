"""A LLaVA model that takes any projector, tile merge and language-model head. Its weights have LLaVA's names."""

import functools

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaModel,
    LlavaPreTrainedModel,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from harness.models.families import get_logit_transforms
from harness.models.vlm.anyres import AnyresLayout
from harness.models.vlm.families import CUSTOM_LLAVA
from harness.models.vlm.projectors import make_projector
from harness.models.vlm.settings import VisionSettings
from harness.models.vlm.vision_encoders import DualVisionEncoder, encode_tiles


class CustomLlavaConfig(LlavaConfig):
    """LLaVA's config. Its extra key `joined` holds the description of a `VlmSpec`."""

    model_type = CUSTOM_LLAVA


def get_vision_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Returns the configs of a VLM's one or two vision encoders."""
    configs = [config.vision_config]
    if second := getattr(config, "second_vision_config", None):
        configs.append(AutoConfig.for_model(**second))
    return configs


def init_projector(config: PreTrainedConfig, width: int) -> nn.Module:
    """Returns a randomly initialised projector for an assembled VLM."""
    widths = [encoder.hidden_size for encoder in get_vision_configs(config)]
    return make_projector(config.joined["connector"], VisionSettings(**config.joined["vision"]), widths, width)


def init_image_newline(width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(width) / width**0.5)


class CustomLlavaModel(LlavaModel):
    """The vision encoder, the projector and the language model, without its head."""

    config: CustomLlavaConfig

    def __init__(self, config: CustomLlavaConfig, language_model: PreTrainedModel) -> None:
        LlavaPreTrainedModel.__init__(self, config)
        encoders = list(map(AutoModel.from_config, get_vision_configs(config)))
        width = get_embedding_width(language_model)
        self.vision_tower = DualVisionEncoder(*encoders) if len(encoders) > 1 else encoders[0]
        self.multi_modal_projector = init_projector(config, width)
        if config.joined["vision"]["merge"] == "spatial_unpad":
            self.image_newline = init_image_newline(width)
        self.language_model = language_model
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, image_sizes: Tensor, **_: object) -> BaseModelOutputWithPooling:
        """Returns each image's embeddings. `pixel_values` holds the tiles of all the images."""
        layout = AnyresLayout.from_config(self.config, pixel_values.shape[-1])
        sizes = image_sizes.flip(1).tolist()
        vectors = self.multi_modal_projector(encode_tiles(self.vision_tower, self.config, pixel_values))
        newline = [self.image_newline[None]] if hasattr(self, "image_newline") else []
        embeddings = [
            torch.cat([tiles.flatten(0, 1), *newline])[layout.token_order(*size)]
            for size, tiles in zip(sizes, vectors.split([layout.tile_count(*size) for size in sizes]), strict=True)
        ]
        return BaseModelOutputWithPooling(pooler_output=embeddings)


class CustomLlavaForConditionalGeneration(LlavaForConditionalGeneration):
    """The whole VLM. It keeps the language model's own head and logit transforms, which LLaVA's class would drop."""

    config: CustomLlavaConfig

    def __init__(self, config: CustomLlavaConfig) -> None:
        LlavaPreTrainedModel.__init__(self, config)
        causal = AutoModelForCausalLM.from_config(config.text_config)
        self.model = CustomLlavaModel(config, causal.base_model)
        self.lm_head = causal.get_output_embeddings()
        embedding = next(name for name, module in self.named_modules() if module is causal.get_input_embeddings())
        self._tied_weights_keys = {"lm_head.weight": f"{embedding}.weight"}
        self.post_init()

    @functools.wraps(LlavaForConditionalGeneration.forward)
    def forward(self, *arguments: object, labels: Tensor | None = None, **options: object) -> ModelOutput:
        output = super().forward(*arguments, **options)
        logits = scale_and_softcap(output.logits, self.config.text_config)
        loss = None if labels is None else self.loss_function(logits, labels, vocab_size=logits.shape[-1])
        return type(output)(**{**output, "logits": logits, "loss": loss})


def scale_and_softcap(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Applies the scaling and soft-capping that follow the head of the language model with this config."""
    scale, divisor, softcap = get_logit_transforms(config)
    if scale:
        logits = logits * scale
    if divisor:
        logits = logits / divisor
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return logits


def get_embedding_width(language_model: PreTrainedModel) -> int:
    return int(language_model.get_input_embeddings().weight.shape[1])


AutoConfig.register(CUSTOM_LLAVA, CustomLlavaConfig)
AutoModelForImageTextToText.register(CustomLlavaConfig, CustomLlavaForConditionalGeneration)
