"""Collators, which turn examples into packed or padded micro-batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from harness.core.types import AuxStates, Example, Tokens, common_prefix_length
from harness.models.packing.prefix_tree import (
    PrefixTree,
    append_tree,
    build_prefix_tree,
    build_shared_tree,
    build_unshared_tree,
    sort_prefixes,
)
from harness.models.packing.segments import Segment, Segments, to_device

KEY_COPIES_PER_TOKEN = 8
"""Attention copies a shared token's keys and values for each example. So many copies weigh as much as a token."""


@dataclass(frozen=True)
class Targets:
    """The supervised tokens of a micro-batch."""

    positions: Tensor
    """For each, the index in the flattened input whose output predicts it."""
    host_positions: np.ndarray
    """The same indices in CPU memory, where reading them does not wait for the device."""
    ids: Tensor
    groups: Tensor
    """For each, the index of its completion, which is a group of sequences."""
    counts: Tensor
    """The number of supervised tokens in each completion."""
    places: Sequence[np.ndarray]
    """For each sequence, the index of each of its tokens in the flattened input."""
    aux_states: Mapping[str, AuxStates] = field(default_factory=dict)
    """The states of the auxiliary models that the token functions read."""


class ImageTokens(NamedTuple):
    """The image tokens of a micro-batch. Its `input_ids` are 0 at their positions."""

    places: np.ndarray
    """Their indices in the flattened input."""
    ids: np.ndarray
    """The id of each token's image."""
    ordinals: np.ndarray
    """The number of tokens of the same image that come before each in its sequence."""


def find_image_tokens(inputs: Sequence[np.ndarray], places: Sequence[np.ndarray]) -> ImageTokens:
    """Finds the negative ids in the sequences, given the index of each token in the flattened input."""
    found = [np.zeros((3, 0), dtype=np.int64)]
    for ids, place in zip(inputs, places, strict=True):
        for image_id in sorted(set(ids[ids < 0].tolist())):
            indices = np.flatnonzero(ids == image_id)
            found.append(np.stack([place[indices], ids[indices], np.arange(len(indices))]))
    columns = np.concatenate(found, axis=1)
    _, distinct = np.unique(columns[0], return_index=True)  # the tokens of a shared prompt count once
    return ImageTokens(*columns[:, distinct])


NO_IMAGES = find_image_tokens([], [])


def get_image_ids(examples: Iterable[Example]) -> list[int]:
    sequences = (ids for example in examples for ids, _ in example.sequences)
    return [image_id for ids in sequences for image_id in np.unique(ids[ids < 0]).tolist()]


class LowerLayers(NamedTuple):
    """The lowest layers of a decoder, and their output. Without that, a pass computes it and stops there."""

    size: int
    output: Tensor | None = None


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch whose sequences are concatenated into one row, without padding."""

    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    targets: Targets
    images: ImageTokens
    lower_layers: LowerLayers | None = None


@dataclass(frozen=True)
class PaddedBatch:
    """A micro-batch with one right-padded row for each sequence."""

    input_ids: Tensor
    attention_mask: Tensor
    targets: Targets
    images: ImageTokens
    continuing: Mapping[str, object] = field(default_factory=dict)
    """The positions and the KV cache, if the rows continue earlier ones. The mask then covers the cache too."""
    uses_own_logits: bool = False
    """Whether the model's own `forward` computes the logits of all positions, in place of the chunked head."""


Batch = PackedBatch | PaddedBatch


class Collator(Protocol):
    """Divides examples into micro-batches, and turns each micro-batch into the model's input."""

    name: ClassVar[str]
    """It is part of cache keys, so it must not change."""

    @property
    def generality(self) -> int:
        """A model that can take one collator's batches can take those of any collator with a higher value."""

    def size(self, example: Example) -> int:
        """Returns the number of input tokens of an example that runs alone."""

    def cost(self, examples: Sequence[Example]) -> int:
        """Returns the number of input tokens of a micro-batch, with any padding, and any copies of shared keys."""

    def order(self, examples: Sequence[Example]) -> list[tuple[Example, int]]:
        """Puts examples that share tokens side by side. Gives each with the cost that it saves after the one before."""

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """Divides examples, given largest first, into micro-batches of at most `budget` tokens, or of one example."""

    def collate(self, examples: Sequence[Example], device: torch.device) -> Batch: ...


@dataclass(frozen=True)
class PackedCollator:
    """Concatenates sequences without padding."""

    name: ClassVar[str] = "Packed"

    shares_prefixes: bool = True
    """Whether sequences share one copy of their common prefix."""
    separates_examples: bool = False
    """Whether only the sequences of one example do, so that each example has dropout masks of its own."""

    @property
    def shares_across_examples(self) -> bool:
        return self.shares_prefixes and not self.separates_examples

    @property
    def generality(self) -> int:
        return (not self.shares_across_examples) + (not self.shares_prefixes)

    def size(self, example: Example) -> int:
        return sum(len(node.ids) for node in self.build_tree([example]).nodes)

    def cost(self, examples: Sequence[Example]) -> int:
        return sum(self.size(example) - saving for example, saving in self.order(examples))

    def order(self, examples: Sequence[Example]) -> list[tuple[Example, int]]:
        if not self.shares_across_examples:
            return [(example, 0) for example in examples]
        indices, overlaps = sort_prefixes([_get_common_prefix(example) for example in examples])
        savings = (overlap - overlap // KEY_COPIES_PER_TOKEN for overlap in overlaps)
        return [(examples[index], saving) for index, saving in zip(indices, savings, strict=True)]

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """Puts examples that share tokens together, into the first micro-batch that has room for them."""
        groups: list[list[Example]] = []
        room: list[int] = []
        for sharing, cost in self._join_sharing_examples(examples, budget):
            index = next((index for index, left in enumerate(room) if cost <= left), len(room))
            if index == len(room):
                groups.append([])
                room.append(budget)
            groups[index] += sharing
            room[index] -= cost
        return groups

    def _join_sharing_examples(self, examples: Sequence[Example], budget: int) -> list[tuple[list[Example], int]]:
        """Joins the examples that share tokens, as far as the budget allows. Returns them with their costs."""
        joined: list[list[Example]] = []
        costs: list[int] = []
        for example, saving in self.order(examples):
            size = self.size(example)
            if saving and costs[-1] + size - saving <= budget:
                joined[-1].append(example)
                costs[-1] += size - saving
            else:
                joined.append([example])
                costs.append(size)
        given = {id(example): index for index, example in enumerate(examples)}
        return sorted(zip(joined, costs, strict=True), key=lambda pair: (-pair[1], given[id(pair[0][0])]))

    def build_tree(self, examples: Sequence[Example]) -> PrefixTree:
        """Returns the layout of a micro-batch, with a path for each sequence of each example."""
        shared = PrefixTree([], [[] for _ in examples])
        if self.shares_across_examples and len(examples) > 1:
            shared = build_shared_tree([_get_common_prefix(example) for example in examples])
        build_branch = build_prefix_tree if self.shares_prefixes else build_unshared_tree
        tree = PrefixTree(list(shared.nodes), [])
        for example, path in zip(examples, shared.paths, strict=True):
            start = sum(len(shared.nodes[index].ids) for index in path)
            append_tree(tree, build_branch([get_input_ids(sequence)[start:] for sequence in example.sequences]), path)
        return tree

    def collate(self, examples: Sequence[Example], device: torch.device) -> PackedBatch:
        nodes, paths = self.build_tree(examples)
        ends = np.cumsum([len(node.ids) for node in nodes])
        node_places = np.split(np.arange(ends[-1]), ends[:-1])
        places = [np.concatenate([node_places[index] for index in path]) for path in paths]
        positions = [np.arange(node.start, node.start + len(node.ids)) for node in nodes]
        inputs = [get_input_ids(sequence) for example in examples for sequence in example.sequences]
        targets = _collate_targets(examples, places, device)
        return PackedBatch(
            input_ids=to_device(np.concatenate([node.ids for node in nodes]).clip(min=0), device)[None],
            position_ids=to_device(np.concatenate(positions), device)[None],
            segments=Segments([Segment(len(node.ids), node.follows) for node in nodes], outputs=targets.host_positions),
            targets=targets,
            images=find_image_tokens(inputs, places),
        )


@dataclass(frozen=True)
class PaddedCollator:
    """Gives each sequence a row. The padding is on the right, where a causal model does not attend to it."""

    name: ClassVar[str] = "Padded"

    alone: bool = False
    """Whether each example runs alone, for a model whose outputs depend on the longest row of the micro-batch."""
    uses_own_logits: bool = False
    """Whether the model computes all its logits itself. The start-up probe compares every other way with that."""

    @property
    def generality(self) -> int:
        return 4 if self.alone else 3

    def width(self, example: Example) -> int:
        """Returns the length of the example's longest row."""
        return max(len(get_input_ids(sequence)) for sequence in example.sequences)

    def size(self, example: Example) -> int:
        return self.cost([example])

    def cost(self, examples: Sequence[Example]) -> int:
        return max(map(self.width, examples)) * sum(len(example.sequences) for example in examples)

    def order(self, examples: Sequence[Example]) -> list[tuple[Example, int]]:
        return [(example, 0) for example in examples]

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """Puts examples of similar length together."""
        groups: list[list[Example]] = []
        rows_left = 0
        for example in sorted(examples, key=self.width, reverse=True):
            if self.alone or len(example.sequences) > rows_left:
                groups.append([])
                rows_left = budget // self.width(example)
            groups[-1].append(example)
            rows_left -= len(example.sequences)
        return groups

    def collate(self, examples: Sequence[Example], device: torch.device) -> PaddedBatch:
        inputs = [get_input_ids(sequence) for example in examples for sequence in example.sequences]
        width = max(map(len, inputs))
        input_ids = np.stack([np.pad(ids.clip(min=0), (0, width - len(ids))) for ids in inputs])
        mask = np.stack([np.arange(width) < len(ids) for ids in inputs])
        places = [np.arange(len(ids)) + row * width for row, ids in enumerate(inputs)]
        return PaddedBatch(
            input_ids=to_device(input_ids, device),
            attention_mask=to_device(mask, device),
            targets=_collate_targets(examples, places, device),
            images=find_image_tokens(inputs, places),
            uses_own_logits=self.uses_own_logits,
        )


def _get_common_prefix(example: Example) -> np.ndarray:
    """Returns the input tokens that all its sequences start with, which it may share with other examples."""
    inputs = [get_input_ids(sequence) for sequence in example.sequences]
    return inputs[0][: common_prefix_length(inputs)]


def get_input_ids(sequence: Tokens) -> np.ndarray:
    """Returns the tokens before the last supervised one. No later token is needed for any prediction."""
    return sequence.ids[: sequence.supervised.nonzero()[0][-1]]


def read_as_input(ids: np.ndarray) -> Example:
    """Returns an example whose input is all these tokens. Its one supervised token stands for whichever comes next."""
    return Example((Tokens(np.pad(ids, (0, 1)), np.arange(len(ids) + 1) == len(ids)),))


def _collate_targets(examples: Sequence[Example], places: Sequence[np.ndarray], device: torch.device) -> Targets:
    sequences = [sequence for example in examples for sequence in example.sequences]
    indices = [sequence.supervised.nonzero()[0] for sequence in sequences]
    groups = [group for example in examples for group in example.groups]
    counts = np.array([sum(np.count_nonzero(sequence.supervised) for sequence in group) for group in groups])
    positions = np.concatenate([place[index - 1] for place, index in zip(places, indices, strict=True)])
    ids = np.concatenate([sequence.ids[sequence.supervised] for sequence in sequences])
    return Targets(
        positions=to_device(positions, device),
        host_positions=positions,
        ids=to_device(ids, device),
        groups=to_device(np.repeat(np.arange(len(groups)), counts), device),
        counts=to_device(counts, device),
        places=places,
    )
