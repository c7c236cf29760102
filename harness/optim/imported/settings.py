"""The settings of an optimizer that `_target_` names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, Field, JsonValue, PositiveFloat, field_validator, model_validator

from harness.core.settings.base import ConfigValues, import_implementation
from harness.core.settings.capabilities import FIXED_TRAINABLE_SET, UNSHARDED, WHOLE_GRADIENTS
from harness.core.settings.field_types import ParameterRole
from harness.core.settings.registry import register
from harness.core.user_code import get_ref_file, to_absolute_ref
from harness.optim.settings import OptimizerSettings

IMPORTED = "imported"
TARGET_KEY = "_target_"
HYDRA_KEYS = ("_partial_", "_convert_", "_recursive_")
"""Hydra's other instructions for building an object. The harness always adds the parameters itself."""
PACKAGES = {"apollo_torch": "apollo-torch", "pytorch_optimizer": "pytorch-optimizer", "schedulefree": "schedulefree"}
"""The package of each module that a preset names."""


@register(IMPORTED)
class ImportedOptimizerSettings(OptimizerSettings):
    """The settings of any torch optimizer. Every key that is not listed here is an argument of its class."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    implementation = "harness.optim.imported.optimizer:ImportedOptimizer"
    amplifies_rounding = True  # SOAP, for one, takes an eigenbasis at its first step

    target: str = Field(alias="_target_")
    """The optimizer's class, as `MODULE.CLASS` or `FILE.py:CLASS`. Other keys of the group are its arguments."""
    update_scope: Literal["model", "tensor", "element"] = "model"
    """What the update of one weight depends on. `model` runs only unsharded, `tensor` gets whole tensors under FSDP,
    and `element` runs on the shards.
    """
    group_options: dict[str, JsonValue] = {}
    """The entries that are added to every parameter group."""
    matrix_options: dict[str, JsonValue] = {}
    """The entries that are added to the groups of the layers' matrices, which exclude the embedding and the head."""
    lr_scale: PositiveFloat = 1.0
    """The factor on the default learning rate of the stage and the method. It does not apply to `optimizer.lr`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_hydra_keys(cls, values: ConfigValues) -> ConfigValues:
        for key, value in values.items():
            if isinstance(value, Mapping) and TARGET_KEY in value:
                raise ValueError(f"optimizer.{key} has a {TARGET_KEY} of its own. Build it in a subclass of yours")
        return {key: value for key, value in values.items() if key not in HYDRA_KEYS} | {"name": IMPORTED}

    @field_validator("target")
    @classmethod
    def _make_reference(cls, target: str) -> str:
        if ":" not in (reference := to_absolute_ref(target)):
            raise ValueError("must name a class with its module, as in torch.optim.RAdam")
        return reference

    def __hash__(self) -> int:
        return hash(self.target)

    @property
    def arguments(self) -> dict[str, object]:
        """The arguments of the class, other than the learning rate and the weight decay."""
        given = self.model_extra or {}
        return {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}

    @property
    def display_name(self) -> str:
        return self.target.rpartition(":")[2]

    @property
    def default_lr_scale(self) -> float:
        return self.lr_scale

    @property
    def is_composite(self) -> bool:
        return False

    def needs(self) -> Mapping[str, str]:
        needs = {FIXED_TRAINABLE_SET: "its state cannot be handed to a new optimizer when other weights start to train"}
        if self.update_scope == "model":
            return needs | {
                UNSHARDED: "its update may depend on other tensors, unless optimizer.update_scope denies it"
            }
        return needs | {WHOLE_GRADIENTS: "its state could not be saved from DeepSpeed's flat tensors"}

    def offers(self) -> frozenset[str]:
        return frozenset()

    def packages(self) -> Mapping[str, str]:
        module = self.target.partition(":")[0].partition(".")[0]
        return {PACKAGES[module]: f"optimizer.{TARGET_KEY}={self.target}"} if module in PACKAGES else {}

    def code_files(self) -> dict[Path, str]:
        return {file: f"optimizer.{TARGET_KEY}"} if (file := get_ref_file(self.target)) else {}

    def for_role(self, role: ParameterRole) -> Self:
        options = self.group_options | (self.matrix_options if role == "matrix" else {})
        return self.model_copy(update={"group_options": options, "matrix_options": {}})

    def get_group_entries(self) -> Mapping[str, object]:
        return self.group_options

    def check(self) -> None:
        import_implementation("harness.optim.imported.trial:check_optimizer")(self)

    def state_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        return itemsize * int(import_implementation("harness.optim.imported.trial:count_state")(self, tuple(shape)))
