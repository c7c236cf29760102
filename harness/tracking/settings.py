"""The settings of the `logger` group."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Self, cast

from pydantic import Field, model_validator

from harness.core.settings.base import Names, RegisteredSettings
from harness.core.settings.registry import get_choices, register

LOGGER_SEPARATOR = "+"
"""It joins the names of several loggers in `logger.name`."""


class LoggerSettings(RegisteredSettings):
    """The base class of the loggers' settings."""

    group_name = "logger"

    def split(self) -> list["LoggerSettings"]:
        """Returns the settings of each logger that these name. There are several after `logger=[wandb,mlflow]`."""
        names = dict.fromkeys(self.name.split(LOGGER_SEPARATOR))
        if len(names) == 1:
            return [self]
        classes = {name: cast(type[LoggerSettings], get_choices("logger")[name]) for name in names}
        return [
            own.model_construct(None, **{key: getattr(self, key) for key in own.model_fields} | {"name": name})
            for name, own in classes.items()
        ]

    def chosen_parts(self) -> list[tuple[str, str]]:
        return [(self.group_name, each.name) for each in self.split()]


class _SeveralLoggers(LoggerSettings):
    """The first base class of the settings that `combine_loggers` makes."""

    def packages(self) -> Mapping[str, str]:
        return {package: user for each in self.split() for package, user in each.packages().items()}


@functools.cache
def combine_loggers(classes: tuple[type[RegisteredSettings], ...]) -> type[RegisteredSettings]:
    """Returns settings with the keys of all these loggers. A key that several have applies to each of them."""
    most_derived = [own for own in classes if not any(other is not own and issubclass(other, own) for other in classes)]
    return type("SeveralLoggers", (_SeveralLoggers, *most_derived), {"__module__": __name__})


class GroupedLoggerSettings(LoggerSettings):
    """The keys of a logger whose service groups runs. A sweep fills them in."""

    group: Annotated[str, Field(max_length=128)] | None = None
    """The group of the run. For a run of a sweep, null uses the sweep's name."""
    labels: dict[str, str] = {}
    """The further entries to group runs by, in W&B's config or MLflow's tags. A sweep adds `arm`, `cell` and
    `pipeline_step`.
    """


@register("none")
class NoLoggerSettings(LoggerSettings):
    """The settings for logging only to the console and the run folder."""

    implementation = "harness.tracking.metrics:NoLogger"


@register("wandb")
class WandbSettings(GroupedLoggerSettings):
    """The settings for logging to Weights & Biases as well."""

    implementation = "harness.tracking.wandb_logger:WandbLogger"

    project: str | None = None
    """The W&B project to log to. Null uses `$WANDB_PROJECT`, or `tuneharness` if that is not set."""
    entity: str | None = None
    """The W&B user or team that owns the project."""
    tags: Names = []
    """The tags of the W&B run."""

    @model_validator(mode="after")
    def _check_wandb_limits(self) -> Self:
        """W&B would reject these values only once a job has started, and a whole sweep would then log nothing."""
        if self.project and not re.fullmatch(r"[^/\\#?%:]{1,128}", self.project):
            raise ValueError("logger.project takes 128 characters, none of / \\ # ? % :. A team goes in logger.entity")
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise ValueError("logger.tags: W&B takes tags of 1 to 64 characters. Shorten them")
        return self


@register("tensorboard")
class TensorBoardSettings(LoggerSettings):
    """The settings for writing TensorBoard's event files to the run's `tensorboard/` as well."""

    implementation = "harness.tracking.tensorboard_logger:TensorBoardLogger"

    def packages(self) -> Mapping[str, str]:
        return {"tensorboard": "logger=tensorboard"}


@register("mlflow")
class MlflowSettings(GroupedLoggerSettings):
    """The settings for logging to MLflow as well."""

    implementation = "harness.tracking.mlflow_logger:MlflowLogger"

    tracking_uri: str | None = None
    """The MLflow server or database to log to. Null uses `$MLFLOW_TRACKING_URI`, or else MLflow's default."""
    experiment: str | None = None
    """The MLflow experiment of the run. Null uses `$MLFLOW_EXPERIMENT_NAME`, or `tuneharness` if that is not set."""

    @model_validator(mode="after")
    def _check_has_no_password(self) -> Self:
        if re.match(r"[^/]*//[^/]*@|.*password=", self.tracking_uri or ""):
            raise ValueError(
                "logger.tracking_uri is stored with the run. Put one with a password in MLFLOW_TRACKING_URI"
            )
        return self

    def packages(self) -> Mapping[str, str]:
        return {"mlflow-skinny": "logger=mlflow"}
