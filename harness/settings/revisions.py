"""Pins hub names to commits, so that a resume or the next launch of a sweep reads the same files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from harness.core.settings.base import BaseSettings
from harness.settings.aggregate import Settings

Pins = Mapping[str, str]
"""The commit of each `model:NAME` or `data:NAME`."""
S = TypeVar("S", bound=BaseSettings)


class PinnableKeys(NamedTuple):
    """A key that names something on the hub, the key of its revision, and whether it is a `model` or `data`."""

    name: str
    revision: str
    kind: str = "model"


MODEL_KEYS = [
    PinnableKeys("name", "revision"),
    PinnableKeys("tokenizer", "tokenizer_revision"),
    PinnableKeys("tower_name", "tower_revision"),
    PinnableKeys("second_tower", "second_tower_revision"),
]
DATA_KEYS = PinnableKeys("path", "revision", "data")


def get_pins(settings: Settings) -> dict[str, str]:
    """Returns the revisions that the settings name."""
    pinnable = [(getattr(settings, group), keys) for group, keys in _list_model_keys(settings)]
    pinnable += [(source, DATA_KEYS) for source in settings.data.all_sources]
    return {
        f"{keys.kind}:{section.get_value(keys.name)}": section.get_value(keys.revision)
        for section, keys in pinnable
        if section.get_value(keys.revision)
    }


def with_pins(settings: Settings, pins: Pins, *, overrule: bool = False) -> Settings:
    """Returns the settings with the pinned commits. A revision that they name stays, unless `overrule` is true."""

    def pin(section: S, keys: PinnableKeys) -> S:
        commit = pins.get(f"{keys.kind}:{section.get_value(keys.name)}")
        applies = commit and (overrule or not section.get_value(keys.revision))
        return section.with_values({keys.revision: commit}) if applies else section

    sources = {name: pin(source, DATA_KEYS) for name, source in settings.data.sources.items()}
    data = pin(settings.data, DATA_KEYS)
    data = data.model_copy(update={"sources": sources, "eval_source": pin(data.eval_source, DATA_KEYS)})
    for group, keys in _list_model_keys(settings):
        settings = settings.with_section(group, pin(getattr(settings, group), keys))
    return replace(settings, data=data)


def _list_model_keys(settings: Settings) -> list[tuple[str, PinnableKeys]]:
    """Returns the keys that name models, each with its group."""
    listed = [("model", keys) for keys in MODEL_KEYS]
    for keys in settings.stage.get_model_keys():
        if hasattr(settings.stage, keys.revision.partition(".")[0]):
            listed.append(("stage", PinnableKeys(keys.name, keys.revision)))
    return listed
