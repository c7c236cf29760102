"""The settings of the stages that train on their own samples, such as `ppo` and `grpo`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from harness.core.requirements import RowView, StageRequirements
from harness.core.sampler import SamplingSpec
from harness.core.settings.base import BaseSettings, Location, Locations
from harness.core.settings.field_types import Fraction
from harness.core.settings.registry import register
from harness.core.settings.stage import REFERENCE, ReferenceSettings
from harness.core.user_code import get_ref_file, to_absolute_ref
from harness.stages.rl.rewards.settings import RewardList, RewardSettings, make_unique_names

REWARD_MODEL = "reward_model"
"""The name of the reward model among the auxiliary models."""
LOCAL_MODEL_KEYS = ("reward_revision", "reward_adapters", "reward_bits")
SERVICE_KEYS = ("reward_timeout", "reward_retries")


class EnvironmentSpec(NamedTuple):
    """The environment that trajectories come from."""

    name: str | None
    """`FILE.py:CLASS` or `MODULE:CLASS`. None is the default environment."""
    max_turns: int


SINGLE_TURN = EnvironmentSpec(None, 1)


class RolloutSettings(ReferenceSettings):
    """The keys for rewards and sampling, which every subclass of `RolloutStage` has."""

    path_keys = ReferenceSettings.path_keys | {"reward_model", "reward_revision", "reward_adapters"}
    hash_exempt = frozenset({"generation_batch", "sample_every", "reward_timeout", "reward_retries"})
    headline_metric = "reward"
    reference_switch = "name"

    rewards: RewardList = []
    """The reward functions, as a list of names or of mappings that have a `name`. On the demo data, the default is
    `exact_number` and `length`.
    """
    reward_model: Location | None = None
    """The reward model: a run of `stage=rm`, any other reward model, or the URL of a reward service."""
    reward_revision: str | None = None
    """The reward model's branch, tag or commit on the Hub."""
    reward_adapters: Locations = []
    """The adapters or runs to apply to `stage.reward_model`."""
    reward_bits: Literal[4, 8] | None = None
    """The number of bits to which `stage.reward_model` is quantized. If this is set, it is loaded as a separate model.
    """
    reward_weight: float = 1.0
    """The weight of the reward model's score in the total reward."""
    reward_timeout: PositiveFloat = 60.0
    """The number of seconds to wait for a reward service."""
    reward_retries: NonNegativeInt = 3
    """The number of retries when a reward service fails."""
    max_new_tokens: PositiveInt = 256
    """The maximum length of a completion, in tokens. On the demo data, the default is 24."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, by which the logits are divided."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The probability mass of nucleus sampling, which draws from the most likely tokens whose probabilities add up to
    it.
    """
    top_k: NonNegativeInt = 0
    """The number of most likely tokens to sample from. 0 means all."""
    generation_batch: PositiveInt = 64
    """The number of completions that a rank samples at once. It bounds memory, but a larger group is not split."""
    sample_every: PositiveInt = 10
    """The number of steps between the times that some completions are written to `samples.jsonl`."""

    @model_validator(mode="after")
    def _check_reward_model_keys(self) -> Self:
        if not self.reward_model:
            unused = self.changed_keys(*LOCAL_MODEL_KEYS, *SERVICE_KEYS, "reward_weight")
        else:
            unused = self.changed_keys(*(LOCAL_MODEL_KEYS if self.reward_url else SERVICE_KEYS))
        if unused:
            kind = "a URL" if unused[0] in SERVICE_KEYS else "a model"
            raise ValueError(f"stage.{unused[0]} applies where stage.reward_model is {kind}. Remove it")
        if self.reward_url and not re.fullmatch(r"[^@\s]+", urlsplit(self.reward_url).netloc):
            raise ValueError("stage.reward_model: a URL needs a host, and no password, since it is stored with the run")
        return self

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def reward_url(self) -> str | None:
        return self.reward_model if re.match("https?://", self.reward_model or "", re.IGNORECASE) else None

    @property
    def completions_per_prompt(self) -> int:
        return 1

    def environment_spec(self) -> EnvironmentSpec:
        return SINGLE_TURN

    def sampling_spec(self) -> SamplingSpec:
        return SamplingSpec(
            self.max_new_tokens,
            self.completions_per_prompt,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            batch_size=self.generation_batch,
        )

    def reward_weights(self) -> dict[str, float]:
        """Returns each reward's weight, by its name in the logs: the functions, the environment, then the model."""
        named = [(reward.short_name, reward.weight) for reward in self.rewards]
        if self.environment_spec().name:
            named.append(("environment", 1.0))
        if self.reward_model:
            named.append(("model", self.reward_weight))
        names = make_unique_names(name for name, _ in named)
        return {name: weight for name, (_, weight) in zip(names, named, strict=True)}

    def view(self) -> RowView:
        return RowView("prompts")

    def requirements(self) -> StageRequirements:
        aux_models = {}
        if self.uses_reference:
            aux_models[REFERENCE] = self.aux_model("ref_model", "outputs", is_evaluated_with=False)
        if self.reward_model and not self.reward_url:
            aux_models[REWARD_MODEL] = self.aux_model("reward_model", "scores", may_share_base=True)
        return StageRequirements(
            self.view(),
            aux_models=aux_models,
            remote_models={REWARD_MODEL: self.reward_url} if self.reward_url else {},
            sampling=self.sampling_spec(),
            allows_dropout=False,
        )

    def demo_defaults(self) -> dict[str, object]:
        has_other_reward = self.reward_model or self.environment_spec().name
        rewards = [] if has_other_reward else [RewardSettings(name="exact_number"), RewardSettings(name="length")]
        return {"max_new_tokens": 24, "rewards": rewards}

    def missing_required(self) -> str | None:
        if self.reward_weights():
            return None
        return f"stage={self.name} needs a reward. Set stage.reward_model, or stage.rewards=[exact_number] or the like."

    def named_code(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def code_files(self) -> dict[Path, str]:
        return {reward.file: "stage.rewards" for reward in self.rewards if reward.file}

    def verify_overrides(self) -> dict[str, object]:
        """A real reward gives all of a random model's completions the same score, so one that varies is added."""
        rewards = [*self.rewards, RewardSettings(name="regex", pattern="^[^e]*$", part="text")]
        no_reward_model = self.defaults("reward_model", "reward_weight", *LOCAL_MODEL_KEYS, *SERVICE_KEYS)
        return {"max_new_tokens": min(self.max_new_tokens, 4), "rewards": rewards, **no_reward_model}


class GroupRolloutSettings(RolloutSettings):
    """The keys of a stage that samples a group of trajectories for each prompt, from any environment."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of completions that are sampled for each prompt."""
    environment: str | None = None
    """The environment that responds to the model, as `FILE.py:CLASS` or `MODULE:CLASS`. Null means a single turn."""
    max_turns: PositiveInt = 8
    """The maximum number of assistant turns in an episode of `stage.environment`."""
    max_trajectory_tokens: PositiveInt = 1024
    """The maximum number of tokens that the model and the environment together may add to a prompt."""

    @field_validator("environment")
    @classmethod
    def _make_environment_absolute(cls, name: str | None) -> str | None:
        if name is None:
            return None
        reference = to_absolute_ref(name)
        if ":" not in reference or (name.endswith(".py") and ":" not in name):
            raise ValueError("must name a class, as in FILE.py:CLASS")
        return reference

    @model_validator(mode="after")
    def _check_environment_keys(self) -> Self:
        if not self.environment and (unused := self.changed_keys("max_turns", "max_trajectory_tokens")):
            raise ValueError(f"stage.{unused[0]} applies to stage.environment, which is not set. Remove it")
        if self.environment and self.max_new_tokens > self.max_trajectory_tokens:
            raise ValueError(
                f"stage.max_new_tokens={self.max_new_tokens} is more than all turns together may use. "
                f"Raise stage.max_trajectory_tokens, which is {self.max_trajectory_tokens}"
            )
        return self

    @property
    def completions_per_prompt(self) -> int:
        return self.group_size

    def environment_spec(self) -> EnvironmentSpec:
        return EnvironmentSpec(self.environment, self.max_turns) if self.environment else SINGLE_TURN

    def sampling_spec(self) -> SamplingSpec:
        spec = super().sampling_spec()
        return spec._replace(max_trajectory_tokens=self.max_trajectory_tokens) if self.environment else spec

    def named_code(self) -> list[str]:
        return [*super().named_code(), self.environment] if self.environment else super().named_code()

    def code_files(self) -> dict[Path, str]:
        files = super().code_files()
        if self.environment and (file := get_ref_file(self.environment)):
            files[file] = "stage.environment"
        return files


@register("ppo")
class PpoSettings(RolloutSettings):
    """The keys of `stage=ppo`."""

    implementation = "harness.stages.rl.ppo:PpoStage"
    default_lr = 2e-6
    reference_switch = "beta"

    max_new_tokens: PositiveInt = 1024
    """The maximum length of a completion, in tokens. On the demo data, the default is 24."""
    buffer_size: PositiveInt = 1
    """The number of mini-batches of `train.batch_size` prompts in each step's rollouts."""
    epochs: PositiveInt = 4
    """The number of epochs over each step's rollouts."""
    score_norm: bool = False
    """Whether to standardise each completion's reward by the mean and standard deviation of all such rewards so far."""
    whiten_rewards: bool = False
    """Whether to scale the per-token rewards to a variance of 1."""
    beta: NonNegativeFloat = 0.2
    """The initial weight of the KL penalty. With 0, no reference model is loaded."""
    kl_target: PositiveFloat | None = 6.0
    """The KL divergence per completion that the adaptive KL controller aims for. Null keeps the weight fixed."""
    kl_horizon: PositiveFloat = 10_000
    """The horizon of the adaptive KL controller, in completions."""
    discount: Fraction = 1.0
    """The discount factor (gamma) for future rewards."""
    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation (GAE)."""
    clip: PositiveFloat = 0.2
    """The clipping range of the probability ratio, on either side of 1."""
    value_clip: PositiveFloat = 0.2
    """The clipping range of a value estimate, on either side of the estimate at the time of sampling."""
    value_weight: NonNegativeFloat = 0.1
    """The weight of the value loss in the total loss."""
    max_ratio: PositiveFloat = 10.0
    """The mean probability ratio above which a mini-batch gives no gradient."""

    @model_validator(mode="after")
    def _check_kl_controller_keys(self) -> Self:
        if self.kl_target and not self.beta and (unused := self.changed_keys("kl_target", "kl_horizon")):
            raise ValueError(f"stage.{unused[0]} adapts the KL penalty, which stage.beta=0 turns off. Remove one")
        return self

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    def requirements(self) -> StageRequirements:
        return replace(super().requirements(), head="value", batches_per_step=self.buffer_size)


class GdpoSettings(BaseSettings):
    """The keys of `stage.advantage=gdpo`."""

    gate: Literal["off", "fixed", "percentile"] = "percentile"
    """How GDPO sets its gate. Where a completion's first reward is below the gate, its other rewards are set to 0."""
    threshold: float = 0.5
    """The value of GDPO's gate, for `stage.gdpo.gate=fixed`."""
    quantile: Fraction = 0.5
    """The quantile of each group's first reward that is GDPO's gate, for `stage.gdpo.gate=percentile`."""
    epsilon: PositiveFloat = 1e-6
    """The number that GDPO adds to each variance, to avoid a division by zero."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The decay of the moving averages by which GDPO standardises the advantages again. 0 turns that off."""
    clip: NonNegativeFloat = 0.0
    """The absolute value to which GDPO clips the advantages. 0 turns clipping off."""

    @model_validator(mode="after")
    def _check_gate_keys(self) -> Self:
        for key, gate in (("threshold", "fixed"), ("quantile", "percentile")):
            if self.changed_keys(key) and self.gate != gate:
                raise ValueError(f"stage.gdpo.{key} works only with stage.gdpo.gate={gate}. Remove it")
        return self


@register("grpo")
class GrpoSettings(GroupRolloutSettings):
    """The keys of `stage=grpo`."""

    implementation = "harness.stages.rl.grpo:GrpoStage"
    default_lr = 1e-6
    min_demo_lr = 5e-6
    reference_switch = "beta"

    advantage: Literal["grpo", "unscaled", "gdpo"] = "grpo"
    """How advantages are computed from rewards. `grpo` standardises the total reward within each group, `unscaled` does
    not divide by the group's standard deviation, and `gdpo` standardises each reward separately.
    """
    gdpo: GdpoSettings = GdpoSettings()
    epochs: PositiveInt = 1
    """The number of optimizer updates on each step's rollouts."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty. With 0, no reference model is loaded."""
    clip: NonNegativeFloat = 0.2
    """The clipping range of the probability ratio below 1. With 0, the loss is the unclipped policy gradient."""
    clip_high: PositiveFloat | None = None
    """The clipping range of the probability ratio above 1. Null means the same as `stage.clip`."""
    policy_weight: PositiveFloat = 1.0
    """The weight of the policy loss in the total loss."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.changed_keys("gdpo") and self.advantage != "gdpo":
            raise ValueError("stage.gdpo applies with stage.advantage=gdpo. Set that too")
        if self.clip_high and not self.clip:
            raise ValueError("stage.clip=0 turns clipping off. Remove stage.clip_high")
        return self

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0
