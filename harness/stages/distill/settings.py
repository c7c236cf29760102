"""The keys of `stage=distill`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from harness.core.errors import UserError, not_one_of
from harness.core.requirements import AuxModelSpec, ModelKeys, RowView, StageRequirements, TopKSpec
from harness.core.sampler import SamplingSpec
from harness.core.settings.base import Location, Locations, SettingsContext
from harness.core.settings.registry import register
from harness.core.settings.stage import StageSettings

TEACHER = "teacher"
SELF = "self"
Teacher = Annotated[Literal["self"] | Location, Field(union_mode="left_to_right")]
SAMPLING_KEYS = ("max_new_tokens", "generation_batch", "sample_every")


@register("distill")
class DistillSettings(StageSettings):
    """The keys of distillation, in which the policy is the student."""

    implementation = "harness.stages.distill.stage:DistillStage"
    path_keys = frozenset({"teacher", "teacher_revision", "teacher_adapters"})
    hash_exempt = frozenset({"generation_batch", "sample_every"})
    headline_metric = "agreement"

    teacher: Teacher | dict[str, Teacher] | None = None
    """The teacher, which needs the student's tokenizer: anything that `model.name` takes, `self` for the student at
    step 0, or a mapping from the names in `data.sources` to either. On the demo data, the default is `self`.
    """
    teacher_revision: str | dict[str, str] | None = None
    """The teacher's branch, tag or commit on the Hub. For several teachers, it is a mapping too."""
    teacher_adapters: Locations | dict[str, Locations] = []
    """The adapters or runs to apply to the teacher. For several teachers, it is a mapping too."""
    teacher_bits: Literal[4, 8] | None = None
    """The number of bits to which every named teacher is quantized. If this is set, none shares the student's base."""
    teacher_context: str | None = None
    """A column that only the teacher's prompt gets, such as a worked solution. On the demo data without a teacher, the
    default is `hint`.
    """
    loss: Literal["forward_kl", "reverse_kl", "jsd"] | None = None
    """The divergence that is minimised. Null is `forward_kl`, or `reverse_kl` if `stage.on_policy` is above 0."""
    beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The teacher's weight in the mixture of the `jsd` loss."""
    temperature: PositiveFloat = 1.0
    """The temperature that divides the logits of both models, and at which the student samples."""
    top_k: PositiveInt | None = None
    """The number of the teacher's likeliest tokens that are compared one by one, beside the sum of all others. Null is
    the whole vocabulary. Without `stage.on_policy`, these are computed once and cached.
    """
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the cross-entropy on the data's completions, which is added to the loss."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The fraction of the examples whose completion the student samples. The others use the data's."""
    max_new_tokens: PositiveInt = 256
    """The maximum length of a sampled completion, in tokens."""
    generation_batch: PositiveInt = 64
    """The number of completions that a rank samples at once."""
    sample_every: PositiveInt = 10
    """The number of steps between the times that some sampled completions are written to `samples.jsonl`."""

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.changed_keys("beta") and self.loss != "jsd":
            raise ValueError("stage.beta applies to stage.loss=jsd. Set that, or remove it")
        named = [source for source, name in self._list_teachers().items() if name not in (None, SELF)]
        for key in ("teacher_revision", "teacher_adapters"):
            value = getattr(self, key)
            if value and isinstance(value, Mapping) != isinstance(self.teacher, Mapping):
                raise ValueError(f"stage.{key} must be a mapping by source exactly if stage.teacher is one")
            if value and not set(value if isinstance(value, Mapping) else [None]) <= set(named):
                raise ValueError(f"stage.{key} applies to a teacher that stage.teacher names. Remove it")
        if self.teacher_bits and not named:
            raise ValueError("stage.teacher_bits applies to a teacher that stage.teacher names. Remove it")
        if len(set(map(self.get_teacher_name, self._list_teachers()))) < len(self._list_teachers()):
            raise ValueError("stage.teacher has sources whose names differ only in punctuation. Rename one")
        return self

    @property
    def divergence(self) -> str:
        return self.loss or ("reverse_kl" if self.on_policy else "forward_kl")

    @property
    def reads_completions(self) -> bool:
        return self.on_policy < 1 or bool(self.sft_weight)

    def _list_teachers(self) -> dict[str | None, str | None]:
        """Returns the teacher of each source, or that of all under the key None."""
        if isinstance(self.teacher, Mapping):
            return {source: self.teacher[source] for source in self.teacher}
        return {None: self.teacher}

    def get_teacher_name(self, source: str | None) -> str:
        """Returns the name of a source's teacher among the auxiliary models."""
        return f"{TEACHER}_" + re.sub(r"\W", "_", str(source)) if isinstance(self.teacher, Mapping) else TEACHER

    def view(self) -> RowView:
        kind: Literal["demonstrations", "prompts"] = "demonstrations" if self.reads_completions else "prompts"
        return RowView(kind, continues_documents=True, context_column=self.teacher_context)

    def requirements(self) -> StageRequirements:
        sampling = SamplingSpec(self.max_new_tokens, temperature=self.temperature, batch_size=self.generation_batch)
        return StageRequirements(
            self.view(),
            aux_models={self.get_teacher_name(source): self._describe(source) for source in self._list_teachers()},
            sampling=sampling if self.on_policy else None,
            allows_dropout=not self.on_policy,
        )

    def _describe(self, source: str | None) -> AuxModelSpec:
        keys = ModelKeys.from_key(TEACHER)
        if source is not None:
            keys = ModelKeys(*(f"{key}.{source}" for key in keys))
        spec = self.aux_model(keys, may_share_base=True)
        spec = replace(spec, name=None, bits=None) if spec.name == SELF else spec
        if self.top_k and not self.on_policy:
            return replace(spec, reads="top_k", top_k=TopKSpec(self.top_k, self.temperature, source))
        return spec

    @property
    def demo_set(self) -> str:
        return "hints" if self.teacher in (None, SELF) or self.teacher_context else "chat"

    def demo_defaults(self) -> dict[str, object]:
        return {"teacher": SELF, "teacher_context": "hint"} if self.teacher in (None, SELF) else {}

    def missing_required(self) -> str | None:
        return None if self.teacher else "stage=distill needs a teacher. Set stage.teacher to a model or a run."

    def validate_against(self, sources: Collection[str], batch_size: int) -> None:
        if isinstance(self.teacher, Mapping):
            for source in self.teacher.keys() - sources:
                raise UserError(not_one_of("A source in stage.teacher", source, sources))
            for source in set(sources) - self.teacher.keys():
                raise UserError(f"stage.teacher names no teacher for the source {source}. Add one.")

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        for key in () if self.on_policy else self.changed_keys(*SAMPLING_KEYS):
            yield f"stage.{key} does nothing without stage.on_policy."
        if self.teacher == SELF and not (self.teacher_context or self.sft_weight):
            yield "stage.teacher=self teaches nothing without stage.teacher_context, since the student equals it."

    def verify_overrides(self) -> dict[str, object]:
        return {"max_new_tokens": min(self.max_new_tokens, 8)} if self.on_policy else {}
