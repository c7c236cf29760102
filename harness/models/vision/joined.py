"""LLaVA's class, with any connector, merge and language head. Its weights have LLaVA's names."""

import functools
from typing import Any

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
)
from transformers.modeling_outputs import BaseModelOutputWithPooling

from harness.config.vision import Vision
from harness.models.head import finish_logits
from harness.models.vision.connectors import make_connector
from harness.models.vision.families import JOINED
from harness.models.vision.geometry import Geometry
from harness.models.vision.towers import TwoTowers, features_of


class JoinedConfig(LlavaConfig):
    model_type = JOINED


def tower_configs(config: Any) -> list[Any]:
    second = getattr(config, "second_vision_config", None)
    return [config.vision_config, *([AutoConfig.for_model(**second)] if second else [])]


def new_connector(config: Any, width: int) -> nn.Module:
    widths = [tower.hidden_size for tower in tower_configs(config)]
    return make_connector(config.joined["connector"], Vision(**config.joined["vision"]), widths, width)


def new_newline(width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(width) / width**0.5)


class JoinedModel(LlavaModel):
    config: JoinedConfig

    def __init__(self, config: JoinedConfig, language_model: Any) -> None:
        LlavaPreTrainedModel.__init__(self, config)
        towers, width = list(map(AutoModel.from_config, tower_configs(config))), embedding_width(language_model)
        self.vision_tower = TwoTowers(*towers) if len(towers) > 1 else towers[0]
        self.multi_modal_projector = new_connector(config, width)
        if config.joined["vision"]["merge"] == "spatial_unpad":
            self.image_newline = new_newline(width)
        self.language_model = language_model
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, image_sizes: Tensor, **_: Any) -> Any:
        """`pixel_values` holds the tiles of all the images."""
        geometry, sizes = Geometry.of(self.config, pixel_values.shape[-1]), image_sizes.flip(1).tolist()
        vectors = self.multi_modal_projector(features_of(self.vision_tower, self.config, pixel_values))
        newline = [self.image_newline[None]] if hasattr(self, "image_newline") else []
        arranged = [
            torch.cat([own.flatten(0, 1), *newline])[geometry.arrangement(*size)]
            for size, own in zip(sizes, vectors.split([geometry.tile_count(*size) for size in sizes]), strict=True)
        ]
        return BaseModelOutputWithPooling(pooler_output=arranged)


class JoinedForConditionalGeneration(LlavaForConditionalGeneration):
    config: JoinedConfig

    def __init__(self, config: JoinedConfig) -> None:
        LlavaPreTrainedModel.__init__(self, config)
        causal = AutoModelForCausalLM.from_config(config.text_config)
        self.model = JoinedModel(config, causal.base_model)
        self.lm_head = causal.get_output_embeddings()
        embedding = next(name for name, module in self.named_modules() if module is causal.get_input_embeddings())
        self._tied_weights_keys = {"lm_head.weight": f"{embedding}.weight"}
        self.post_init()

    @functools.wraps(LlavaForConditionalGeneration.forward)
    def forward(self, *arguments: Any, labels: Tensor | None = None, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        logits = finish_logits(output.logits, self.config.text_config)
        loss = None if labels is None else self.loss_function(logits, labels, vocab_size=logits.shape[-1])
        return type(output)(**{**output, "logits": logits, "loss": loss})


def embedding_width(language_model: Any) -> int:
    return int(language_model.get_input_embeddings().weight.shape[1])


AutoConfig.register(JOINED, JoinedConfig)
AutoModelForImageTextToText.register(JoinedConfig, JoinedForConditionalGeneration)
