"""The settings of the `eval` group."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from harness.core.errors import UserError
from harness.core.sampler import SamplingSpec
from harness.core.settings.base import BaseSettings, Names, SettingsContext, as_list, split_at_commas, to_absolute
from harness.core.settings.stage import StageSettings
from harness.settings.run import TrainSettings
from harness.stages.rl.environments.settings import HASH_EXEMPT_KEYS, EnvironmentSettings, EnvironmentSpec
from harness.stages.rl.rewards.settings import ENVIRONMENT_REWARD, RewardList, list_packages, make_unique_names
from harness.stages.rl.settings import RolloutSettings
from harness.tracking.metric_names import LM_EVAL_PREFIX, Mode

TASK_FILE_ENDINGS = (".yaml", ".yml")
GENERATION_KEYS = (
    "environment", "tools", "max_turns", "max_trajectory_tokens", "in_stage_environment", "pass_at", "completions",
    "temperature",
)  # fmt: skip
"""The keys that decide the completions for `eval.metrics`, besides their number and length."""


def _as_numbers(value: object) -> object:
    return [value] if isinstance(value, int) else split_at_commas(value)


class SamplesSettings(BaseSettings):
    """The keys of `eval.samples`, which shows what the model writes as it trains."""

    hash_exempt = frozenset({"prompts", "temperature", "top_k", "context"})

    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = []
    """The texts that the model continues at each validation, for a person to read."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, by which the logits are divided."""
    top_k: NonNegativeInt = 0
    """The number of most likely tokens to sample from. 0 means all."""
    context: PositiveInt | None = None
    """The number of latest tokens that the model sees while it samples. Null means the model's context length."""


class EvalSettings(EnvironmentSettings):
    """The keys for metrics on generated text, benchmarks, early stopping and the choice of the final weights."""

    group_name = "eval"
    hash_exempt = HASH_EXEMPT_KEYS | {"generation_batch", "at_start"}

    metrics: RewardList = []
    """The metrics that score greedy completions of the validation and test prompts. They take the form of
    `stage.rewards`, without weights.
    """
    max_new_tokens: PositiveInt = 256
    """The maximum length of a completion, in tokens, for `eval.metrics` and `eval.samples`."""
    in_stage_environment: bool = True
    """Whether `eval.metrics` run with the stage's environment or tools, unless `eval` names its own."""
    pass_at: Annotated[list[PositiveInt], BeforeValidator(_as_numbers)] = []
    """The values of k for which pass@k of each of `eval.metrics` is estimated. A score of 1 is a pass."""
    completions: PositiveInt | None = None
    """The number of completions of each prompt from which `eval.pass_at` is estimated. Null is the largest k."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of the completions for `eval.pass_at`."""
    samples: SamplesSettings = SamplesSettings()
    max_examples: PositiveInt | None = None
    """The number of prompts of each source that `eval.metrics` scores, and of examples of each task of `eval.lm_eval`.
    They are taken from the start, and null uses all.
    """
    generation_batch: PositiveInt = 64
    """The number of completions that a rank generates at once. It bounds memory."""
    at_start: bool = True
    """Whether to validate before the first step."""
    test: bool = True
    """Whether the test data and `eval.lm_eval` are evaluated at the end. A sweep's tuning runs turn it off."""
    lm_eval: Names = []
    """The tasks of lm-evaluation-harness to run, by name or as YAML files. They run once, at the end of the run."""
    lm_eval_shots: NonNegativeInt | None = None
    """The number of few-shot examples before each question of `eval.lm_eval`. Null leaves it to the task."""
    lm_eval_chat: bool = False
    """Whether to apply the chat template to the questions of `eval.lm_eval`."""
    monitor: str = "eval/loss"
    """The validation metric that early stopping (`eval.patience`) and `eval.keep` monitor."""
    mode: Mode | None = None
    """Whether a lower or a higher value of `eval.monitor` is better. Null means `min` for a loss or a perplexity, and
    `max` for a score.
    """
    patience: PositiveInt | None = None
    """The number of validations in a row without an improvement after which the run stops early. Null turns early
    stopping off.
    """
    min_delta: NonNegativeFloat = 0.0
    """The amount by which `eval.monitor` must beat its best value to count as an improvement for `eval.patience`."""
    keep: Literal["last", "best"] = "last"
    """Which weights are tested and written to `model/`: those of the last step, or those with the best `eval.monitor`.
    """

    @field_validator("lm_eval")
    @classmethod
    def _make_files_absolute(cls, tasks: list[str]) -> list[str]:
        return [to_absolute(task) if task.endswith(TASK_FILE_ENDINGS) else task for task in tasks]

    @field_validator("monitor")
    @classmethod
    def _check_is_validation(cls, metric: str) -> str:
        if metric.startswith(("train/", "test/", "perf/", LM_EVAL_PREFIX)):
            raise ValueError("must be a metric of the validation rows, such as eval/loss")
        return f"eval/{metric.removeprefix('eval/')}"

    @model_validator(mode="before")
    @classmethod
    def _score_by_environment(cls, values: object) -> object:
        """Without other metrics, an environment's own reward is the one."""
        if isinstance(values, dict) and values.get("environment") and not values.get("metrics"):
            return values | {"metrics": [ENVIRONMENT_REWARD]}
        return values

    @model_validator(mode="after")
    def _check_generation_keys(self) -> Self:
        if not self.metrics and (unused := self.changed_keys("tools", "pass_at")):
            raise ValueError(f"eval.{unused[0]} needs eval.metrics, such as exact_number. Set it too")
        if self.completions and self.completions < max(self.pass_at, default=0):
            raise ValueError(f"eval.completions={self.completions} is less than the largest of eval.pass_at. Raise it")
        return self

    @model_validator(mode="after")
    def _check_nothing_is_weighted(self) -> Self:
        if any(metric.changed_keys("weight") for metric in self.metrics):
            raise ValueError("eval.metrics are logged one by one, so they take no weight. Remove it")
        return self

    @property
    def affects_training(self) -> bool:
        """Whether validations decide what is trained or kept."""
        return self.patience is not None or self.keep == "best"

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics on generated text, without the prefix of their split."""
        greedy = make_unique_names(metric.short_name for metric in self.metrics)
        return [*greedy, *(f"{name}_pass@{k}" for name in greedy for k in self.pass_at)]

    def get_environment(self, stage: StageSettings) -> EnvironmentSpec:
        """Returns the environment in which the completions for `metrics` are generated."""
        own = self.environment_spec()
        inherits = self.in_stage_environment and not own.is_interactive
        return stage.environment_spec() if inherits and isinstance(stage, RolloutSettings) else own

    def sampling_spec(self, stage: StageSettings) -> SamplingSpec:
        """Returns how the greedy completions for `metrics` are generated."""
        return SamplingSpec(self.max_new_tokens, top_k=1, max_trajectory_tokens=self.get_environment(stage).max_tokens)

    def named_code(self) -> list[str]:
        return [*(metric.name for metric in self.metrics), *super().named_code()]

    def code_files(self) -> dict[Path, str]:
        metrics = {metric.file: "eval.metrics" for metric in self.metrics if metric.file}
        return super().code_files() | metrics | dict.fromkeys(self.task_files, "eval.lm_eval")

    @property
    def task_files(self) -> list[Path]:
        return [Path(task) for task in self.lm_eval if task.endswith(TASK_FILE_ENDINGS)]

    def measurement_only_keys(self) -> list[str]:
        """Returns the keys that cannot change what is trained or kept."""
        monitors_text = self.affects_training and self.monitor.rpartition("/")[2] in self.metric_names
        text_keys = () if monitors_text else ("metrics", "max_new_tokens", "max_examples", *GENERATION_KEYS)
        return [f"eval.{key}" for key in (*text_keys, "test", "lm_eval", "lm_eval_shots", "lm_eval_chat")]

    def packages(self) -> Mapping[str, str]:
        return list_packages("eval.metrics", self.metrics) | ({"lm-eval": "eval.lm_eval"} if self.lm_eval else {})

    def validate_against(self, stage: StageSettings, train: TrainSettings) -> None:
        if self.affects_training and not train.eval_every:
            raise UserError("eval.patience and eval.keep=best need validations during training. Set train.eval_every.")
        requirements = stage.requirements()
        if requirements.head in ("score", "embedding") and (self.metrics or self.lm_eval):
            raise UserError(
                f"stage={stage.name} trains a model that writes no text. Remove eval.metrics and eval.lm_eval."
            )
        if self.samples.prompts and (self.metrics or requirements.sampling or requirements.head != "lm"):
            raise UserError("eval.samples is for a run that writes text, and logs no other completions. Remove it.")
        if any(metric.name == ENVIRONMENT_REWARD for metric in self.metrics) and not self.get_environment(stage).name:
            raise UserError("eval.metrics names the environment's reward, and there is none. Set eval.environment.")
        if self.metrics and requirements.data.kind in ("documents", "blocks"):
            raise UserError(f"eval.metrics needs prompts, and stage={stage.name} reads documents. Remove it.")

    def unused_key_warnings(self, context: SettingsContext) -> Iterator[str]:
        uses = [
            (("max_new_tokens",), self.metrics or self.samples.prompts, "eval.metrics or eval.samples.prompts"),
            (("in_stage_environment",), self.metrics, "eval.metrics"),
            (("completions", "temperature"), self.pass_at, "eval.pass_at"),
            (("samples",), self.samples.prompts, "eval.samples.prompts"),
            (("max_examples", "generation_batch"), self.metrics or self.lm_eval, "eval.metrics or eval.lm_eval"),
            (("lm_eval_shots", "lm_eval_chat"), self.lm_eval, "eval.lm_eval"),
            (("monitor", "mode"), self.affects_training, "eval.patience or eval.keep=best"),
            (("min_delta",), self.patience, "eval.patience"),
        ]
        for keys, is_used, needed in uses:
            if not is_used:
                yield from (f"eval.{key} does nothing without {needed}." for key in self.changed_keys(*keys))
