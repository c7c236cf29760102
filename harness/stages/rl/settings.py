"""The settings of the stages that train on their own samples, such as `ppo` and `grpo`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from harness.core.requirements import RowView, StageRequirements
from harness.core.sampler import SamplingSpec
from harness.core.settings.base import Location, Locations
from harness.core.settings.field_types import Fraction
from harness.core.settings.registry import register
from harness.core.settings.stage import REFERENCE, ReferenceSettings
from harness.stages.rl.environments.settings import HASH_EXEMPT_KEYS, SINGLE_TURN, EnvironmentSettings, EnvironmentSpec
from harness.stages.rl.rewards.settings import (
    ENVIRONMENT_REWARD,
    RewardList,
    RewardSettings,
    list_packages,
    make_unique_names,
)

REWARD_MODEL = "reward_model"
"""The name of the reward model among the auxiliary models."""
LOCAL_MODEL_KEYS = ("reward_revision", "reward_adapters", "reward_bits")
SERVICE_KEYS = ("reward_timeout", "reward_retries")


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
            max_trajectory_tokens=self.environment_spec().max_tokens,
        )

    def get_reward_functions(self) -> list[RewardSettings]:
        """Returns the entries of `rewards`, and then the environment's reward, unless they name that themselves."""
        is_named = any(reward.name == ENVIRONMENT_REWARD for reward in self.rewards)
        is_added = self.environment_spec().name and not is_named
        return [*self.rewards, RewardSettings(name=ENVIRONMENT_REWARD)] if is_added else self.rewards

    def reward_weights(self) -> dict[str, float]:
        """Returns each reward's weight, by its name in the logs: the functions, the environment, then the model."""
        named = [(reward.short_name, reward.weight) for reward in self.get_reward_functions()]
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
            can_sample_ahead=True,
            allows_dropout=False,
        )

    def demo_defaults(self) -> dict[str, object]:
        has_other_reward = self.reward_model or self.environment_spec().name
        rewards = [] if has_other_reward else [RewardSettings(name="exact_number"), RewardSettings(name="length")]
        return {"rewards": rewards} if self.environment_spec().tools else {"max_new_tokens": 24, "rewards": rewards}

    def missing_required(self) -> str | None:
        if any(reward.name == ENVIRONMENT_REWARD for reward in self.rewards) and not self.environment_spec().name:
            return "stage.rewards names the environment's reward, and stage.environment is not set. Set it too."
        if self.reward_weights():
            return None
        return f"stage={self.name} needs a reward. Set stage.reward_model, or stage.rewards=[exact_number] or the like."

    def packages(self) -> Mapping[str, str]:
        return {**super().packages(), **list_packages("stage.rewards", self.rewards)}

    def named_code(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def code_files(self) -> dict[Path, str]:
        return {reward.file: "stage.rewards" for reward in self.rewards if reward.file}

    def verify_overrides(self) -> dict[str, object]:
        """A real reward gives all of a random model's completions the same score, so one that varies is added."""
        rewards = [*self.rewards, RewardSettings(name="regex", pattern="^[^e]*$", part="text")]
        no_reward_model = self.defaults("reward_model", "reward_weight", *LOCAL_MODEL_KEYS, *SERVICE_KEYS)
        return {"max_new_tokens": min(self.max_new_tokens, 4), "rewards": rewards, **no_reward_model}


class GroupRolloutSettings(EnvironmentSettings, RolloutSettings):
    """The keys of a stage that samples a group of trajectories for each prompt, from any environment."""

    hash_exempt = RolloutSettings.hash_exempt | HASH_EXEMPT_KEYS
    path_keys = RolloutSettings.path_keys

    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of completions that are sampled for each prompt."""

    @property
    def completions_per_prompt(self) -> int:
        return self.group_size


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
