"""The settings of the `model` group."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from harness.core.errors import UserError, not_one_of
from harness.core.settings.base import (
    SCRATCH,
    BaseSettings,
    Location,
    Locations,
    SettingsContext,
    split_at_commas,
    to_absolute,
)
from harness.core.settings.capabilities import EVERY_WEIGHT, EXACT_BASE, FROZEN_BASE, QUANTIZED_BASE, QUANTIZED_WEIGHTS
from harness.core.settings.field_types import Fraction, ModuleKind
from harness.core.settings.template_names import LLAVA_ENDINGS, NAMED_TEMPLATES
from harness.core.settings.vlm_components import VlmComponent
from harness.models.vlm.settings import AUTO, DEFAULT_VISION_ENCODER, MLP_PROJECTOR, PROJECTORS, VisionSettings

VOCABULARY_KINDS: frozenset[ModuleKind] = frozenset({"embedding", "head"})
BACKBONE_LR_KEYS = ("backbone_lr_scale", "backbone_lr_steps")


class TransferSettings(BaseSettings):
    """How a model's weights are interpolated with a reference's before training. The keys act in this order."""

    path_keys = frozenset({"reference"})

    reference: Location | None = None
    """The model, run or checkpoint whose weights are interpolated with those of `model.name`. It must have the same
    shape. Null is a fresh initialisation.
    """
    embedding_alpha: Fraction = 1.0
    """The share of `model.name` in the interpolated input embedding. The rest comes from `model.transfer.reference`."""
    head_alpha: Fraction = 1.0
    """The share of `model.name` in the interpolated language-model head."""
    match_rms: bool = False
    """Whether to scale each backbone tensor to the root mean square of the same tensor in `model.transfer.reference`.
    The backbone is everything but the input embedding and the head.
    """
    backbone_alpha: Fraction = 1.0
    """The share of `model.name` in the interpolated backbone, which is every tensor but the input embedding and the
    head.
    """
    fresh_top_layers: NonNegativeInt = 0
    """The number of last layers whose weights are taken from `model.transfer.reference`."""
    down_alpha: Fraction = 1.0
    """The share that the MLPs' down projections keep in a last interpolation with `model.transfer.reference`."""
    norm_alpha: Fraction = 1.0
    """The share that the normalisation layers keep in a last interpolation with `model.transfer.reference`."""
    backbone_lr_scale: Fraction | None = None
    """A factor on the backbone's learning rate in the first `backbone_lr_steps` steps. It does not apply to the input
    embedding, the head, or modules whose alpha is 0.
    """
    backbone_lr_steps: NonNegativeInt = 0
    """The number of steps at the start of the run to which `backbone_lr_scale` applies."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if len(self.changed_keys(*BACKBONE_LR_KEYS)) == 1:
            raise ValueError("model.transfer.backbone_lr_scale and backbone_lr_steps go together. Set both")
        if self.reference and not self.rewrites:
            raise ValueError("model.transfer.reference is set, and nothing is taken from it. Set an alpha below 1")
        return self

    @property
    def rewrites(self) -> bool:
        """Whether any weight is changed."""
        return bool(self.changed_keys(*type(self).model_fields.keys() - {"reference", *BACKBONE_LR_KEYS}))

    def alphas(self) -> dict[ModuleKind, float]:
        return {
            "embedding": self.embedding_alpha,
            "head": self.head_alpha,
            "mlp_down": self.down_alpha,
            "norm": self.norm_alpha,
        }

    def full_lr_kinds(self) -> frozenset[ModuleKind]:
        """Returns the kinds of module that `backbone_lr_scale` does not apply to."""
        return VOCABULARY_KINDS | {kind for kind, alpha in self.alphas().items() if not alpha}


TEMPLATE_INPUTS = ("messages", "tools", "add_generation_prompt")
NEW_TOKENIZERS = ("char", "byte", "bpe", "ids")
MIN_BPE_VOCAB_SIZE = 257
CAUSAL_LM_KEYS = (
    "tokenizer", "chat_template", "chat_template_kwargs", "vision_tower", "connector", "image_processor", "new_tokens",
    "router_loss", "transfer",
)  # fmt: skip


class QuantizationSettings(BaseSettings):
    """How the frozen linear layers are quantized."""

    bits: Literal[4, 8] | None = None
    """The number of bits to which the frozen linear layers are quantized; 8 uses LLM.int8. Null leaves them
    unquantized.
    """
    type: Literal["nf4", "fp4"] = "nf4"
    """The data type of weights that are quantized to 4 bits."""
    double: bool = True
    """Whether to use double quantization, which quantizes the scales of the 4-bit blocks too."""
    parts: Annotated[list[VlmComponent], BeforeValidator(split_at_commas), Field(min_length=1)] = ["language_model"]
    """The components of the model to quantize. A VLM also has `tower` (the vision encoder) and `connector` (the
    projector).
    """
    experts: bool = True
    """Whether the experts of a mixture of experts are quantized too."""

    @model_validator(mode="after")
    def _check_keys_suit_bits(self) -> Self:
        if self.bits != 4 and (keys := self.changed_keys("type", "double")):
            raise ValueError(f"model.quantization.{keys[0]} works only with model.quantization.bits=4. Remove it")
        if self.changed_keys("parts") and not self.bits:
            raise ValueError("model.quantization.parts needs model.quantization.bits. Set that too")
        return self


class ModelSettings(BaseSettings):
    """Which model a run starts from, what is added to it, and how it runs."""

    hash_exempt = frozenset({"trust_remote_code", "fast_path", "attention"})
    path_keys = frozenset(
        {
            "name", "revision", "adapters", "chat_template", "tokenizer_revision",
            "vision_tower", "tower_revision", "second_tower", "second_tower_revision",
        }
    )  # fmt: skip

    name: Location
    """The model to start from: a Hub id, a model or adapter folder, a run folder or a checkpoint. The prefix `scratch:`
    takes only the architecture, with new weights.
    """
    config: dict[str, object] = {}
    """Overrides for the transformers config of a `scratch:` model, such as `num_hidden_layers`."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    adapters: Locations = []
    """The LoRA adapters or runs to apply to the model, in order."""
    tokenizer: Location | None = None
    """The tokenizer: a Hub id, a folder, or `char`, `byte`, `bpe` or `ids` to build one. Null takes the model's own."""
    vocab_size: Annotated[int, Field(ge=2, le=2**21)] | None = None
    """The vocabulary size of a new `bpe` or `ids` tokenizer, including its EOS token."""
    tokenizer_revision: str | None = None
    """The tokenizer's branch, tag or commit on the Hub."""
    chat_template: str | None = None
    """The chat template: a Jinja file, `plain`, or one of LLaVA's formats. Null takes the tokenizer's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Options for the chat template, such as `enable_thinking`. They are saved as the template's defaults, and an
    example may override them.
    """
    system_prompt: str | None = None
    """The system prompt of LLaVA's conversation formats, for an example that has no system message."""
    vision_tower: Location | None = None
    """The CLIP, SigLIP or DINOv2 vision encoder to attach to the language model. `auto` is the model's own encoder if
    it has one, and otherwise SigLIP.
    """
    tower_revision: str | None = None
    """The vision encoder's branch, tag or commit on the Hub."""
    second_tower: Location | None = None
    """A second vision encoder for a mixture of features. It is given the same pixels as the first."""
    second_tower_revision: str | None = None
    """The second vision encoder's branch, tag or commit on the Hub."""
    connector: str | None = None
    """The projector from the vision encoder to the language model: `identity`, `linear`, `mlp<N>x_gelu`, `resampler`,
    `qformer` or `mof_mlp`. Null is an MLP.
    """
    vision: VisionSettings = VisionSettings()
    image_processor: dict[str, JsonValue] = {}
    """Overrides for the image processor of a pretrained VLM, such as `do_image_splitting`."""
    pooling: Literal["mean", "cls", "lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"] | None = None
    """How `stage=embed` pools the tokens of a text into one embedding. Null is the model's own pooling, and otherwise
    `lasttoken` for a decoder or `mean` for an encoder.
    """
    pool_prompt: bool | None = None
    """Whether an embedding model pools the tokens of the prompt too, or only attends to them. Null is the model's own
    setting, and otherwise true.
    """
    new_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(split_at_commas)] = []
    """The tokens to add to the vocabulary. The input embedding and the language-model head are then trained."""
    expand_layers: NonNegativeInt = 0
    """The number of layers to add to the model, as in LLaMA-Pro. They are spread evenly, and start as the identity."""
    transfer: TransferSettings = TransferSettings()
    quantization: QuantizationSettings = QuantizationSettings()
    router_loss: NonNegativeFloat = 0.0
    """The weight of each sequence's load-balancing loss, for a mixture of experts."""
    trust_remote_code: bool = False
    """Whether to run the Python files that come with the model."""
    fast_path: bool = True
    """Whether to use the padding-free forward pass and fused layers where the model allows them. False forces the
    padded forward pass.
    """
    attention: Literal["eager", "sdpa", "flash_attention_2"] | None = None
    """The attention implementation for the padded forward pass, sampling and vision encoders. Null leaves the choice to
    transformers.
    """

    @field_validator("chat_template")
    @classmethod
    def _make_template_path_absolute(cls, template: str | None) -> str | None:
        return template if template in (None, *NAMED_TEMPLATES) else to_absolute(str(template))

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_are_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if invalid := [key for key in options if not key.isidentifier() or key in TEMPLATE_INPUTS]:
            raise ValueError(f"'{invalid[0]}' is no option of a chat template. Remove it")
        return options

    @field_validator("vision_tower", "second_tower", mode="before")
    @classmethod
    def _drop_family(cls, tower: object) -> object:
        """Removes the prefix that TinyLLaVA's users write. The encoder's config gives the family anyway."""
        return re.sub(r"^(clip|siglip|dinov2|mof):", "", tower) if isinstance(tower, str) else tower

    @field_validator("connector")
    @classmethod
    def _check_connector_exists(cls, connector: str | None) -> str | None:
        if connector not in (None, *PROJECTORS) and not MLP_PROJECTOR.fullmatch(str(connector)):
            raise UserError(not_one_of("model.connector", connector, PROJECTORS))
        return connector

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        self.vision.validate_against(self.connector or (self.second_tower and "mof_mlp"))
        if self.system_prompt is not None and self.chat_template not in LLAVA_ENDINGS:
            raise ValueError("model.system_prompt works only with model.chat_template=llava and its like. Remove it")
        for key, subject in (
            ("tokenizer_revision", "tokenizer"),
            ("tower_revision", "vision_tower"),
            ("second_tower", "vision_tower"),
            ("second_tower_revision", "second_tower"),
        ):
            if getattr(self, key) and not getattr(self, subject):
                raise ValueError(f"model.{key} needs model.{subject}, which is not set. Set it too")
        return self

    @model_validator(mode="after")
    def _check_can_be_made(self) -> Self:
        if self.config and not self.is_from_scratch:
            raise ValueError(f"model.config is for a model with new weights. Name one as model.name={SCRATCH}NAME")
        if self.is_from_scratch and (keys := self.changed_keys("transfer", "adapters")):
            raise ValueError(f"model.{keys[0]} needs trained weights, and model.name={self.name} has none. Remove one")
        if (self.tokenizer in ("bpe", "ids")) != bool(self.vocab_size):
            raise ValueError("model.vocab_size goes with model.tokenizer=bpe or ids. Set both, or neither")
        if self.tokenizer == "bpe" and (self.vocab_size or 0) < MIN_BPE_VOCAB_SIZE:
            raise ValueError(
                f"model.vocab_size must hold all bytes and an EOS token. Give {MIN_BPE_VOCAB_SIZE} or more"
            )
        return self

    @property
    def is_from_scratch(self) -> bool:
        return self.name.startswith(SCRATCH)

    @property
    def made_by(self) -> str | None:
        """The setting through which the run starts from weights that no file holds."""
        if self.is_from_scratch:
            return f"model.name={self.name}"
        if self.tokenizer in NEW_TOKENIZERS:
            return f"model.tokenizer={self.tokenizer}"
        return "model.transfer" if self.transfer.rewrites else None

    def validate_against(self, *, embeds: bool) -> None:
        """Raises `UserError` for a key that does not apply to an embedding model, or that applies only to one."""
        if embeds and self.is_from_scratch:
            raise UserError(f"stage=embed starts from a trained model. Remove {SCRATCH} from model.name.")
        if embeds and (keys := self.changed_keys(*CAUSAL_LM_KEYS)):
            raise UserError(f"model.{keys[0]} does not apply to stage=embed. Remove it.")
        if not embeds and (keys := self.changed_keys("pooling", "pool_prompt")):
            raise UserError(f"model.{keys[0]} is for stage=embed. Remove it, or use that stage.")

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        for key in self.vision.get_unused_keys(self.connector):
            yield f"model.vision.{key} does nothing with model.connector={self.connector}."

    @property
    def tower_name(self) -> str | None:
        """The vision encoder to attach to a language model, with `auto` resolved."""
        return DEFAULT_VISION_ENCODER if self.vision_tower == AUTO else self.vision_tower

    @property
    def template_file(self) -> Path | None:
        return Path(self.chat_template) if self.chat_template and self.chat_template not in NAMED_TEMPLATES else None

    def needs(self) -> Mapping[str, str]:
        needs = {EVERY_WEIGHT: f"{self.made_by} makes weights that no file holds"} if self.made_by else {}
        if not self.quantization.bits:
            return needs
        return needs | {
            FROZEN_BASE: "model.quantization.bits makes weights that cannot train",
            QUANTIZED_WEIGHTS: "model.quantization.bits makes weights that it would hold whole until the backward pass",
        }

    def offers(self) -> frozenset[str]:
        return frozenset({QUANTIZED_BASE if self.quantization.bits else EXACT_BASE})

    def packages(self) -> Mapping[str, str]:
        return {"bitsandbytes": "model.quantization.bits"} if self.quantization.bits else {}
