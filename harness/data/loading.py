"""Builds a run's dataset: tokenizes each source, splits the rows and arranges them for the stage."""

import logging
import math
from dataclasses import replace
from typing import cast

import numpy as np

from harness.core.errors import UserError
from harness.core.requirements import RowView
from harness.data.chat.renderer import Renderer
from harness.data.dataset import Dataset, DatasetSlice
from harness.data.lengths import describe_lengths
from harness.data.pretraining.automata.documents import AutomataTable
from harness.data.pretraining.packing import PackedBlocks
from harness.data.pretraining.token_shards import TokenShardTable
from harness.data.sampling.kto_mismatch import KtoPairTable, MismatchPool
from harness.data.settings import DataSettings
from harness.data.sources.split_sources import HELD_OUT, ROLES, SplitSource
from harness.data.splits.holdout import choose_held_out_keys, find_tail_start
from harness.data.splits.overlap import find_overlaps
from harness.data.token_cache import TokenTable
from harness.data.tokenization.dataset_tokenizer import DatasetTokenizer
from harness.data.tokenization.embedding import EmbeddingRenderer
from harness.storage.cache import get_cache_root

log = logging.getLogger(__name__)

Splits = dict[str, list[DatasetSlice]]
"""The slices of each role."""


def load_dataset(
    settings: DataSettings,
    origins: list[SplitSource],
    view: RowView,
    renderer: Renderer | EmbeddingRenderer,
    seed: int = 0,
    *,
    with_prompts: bool = False,
) -> Dataset:
    """Builds the dataset that `view` asks for. `with_prompts` also renders the held-out rows as prompts."""
    tokenizer = DatasetTokenizer(view, renderer, get_cache_root(settings.cache_dir))
    tables = [(origin, _load_table(origin, settings, tokenizer)) for origin in origins]
    usable = [_select_usable_rows(origin, table, renderer.max_length) for origin, table in tables]
    parts = _split(usable, settings, view)
    parts["train"] = [_apply_max_examples(part) for part in parts["train"]]

    overlaps = find_overlaps({role: _get_prompt_keys(parts[role]) for role in ROLES if parts[role]})
    for overlap in overlaps:
        log.warning("%s.", overlap)
    held_out = {role: _count_rows(parts[role]) for role in HELD_OUT if parts[role]}
    prompts = {}
    if with_prompts:
        prompts = {role: [_as_prompts(part, tokenizer) for part in parts[role]] for role in HELD_OUT}

    if view.kind == "blocks":
        parts = {role: [_pack(part, renderer.max_length, view) for part in parts[role]] for role in ROLES}
    if view.kind == "labelled":
        parts = _add_mismatches(parts, seed, renderer.max_length)
    if parts["train"] and not any(len(part.rows) for part in parts["train"]):
        raise UserError("data.path holds a single token, which leaves nothing to predict. Add some text.")
    return Dataset(parts, tables, prompts, overlaps, held_out)


def _load_table(origin: SplitSource, settings: DataSettings, tokenizer: DatasetTokenizer) -> TokenTable:
    if origin.resolved.ready == "automata":
        renderer = cast(Renderer, tokenizer.renderer)
        block_targets = renderer.max_length - 1
        min_targets = math.ceil((tokenizer.view.stream_length or 0) / block_targets) * block_targets
        return AutomataTable(settings.automata, origin.role, renderer.tokenizer.eos_token_id, min_targets)
    if origin.resolved.ready == "manifest":
        if not origin.resolved.files:
            raise UserError(f"{origin.resolved.name} has no validation chunks. Name one that has.")
        return TokenShardTable(origin.resolved.files, tokenizer.cache)
    # The validation split must not depend on `max_examples`, so every row is read when a fraction is held out.
    is_limited = origin.role == "train" and not settings.held_out_fractions
    limit = origin.source_settings.max_examples if is_limited else None
    return tokenizer.load_table(origin, limit)


def _split(usable: list[DatasetSlice], settings: DataSettings, view: RowView) -> Splits:
    """Groups the slices by role, and holds out the validation and test rows."""
    parts = {role: [part for part in usable if part.origin.role == role] for role in ROLES}
    if (fraction := settings.eval_source.fraction) < 1:
        parts["eval"] = [_split_off_tail(part, fraction, view)[1] for part in parts["eval"]]
    fractions = settings.held_out_fractions
    if not fractions:
        has_split_column = any(part.origin.source_settings.split_by for part in usable)
        if has_split_column or settings.changed_keys("split_seed", "hold_out"):
            log.warning("data.split_seed, data.split_by and data.hold_out do nothing without data.eval_fraction.")
    elif settings.hold_out == "last":
        remaining = 1.0
        for role, fraction in reversed(fractions.items()):  # the test rows are the very last
            halves = [_split_off_tail(part, fraction / remaining, view) for part in parts["train"]]
            parts["train"] = [head for head, _ in halves]
            parts[role] = [tail for _, tail in halves]
            remaining -= fraction
    else:
        parts |= _hold_out(parts["train"], fractions, settings.split_seed)
    return parts


def _apply_max_examples(part: DatasetSlice) -> DatasetSlice:
    return replace(part, rows=part.rows[: part.origin.source_settings.max_examples])


def _split_off_tail(part: DatasetSlice, fraction: float, view: RowView) -> tuple[DatasetSlice, DatasetSlice]:
    """Returns the start of a slice, and its last `fraction`. Text to be packed is measured in tokens."""
    sizes = part.table.lengths[part.rows] if view.kind == "blocks" else np.ones_like(part.rows)
    start = find_tail_start(sizes, part.table.split_keys[part.rows], fraction)
    if start == len(part.rows):
        raise UserError(f"{part.origin.resolved.name} is too short to hold out its end. Add data, or hold nothing out.")
    later_usable = part.rows[-1] + 1 + part.table.lengths[part.rows[-1] + 1 :].nonzero()[0]  # another split's rows
    end = later_usable[0] if len(later_usable) else None
    dropped = int((part.table.lengths[part.rows[start] : end] == 0).sum())
    return replace(part, rows=part.rows[:start]), replace(part, rows=part.rows[start:], dropped=dropped)


def _as_prompts(part: DatasetSlice, tokenizer: DatasetTokenizer) -> DatasetSlice:
    """Returns the same held-out rows, rendered as prompts for generation."""
    table = replace(tokenizer, view=RowView("prompts", context_column=tokenizer.view.context_column)).load_table(
        part.origin, limit=None
    )
    is_used = table.lengths > 0
    if part.origin.is_main:  # only a fraction of such a source is held out
        is_used &= np.isin(table.split_keys, part.table.split_keys[part.rows])
    return DatasetSlice(part.origin, table, is_used.nonzero()[0])


def _pack(part: DatasetSlice, length: int, view: RowView) -> DatasetSlice:
    blocks = PackedBlocks(part.table, part.rows, length, view)
    return DatasetSlice(part.origin, blocks, np.arange(len(blocks.lengths)))


def _add_mismatches(parts: Splits, seed: int, max_length: int) -> Splits:
    """Gives each example the mismatched completion from which KTO estimates its KL term.

    Held-out rows draw from their own split if it has several prompts, and draw the same for every seed.
    """
    pools = {role: MismatchPool([(part.table, part.rows) for part in parts[role]]) for role in ROLES if parts[role]}
    if not pools:
        return parts
    fallback = next(iter(pools.values()))  # the pool of the training rows, if there are any
    if not fallback.has_several_prompts:
        raise UserError(
            "This stage pairs each prompt with another's completion, and the data has only one prompt. Add more."
        )
    paired: Splits = {role: [] for role in ROLES}
    for role, own_pool in pools.items():
        pool = own_pool if own_pool.has_several_prompts else fallback
        role_seed = seed if role == "train" else 0
        for part in parts[role]:
            paired[role].append(replace(part, table=KtoPairTable(part.table, pool, role_seed, max_length)))
    return paired


def _select_usable_rows(origin: SplitSource, table: TokenTable, max_length: int) -> DatasetSlice:
    """Returns the rows that were not dropped, and logs the notes and warnings that were cached with them."""
    name = origin.resolved.name
    report = table.report
    if not report["kept"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in report["dropped"].items())
        lengths = f"; {describe_lengths(report)}" if report.get("lengths") else ""
        fix = f" Raise data.max_length, now {max_length}{lengths}." if "max_length" in reasons else ""
        raise UserError(f"{name}: every row was dropped ({reasons}).{fix}")
    if origin.role == "train":
        for note in report["notes"]:
            log.info("%s %s.", name, note)
    for warning in report["warnings"]:
        log.warning("%s %s.", name, warning)
    return DatasetSlice(origin, table, table.lengths.nonzero()[0], dropped=sum(report["dropped"].values()))


def _hold_out(parts: list[DatasetSlice], fractions: dict[str, float], seed: int) -> Splits:
    """Holds out random fractions of all sources at once, so that a prompt in two of them cannot be in two splits."""
    distinct = {tuple(part.table.report["sha256"]): part.table.split_keys for part in parts}
    keys = choose_held_out_keys(np.concatenate(list(distinct.values())), fractions, seed)
    all_keys = np.concatenate(list(keys.values()))
    splits = {
        "train": [replace(part, rows=part.rows[~np.isin(part.table.split_keys[part.rows], all_keys)]) for part in parts]
    }
    for role, own_keys in keys.items():
        # A repeated source is evaluated once.
        splits[role] = list(
            {part.table.report["tokens_sha256"]: _select_by_key(part, own_keys) for part in parts}.values()
        )
    for role, side in splits.items():
        if not any(len(part.rows) for part in side):
            role = role if role in fractions else next(iter(fractions))
            raise UserError(f"data.{role}_fraction={fractions[role]} leaves one side with no usable row. Change it.")
    return splits


def _select_by_key(part: DatasetSlice, keys: np.ndarray) -> DatasetSlice:
    dropped = int(np.isin(part.table.split_keys[part.table.lengths == 0], keys).sum())
    return replace(part, rows=part.rows[np.isin(part.table.split_keys[part.rows], keys)], dropped=dropped)


def _get_prompt_keys(parts: list[DatasetSlice]) -> np.ndarray:
    return np.concatenate([part.table.prompt_keys[part.rows] for part in parts])


def _count_rows(parts: list[DatasetSlice]) -> dict[str, int]:
    return {
        "kept": sum(len(part.rows) for part in parts),
        "cut": sum(part.table.count_cut(part.rows) for part in parts),
        "dropped": sum(part.dropped for part in parts),
    }
