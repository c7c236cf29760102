"""The schema of a sweep file, and how such a file is found and read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from harness.core.errors import UserError, did_you_mean, not_one_of
from harness.core.settings.base import BaseSettings, package_resource
from harness.settings.composition.yaml_files import read_mapping
from harness.tracking.metric_names import Mode, infer_mode

TIE_BREAKER = "eval/loss"
TEST_METRIC_ERROR = "selecting on the test split would bias the test results. Name a metric under eval/"


class SelectSettings(BaseSettings):
    """The metric by which the best settings are selected, and whether it is minimised or maximised."""

    metric: str = "eval/loss"
    """The metric by which the report selects the best settings. It cannot be a test metric."""
    mode: Mode | None = None
    """Whether a lower or a higher value of the metric is better. Null means `min` for a loss or a perplexity, and `max`
    for a score.
    """

    @model_validator(mode="after")
    def _check_metric_and_fill_mode(self) -> Self:
        if self.metric.startswith("test/"):
            raise ValueError(TEST_METRIC_ERROR)
        object.__setattr__(self, "mode", self.mode or infer_mode(self.metric))
        return self

    def get_costs(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """Returns what orders results from best to worst: the metric, and to break a tie, the validation loss."""
        sign = 1 if self.mode == "min" else -1
        return float(f"{sign * metrics[self.metric]:.12g}"), metrics.get(TIE_BREAKER, math.inf)


class SearchSettings(BaseSettings):
    """A search, which samples `trials` settings for each arm instead of running the whole grid."""

    trials: PositiveInt
    """The number of settings that a search draws for each arm."""
    prune: bool = False
    """Whether a search stops its poor trials early, by successive halving on the selection metric."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed from which a search draws its trials."""
    sampler: Literal["random", "tpe"] = "random"
    """How a search draws its trials: all at once and at random, or in waves, by TPE from the results so far."""
    wave_size: PositiveInt = 4
    """The number of trials of each arm that TPE draws at a time."""

    @model_validator(mode="after")
    def _check_wave_size_applies(self) -> Self:
        if self.changed_keys("wave_size") and self.sampler != "tpe":
            raise ValueError("wave_size is for sampler: tpe. Set that too")
        return self


class TuneSettings(BaseSettings):
    """Tunes one key for each arm on a seed of its own, and runs the sweep's seeds only at the best value."""

    key: str = "optimizer.lr"
    """The numeric key that is tuned. Each arm starts from its own value of it."""
    factor: Annotated[float, Field(ge=1.1, le=100)] = 3.0
    """The ratio between neighbouring values of the tuned key."""
    max_values: Annotated[int, Field(ge=3, le=30)] = 7
    """The largest number of values that are tried for an arm. Values are added until the best is not at an edge."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1000
    """The seed of the tuning runs, which are in no final mean."""


class PipelineStep(BaseSettings):
    """One sweep within a pipeline: its swept keys, its arms, and how it selects and searches."""

    params: dict[str, object] = {}
    """The overrides of every run, by key. Text is read as on the command line, so commas sweep. A YAML list is one
    value.
    """
    arms: dict[str, dict[str, object] | None] = {}
    """The named variants to compare, each with overrides of its own. Each arm is crossed with `params`."""
    select: SelectSettings | None = None
    """How the best settings are selected. Null selects the lowest `eval/loss`."""
    search: SearchSettings | None = None
    """A search, which takes the place of each arm's grid. Null runs the whole grid."""


class SweepFile(PipelineStep):
    """A whole sweep file. With `steps` it is a pipeline, and its own `params` and `select` apply to every step."""

    tune: TuneSettings | None = None
    """How a key is tuned for each arm. Each combination of swept values is then an arm, and `seed` defaults to
    0,1,2.
    """
    score_untuned: bool = False
    """Whether the untuned model is scored too, as an arm of its own. Arms and seeds are then as under `tune`."""
    steps: dict[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")], PipelineStep] = {}
    """The steps of a pipeline, by name. Each has its own `params`, `arms`, `select` and `search`, and names the runs of
    an earlier step as `${run:STEP}`.
    """

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.steps and (self.arms or self.search):
            raise ValueError("arms and search belong to one step. Move them under it")
        if (self.tune or self.score_untuned) and (self.steps or self.search):
            raise ValueError("tune and score_untuned go with neither steps nor search. Keep one")
        if any(step.search and step.search.sampler == "tpe" for step in self.steps.values()):
            raise ValueError(
                "a pipeline queues all its runs at once, and TPE cannot. Run that step as a sweep of its own"
            )
        for step in self.steps.values() or [self]:
            select = step.select or self.select or SelectSettings()
            if step.search and step.search.prune and not select.metric.startswith("eval/"):
                raise ValueError("search.prune uses select.metric, which must then be under eval/")
        return self


def read_sweep_file(name: str) -> tuple[Path, SweepFile]:
    """Finds a sweep file by its path or its name. Returns the path and the validated content."""
    path = _find_file(name)
    values = read_mapping(path)
    if not values:
        raise UserError(f"{path} is empty. Give it params or arms.")
    try:
        return path, SweepFile.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{path}: {_explain(error)}") from None


def _find_file(name: str) -> Path:
    folders = (Path("sweeps"), package_resource("sweeps"))  # the user's sweeps take precedence over the built-in ones
    for path in (Path(name), *(folder / f"{name}.yaml" for folder in folders)):
        if path.is_file():
            return path
    raise UserError(not_one_of("sweep", name, {file.stem for folder in folders for file in folder.glob("*.yaml")}))


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    key = ".".join(location) or "the file"
    if problem["type"] == "string_pattern_mismatch":
        return f"{key}: a step's name is a letter, then letters, digits, _ or -."
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}."
    if location[0] == "steps" and location[1] in PipelineStep.model_fields:
        return f"{location[1]} is listed as a step. Move it to the top level, or under one of the steps."
    schema = _get_enclosing_schema(location)
    if issubclass(schema, PipelineStep):
        advice = "Settings go under params or arms."
    else:
        advice = f"It takes {', '.join(schema.model_fields)}."
    return f"there is no key {key}.{did_you_mean(location[-1], schema.model_fields)} {advice}"


def _get_enclosing_schema(location: list[str]) -> type[BaseSettings]:
    """Returns the class of the mapping that holds the key at this location."""
    if len(location) == 1:
        return SweepFile
    nested: dict[str, type[BaseSettings]] = {"select": SelectSettings, "search": SearchSettings, "tune": TuneSettings}
    # The location is select.KEY at the top level, or steps.NAME.select.KEY within a step.
    return nested.get(location[-2], PipelineStep) if len(location) in (2, 4) else PipelineStep
