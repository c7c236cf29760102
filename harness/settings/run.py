"""The settings of the `train` and `run` groups."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from harness.core.settings.base import BaseSettings, LocalPath, to_absolute
from harness.core.settings.capabilities import (
    ONE_FORWARD,
    PURE_BF16,
    UNCOMPILED,
    UNSCALED_LOSS,
    WHOLE_GRADIENTS,
    WHOLE_LAYERS,
)
from harness.storage.run_folder import RunFolder

RESUME_MODES = ("auto", "never", "must")


class TrainSettings(BaseSettings):
    """The batch size, the length and the precision of training, and how often it logs, validates and saves."""

    hash_exempt = frozenset(
        {
            "micro_batch_tokens",
            "gradient_checkpointing",
            "offload_activations",
            "check_memory",
            "compile",
            "deterministic",
            "log_every",
            "eval_every",
            "save_every",
            "save_every_minutes",
            "keep_checkpoints",
            "profile_steps",
        }
    )

    batch_size: PositiveInt = 8
    """The number of examples in one optimizer step, over all ranks. Gradient accumulation follows from it and
    `train.micro_batch_tokens`.
    """
    micro_batch_tokens: PositiveInt | None = None
    """The maximum number of tokens in one micro-batch; a longer example runs alone. Null is what fits on a GPU, and
    512 on a CPU, or more for a long shared prefix.
    """
    epochs: PositiveFloat = 3.0
    """The number of passes over the training data."""
    max_steps: NonNegativeInt | None = None
    """The number of steps to train. If it is set, `train.epochs` is ignored. 0 only scores the untuned model."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The norm to which the gradient is clipped. Null turns clipping off."""
    max_grad_value: PositiveFloat | None = None
    """The absolute value to which each entry of the gradient is clipped, in place of clipping its norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "pure_bf16"] = "auto"
    """The precision of matmuls and weights. `auto` chooses one that is fast on the device."""
    tf32: bool = False
    """Whether a GPU may use TF32, which rounds the inputs of fp32 matmuls to 10 bits and is several times as fast."""
    deterministic: bool = False
    """Whether to use only deterministic GPU kernels, so that a repeated or resumed run gives the same result bit for
    bit.
    """
    gradient_checkpointing: bool | None = None
    """Whether to recompute each layer's activations in the backward pass, which saves memory and costs time. Null does
    so if the longest example would not fit otherwise.
    """
    offload_activations: bool | None = None
    """Whether gradient checkpointing keeps each layer's input in CPU memory. Null does so if the longest example would
    not fit otherwise.
    """
    check_memory: bool = True
    """Whether a run that would not fit in memory, by the estimate of `harness plan`, stops before it loads weights."""
    compile: bool = False
    """Whether to run each layer of the padding-free forward pass through `torch.compile`."""
    log_every: PositiveInt = 1
    """The number of steps between lines of metrics. The first, the last and evaluated steps are always logged."""
    eval_every: PositiveInt | None = None
    """The number of steps between validations, besides those at the start and the end."""
    save_every: PositiveInt | None = None
    """The number of steps between checkpoints, besides the one at the end."""
    save_every_minutes: PositiveFloat | None = 15.0
    """The number of minutes after the last checkpoint at which another is saved, whatever `train.save_every` says."""
    keep_checkpoints: NonNegativeInt | None = 2
    """The number of latest checkpoints to keep. Null keeps all, and 0 keeps one until the run has finished."""
    profile_steps: NonNegativeInt = 0
    """The number of steps, from the third on, for which rank 0 writes a profiler trace to `traces/`."""

    @model_validator(mode="after")
    def _check_clipping(self) -> Self:
        if self.max_grad_value:
            if self.max_grad_norm and "max_grad_norm" in self.model_fields_set:
                raise ValueError("train.max_grad_value and train.max_grad_norm are both set. Make one of them null")
            object.__setattr__(self, "max_grad_norm", None)
        return self

    @model_validator(mode="after")
    def _check_offloading(self) -> Self:
        if self.offload_activations:
            if self.gradient_checkpointing is False:
                raise ValueError(
                    "train.offload_activations needs train.gradient_checkpointing, which is false. Keep one"
                )
            object.__setattr__(self, "gradient_checkpointing", True)
        return self

    def needs(self) -> Mapping[str, str]:
        needs = {WHOLE_LAYERS: "train.compile runs a layer as one piece"} if self.compile else {}
        if self.precision == "pure_bf16":
            needs[PURE_BF16] = "train.precision=pure_bf16 keeps no fp32 weights"
        if self.max_grad_value:
            needs[WHOLE_GRADIENTS] = "DeepSpeed cannot clip by train.max_grad_value"
        return needs

    def offers(self) -> frozenset[str]:
        offered = {
            UNSCALED_LOSS: self.precision != "fp16",
            UNCOMPILED: not self.compile,
            ONE_FORWARD: not self.gradient_checkpointing,
        }
        return frozenset(capability for capability, is_offered in offered.items() if is_offered)


class RunSettings(BaseSettings):
    """Where a run writes, and whether it resumes."""

    dir: LocalPath | None = None
    """The run folder, or the sweep directory of a sweep. Null makes one under `runs/`."""
    resume: str = "auto"
    """Whether to resume the run in `run.dir`: `auto`, `never` or `must`. The value may also be a checkpoint to branch
    from.
    """

    @property
    def folder(self) -> RunFolder:
        """The run folder, once `dir` has been resolved."""
        return RunFolder(Path(str(self.dir)))

    @field_validator("resume", mode="before")
    @classmethod
    def _reject_switch(cls, resume: object) -> object:
        if str(resume).lower() in ("true", "yes"):
            raise ValueError("write run.resume=must, with run.dir. Or run `harness resume RUN`")
        if str(resume).lower() in ("false", "no"):
            raise ValueError("write run.resume=never, or give a new run.dir")
        return resume

    @field_validator("resume")
    @classmethod
    def _make_checkpoint_absolute(cls, resume: str) -> str:
        return resume if resume in RESUME_MODES else to_absolute(resume)
