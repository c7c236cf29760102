"""The output of a policy's frozen lower layers, computed once before training and shared among runs."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from harness.core.errors import RunError
from harness.core.types import Example, Tokens
from harness.execution.caching.layout import FixedLayout, fingerprint_model
from harness.execution.caching.token_store import TokenStore
from harness.execution.executor import Executor
from harness.execution.micro_batches import DUMMY_BATCH
from harness.models.dropout import has_dropout
from harness.models.families import get_family
from harness.models.introspection import is_multimodal
from harness.models.moe.routers import get_routers
from harness.models.packing.collate import Batch, LowerLayers, PackedBatch, get_input_ids, read_as_input
from harness.models.packing.segments import to_device
from harness.models.policy import Policy
from harness.storage.atomic import remove

log = logging.getLogger(__name__)

MIN_FROZEN_FRACTION = 0.25
"""With fewer of its layers frozen, a model computes their output about as fast as a disk delivers it."""
IDLE_SECONDS = 3600


def count_cacheable_layers(policy: Policy, *, allows_dropout: bool) -> int:
    """Returns how many of the lowest layers give the same output throughout the run, or 0 if too few do.

    The family must be known to pass nothing but the hidden states from one layer to the next.
    """
    if policy.source.embedding or is_multimodal(policy.lm) or get_routers(policy.lm):
        return 0
    if not get_family(policy.config).layer_norms:
        return 0
    trainable = set(map(policy.get_parameter, policy.ever_trainable_names()))
    blocks = policy.decoder_blocks()
    lower = nn.ModuleList([policy.lm.get_input_embeddings()])
    if not trainable.isdisjoint(lower.parameters()):
        return 0
    for block in blocks[:-1]:
        if not trainable.isdisjoint(block.parameters()):
            break
        lower.append(block)
    count = len(lower) - 1
    is_random = allows_dropout and has_dropout(lower, policy.config)
    return 0 if is_random or count < MIN_FROZEN_FRACTION * len(blocks) else count


@dataclass(frozen=True)
class FrozenLayerCache:
    """Gives micro-batches the stored output of the policy's lowest `count` layers."""

    executor: Executor
    count: int
    store: TokenStore

    def complete(self, batch: Batch, examples: Sequence[Example]) -> Batch:
        """Returns the batch with that output. If any rank lacks an example, all of them run all the layers."""
        assert isinstance(batch, PackedBatch)
        stored = [self._find_stored(sequence) for example in examples or DUMMY_BATCH for sequence in example.sequences]
        rows = self.store.read(stored)
        if self.executor.engine.sharding.max_over_ranks(int(rows is None)) or rows is None:
            return batch
        with suppress(OSError):
            os.utime(self.store.folder)  # so that no other run takes it for idle
        places = batch.targets.places
        starts = np.cumsum([0, *map(_count_input_tokens, stored)])
        own_rows = np.concatenate([start + np.arange(len(each)) for start, each in zip(starts, places, strict=False)])
        _, first_copies = np.unique(np.concatenate(places), return_index=True)  # a shared token has several
        device = self.executor.ranks.device
        states = rows["states"][torch.from_numpy(own_rows[first_copies])]
        states = (states.pin_memory() if device.type == "cuda" else states).to(device, non_blocking=True)
        return replace(batch, lower_layers=LowerLayers(self.count, states[None]))

    def _find_stored(self, sequence: Tokens) -> Example:
        """A stage may supervise fewer of a sequence's tokens than the data does, or append one, as `rm` does."""
        whole = read_as_input(sequence.ids)
        return whole if whole in self.store else read_as_input(get_input_ids(sequence))


def fill_frozen_layer_cache(
    executor: Executor,
    count: int,
    layout: FixedLayout,
    cache: Path,
    room: tuple[int, int],
    check_stop: Callable[[], None],
) -> FrozenLayerCache | None:
    """Computes what is not cached yet. `room` has the bytes that this takes, and those that all runs may take.

    It returns None if the disk or that limit has no room.
    """
    compute = partial(_run_lower_layers, executor, count)
    fingerprint = fingerprint_model(executor, compute(executor.engine.policy.probe_examples())["states"], cache)
    store = TokenStore(cache / "layers" / fingerprint[:32], cache, executor.ranks, _count_input_tokens)

    def micro_batches() -> list[Sequence[Example]]:
        return [
            [read_as_input(ids) for example in examples for ids, _ in example.sequences]
            for examples in (*layout.iterate(executor.collator, executor.ranks.device), DUMMY_BATCH)
        ]

    store.index(micro_batches())
    try:
        if missing := store.find_missing():
            needed, limit = room
            executor.ranks.run_on_main(
                lambda: _make_room(store.folder, needed * len(missing) // store.file_count, limit)
            )
            log.info("Caching the output of the lowest %d layers, which are frozen. Other runs will find it.", count)
            store.fill(micro_batches, compute, check_stop)
    except RunError as error:
        log.warning("The frozen layers run in every step, since their output cannot be cached: %s", error)
        return None
    return FrozenLayerCache(executor, count, store)


@torch.no_grad()
def _run_lower_layers(executor: Executor, count: int, examples: Sequence[Example]) -> dict[str, Tensor]:
    """Returns a row for each input token of each sequence."""
    device = executor.ranks.device
    batch = executor.collator.collate(examples or DUMMY_BATCH, device)
    assert isinstance(batch, PackedBatch)
    executor.engine.policy.eval()
    states = executor.engine.forward(replace(batch, lower_layers=LowerLayers(count)))["hidden_states"]
    return {"states": states[0].index_select(0, to_device(np.concatenate(batch.targets.places), device))}


def _count_input_tokens(example: Example) -> int:
    return sum(len(get_input_ids(sequence)) for sequence in example.sequences)


def _make_room(own: Path, needed: int, limit: int) -> None:
    """Deletes the folders that no run has used lately, oldest first. Raises `RunError` if that frees too little."""
    sizes: dict[Path, int] = {}
    last_used: dict[Path, float] = {}
    for folder in own.parent.glob("[0-9a-f]*"):
        with suppress(OSError):  # another run is deleting it
            last_used[folder] = folder.stat().st_mtime
            sizes[folder] = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    excess = needed + sum(sizes.values()) - limit
    for folder in sorted(sizes, key=last_used.__getitem__):
        if excess > 0 and folder != own and last_used[folder] < time.time() - IDLE_SECONDS:
            excess -= sizes[folder]
            with suppress(OSError):
                remove(folder)
    if excess > 0:
        raise RunError(f"other runs or other data have filled data.feature_cache_gb={limit / 2**30:g}.")
