"""The `stage` group."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from harness.config.base import Choice, Location, Locations
from harness.config.features import ONE_FORWARD, UNCOMPILED
from harness.config.losses import LOSSES
from harness.config.registry import register
from harness.errors import UserError, not_one_of


@dataclass(frozen=True)
class RowView:
    """What a stage takes from each row of data."""

    kind: Literal["demonstrations", "pairs", "labelled", "prompts", "documents", "blocks", "texts"]
    supervise: Literal["replies", "last_reply", "everything"] = "replies"
    random_windows: bool = False
    stream_length: int | None = None


class Truncation(NamedTuple):
    """Rows go through the model a chunk at a time, and no gradient goes back into an earlier one."""

    chunk_length: int | None
    context: int | None


REFERENCE, REWARD = "reference", "reward"


class Companion(NamedTuple):
    """A frozen model that a stage names."""

    prefix: str
    """Of its keys, as in `stage.ref`."""
    name: str
    revision: str | None
    adapters: list[str]
    bits: int | None


DEMO_SETS = {
    "demonstrations": "chat", "pairs": "pairs", "labelled": "labelled", "prompts": "sums", "documents": "text",
    "blocks": "text",
}  # fmt: skip


class StageSettings(Choice):
    group_name = "stage"

    default_lr: ClassVar[float] = 2e-5
    """For tuning all weights. A method may scale it."""
    headline_metric: ClassVar[str | None] = None
    """Shown and plotted beside the loss."""
    allows_dropout: ClassVar[bool] = True
    samples_replies: ClassVar[bool] = False
    embeds: ClassVar[bool] = False
    """The model gives an embedding of each text, in place of log-probabilities."""
    head: ClassVar[Literal["score", "value"] | None] = None
    """A linear head that trains too: in place of the language head, or beside it."""

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def caches_reference(self) -> bool:
        """It scores the rows once, before training. Otherwise a reference stays in memory."""
        return self.uses_reference and not (self.samples_replies or self.embeds)

    @property
    def demo_set(self) -> str:
        return DEMO_SETS[self.view().kind]

    @property
    def truncation(self) -> Truncation | None:
        return None

    @property
    def longest_reply(self) -> int:
        """That it samples while it trains."""
        return 0

    @property
    def reward_url(self) -> str | None:
        return None

    def companions(self) -> dict[str, Companion]:
        """By role: `REFERENCE` or `REWARD`."""
        return {}

    def view(self) -> RowView:
        return RowView("demonstrations")

    def rows_in_a_step(self, batch_size: int) -> int:
        return batch_size

    def packages(self) -> Mapping[str, str]:
        keys = [f"{companion.prefix}_bits" for companion in self.companions().values() if companion.bits]
        return {"bitsandbytes": keys[0]} if keys else {}

    def check_suits(self, sources: Collection[str], batch_size: int) -> None:
        pass

    def demo_defaults(self) -> dict[str, Any]:
        """Other defaults, on the demo data."""
        return {}

    def lacks(self) -> str | None:
        """What must still be set, once the defaults are filled in."""
        return None

    def in_miniature(self) -> dict[str, Any]:
        """The changes that suit a small random model, for `harness verify`."""
        return {}


@register("sft")
class SftSettings(StageSettings):
    implementation = "harness.stages.sft:Sft"

    train_on_prompt: bool = False
    """Put the loss on every token."""
    last_reply_only: bool = False
    """Leave earlier assistant turns out of the loss."""

    @model_validator(mode="after")
    def _check_one_mask(self) -> Self:
        if self.train_on_prompt and self.last_reply_only:
            raise ValueError("stage.train_on_prompt and stage.last_reply_only contradict each other. Keep one")
        return self

    def view(self) -> RowView:
        if self.train_on_prompt:
            return RowView("demonstrations", "everything")
        return RowView("demonstrations", "last_reply" if self.last_reply_only else "replies")


@register("pt")
class PtSettings(StageSettings):
    implementation = "harness.stages.pt:Pt"
    headline_metric = "perplexity"

    packing: bool = True
    """Join the documents and cut blocks of `data.max_length`. Without it, each is cut to that length."""
    random_windows: bool = False
    """Start each block that is trained on at a random token."""
    chunk_length: PositiveInt | None = None
    """Truncated backpropagation: go back through so many tokens at a time, carrying their keys and values on."""
    stream_length: PositiveInt | None = None
    """Carry them across steps too: each row reads consecutive blocks of a document of so many tokens."""
    context: PositiveInt | None = None
    """Carry only so many of the latest tokens. Null carries all."""

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        for key in self.changed_keys("random_windows", "chunk_length", "stream_length") if not self.packing else ():
            raise ValueError(f"stage.{key} works on blocks. Remove stage.packing=false")
        if self.random_windows and self.stream_length:
            raise ValueError("stage.random_windows and stage.stream_length contradict each other. Keep one")
        if self.context and not self.truncation:
            raise ValueError("stage.context needs stage.chunk_length or stage.stream_length. Set one")
        return self

    @property
    def truncation(self) -> Truncation | None:
        return Truncation(self.chunk_length, self.context) if self.chunk_length or self.stream_length else None

    def needs(self) -> Mapping[str, str]:
        reason = "truncated backpropagation adds to a cache at each pass through a layer"
        return {ONE_FORWARD: reason, UNCOMPILED: reason} if self.truncation else {}

    def view(self) -> RowView:
        return RowView("blocks" if self.packing else "documents", "replies", self.random_windows, self.stream_length)


@register("rm")
class RmSettings(StageSettings):
    implementation = "harness.stages.rm:Rm"
    headline_metric = "rewards/accuracy"
    allows_dropout = False
    head = "score"

    def view(self) -> RowView:
        return RowView("pairs")


class ReferenceSettings(StageSettings):
    """The keys of every stage that compares the policy with a frozen reference."""

    locating = frozenset({"ref_model", "ref_revision", "ref_adapters"})
    reference_switch: ClassVar[str] = "beta"
    """The key that can do away with the reference."""

    ref_model: Location | None = None
    """Anything that `model.name` takes. Null is the policy as it stood at step 0."""
    ref_revision: str | None = None
    """A branch, tag or commit of `ref_model` on the hub."""
    ref_adapters: Locations = []
    """Adapters or runs to apply to `ref_model`."""
    ref_bits: Literal[4, 8] | None = None
    """Load `ref_model` quantized."""

    @model_validator(mode="after")
    def _check_reference_is_named(self) -> Self:
        for key in ("ref_revision", "ref_adapters", "ref_bits"):
            if getattr(self, key) and not self.ref_model:
                raise ValueError(f"stage.{key} applies to stage.ref_model, which is not set. Set it too")
        if self.ref_model and not self.uses_reference:
            switch = f"stage.{self.reference_switch}={getattr(self, self.reference_switch)}"
            raise ValueError(f"{switch} uses no reference. Remove stage.ref_model")
        return self

    @property
    def uses_reference(self) -> bool:
        return True

    def companions(self) -> dict[str, Companion]:
        if not self.ref_model:
            return {}
        return {REFERENCE: Companion("stage.ref", self.ref_model, self.ref_revision, self.ref_adapters, self.ref_bits)}


@register("dpo")
class DpoSettings(ReferenceSettings):
    implementation = "harness.stages.dpo:Dpo"
    default_lr = 5e-6
    headline_metric = "rewards/accuracy"
    allows_dropout = False
    reference_switch = "loss"

    loss: str = "sigmoid"
    """`sigmoid`, `hinge`, `ipo`, `kto_pair`, `orpo`, `simpo`, or a plug-in's."""
    beta: PositiveFloat = 0.1
    """The strength of the preference."""
    label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The assumed chance of a flipped label. For `sigmoid`."""
    gamma: NonNegativeFloat = 0.5
    """The target margin. For `simpo`."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the chosen reply's mean negative log-likelihood, added to the loss."""

    @field_validator("loss")
    @classmethod
    def _check_loss_exists(cls, loss: str) -> str:
        if loss not in LOSSES:
            raise UserError(not_one_of("stage.loss", loss, LOSSES))
        return loss

    @model_validator(mode="after")
    def _check_keys_suit_loss(self) -> Self:
        for key, loss in (("label_smoothing", "sigmoid"), ("gamma", "simpo")):
            if self.loss != loss and self.changed_keys(key):
                raise ValueError(f"stage.{key} works only with stage.loss={loss}. Remove it, or use that loss")
        return self

    @property
    def uses_reference(self) -> bool:
        return LOSSES[self.loss].uses_reference

    def view(self) -> RowView:
        return RowView("pairs")


@register("kto")
class KtoSettings(ReferenceSettings):
    implementation = "harness.stages.kto:Kto"
    default_lr = 5e-6
    headline_metric = "rewards/margin"
    allows_dropout = False

    beta: PositiveFloat = 0.1
    """The strength of the preference."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a desirable row's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of an undesirable row's loss."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the desirable replies' mean negative log-likelihood, added to the loss."""

    def view(self) -> RowView:
        return RowView("labelled")
