"""Converts the options of TRL's GRPO and RLOO trainers, which Axolotl has under `trl`."""

from collections.abc import Iterator

from pydantic import PositiveInt

from harness.core.settings.base import Names
from harness.importers.options import PLACEHOLDER, ConfigChange, SourceOptions
from harness.settings.option_map import TRL

LOSS_TYPES = {
    "dapo": {},
    "bnpo": {},
    "grpo": {"stage.averaging": "sequence"},
    "dr_grpo": {"stage.averaging": "constant"},
    "cispo": {"stage.surrogate": "cispo"},
    "sapo": {"stage.surrogate": "sapo", "stage.averaging": "sequence"},
}
RLOO = {
    "stage.advantage": "rloo",
    "stage.ratio_level": "sequence_sum",
    "stage.averaging": "sequence",
    "stage.kl_in_reward": True,
}
ACCURACY_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward")


def get_group_size(options: SourceOptions, *, is_rloo: bool = False) -> int:
    return int(options.take("num_generations", PositiveInt, 2 if is_rloo else 8))


def convert_grpo(options: SourceOptions, *, is_rloo: bool = False) -> Iterator[ConfigChange]:
    """The first change chooses the stage, with its rewards."""
    yield ConfigChange("reward_funcs", {"stage.name": "grpo", **_convert_rewards(options)})
    defaults = {"max_completion_length": 512, "num_generations": get_group_size(options, is_rloo=is_rloo)}
    yield from options.take_renamed(TRL["grpo"], defaults | ({"beta": 0.05} if is_rloo else {}))
    if is_rloo:
        yield ConfigChange("rloo", RLOO)
        yield from options.take_renamed(TRL["ppo_surrogate"], {})
    else:
        yield from _convert_objective(options)
    if (steps := options.take("steps_per_generation", PositiveInt)) is not None:
        options.note(
            "steps_per_generation", f"Multiply train.batch_size by {steps}, and set stage.mini_batches={steps}"
        )
    if options.take("use_vllm", bool):
        options.note("use_vllm", "Set sampler.python to the Python of vLLM, or sampler.url to a plain `vllm serve`")
        yield ConfigChange("use_vllm", {"sampler.name": "vllm"})


def _convert_objective(options: SourceOptions) -> Iterator[ConfigChange]:
    loss_type = options.take("loss_type", str, "dapo")
    if loss_type not in LOSS_TYPES:
        options.note("loss_type", f"The harness does not have {loss_type}, so the mean over tokens is used instead")
    yield ConfigChange("loss_type", LOSS_TYPES.get(loss_type, {}))
    yield from options.take_renamed(TRL[loss_type if loss_type in ("cispo", "sapo") else "ppo_surrogate"], {})
    if options.take("importance_sampling_level", str) == "sequence":
        yield ConfigChange("importance_sampling_level", {"stage.ratio_level": "sequence_mean"})
    scaling = options.take("scale_rewards", bool | str, "group")
    if scaling in (False, "none"):
        yield ConfigChange("scale_rewards", {"stage.advantage": "unscaled"})
    elif scaling == "batch":
        options.note("scale_rewards", "Rewards are scaled within each group. stage.advantage takes your own function")
    if options.take("multi_objective_aggregation", str) == "normalize_then_sum":
        options.note("multi_objective_aggregation", "The nearest is used, which is stage.advantage=gdpo without a gate")
        yield ConfigChange("multi_objective_aggregation", {"stage.advantage": "gdpo", "stage.gdpo.gate": "off"})
    if options.take("beta", float) and options.take("use_bias_correction_kl", bool, True):
        options.note("beta", "The KL penalty is that of use_bias_correction_kl=false")


def _convert_rewards(options: SourceOptions) -> dict[str, object]:
    names = options.take("reward_funcs", Names, [])
    weights = iter(options.take("reward_weights", list[float], []))
    values: dict[str, object] = {}
    if "reward_model_name_or_path" in options:
        values["stage.reward_model"] = options.take_model_name("reward_model_name_or_path")
        values["stage.reward_weight"] = next(weights, 1.0)
    rewards = [_convert_reward(name, options) | {"weight": next(weights, 1.0)} for name in names]
    if not rewards and not values:
        options.note("reward_funcs", "It is not set. Fill in stage.rewards")
        rewards = [{"name": f"{PLACEHOLDER}.py:{PLACEHOLDER}"}]
    return values | ({"stage.rewards": rewards} if rewards else {})


def _convert_reward(name: str, options: SourceOptions) -> dict[str, object]:
    if name in ACCURACY_REWARDS:
        options.note("reward_funcs", f"{name} becomes the reward `math`, on the column `solution`")
        return {"name": "math", "column": "solution"}
    module, _, function = name.rpartition(".")
    file = options.find(f"{module.replace('.', '/')}.py") if module else None
    return {"name": f"{file or module or 'trl.rewards'}:{function}"}
