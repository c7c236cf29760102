"""Defaults that have changed. Runs and sweeps that were started before the change keep the former values."""

import inspect
from collections.abc import Mapping
from operator import attrgetter

from harness.core.settings.base import BaseSettings
from harness.methods.lora.settings import LoraSettings
from harness.settings.aggregate import Settings, get_config_value
from harness.stages.preference.settings import DpoSettings
from harness.stages.rl.grpo.settings import GrpoSettings
from harness.stages.rl.settings import PpoSettings

FORMER_MAX_LENGTH = 1024
# PPO used to sample from a narrower distribution than the one under which it scores.
FORMER_PPO_DEFAULTS = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}
EXPERT_KEYS = ("method.experts", "model.quantization.experts")
ENVIRONMENT_KEY = "eval.in_stage_environment"
FORMER_LEARNING_RATES: dict[type, float] = {DpoSettings: 5e-6, GrpoSettings: 5e-6}


def former_defaults(settings: Settings) -> dict[str, float]:
    """Returns the former default of each key whose default has changed."""
    former: dict[str, float] = {"data.max_length": FORMER_MAX_LENGTH, "model.quantization.experts": False}
    if isinstance(settings.method, LoraSettings):
        former["method.untrained_tokens"] = False
        former["method.experts"] = False
    if settings.eval.metrics and settings.stage.get_value("environment"):
        former[ENVIRONMENT_KEY] = False
    stage = type(settings.stage)
    if issubclass(stage, PpoSettings):
        # A plug-in that derives from PPO may have defaults of its own, which have not changed.
        subclasses = [base for base in stage.__mro__ if base not in PpoSettings.__mro__]
        redefined = {key for subclass in subclasses for key in inspect.get_annotations(subclass)}
        former |= {f"stage.{key}": value for key, value in FORMER_PPO_DEFAULTS.items() if key not in redefined}
    return former


def unset_former_defaults(settings: Settings) -> dict[str, float]:
    """Returns the former defaults of those keys that the user did not set."""
    return {key: value for key, value in former_defaults(settings).items() if not _is_set(settings, key)}


def unset_former_learning_rate(settings: Settings) -> dict[str, float]:
    """Returns the former default of `optimizer.lr`, if it has changed and the user did not set it.

    It is apart from `former_defaults`, since a run's hash always contains its learning rate.
    """
    owner = next(base for base in type(settings.stage).__mro__ if "default_lr" in vars(base))
    former = settings.scale_learning_rate(FORMER_LEARNING_RATES.get(owner, settings.stage.default_lr))
    return {} if _is_set(settings, "optimizer.lr") or former == settings.optimizer.lr else {"optimizer.lr": former}


def with_values(settings: Settings, values: Mapping[str, object]) -> Settings:
    for key, value in values.items():
        group, *path = key.split(".")
        settings = settings.with_section(group, _with_value(getattr(settings, group), path, value))
    return settings


def _with_value(section: BaseSettings, path: list[str], value: object) -> BaseSettings:
    name, *rest = path
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})


def with_former_defaults(stored: Settings) -> Settings:
    """Returns a run's stored settings. Those list every key, so one that is missing was added after the run."""
    return with_values(stored, unset_former_defaults(stored))


def with_defaults_of_run(settings: Settings, stored: Settings) -> Settings:
    """Returns the settings that resume a run. A key that is not set keeps its former default, if the run had that."""
    then = stored.to_dict()
    former = unset_former_defaults(settings) | unset_former_learning_rate(settings)
    return with_values(settings, {key: value for key, value in former.items() if get_config_value(then, key) == value})


def _is_set(settings: Settings, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in attrgetter(section)(settings).model_fields_set
