"""Checks the user's options against one of PEFT's own config classes, and builds it."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from harness.core.errors import UserError, did_you_mean, first_line

T = TypeVar("T")


def make_peft_dataclass(
    config_class: type[T], options: Mapping[str, object], key: str, own_fields: Mapping[str, object] | None = None
) -> T:
    """Returns the config with the options of the setting `key`, and with `own_fields`, which the harness decides."""
    own_fields = own_fields or {}
    checked = {name: _check_option(config_class, name, value, key, own_fields) for name, value in options.items()}
    try:
        return config_class(**checked, **own_fields)
    except (TypeError, ValueError) as error:
        raise UserError(f"{key}: PEFT's {config_class.__name__} rejects it: {first_line(error)[:300]}") from None


def get_field_names(config_class: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config_class)]


def _check_option(config_class: type, name: str, value: object, key: str, own_fields: Mapping[str, object]) -> object:
    """Returns the value in the type that PEFT declares. PEFT itself would take any, and fail later or never."""
    names = [each for each in get_field_names(config_class) if each not in own_fields]
    if name not in names:
        raise UserError(
            f"{key}.{name}: PEFT's {config_class.__name__} has no such option.{did_you_mean(name, names)} "
            f"It takes {', '.join(names)}."
        )
    annotation = typing.get_type_hints(config_class)[name]
    if name.endswith(("alpha", "lambda")) and annotation is int:  # PEFT only multiplies by these
        annotation = int | float
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{key}.{name}={value}: {error.errors()[0]['msg'].removeprefix('Input ')}.") from None
