"""The one check that the chosen parts work together, from what each says it needs and offers."""

import functools
import importlib.util

from harness.config.base import Section
from harness.config.registry import choices
from harness.config.settings import GROUPS, Settings
from harness.errors import UserError


def check_compatibility(settings: Settings) -> None:
    sections = settings.sections()
    if (package := settings.engine.requires_package) and not _is_installed(package):
        raise UserError(
            f"engine={settings.engine.name} needs {package}. Run `pip install {package}`, or use engine=fsdp."
        )
    offered = frozenset().union(*(section.offers() for section in sections.values()))
    for group, section in sections.items():
        for feature, reason in section.needs().items():
            if feature not in offered:
                raise UserError(_refusal(settings, _label(group, section), feature, reason))


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _refusal(settings: Settings, part: str, feature: str, reason: str) -> str:
    for group in GROUPS:
        suitable = [
            f"{group}={name}"
            for name, settings_class in choices(group).items()
            if feature in settings_class.model_construct(name=name).offers() and name != getattr(settings, group).name
        ]
        if suitable:
            obstacle = _label(group, getattr(settings, group))
            return f"{part} does not work with {obstacle}: {reason}. Use {' or '.join(suitable)}."
    return f"{part} cannot run: {reason}, and nothing offers '{feature}'."


def _label(group: str, section: Section) -> str:
    return f"{group}={section.name}" if hasattr(section, "name") else group
