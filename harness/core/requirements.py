"""What a stage can require of a run: data, a head, auxiliary models and sampling."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from harness.core.errors import UserError
from harness.core.sampler import SamplingSpec


@dataclass(frozen=True)
class RowView:
    """What a stage takes from each row of the data."""

    kind: Literal["demonstrations", "pairs", "labelled", "prompts", "documents", "blocks", "texts"]
    """The kind of example: `demonstrations`, `pairs`, `labelled`, `prompts`, `documents`, `blocks` or `texts`."""
    supervise: Literal["completions", "last_completion", "everything"] = "completions"
    """The tokens that are in the loss: `completions` (every assistant turn), `last_completion` or `everything`."""
    random_windows: bool = False
    """Whether each block starts at a random token."""
    stream_length: int | None = None
    """The length of the documents whose blocks are read in order, one block in each step."""
    continues_documents: bool = False
    """Whether the first half of a document counts as a prompt."""
    context_column: str | None = None
    """A column that is kept out of the policy's prompt, and that is rendered for an auxiliary model's."""


class TbpttSpec(NamedTuple):
    """Truncated backpropagation: an example runs one chunk at a time, and no gradient reaches an earlier chunk."""

    chunk_length: int | None
    context: int | None
    """The number of latest tokens that stay in the KV cache. None keeps all."""


class ModelKeys(NamedTuple):
    """The keys of a group that name a model, its revision and its adapters, without the group's prefix.

    `KEY.NAME` is one entry of a key that holds a mapping.
    """

    name: str
    revision: str
    adapters: str

    @classmethod
    def from_key(cls, key: str) -> Self:
        """Returns `ref_model`, `ref_revision` and `ref_adapters` for the first of them, and likewise for any other."""
        prefix = key.removesuffix("_model")
        return cls(key, f"{prefix}_revision", f"{prefix}_adapters")

    @property
    def bits(self) -> str:
        return f"{self.name.partition('.')[0].removesuffix('_model')}_bits"


RESERVED_MODEL_NAMES = frozenset(
    {"policy", "default", "value", "model", "data", "engine", "metrics", "status", "history"}
)
"""These stand for the policy or its adapter, or are other keys of `run.json`."""
AuxOutputs = Literal["logits", "outputs", "scores", "precomputed", "top_k"]


class TopKSpec(NamedTuple):
    """What is cached of an auxiliary model's distribution at each supervised token."""

    k: int
    temperature: float
    source: str | None
    """The source whose examples it is needed for. None is all of them."""


@dataclass(frozen=True)
class AuxModelSpec:
    """A frozen model that a stage needs beside the policy. `StageSettings.aux_model` makes one from its keys."""

    keys: ModelKeys
    name: str | None
    """Anything that `model.name` takes. None is the policy as it is at step 0."""
    revision: str | None
    adapters: tuple[str, ...]
    bits: int | None
    reads: AuxOutputs
    """What the stage reads from it.

    `logits` go to token functions. `outputs` and `scores` come from `services.outputs`, the second from a reward
    model's head. `precomputed` log-probabilities come from `services.reference_log_probs`: such a model scores the
    run's examples once, and is not in memory during training. Nor is one whose cached `top_k` tokens go to token
    functions.
    """
    may_share_base: bool
    """Whether it runs on the policy's base, quantized or not, if it is an adapter on the same model."""
    is_evaluated_with: bool
    """Whether the stage's evaluation needs it."""
    top_k: TopKSpec | None = None

    @property
    def bits_key(self) -> str:
        return f"stage.{self.keys.bits}"

    @property
    def is_resident(self) -> bool:
        """Whether it runs at every step, and not only before training."""
        return self.reads not in ("precomputed", "top_k")


@dataclass(frozen=True)
class StageRequirements:
    """Everything that a stage needs from the run."""

    data: RowView = field(default_factory=lambda: RowView("demonstrations"))
    """The `RowView` that says what the stage takes from each example. The default is conversations."""
    head: Literal["lm", "score", "value", "embedding"] = "lm"
    """The model's head: `lm` is the language-model head, `score` replaces it, `value` adds a head beside it, and
    `embedding` pools each text.
    """
    aux_models: Mapping[str, AuxModelSpec] = field(default_factory=dict)
    """The frozen models, by the names that the stage and `run.json` use for them."""
    remote_models: Mapping[str, str] = field(default_factory=dict)
    """The URLs of the models that the stage calls over the network, by name."""
    sampling: SamplingSpec | None = None
    """The `SamplingSpec` of a stage that samples completions."""
    can_sample_ahead: bool = False
    """Whether the stage honours `sampler.lag`."""
    tbptt: TbpttSpec | None = None
    batches_per_step: int = 1
    """A step takes this many times `train.batch_size` examples."""
    allows_dropout: bool = True
    """Whether the model's dropout stays on during training."""

    def __post_init__(self) -> None:
        if taken := sorted(RESERVED_MODEL_NAMES & {*self.aux_models, *self.remote_models}):
            raise UserError(f"An auxiliary model cannot be named '{taken[0]}'. Choose another name, such as 'teacher'.")

    @property
    def named_aux_models(self) -> dict[str, AuxModelSpec]:
        """The auxiliary models other than the policy at step 0."""
        return {name: spec for name, spec in self.aux_models.items() if spec.name}

    @property
    def max_new_tokens(self) -> int:
        """The most tokens that sampling adds to a prompt."""
        return self.sampling.added_tokens if self.sampling else 0
