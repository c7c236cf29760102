"""The settings of `method=lora`, which presets such as `qlora` and `dora` share."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from harness.core.settings.base import BaseSettings, ConfigValues, Names, SettingsContext, as_list
from harness.core.settings.capabilities import ADAPTIVE, EXACT_BASE, QUANTIZED_BASE, WHOLE_GRADIENTS
from harness.core.settings.registry import register
from harness.methods.settings import ALL, AdapterSettings
from harness.models.adapters.constants import CLASSIFIER_HEADS, EXACT_SVD, PeftConfigDict

KEYS_BY_PEFT_FIELD = {
    "r": "method.rank", "lora_alpha": "method.alpha", "lora_dropout": "method.dropout", "bias": "method.bias",
    "target_modules": "method.target", "modules_to_save": "method.extra_modules", "use_dora": "method.dora",
    "use_rslora": "method.rslora", "layers_to_transform": "method.layers", "layer_replication": "model.expand_layers",
    "trainable_token_indices": "method.untrained_tokens",
}  # fmt: skip


_NOT_MICRO_BATCH_INVARIANT = "its gradient would depend on the micro-batches"
_SET_BY_THE_HARNESS = "the harness sets it"
REFUSED_FIELDS = {
    "alora_invocation_tokens": "it finds its tokens in PEFT's own wrapper, which packed sequences do not go through",
    "arrow_config": "it routes among adapters that are already trained, and trains nothing",
    "kasa_config": "it truncates the base model's weights, which an adapter's files do not describe",
    "loftq_config": "the initialisation loftq takes its bits from model.quantization.bits, and makes one iteration",
    "megatron_config": "it is for Megatron's layers",
    "megatron_core": "it is for Megatron's layers",
    "monteclora_config": f"it samples noise in every pass, so {_NOT_MICRO_BATCH_INVARIANT}",
    "qalora_group_size": "it is for GPTQ models, which are not loaded",
    "use_qalora": "it is for GPTQ models, which are not loaded",
    "velora_config": f"it compresses activations by their mean in each pass, so {_NOT_MICRO_BATCH_INVARIANT}",
    "ensure_weight_tying": _SET_BY_THE_HARNESS,
    "fan_in_fan_out": _SET_BY_THE_HARNESS,
    "layers_pattern": _SET_BY_THE_HARNESS,
    "runtime_config": _SET_BY_THE_HARNESS,
}
"""The reason for each field of `LoraConfig` that is not taken."""
DATA_INITS = ("eva", "corda", "astra", "lora_ga")
"""The initialisations that run the model on training examples."""
COMPUTED_INITS = (*DATA_INITS, "olora")
"""The initialisations that PEFT computes on a copy of the model."""
SUBTRACTED_INITS = ("corda", "astra", "lora_ga", "olora")
"""Those whose B·A is not zero, and is subtracted from the weight as PiSSA's is."""


class PeftOptions(BaseSettings):
    """The fields of PEFT's `LoraConfig` that have no key of their own."""

    rank_pattern: dict[str, PositiveInt] = {}
    """The LoRA ranks of single modules, by a pattern that matches the end of the module's name."""
    alpha_pattern: dict[str, PositiveFloat] = {}
    """The LoRA alphas of single modules, by a pattern that matches the end of the module's name."""
    exclude_modules: Names = []
    """The modules to exclude from `method.target`, as suffixes of their names."""
    init_lora_weights: Literal[
        True, False, "gaussian", "orthogonal", "nora", "mica", "olora", "loftq", "eva", "corda", "astra", "lora_ga"
    ] = True
    """How LoRA's matrices A and B are initialised. `eva`, `corda`, `astra` and `lora_ga` use training examples."""
    eva_config: dict[str, JsonValue] = {}
    """The fields of PEFT's `EvaConfig`, such as `rho`."""
    corda_config: dict[str, JsonValue] = {}
    """The fields of PEFT's `CordaConfig`, such as `corda_method`."""
    astra_config: dict[str, JsonValue] = {}
    """The fields of PEFT's `AstraConfig`."""
    lora_ga_config: dict[str, JsonValue] = {}
    """The fields of PEFT's `LoraGAConfig`, such as `direction`."""
    use_bdlora: dict[str, JsonValue] = {}
    """The fields of PEFT's `BdLoraConfig`, which makes A or B block-diagonal."""
    lora_bias: bool = False
    """Whether LoRA's B matrix has a bias. Every adapted layer must then have a bias of its own to merge it into."""
    target_parameters: Names = []
    """The parameters that get an adapter, as suffixes of their names, such as the fused `experts.down_proj`."""

    @model_validator(mode="after")
    def _check_configs_apply(self) -> Self:
        for init in DATA_INITS:
            options = getattr(self, f"{init}_config")
            if options and self.init_lora_weights != init:
                raise ValueError(f"method.peft.{init}_config needs method.peft.init_lora_weights={init}. Set it too")
            if files := sorted({"cache_file", "covariance_file"} & options.keys()):
                raise ValueError(
                    f"method.peft.{init}_config.{files[0]} names a pickle. Remove it: the result is cached"
                )
        return self


@register("lora")
class LoraSettings(AdapterSettings):
    """The settings of LoRA. A plug-in may subclass them, and name its own subclass of `Lora` as `implementation`."""

    implementation = "harness.methods.lora.method:Lora"
    default_lr_scale = 10.0
    supports_vlm_adapters = True
    allows_frozen_lm = True

    rank: PositiveInt = 8
    """The rank of the LoRA update, which is the inner dimension of its matrices A and B."""
    alpha: NonNegativeFloat | None = None
    """The LoRA alpha, which scales the update by alpha / rank. Null or 0 means twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout probability on the adapter's input."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases are trained beside the adapter."""
    rslora: bool = False
    """Whether to use rank-stabilised LoRA, which scales the update by alpha / √rank."""
    dora: bool = False
    """Whether to use DoRA, which trains the magnitude of each row of a weight separately from its direction."""
    pissa: bool = False
    """Whether to use PiSSA, which initialises LoRA's A and B from each weight's top singular vectors."""
    pissa_iterations: Annotated[int, Field(ge=EXACT_SVD)] = 4
    """The number of iterations of PiSSA's randomised SVD. -1 uses the exact SVD."""
    calibration_examples: PositiveInt = 256
    """The number of training examples for an initialisation that uses data, such as `eva`."""
    freeze_a: bool = False
    """Whether to use LoRA-FA, which freezes A, and corrects the gradient of B for that."""
    lr_ratio: PositiveFloat | None = None
    """The factor of LoRA+ on the learning rate of the B matrices and of one-dimensional parameters. Null turns LoRA+
    off.
    """
    embedding_lr: NonNegativeFloat = 1e-6
    """The peak learning rate of an embedding adapter's B matrix, under LoRA+."""
    experts: bool = True
    """Whether `method.target=all` includes the experts of a mixture of experts, each at the full rank."""
    new_adapter: bool = False
    """Whether to merge the model's last adapter and start a new one, instead of continuing to train it."""
    peft: PeftOptions = PeftOptions()

    @field_validator("peft", mode="before")
    @classmethod
    def _reject_fields_with_own_keys(cls, options: object) -> object:
        if isinstance(options, dict) and (fields := [field for field in options if field in KEYS_BY_PEFT_FIELD]):
            raise ValueError(f"{fields[0]} has a key of its own. Use {KEYS_BY_PEFT_FIELD[fields[0]]}")
        if isinstance(options, dict) and (fields := [field for field in options if field in REFUSED_FIELDS]):
            raise ValueError(f"method.peft.{fields[0]} is not supported: {REFUSED_FIELDS[fields[0]]}. Remove it")
        if isinstance(options, dict) and str(options.get("init_lora_weights")).startswith("pissa"):
            raise ValueError("method.peft.init_lora_weights: PiSSA has a key of its own. Use method.pissa=true")
        return options

    @model_validator(mode="after")
    def _check_options_apply(self) -> Self:
        for key, switch in (("pissa_iterations", "pissa"), ("embedding_lr", "lr_ratio")):
            if self.changed_keys(key) and not getattr(self, switch):
                raise ValueError(f"method.{key} applies with method.{switch}, which is not set. Set it too")
        if self.pissa and (keys := self.peft.changed_keys("init_lora_weights", "target_parameters", "lora_bias")):
            raise ValueError(f"method.pissa does not work with method.peft.{keys[0]}. Keep one")
        if self.parts.language_model != "method" and (keys := self.changed_keys("layers", "llama_pro")):
            raise ValueError(
                f"method.{keys[0]} is for the language model, where method.parts turns LoRA off. Remove it"
            )
        if self.trainable and self.changed_keys("rank"):
            raise ValueError("method.trainable chooses the rank, and method.rank is set too. Keep one")
        if not self.trainable:  # otherwise the rank is not known yet
            object.__setattr__(self, "alpha", self.alpha or 2.0 * self.rank)
        return self

    @model_validator(mode="after")
    def _check_initialisation(self) -> Self:
        init = self.peft.init_lora_weights
        if self.changed_keys("calibration_examples") and init not in DATA_INITS:
            raise ValueError("method.calibration_examples is for an initialisation that uses data. Remove it")
        structure_keys = self.peft.changed_keys("target_parameters", "lora_bias", "use_bdlora")
        if self.init_key and structure_keys:
            raise ValueError(f"{self.init_key} does not work with method.peft.{structure_keys[0]}. Keep one")
        if self.freeze_a and (
            self.has_fixed_halves or init == "mica" or {"target_parameters", "use_bdlora"} & {*structure_keys}
        ):
            raise ValueError("method.freeze_a needs plain matrices A and B on linear layers. Remove it")
        return self

    @property
    def init_key(self) -> str | None:
        """The setting that has A and B computed from the weights or the data, for messages. None if they are random."""
        if self.pissa:
            return "method.pissa"
        init = self.peft.init_lora_weights
        return f"method.peft.init_lora_weights={init}" if init in (*COMPUTED_INITS, "loftq") else None

    @property
    def key_that_skips_experts(self) -> str | None:
        """The setting that PEFT supports only on linear layers, and so not on stacked experts."""
        keys = [*self.changed_keys("dora", "pissa", "freeze_a")]
        keys += [f"peft.{key}" for key in self.peft.changed_keys("lora_bias", "use_bdlora")]
        if self.peft.init_lora_weights not in (True, False, "gaussian"):
            keys.append("peft.init_lora_weights")
        return f"method.{keys[0]}" if keys else None

    @property
    def has_fixed_halves(self) -> bool:
        """Whether the adapter has twice the rank, with a fixed half that cancels its initial value."""
        return self.pissa or self.peft.init_lora_weights in SUBTRACTED_INITS

    def with_rank(self, rank: int) -> Self:
        """Returns the settings with this rank in place of `trainable`."""
        return self.model_copy(update={"rank": rank, "alpha": self.alpha or 2.0 * rank, "trainable": None})

    def needs(self) -> Mapping[str, str]:
        needs = {}
        if self.has_fixed_halves:
            needs[EXACT_BASE] = f"{self.init_key} factors weights that quantizing would change"
        if self.peft.init_lora_weights == "loftq":
            needs[QUANTIZED_BASE] = "LoftQ initialises the adapter from the error of quantizing"
        if self.freeze_a:
            needs[WHOLE_GRADIENTS] = "LoRA-FA multiplies each whole gradient by a matrix"
            needs[ADAPTIVE] = "LoRA-FA is defined for AdamW"
        return needs

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        if self.dropout and not context.allows_dropout:
            yield f"stage={context.stage_name} turns all dropout off, method.dropout too."

    @property
    def amplifies_rounding(self) -> bool:  # type: ignore[override]
        return self.init_key is not None

    def verify_overrides(self) -> dict[str, object]:
        return super().verify_overrides() | (
            {"rank": min(self.rank, 4)} if self.init_key and not self.trainable else {}
        )

    @property
    def continues_adapter(self) -> bool:
        return not self.new_adapter

    @property
    def leaves_base_unchanged(self) -> bool:
        starts_at_zero = self.peft.init_lora_weights not in (False, "orthogonal", "mica", "loftq")
        return self.bias == "none" and starts_at_zero and not self.peft.target_parameters

    def with_adapter_config(self, adapter_config: PeftConfigDict) -> Self:
        saved = settings_from_peft_config(adapter_config)
        return self.model_copy(update={key: saved[key] for key in saved.keys() - self.model_fields_set})


def settings_from_peft_config(adapter_config: PeftConfigDict) -> ConfigValues:
    """Returns the values of a saved PEFT config under the keys of `LoraSettings`."""
    return {
        "rank": adapter_config["r"],
        "alpha": float(adapter_config["lora_alpha"]),
        "dropout": adapter_config.get("lora_dropout", 0.0),
        "bias": adapter_config.get("bias", "none"),
        "rslora": adapter_config.get("use_rslora", False),
        "dora": adapter_config.get("use_dora", False),
        "target": sorted(
            as_list(adapter_config.get("target_modules")) or [ALL] * (not adapter_config.get("target_parameters"))
        ),
        "extra_modules": sorted(set(adapter_config.get("modules_to_save") or ()) - CLASSIFIER_HEADS),
    }
