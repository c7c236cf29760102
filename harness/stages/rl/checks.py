"""Checks that a stage's rewards and environment suit the data. They run before any weights load."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from harness.core.settings.stage import StageSettings
from harness.core.user_code import load_named
from harness.data.completions.parser import CompletionParser
from harness.data.dataset import DatasetSlice
from harness.stages.rl.environments.checks import check_environment
from harness.stages.rl.grpo.settings import GrpoSettings
from harness.stages.rl.rewards.checks import check_rewards
from harness.stages.rl.settings import RolloutSettings


def check_rollouts(stage: StageSettings, parts: Sequence[DatasetSlice], tokenizer: PreTrainedTokenizerBase) -> None:
    """Raises `UserError` if the stage has rewards or an environment that cannot work on these rows."""
    if isinstance(stage, RolloutSettings):
        check_rewards("stage.rewards", stage.rewards, parts, CompletionParser(tokenizer))
        check_environment(stage.environment_spec(), parts, tokenizer)
    if isinstance(stage, GrpoSettings):
        for key, reference in stage.get_own_functions().items():
            load_named(f"stage.{key}", reference)
