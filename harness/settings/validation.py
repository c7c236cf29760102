"""Validates plain values and turns them into typed settings, or into an error that names the key and the fix."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.core.errors import UserError, did_you_mean, not_one_of
from harness.core.settings.base import BaseSettings, ConfigValues, RegisteredSettings, find_nested_settings
from harness.core.settings.capabilities import UNSHARDED
from harness.core.settings.registry import get_choices
from harness.core.user_code import to_absolute_ref
from harness.data.settings import DEFAULT_SOURCE, DEMO_PREFIX
from harness.distributed.visible_gpus import check_gpus_suffice
from harness.engines.settings import DdpSettings
from harness.optim.imported.settings import IMPORTED, TARGET_KEY
from harness.settings.aggregate import DEFAULT_SEED, GROUPS, TOP_LEVEL_KEYS, Settings
from harness.settings.compatibility import check_compatibility, check_packages
from harness.settings.option_map import find_our_spelling
from harness.settings.plugins import import_entry_points
from harness.tracking.settings import LOGGER_SEPARATOR, combine_loggers

MAX_PROBLEMS_SHOWN = 5
AMBIGUOUS_OPTIONS = ("template",)
"""Options of other trainers that have the name of a key with another meaning."""


def to_settings(values: Mapping[str, object], *, to_run: bool = True) -> Settings:
    """Returns the validated settings. With `to_run`, the optional packages that they need must be installed."""
    import_entry_points()
    if unknown := [key for key in values if key not in (*GROUPS, *TOP_LEVEL_KEYS)]:
        raise UserError(_describe_unknown_top_level_key(str(unknown[0])))
    sections = {group: to_section(group, values.get(group, {})) for group in GROUPS}
    seed = _to_seed(values.get("seed", DEFAULT_SEED))
    settings = _resolve(Settings(**sections, seed=seed, callbacks=_to_callbacks(values.get("callbacks"))))
    check_compatibility(settings)
    if to_run:
        check_packages(settings)
    return settings


def with_defaults(values: ConfigValues) -> ConfigValues:
    """Returns every key with its value, so that `--cfg job` can show it and an interpolation can name it."""
    completed: ConfigValues = {}
    for group in GROUPS:
        given = values.get(group, {})
        completed[group] = _fill_defaults(section_class(group, given), given)
    others = {key: value for key, value in values.items() if key not in GROUPS}
    return completed | {"seed": DEFAULT_SEED, "callbacks": []} | others


def _fill_defaults(settings_class: type[BaseSettings], given: ConfigValues) -> ConfigValues:
    values = {
        field.alias or key: None if field.is_required() else field.get_default(call_default_factory=True)
        for key, field in settings_class.model_fields.items()
    }
    nested = {
        key: _fill_defaults(type(default), given.get(key, {}))
        for key, default in values.items()
        if isinstance(default, BaseSettings) and isinstance(given.get(key, {}), Mapping)
    }
    return values | dict(given) | nested


def section_class(group: str, values: object) -> type[BaseSettings]:
    """Returns the settings class of a group, or that of the choice which the values name."""
    if not isinstance(values, Mapping):
        raise UserError(f"{group} is a group of keys, not a value. Write {group}.KEY=VALUE.")
    base = GROUPS[group]
    if not issubclass(base, RegisteredSettings):
        return base
    name = IMPORTED if group == "optimizer" and TARGET_KEY in values else values.get("name", base.default_choice)
    if name is None:
        raise UserError(f"{group}.name is not set. Choose one of {', '.join(get_choices(group))}.")
    names = str(name).split(LOGGER_SEPARATOR) if group == "logger" else [str(name)]
    if unknown := [each for each in names if each not in get_choices(group)]:
        plugin = f"For a plug-in, give --config-dir DIR, with its Python file in DIR/{group}/."
        raise UserError(f"{not_one_of(f'{group}.name', unknown[0], get_choices(group))} {plugin}")
    classes = tuple(get_choices(group)[each] for each in dict.fromkeys(names))
    return combine_loggers(classes) if len(classes) > 1 else classes[0]


def to_section(group: str, values: Any) -> Any:
    settings_class = section_class(group, values)
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        problems = [_describe_problem(problem, group, values) for problem in error.errors()]
        raise UserError("\n".join(problems[:MAX_PROBLEMS_SHOWN])) from None


def _to_seed(seed: object) -> int:
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise UserError(f"seed={seed}: must be a whole number from 0 to {2**32 - 1}.")
    return seed


def _to_callbacks(given: object) -> tuple[str, ...]:
    entries = given if isinstance(given, list | tuple) else [given] * (given is not None)
    names: list[str] = []
    for entry in entries:
        if not isinstance(entry, str) or not re.fullmatch(r"[^\0]+:\w+", entry):
            raise UserError(f"callbacks: '{entry}' names no class. Write callbacks=[FILE.py:CLASS].")
        name = to_absolute_ref(entry)
        if name in names:
            raise UserError(f"callbacks: {entry} is listed twice. Remove one.")
        names.append(name)
    return tuple(names)


def _resolve(settings: Settings) -> Settings:
    """Fills in the defaults that depend on two groups, and checks the groups against each other."""
    settings = _with_defaults_for_unset(settings, "method", settings.method.defaults_for(settings.model.expand_layers))
    settings = replace(settings, data=settings.data.resolved(_choose_demo_set(settings)))
    if settings.optimizer.lr is None:
        settings = _with_default_learning_rate(settings)
    if settings.engine.name == "auto" and not settings.engine.offloads and UNSHARDED in settings.needs():
        ddp = DdpSettings(name="ddp", processes=settings.engine.processes, device=settings.engine.device)
        settings = replace(settings, engine=ddp)
    if getattr(settings.schedule, "min_lr", 0) > (settings.optimizer.lr or 0):
        raise UserError(f"schedule.min_lr is above optimizer.lr={settings.optimizer.lr}. Lower it.")
    if settings.data.path == DEMO_PREFIX + settings.stage.demo_set:
        settings = _with_defaults_for_unset(settings, "stage", settings.stage.demo_defaults())
    if missing := settings.stage.missing_required():
        raise UserError(missing)
    settings.stage.validate_against(list(settings.data.sources) or [DEFAULT_SOURCE], settings.train.batch_size)
    settings.data.validate_against(settings.stage.requirements().data)
    settings.model.validate_against(embeds=settings.stage.requirements().head == "embedding")
    settings.eval.validate_against(settings.stage, settings.train)
    _check_monitor(settings)
    _check_sampler(settings)
    return settings


def _check_monitor(settings: Settings) -> None:
    """Catches a typing mistake. Any other unknown name is checked by a validation before the first step."""
    name = settings.eval.monitor.removeprefix("eval/")
    is_built_in = type(settings.stage).__module__.startswith("harness.")
    if settings.eval.affects_training and is_built_in and not settings.is_known_metric(settings.eval.monitor):
        for near in difflib.get_close_matches(name.lower(), settings.shown_metrics(), n=1, cutoff=0.85):
            if not name.endswith(f"/{near}"):  # which is the metric of one source
                raise UserError(f"eval.monitor: there is no '{settings.eval.monitor}'. Did you mean eval/{near}?")


def _check_sampler(settings: Settings) -> None:
    sampler = settings.sampler
    if sampler.get_value("lag") and not settings.stage.requirements().can_sample_ahead:
        raise UserError(
            f"sampler.lag is for reinforcement learning, and not for stage={settings.stage.name}. Remove it."
        )
    if sampler.reserved_gpus and (gpus := settings.cluster.count_gpus_per_node()):
        check_gpus_suffice(sampler.reserved_gpus, settings.engine.processes or 1, gpus)


def _with_default_learning_rate(settings: Settings) -> Settings:
    lowest = settings.stage.min_demo_lr if str(settings.data.path).startswith(DEMO_PREFIX) else 0.0
    settings = settings.changed("optimizer", lr=settings.scale_learning_rate(max(settings.stage.default_lr, lowest)))
    settings.optimizer.model_fields_set.discard("lr")  # so that an older run can keep its former default
    return settings


def _choose_demo_set(settings: Settings) -> str:
    shows_images = settings.model.vision_tower and settings.stage.demo_set in ("chat", "pairs", "labelled")
    return "shapes" if shows_images else settings.stage.demo_set


def _with_defaults_for_unset(settings: Settings, group: str, values: Mapping[str, object]) -> Settings:
    given = getattr(settings, group).model_fields_set
    return settings.changed(group, **{key: value for key, value in values.items() if key not in given})


def _describe_problem(problem: ErrorDetails, group: str, values: Mapping[str, object]) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    key = ".".join([group, *path])
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not path or reason.startswith(f"{key}."):  # a check of several keys names them itself
        return f"{reason}."
    if problem["type"] == "extra_forbidden":
        return _describe_unknown_key(key, group, values)
    if problem["type"] == "missing":
        return f"{key} is not set. Give it a value."
    if problem["type"] == "literal_error" and (options := re.findall(r"'(.*?)'", problem["ctx"]["expected"])):
        return not_one_of(key, problem["input"], options)
    given = "null" if problem["input"] is None else problem["input"]
    return f"{key}={given}: {reason}."


def _describe_unknown_key(key: str, group: str, values: Mapping[str, object]) -> str:
    parent, _, name = key.rpartition(".")
    owners = sorted(choice for choice, settings in get_choices(group).items() if name in settings.model_fields)
    if owners and parent == group:
        alternatives = " or ".join(f"{group}={owner}" for owner in owners)
        chosen = values.get("name", getattr(GROUPS[group], "default_choice", None))
        return f"{key} does not apply to {group}={chosen}. Remove it, or use {alternatives}."
    siblings = section_class(group, values).model_fields
    for part in parent.split(".")[1:]:
        if part in siblings:  # and not an index, or a name of the user's
            siblings = getattr(find_nested_settings(siblings[part].annotation), "model_fields", siblings)
    nearest = did_you_mean(name, siblings).replace("mean ", f"mean {parent}.")
    hint = (parent == group and suggest_key(name)) or nearest
    return f"There is no key {key}.{hint} Keys of {parent}: {', '.join(siblings)}."


def _describe_unknown_top_level_key(key: str) -> str:
    if key == "experiment":
        return (
            "The experiment's keys have landed under `experiment`, because its file lacks a header. "
            "Add this as the file's first line: # @package _global_"
        )
    hint = suggest_key(key) or did_you_mean(key, [*GROUPS, *TOP_LEVEL_KEYS, "experiment"])
    return f"There is no key or group {key}.{hint} See --help for the groups and their keys."


def suggest_key(name: str) -> str:
    """Suggests a key of that name in another group, or what takes the place of another trainer's option."""
    groups = [group for group, base in GROUPS.items() if name in base.model_fields]
    groups += [group for group in GROUPS if any(name in each.model_fields for each in get_choices(group).values())]
    ours = find_our_spelling(name)
    if groups and name not in AMBIGUOUS_OPTIONS:
        return f" Did you mean {groups[0]}.{name}?"
    return f" Here that is {ours}." if ours else ""
