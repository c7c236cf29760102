"""Which settings class each name stands for, in the groups that have several."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from harness.config.base import Choice
from harness.errors import UserError

C = TypeVar("C", bound=type[Choice])

_registered: dict[str, dict[str, type[Choice]]] = defaultdict(dict)


def register(*names: str) -> Callable[[C], C]:
    """Make the decorated class the one for these values of `name` in its group."""

    def add(settings_class: C) -> C:
        for name in names:
            if name in _registered[settings_class.group_name]:
                raise UserError(f"{settings_class.group_name}={name} is registered twice. Choose another name.")
            _registered[settings_class.group_name][name] = settings_class
        return settings_class

    return add


def choices(group: str) -> Mapping[str, type[Choice]]:
    return _registered.get(group, {})
