"""All the settings of one run, typed and resolved. Each part of the run is given only its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from harness.core.settings.base import BaseSettings, ConfigValues, SettingsContext
from harness.core.settings.capabilities import FIXED_TRAINABLE_SET, ONE_PROCESS, PHASES
from harness.core.settings.method import MethodSettings
from harness.core.settings.sampler import SamplerSettings
from harness.core.settings.stage import StageSettings
from harness.core.user_code import get_ref_file
from harness.data.settings import DataSettings
from harness.distributed.settings import ClusterSettings
from harness.engines.settings import EngineSettings
from harness.models.settings import ModelSettings
from harness.optim.settings import OptimizerSettings, ScheduleSettings
from harness.settings import builtins  # noqa: F401 (registers the built-in methods and stages)
from harness.settings.evaluation import EvalSettings
from harness.settings.run import RunSettings, TrainSettings
from harness.tracking.settings import LoggerSettings

DEFAULT_SEED = 0
TOP_LEVEL_KEYS = ("seed", "callbacks")
HASH_EXEMPT_GROUPS = ("engine", "cluster", "logger", "run")
"""The groups that change a run's cost or bookkeeping, but not its result."""


class Setting(NamedTuple):
    """One key with its value."""

    key: str
    value: Any
    is_path: bool
    """Whether the key says where something is, so that runs are compared by what is found there."""


@dataclass(frozen=True)
class Settings:
    """The settings of every group, and the top-level keys."""

    model: ModelSettings
    data: DataSettings
    stage: StageSettings
    method: MethodSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    engine: EngineSettings
    sampler: SamplerSettings
    cluster: ClusterSettings
    logger: LoggerSettings
    train: TrainSettings
    eval: EvalSettings
    run: RunSettings
    seed: int
    """The random seed of the run. It decides the order of the examples, new weights, dropout and sampling."""
    callbacks: tuple[str, ...] = ()
    """The list of your own callbacks, each as `FILE.py:CLASS` or `MODULE:CLASS`."""

    def sections(self) -> dict[str, BaseSettings]:
        """Returns each group's settings, by the name of the group."""
        return {group: getattr(self, group) for group in GROUPS}

    def needs(self) -> set[str]:
        """Returns the capabilities that any group needs."""
        return {capability for section in self.sections().values() for capability in section.needs()}

    def offers(self) -> set[str]:
        """Returns the capabilities that the groups offer."""
        offered = {capability for section in self.sections().values() for capability in section.offers()}
        if self.engine.is_plain and self.rank_count() == 1:
            offered.add(ONE_PROCESS)
        if PHASES not in self.method.needs():
            offered.add(FIXED_TRAINABLE_SET)
        return offered

    def get_context(self) -> SettingsContext:
        clipping_keys = tuple(f"train.{key}" for key in ("max_grad_norm", "max_grad_value") if getattr(self.train, key))
        allows_dropout = self.stage.requirements().allows_dropout
        return SettingsContext(self.stage.name, allows_dropout, clipping_keys, bool(self.optimizer.weight_decay))

    def rank_count(self) -> int:
        """Returns the number of ranks as far as the settings say. A local run starts one for each GPU that it finds."""
        return self.cluster.rank_count(self.count_processes_per_node())

    def count_processes_per_node(self) -> int | None:
        """Returns `engine.processes`, or else the number of a node's GPUs that train, if the sampler takes some."""
        gpus = self.cluster.count_gpus_per_node()
        reserved = self.sampler.reserved_gpus
        return self.engine.processes or (gpus - reserved if gpus and reserved else None)

    def to_dict(self, *, defaults: bool = True) -> ConfigValues:
        """Returns the settings as JSON values. Without `defaults`, it holds only the keys that were given."""
        values: ConfigValues = {
            group: section.model_dump(mode="json", exclude_unset=not defaults)
            for group, section in self.sections().items()
        }
        values["seed"] = self.seed
        if self.callbacks:
            values["callbacks"] = list(self.callbacks)
        return values

    def changed(self, group: str, /, **values: object) -> Self:
        """Returns a copy with other values in one group. They are not validated, so they must not be the user's."""
        return self.with_section(group, getattr(self, group).with_values(values))

    def scale_learning_rate(self, of_stage: float) -> float:
        """Returns a stage's default learning rate times the factors of the method and the optimizer."""
        return round(of_stage * self.method.default_lr_scale * self.optimizer.default_lr_scale, 12)

    def with_section(self, group: str, section: BaseSettings) -> Self:
        """Returns a copy with other settings for one group."""
        return replace(self, **{group: section})  # type: ignore[arg-type]

    def result_affecting_values(self) -> Iterator[Setting]:
        """Yields the settings that decide what is trained."""
        yield Setting("seed", self.seed, is_path=False)
        if self.callbacks:  # a callback can stop a run or change its weights
            yield Setting("callbacks", list(self.callbacks), is_path=False)
        for group, section in self.sections().items():
            if group not in HASH_EXEMPT_GROUPS:
                yield from _list_result_affecting(group, section)
        if self.eval.affects_training:
            yield Setting("train.eval_every", self.train.eval_every, is_path=False)

    def max_checkpoints_on_disk(self) -> int | None:
        """Returns how many checkpoints can exist at once, or None if all are kept."""
        kept = self.train.keep_checkpoints
        if kept is None:
            return None
        # A new checkpoint is complete before an old one is deleted.
        return max(kept, 1) * (2 if self.eval.keep == "best" else 1) + 1

    def shown_metrics(self) -> list[str]:
        """Returns the metrics that are shown first, without the prefix of their split."""
        return ["loss", *filter(None, [self.stage.headline_metric]), *self.eval.metric_names]

    def is_known_metric(self, name: str) -> bool:
        """Returns whether a validation is sure to log the metric. A stage may log others too."""
        return name in (f"eval/{each}" for each in self.shown_metrics())

    def named_code(self) -> list[str]:
        """Returns the user's functions and classes that keys name, as `FILE.py:NAME` or `MODULE:NAME`."""
        names = [name for section in self.sections().values() for name in section.named_code() if ":" in name]
        return [*names, *self.callbacks]

    def code_files(self) -> dict[Path, str]:
        """Returns the user's code and task files, each with the key that names it."""
        files = {file: key for section in self.sections().values() for file, key in section.code_files().items()}
        return files | {file: "callbacks" for name in self.callbacks if (file := get_ref_file(name))}


GROUPS = {
    field.name: cast(type[BaseSettings], field.type) for field in fields(Settings) if field.name not in TOP_LEVEL_KEYS
}
"""The base class of each group's settings."""


def _list_result_affecting(prefix: str, section: BaseSettings) -> Iterator[Setting]:
    path_keys = section.get_path_keys()
    for key, value in section:
        if isinstance(value, Mapping) and all(isinstance(item, BaseSettings) for item in value.values()):
            for name, item in value.items():
                yield from _list_result_affecting(f"{prefix}.{key}.{name}", item)
        elif isinstance(value, BaseSettings):
            yield from _list_result_affecting(f"{prefix}.{key}", value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], BaseSettings):
            yield Setting(f"{prefix}.{key}", [item.model_dump(exclude_defaults=True) for item in value], is_path=False)
        elif key not in section.hash_exempt:
            yield Setting(f"{prefix}.{key}", value, key in path_keys)


def is_hash_exempt(key: str) -> bool:
    """Returns whether a key changes only cost or bookkeeping, whatever the choice of its group."""
    group, _, name = key.partition(".")
    return group in (*HASH_EXEMPT_GROUPS, "hydra") or (group in GROUPS and name in GROUPS[group].hash_exempt)


ABSENT = object()


def get_config_value(config: Mapping[str, object], key: str) -> Any:
    """Returns the value of a dotted key, or `ABSENT`. The value of a group is the name of its choice."""
    value: object = config
    for part in key.split("."):
        value = value.get(part, ABSENT) if isinstance(value, dict) else ABSENT
    if value is ABSENT and key == "callbacks":  # a config leaves the empty list out
        return []
    return value.get("name", value) if isinstance(value, dict) else value
