"""Builds the runs of each step of a pipeline, and links them to their parents. A plain sweep is a single step."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from harness.core.errors import UserError, not_one_of
from harness.core.requirements import ModelKeys
from harness.core.settings.base import as_list
from harness.core.settings.stage import StageSettings
from harness.models.vlm.resolve import VISION_ENCODER_KEYS
from harness.settings.aggregate import Settings
from harness.settings.composition.composer import make_parent_placeholder
from harness.settings.former_defaults import (
    ENVIRONMENT_KEY,
    EXPERT_KEYS,
    unset_former_defaults,
    unset_former_learning_rate,
    with_values,
)
from harness.settings.revisions import with_pins
from harness.sweeps.grid import GridPoint, SweepGrid, check_size
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.members import Lineage, Member, describe_member
from harness.sweeps.prefetch import Prefetcher

log = logging.getLogger(__name__)

ValidatedStep = tuple[SweepGrid, list[tuple[GridPoint, Settings]]]
"""A grid, and each of its points with its settings."""
MembersBySeed = dict[int | None, list[Member]]
"""The runs of a step by their `matched_seed`."""

PARENT_LINK = re.compile(make_parent_placeholder("([^<>]*)"))
"""Matches the placeholder that `${run:STEP}` becomes in the settings, and captures the step."""


@dataclass(frozen=True)
class _BuildContext:
    """What is needed to describe a run, besides its settings."""

    prefetcher: Prefetcher
    earlier_cells: set[str]
    """The seed groups of earlier launches."""
    first_images: dict[str, str]


def sort_steps(steps: Sequence[ValidatedStep]) -> list[ValidatedStep]:
    """Returns the steps with parents before their children."""
    by_name = {grid.step: (grid, points) for grid, points in steps}
    parents = {name: _get_parent_steps([each for _, each in points]) for name, (_, points) in by_name.items()}
    unknown = [name for names in parents.values() for name in names if name not in by_name]
    if unknown:
        known = [name for name in by_name if name]
        if not known:
            raise UserError(f"${{run:{unknown[0]}}} needs a file with steps.")
        raise UserError(not_one_of("${run:...}", unknown[0], known))
    try:
        return [by_name[name] for name in TopologicalSorter(parents).static_order()]
    except CycleError as error:
        raise UserError(f"The steps wait for each other: {' -> '.join(error.args[1])}. Remove a link.") from None


def _get_parent_steps(all_settings: Sequence[Settings]) -> list[str]:
    named = (step for settings in all_settings for steps in _find_links(settings).values() for step in steps)
    return list(dict.fromkeys(named))


def _list_model_keys(stage: StageSettings) -> list[tuple[str, ModelKeys]]:
    """Returns the group and the keys of the policy, and of each auxiliary model."""
    return [("model", ModelKeys("name", "revision", "adapters")), *(("stage", keys) for keys in stage.get_model_keys())]


def _list_linkable_keys(stage: StageSettings) -> list[tuple[str, str]]:
    """Returns the group and the name of each key whose value may be a parent run."""
    return [(group, key) for group, keys in _list_model_keys(stage) for key in (keys.name, keys.adapters)]


def _find_links(settings: Settings) -> dict[str, list[str]]:
    """Returns the steps that each key refers to with `${run:...}`."""
    links = {}
    for group, key in _list_linkable_keys(settings.stage):
        values = as_list(getattr(settings, group).get_value(key) or [])
        if steps := [link[1] for link in map(PARENT_LINK.fullmatch, values) if link]:
            links[f"{group}.{key}"] = steps
    return links


def build_members(steps: Sequence[ValidatedStep], manifest: SweepManifest, prefetcher: Prefetcher) -> list[Member]:
    """Returns the runs of all steps, parents first, and registers them in the manifest."""
    context = _BuildContext(prefetcher, {entry.cell for entry in manifest.members.values()}, manifest.first_images)
    members: dict[str, Member] = {}
    by_step: dict[str, MembersBySeed] = {}
    for step in steps:
        grid, points = _apply_former_defaults(step, manifest)
        by_seed: MembersBySeed = {}
        for built in _build_step((grid, points), members, by_step, context):
            member = replace(built, entry=manifest.register(built.identity, built.entry))
            members[member.identity] = member
            by_seed.setdefault(member.matched_seed, []).append(member)
        by_step[grid.step or ""] = by_seed
    return list(members.values())


def identify_point(point: GridPoint, settings: Settings, manifest: SweepManifest, prefetcher: Prefetcher) -> str:
    """Returns the identity that `build_members` gives a run without parents."""
    context = _BuildContext(prefetcher, {entry.cell for entry in manifest.members.values()}, manifest.first_images)
    settings = with_values(settings, _get_kept_defaults(settings, manifest))
    keys = [override.key for override in point.overrides]
    return _build_member(point, settings, Lineage(None, {}, {}, None), keys, context).identity


def _build_step(
    step: ValidatedStep, earlier: Mapping[str, Member], by_step: Mapping[str, MembersBySeed], context: _BuildContext
) -> list[Member]:
    """Returns the runs of one step. Points with the same settings become one run, which belongs to all their arms."""
    grid, points = step
    keys = list(dict.fromkeys(override.key for point, _ in points for override in point.overrides))
    sweeps_seed = len({settings.seed for _, settings in points}) > 1
    distinct: dict[str, Member] = {}
    for point, settings in points:
        for lineage in _choose_parents(grid.step, settings, by_step, settings.seed if sweeps_seed else None):
            member = _build_member(point, settings, lineage, keys, context)
            if member.identity in earlier:
                member = _build_member(point, settings, replace(lineage, hash_salt=(str(grid.step),)), keys, context)
            entry = distinct.setdefault(member.identity, member).entry
            entry.arms = list(dict.fromkeys([*entry.arms, *member.entry.arms]))
            check_size(len(earlier) + len(distinct))
    return list(distinct.values())


def _get_kept_defaults(settings: Settings, manifest: SweepManifest) -> dict[str, float]:
    """Returns the former value of each default that has changed since the sweep was started."""
    is_kept = dict.fromkeys(EXPERT_KEYS, manifest.skips_experts) | {ENVIRONMENT_KEY: manifest.scores_single_turns}
    former = unset_former_defaults(settings)
    kept = {key: value for key, value in former.items() if is_kept.get(key, manifest.has_former_defaults)}
    return kept | (unset_former_learning_rate(settings) if manifest.has_former_learning_rates else {})


def _apply_former_defaults(step: ValidatedStep, manifest: SweepManifest) -> ValidatedStep:
    """Returns the step as the version that started the sweep would run it, so that old and new runs are comparable."""
    grid, points = step
    kept = {key: value for _, settings in points for key, value in _get_kept_defaults(settings, manifest).items()}
    if kept:
        values = " ".join(f"{key}={json.dumps(value)}" for key, value in kept.items())
        log.info("This sweep keeps the defaults that it was started with: %s", values)
    return grid, [(point, with_values(settings, _get_kept_defaults(settings, manifest))) for point, settings in points]


def _choose_parents(
    step: str | None, settings: Settings, by_step: Mapping[str, MembersBySeed], seed: int | None
) -> Iterator[Lineage]:
    """Returns each combination of parents whose swept seeds agree with each other and with `seed`."""
    links = _find_links(settings)
    if step and len(PARENT_LINK.findall(json.dumps(settings.to_dict()))) > sum(map(len, links.values())):
        keys = ", ".join(f"{group}.{key}" for group, key in _list_linkable_keys(settings.stage))
        raise UserError(f"In the step {step}: ${{run:...}} must be a whole value of one of {keys}.")

    def extend(remaining: list[str], parents: dict[str, Member], seed: int | None) -> Iterator[Lineage]:
        if not remaining:
            yield Lineage(step, links, parents, seed)
            return
        name, *others = remaining
        by_seed = by_step[name]
        matching_seeds = list(by_seed) if seed is None else [seed, None]
        candidates = [member for key in matching_seeds for member in by_seed.get(key, ())]
        if not candidates:
            raise UserError(f"The step {step} has the seed {seed}, and {name} does not. Give both the same seeds.")
        for parent in candidates:
            yield from extend(others, parents | {name: parent}, parent.matched_seed if seed is None else seed)

    return extend(_get_parent_steps([settings]), {}, seed)


def _build_member(
    point: GridPoint, settings: Settings, lineage: Lineage, keys: Sequence[str], context: _BuildContext
) -> Member:
    inputs = context.prefetcher.resolve(_substitute_initial_models(settings, lineage.parents))
    if lineage.parents:
        settings = with_pins(settings, inputs.sources.pins, overrule=True)
    else:
        settings = inputs.sources.resolve_settings(settings)
    if inputs.images:
        # The first release left images out of the hash. Its seed groups keep their hash until the images change.
        former = describe_member(point, settings, replace(inputs, images=None), keys, lineage)
        cell = former.entry.cell
        if cell in context.earlier_cells and context.first_images.setdefault(cell, inputs.images) == inputs.images:
            return replace(former, inputs=inputs)
    return describe_member(point, settings, inputs, keys, lineage)


def _substitute_initial_models(settings: Settings, parents: Mapping[str, Member]) -> Settings:
    """Replaces each parent by the model that it starts from, since its result need not exist yet."""
    if not parents:
        return settings
    for group, (name, revision, adapters) in _list_model_keys(settings.stage):
        section = getattr(settings, group)
        if link := PARENT_LINK.fullmatch(section.get_value(name) or ""):
            if section.get_value(revision):
                raise UserError(f"{group}.{revision} is for the Hub, and {group}.{name} is a run. Set it in that step.")
            parent = parents[link[1]]
            initial = _substitute_initial_models(parent.settings, parent.parents).model
            settings = settings.changed(group, **{name: initial.name, revision: initial.revision})
            if group == "model" and initial.vision_tower:
                vision = {key: getattr(initial, key) for key in (*VISION_ENCODER_KEYS, "connector")}
                settings = settings.changed(group, **vision)
        if named := section.get_value(adapters):
            existing = [adapter for adapter in named if not PARENT_LINK.fullmatch(adapter)]
            settings = settings.changed(group, **{adapters: existing})
    return settings


def resolve_parent_paths(member: Member, manifest: SweepManifest) -> Settings:
    """Returns the run's settings with the folder of each parent in place of its `${run:...}`."""

    def get_folder(link: re.Match[str]) -> str:
        return str(manifest.run(member.parents[link[1]].entry).path)

    settings = member.settings
    for dotted_key in _find_links(settings):
        group, key = dotted_key.split(".", 1)
        value = getattr(settings, group).get_value(key)
        paths = [PARENT_LINK.sub(get_folder, each) for each in as_list(value)]
        settings = settings.changed(group, **{key: paths if isinstance(value, list) else paths[0]})
    return settings
