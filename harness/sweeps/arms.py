"""The arms of a comparison: one for each combination of swept values, and one for the untuned model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from harness.core.errors import UserError
from harness.core.settings.override_text import as_override
from harness.data.settings import DataSettings
from harness.settings.aggregate import Settings, is_hash_exempt
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.sweeps.grid import GridPoint, SweepGrid
from harness.sweeps.manifest import UNTUNED
from harness.sweeps.search.sampling import is_swept

log = logging.getLogger(__name__)

DEFAULT_SEEDS = (0, 1, 2)
HELD_OUT_FRACTION = 0.1
TRAINING_GROUPS = ("method", "optimizer", "schedule", "callbacks")
"""The groups that make no difference to a model that is not trained."""
MAX_KEYS_LEFT_OUT = 3


@dataclass(frozen=True)
class Arm:
    """One variant to compare, with a single value for each key but the seed."""

    name: str
    overrides: tuple[Override, ...]
    seeds: tuple[Override, ...]
    varied_keys: tuple[str, ...]
    """The keys in which it may differ from the other arms."""
    extra_hashed_keys: tuple[str, ...] = ()
    role: str = ""

    def make_point(self, seed: Override, *changes: Override, role: str | None = None) -> GridPoint:
        """Returns the run with this seed. The first of the `changes` shows in the name of its folder."""
        changed = {override.key for override in changes}
        overrides = (*(each for each in self.overrides if each.key not in changed), *changes, seed)
        swept = (*(override.key for override in changes[:1]), "seed")
        return GridPoint(self.name, overrides, swept, self.extra_hashed_keys, role=role or self.role)


def make_override(key: str, value: object) -> Override:
    return Override(key, value, as_override(key, value))


def list_arms(grid: SweepGrid, composer: Composer) -> list[Arm]:
    """Returns the arms of a comparison. The untuned model comes first, so that a mistake shows soon."""
    if grid.tune and any(
        is_swept(axes[grid.tune.key]) for axes in (grid.params, *grid.arms.values()) if grid.tune.key in axes
    ):
        other_way = "add --no-tune" if grid.is_from_compare else "remove `tune`"
        raise UserError(
            f"{grid.tune.key} is swept, but is what each arm is tuned on. Give one value to start from, or {other_way}."
        )
    arms = list(_list_combinations(grid))
    if grid.is_from_compare:
        arms = _leave_out_foreign_keys(arms, composer)
    arms = list({arm.name: arm for arm in (_with_name(arm, grid, composer) for arm in arms)}.values())
    if grid.is_from_compare:
        arms = [_with_held_out_data(arm, compose(arm, composer).data) for arm in arms]
    return [*(_list_untuned(arms, composer) if grid.score_untuned else ()), *arms]


def compose(arm: Arm, composer: Composer) -> Settings:
    """Returns the settings of an arm. An error says which arm it is about."""
    try:
        return composer.settings(arm.overrides, 0)
    except UserError as error:
        varied = " ".join(override.text for override in arm.overrides if override.key in arm.varied_keys)
        raise UserError(f"{error}\nThat is in the arm with: {varied}" if varied else str(error)) from None


def _list_combinations(grid: SweepGrid) -> Iterator[Arm]:
    params = {key: values for key, values in grid.params.items() if key != "seed"}
    arms = {name: {key: values for key, values in axes.items() if key != "seed"} for name, axes in grid.arms.items()}
    default_seeds = [make_override("seed", seed) for seed in DEFAULT_SEEDS]
    for point in replace(grid, params=params, arms=arms).points():
        seeds = (grid.params | grid.arms.get(point.arm or "", {})).get("seed", default_seeds)
        yield Arm(point.arm or "", point.overrides, tuple(seeds), point.swept, point.extra_hashed_keys)


def _with_name(arm: Arm, grid: SweepGrid, composer: Composer) -> Arm:
    """Names an arm by its swept values, or by its method if nothing is swept."""
    axes = grid.params | grid.arms.get(arm.name, {})
    swept = [override for override in arm.overrides if is_swept(axes[override.key])]
    name = " ".join(filter(None, [arm.name, _describe(swept)]))
    method = next((str(override.value) for override in arm.overrides if override.key == "method"), None)
    return replace(arm, name=name or method or compose(arm, composer).method.name)


def _describe(overrides: Sequence[Override]) -> str:
    """Returns a group's choice by itself, and any other value behind as much of its key as tells it from the others."""
    endings = [override.key.rpartition(".")[2] for override in overrides]
    words = []
    for override, ending in zip(overrides, endings, strict=True):
        value = f"{override.value:g}" if isinstance(override.value, float) else override.text.partition("=")[2]
        key = ending if endings.count(ending) == 1 and ending not in ("name", "path") else override.key
        words.append(f"{key}={value}" if "." in override.key else value)
    return " ".join(words)


def _leave_out_foreign_keys(arms: list[Arm], composer: Composer) -> list[Arm]:
    """Takes a key such as `method.rank` from the arms whose method does not have it, if another arm's does."""
    fitted = [_drop_rejected_keys(arm, composer) for arm in arms]
    accepted = {override.text for arm in fitted for override in arm.overrides}
    messages: dict[str, None] = {}
    for arm, kept in zip(arms, fitted, strict=True):
        for override in (each for each in arm.overrides if each not in kept.overrides):
            if override.text not in accepted:
                compose(arm, composer)  # no arm takes it, so its error is the user's to see
            group = override.key.partition(".")[0]
            choice = next(each.text for each in arm.overrides if each.key == group)
            messages[f"{override.key} does not apply to {choice}, which runs without it."] = None
    for message in messages:
        log.warning("%s", message)
    return fitted


def _drop_rejected_keys(arm: Arm, composer: Composer) -> Arm:
    """Returns the arm without the fewest keys of a swept group that make it valid, or else unchanged."""
    candidates = [each for each in arm.overrides if "." in each.key and each.key.partition(".")[0] in arm.varied_keys]
    for count in range(min(len(candidates), MAX_KEYS_LEFT_OUT) + 1):
        for dropped in combinations(candidates, count):
            reduced = replace(arm, overrides=tuple(each for each in arm.overrides if each not in dropped))
            try:
                compose(reduced, composer)
            except UserError:
                continue
            return reduced
    return arm


def _with_held_out_data(arm: Arm, data: DataSettings) -> Arm:
    """Holds out a tenth of the training data for each split that the arm lacks, unless the user has set that share."""
    given = {override.key for override in arm.overrides}
    is_missing = {
        "data.eval_fraction": not data.has_validation_data,
        "data.test_fraction": not data.has_test_data and not any(each.is_token_stream for each in data.all_sources),
    }
    added = [make_override(key, HELD_OUT_FRACTION) for key, lacks in is_missing.items() if lacks and key not in given]
    return replace(arm, overrides=(*arm.overrides, *added))


def _list_untuned(arms: Sequence[Arm], composer: Composer) -> Iterator[Arm]:
    """Yields an arm without training for each distinct model, data and stage."""
    distinct: dict[tuple[str, ...], Arm] = {}
    for arm in arms:
        overrides = tuple(each for each in arm.overrides if not _is_for_training(each.key, arm))
        key = tuple(sorted(each.text for each in overrides if not is_hash_exempt(each.key)))
        distinct.setdefault(key, replace(arm, overrides=overrides))
    for arm in distinct.values():
        own = [
            each
            for each in arm.overrides
            if not is_hash_exempt(each.key) and any(each.text not in key for key in distinct)
        ]
        overrides = (*arm.overrides, make_override("train.max_steps", 0))
        settings = compose(replace(arm, overrides=overrides), composer)
        # A new LoRA adapter changes nothing and is small to save, but not every model can take one.
        if settings.model.is_from_scratch or settings.stage.requirements().head == "embedding":
            overrides = (*overrides, make_override("method.name", "full"))
        yield Arm(f"{UNTUNED} {_describe(own)}".strip(), overrides, arm.seeds[:1], arm.varied_keys, role=UNTUNED)


def _is_for_training(key: str, arm: Arm) -> bool:
    group = key.partition(".")[0]
    if group in TRAINING_GROUPS or key in ("train.max_steps", "train.epochs"):
        return True
    return group == "train" and key != "train.precision" and key in arm.varied_keys
