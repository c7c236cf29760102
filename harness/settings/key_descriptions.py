"""Reads the description of each key, which is the string that follows it in its settings class."""

from collections.abc import Iterator, Mapping

from harness.core.definitions import read_definitions
from harness.core.settings.base import BaseSettings


def describe_keys(owner: type[BaseSettings], values: Mapping[str, object]) -> Iterator[tuple[str, object, str]]:
    """Yields each key with its value and its description. A nested key has a dotted name."""
    descriptions = {name: text for base in reversed(owner.__mro__) for name, text in _read_descriptions(base).items()}
    for name, field in owner.model_fields.items():
        key = field.alias or name
        value = values.get(key)
        if isinstance(field.default, BaseSettings) and isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", *rest) for inner, *rest in describe_keys(type(field.default), value))  # type: ignore[misc]
        elif name in descriptions or name != "name":
            yield key, value, descriptions.get(name, "")


def _read_descriptions(owner: type) -> dict[str, str]:
    if not issubclass(owner, BaseSettings):
        return {}
    try:
        definitions = read_definitions(owner)
    except (OSError, TypeError):  # a class that was made at run time has no source
        return {}
    return {name: " ".join(each.docstring.split()) for name, each in definitions.items() if each.docstring}
