"""A run's rows: its sources, read, split and counted."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from harness.config.data import UNNAMED, DataSettings, Reading
from harness.config.stages import RowView
from harness.contracts import Example
from harness.data.blocks import Blocks
from harness.data.locating import Located, locate
from harness.data.partners import Partnered, Pool
from harness.data.preparing import Preparer
from harness.data.rendering import Renderer
from harness.data.splits import held_out_keys
from harness.data.table import Table
from harness.data.texts import TextRenderer
from harness.errors import UserError
from harness.storage.cache import cache_root, digest, short_hash
from harness.storage.pictures import Picture

log = logging.getLogger(__name__)

ROLES = ("train", "eval", "test")
HELD_OUT = ROLES[1:]


@dataclass(frozen=True)
class Origin:
    """The files of one source in one role."""

    source: str
    role: str
    located: Located
    reading: Reading


@dataclass(frozen=True)
class Part:
    """Some rows of one table."""

    origin: Origin
    table: Table
    rows: np.ndarray

    @property
    def weight(self) -> float:
        return getattr(self.origin.reading, "weight", 1.0)

    def __iter__(self) -> Iterator[Example]:
        return (self.table[row] for row in self.rows)


@dataclass(frozen=True)
class Dataset:
    parts: dict[str, list[Part]]
    """By role."""
    tables: list[tuple[Origin, Table]]
    prompts: dict[str, list[Part]] = field(default_factory=dict)
    """The held-out rows again, as prompts to reply to, if those were asked for."""

    def size(self, role: str) -> int:
        return sum(len(part.rows) for part in self.parts[role])

    def examples(self, role: str) -> Iterator[Example]:
        return (example for part in self.parts[role] for example in part)

    def image_count(self, role: str) -> int:
        return sum(int(part.table.image_counts()[part.rows].sum()) for part in self.parts[role])

    def picture(self, image_id: int) -> Picture:
        tables = [
            *(table for _, table in self.tables),
            *(part.table for parts in self.prompts.values() for part in parts),
        ]
        return next(filter(None, (table.picture(image_id) for table in tables)))

    def longest_prompt(self) -> int:
        parts = (part for parts in self.prompts.values() for part in parts)
        return max((int(part.table.lengths[part.rows].max(initial=0)) for part in parts), default=0)

    def longest_row(self) -> int:
        used = (part for parts in self.parts.values() for part in parts)
        return max(int(part.table.lengths[part.rows].max(initial=part.table.longest_possible)) for part in used)

    def tokens_in_an_epoch(self) -> tuple[int, int]:
        """All, and the targets. A pair's prompt counts twice."""
        parts = self.parts["train"]
        tokens, targets = np.array([part.weight for part in parts]) @ [
            part.table.count_tokens(part.rows) for part in parts
        ]
        return round(tokens), round(targets)

    def image_tokens_in_an_epoch(self) -> int:
        return round(sum(part.weight * part.table.count_image_tokens(part.rows) for part in self.parts["train"]))

    def describe(self) -> dict[str, Any]:
        """For `run.json`."""
        sources = [
            {"name": origin.source, "role": origin.role, "path": origin.located.name}
            | {"revision": origin.located.revision}
            | {key: table.report[key] for key in ("sha256", "tokens_sha256", "read", "kept", "cut", "dropped")}
            for origin, table in self.tables
        ]
        used = [
            (role, part.table.report["tokens_sha256"], short_hash(part.rows.tobytes()))
            for role in ROLES
            for part in self.parts[role]
        ]
        return {
            "fingerprint": digest(used),
            "splits": {
                role: digest([each for each in used if each[0] == role])[:16] for role in ROLES if self.size(role)
            },
            "rows": {role: self.size(role) for role in ROLES},
            "sources": sources,
        }


def locate_sources(settings: DataSettings) -> list[Origin]:
    """Quick, and needs no tokenizer: a mistyped path fails here."""
    readings: dict[str, Reading] = {UNNAMED: settings, **settings.sources}
    return [
        Origin(name, role, located, reading)
        for role in ROLES
        for name, reading in readings.items()
        if (located := locate(reading, role))
    ]


def load_dataset(
    settings: DataSettings,
    origins: list[Origin],
    view: RowView,
    renderer: Renderer | TextRenderer,
    seed: int = 0,
    *,
    with_prompts: bool = False,
) -> Dataset:
    preparer = Preparer(view, renderer, cache_root(settings.cache_dir))
    tables = []
    for origin in origins:
        # The split must not depend on `max_examples`, so with one, every row is read.
        limit = origin.reading.max_examples if origin.role == "train" and not settings.eval_fraction else None
        tables.append((origin, preparer.table(origin.source, origin.located, origin.reading, limit)))
    usable = [_usable_rows(origin, table, settings.max_length) for origin, table in tables]
    parts = {role: [part for part in usable if part.origin.role == role] for role in ROLES}
    if settings.eval_fraction:
        parts["train"], parts["eval"] = _hold_out(parts["train"], settings.eval_fraction, settings.split_seed)
    elif settings.split_seed or any(origin.reading.split_by for origin in origins):
        log.warning("data.split_seed and data.split_by do nothing without data.eval_fraction.")
    parts["train"] = [replace(part, rows=part.rows[: part.origin.reading.max_examples]) for part in parts["train"]]
    _warn_of_overlap(parts)
    prompts = {role: [_as_prompts(part, preparer) for part in parts[role]] for role in HELD_OUT if with_prompts}
    if view.kind == "blocks":
        parts = {role: [_in_blocks(part, settings.max_length) for part in parts[role]] for role in ROLES}
    if view.kind == "labelled":
        parts = _with_partners(parts, seed, settings.max_length)
    if not any(len(part.rows) for part in parts["train"]):
        raise UserError("data.path holds a single token, which leaves nothing to predict. Add some text.")
    return Dataset(parts, tables, prompts)


def _as_prompts(part: Part, preparer: Preparer) -> Part:
    origin = part.origin
    table = replace(preparer, view=RowView("prompts")).table(origin.source, origin.located, origin.reading, None)
    is_used = table.lengths > 0
    if origin.role == "train":  # of which a fraction is held out
        is_used &= np.isin(table.split_keys, part.table.split_keys[part.rows])
    return Part(origin, table, is_used.nonzero()[0])


def _in_blocks(part: Part, length: int) -> Part:
    blocks = Blocks(part.table, part.rows, length)
    return Part(part.origin, blocks, np.arange(len(blocks.lengths)))


def _with_partners(parts: dict[str, list[Part]], seed: int, max_length: int) -> dict[str, list[Part]]:
    """Held-out rows draw from each other where they can, and alike for every seed."""
    pools = {role: Pool([(part.table, part.rows) for part in parts[role]]) for role in ROLES if parts[role]}
    if not pools["train"].has_several_prompts:
        raise UserError("This stage gives each prompt another's reply, and the data has only one prompt. Add more.")
    partnered: dict[str, list[Part]] = {role: [] for role in ROLES}
    for role, pool in pools.items():
        options = (pool if pool.has_several_prompts else pools["train"], seed if role == "train" else 0, max_length)
        partnered[role] = [replace(part, table=Partnered(part.table, *options)) for part in parts[role]]
    return partnered


def _usable_rows(origin: Origin, table: Table, max_length: int) -> Part:
    name, report = origin.located.name, table.report
    if not report["kept"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in report["dropped"].items())
        remedy = f" Raise data.max_length, now {max_length}." if "max_length" in reasons else ""
        raise UserError(f"{name}: every row was dropped ({reasons}).{remedy}")
    for note in report["notes"] if origin.role == "train" else ():
        log.info("%s %s.", name, note)
    for warning in report["warnings"]:
        log.warning("%s %s.", name, warning)
    return Part(origin, table, table.lengths.nonzero()[0])


def _hold_out(parts: list[Part], fraction: float, seed: int) -> tuple[list[Part], list[Part]]:
    """One split over all sources, so that a prompt in two of them cannot land on both sides."""
    distinct = {tuple(part.table.report["sha256"]): part.table.split_keys for part in parts}
    keys = held_out_keys(np.concatenate(list(distinct.values())), fraction, seed)
    train, held_out = [], {}
    for part in parts:
        is_held_out = np.isin(part.table.split_keys[part.rows], keys)
        train.append(replace(part, rows=part.rows[~is_held_out]))
        # A repeated source is validated on once.
        held_out[part.table.report["tokens_sha256"]] = replace(part, rows=part.rows[is_held_out])
    for side in (train, held_out.values()):
        if not any(len(part.rows) for part in side):
            raise UserError(f"data.eval_fraction={fraction} leaves one side with no usable row. Change it.")
    return train, list(held_out.values())


def _warn_of_overlap(parts: dict[str, list[Part]]) -> None:
    trained = np.concatenate([part.table.prompt_keys[part.rows] for part in parts["train"]])
    for part in parts["eval"] + parts["test"]:
        if shared := int(np.isin(part.table.prompt_keys[part.rows], trained).sum()):
            name, total = part.origin.located.name, len(part.rows)
            log.warning("%d of %d held-out rows of %s share a prompt with the training data.", shared, total, name)
