"""Finds a model's dropout probabilities, wherever its modules or its config keep them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig

DROPOUT_SETTING = re.compile(r".*(dropout|pdrop|layerdrop|jitter_noise).*")


class _DropoutSetting(NamedTuple):
    """An attribute that holds a probability. PEFT's layers keep one for each adapter, in a dict."""

    owner: object
    name: str
    value: float | dict[str, float]


def _find_settings(model: nn.Module, config: PreTrainedConfig) -> list[_DropoutSetting]:
    settings = [
        _DropoutSetting(module, "p", vars(module)["p"])
        for module in model.modules()
        if "p" in vars(module) and (isinstance(module, nn.Dropout) or "Dropout" in type(module).__name__)
    ]
    return settings + [
        _DropoutSetting(owner, name, value)
        for owner in (*model.modules(), config)
        for name, value in vars(owner).items()
        if isinstance(value, float | dict) and DROPOUT_SETTING.fullmatch(name)
    ]


def has_dropout(model: nn.Module, config: PreTrainedConfig) -> bool:
    """Returns whether any dropout probability is above zero."""
    values = (setting.value for setting in _find_settings(model, config))
    return any(any(value.values()) if isinstance(value, dict) else value for value in values)


@contextmanager
def zero_dropout(model: nn.Module, config: PreTrainedConfig) -> Iterator[None]:
    """Sets every dropout probability to zero within this context."""
    settings = _find_settings(model, config)
    for owner, name, value in settings:
        setattr(owner, name, dict.fromkeys(value, 0.0) if isinstance(value, dict) else 0.0)
    try:
        yield
    finally:
        for owner, name, value in settings:
            setattr(owner, name, value)
