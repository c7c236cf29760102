"""Checks that the chosen parts work together, from the capabilities that each needs and offers."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from packaging.version import Version

from harness.core.errors import UserError
from harness.core.settings.base import RegisteredSettings
from harness.core.settings.capabilities import FIXES
from harness.core.settings.registry import get_choices
from harness.optim.imported.settings import IMPORTED
from harness.settings.aggregate import GROUPS, Settings

MIN_VERSIONS = defaultdict(
    lambda: "0",
    {
        "apollo-torch": "1.0.3",
        "pytorch-optimizer": "3.8",
        "schedulefree": "1.4",
        "bitsandbytes": "0.50",
        "chardet": "6",
        "deepspeed": "0.20",
        "lm-eval": "0.4.13",
        "mlflow-skinny": "3.1",
        "rouge-score": "0.1.2",
        "sacrebleu": "2.4",
        "tensorboard": "2.18",
        "datasets": "3",
        "sentence-transformers": "6.3",
    },
)


class UnmetRequirement(NamedTuple):
    """A capability that a group needs, and that no other offers."""

    group: str
    capability: str
    reason: str


def check_compatibility(settings: Settings) -> None:
    """Raises `UserError` if a part needs a capability that no other offers."""
    _check_groups_of_ranks(settings)
    # Those with a fix come first, since no other choice of a group would help them.
    unmet = sorted(find_unmet_needs(settings), key=lambda need: need.capability not in FIXES)
    if unmet:
        raise UserError(_describe_conflict(settings, unmet[0]))


def _check_groups_of_ranks(settings: Settings) -> None:
    """Checks a run whose number of ranks the settings give, so that no job is submitted only to fail."""
    if settings.cluster.name == "local" and not settings.engine.processes:
        return
    count = settings.rank_count()
    sizes = {"context_parallel": settings.engine.cp_size, "shard_size": settings.engine.get_shard_size(count)}
    for key, size in sizes.items():
        if count % size:
            raise UserError(f"engine.{key}={size} does not divide the run's {count} ranks. Lower it, or add ranks.")


def check_packages(settings: Settings) -> None:
    """Raises `UserError` if an optional package that the settings need is missing or too old."""
    for section in settings.sections().values():
        for package, user in section.packages().items():
            if not _is_installed(package):
                raise UserError(
                    f"{user} needs {package} {MIN_VERSIONS[package]} or later. Run `pip install -U {package}`."
                )


def find_unmet_needs(settings: Settings) -> Iterator[UnmetRequirement]:
    offered = settings.offers()
    for group, section in settings.sections().items():
        yield from (UnmetRequirement(group, *need) for need in section.needs().items() if need[0] not in offered)


def _find_alternatives(settings: Settings, group: str, capability: str) -> list[str]:
    """Returns the group's other choices that offer the capability and cause no new conflict, the nearest first."""
    current = getattr(settings, group)
    unmet_anyway = {need.capability for need in find_unmet_needs(settings)} - {capability}
    others: Iterator[RegisteredSettings] = (
        owner.model_construct(name=name)
        for name, owner in get_choices(group).items()
        if name not in (current.name, IMPORTED)
    )
    suitable = [
        other
        for other in others
        if capability in other.offers()
        and {need.capability for need in find_unmet_needs(settings.with_section(group, other))} <= unmet_anyway
    ]
    return [other.name for other in sorted(suitable, key=current.distance_to) if other.name != "auto"]


@functools.cache
def _is_installed(package: str) -> bool:
    installed = (Version(found.version) for found in metadata.distributions(name=package))
    return any(version >= Version(MIN_VERSIONS[package]) for version in installed)


def _describe_conflict(settings: Settings, need: UnmetRequirement) -> str:
    part = re.sub("^the ", "The ", _label(settings, need.group))
    if need.capability in FIXES:
        return f"{part} cannot run so: {need.reason}. {FIXES[need.capability]}."
    for group in filter(get_choices, GROUPS):
        if names := _find_alternatives(settings, group, need.capability):
            fix = " or ".join(f"{group}={name}" for name in names)
            return f"{part} does not work with {_label(settings, group)}: {need.reason}. Use {fix}."
    return f"{part} cannot run: {need.reason}, and nothing offers '{need.capability}'."


def _label(settings: Settings, group: str) -> str:
    if not get_choices(group):
        return f"This {group} setting"
    section = getattr(settings, group)
    has_own_name = section.display_name != section.name  # such as the class of an optimizer, or an adapter's type
    return f"the {group} {section.display_name}" if has_own_name else f"{group}={section.name}"
