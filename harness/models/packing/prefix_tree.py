"""Arranges sequences as a tree, so that a prefix which several of them share is computed once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harness.core.types import common_prefix_length

MIN_SHARED_TOKENS = 32
"""Each node gathers the keys of all its ancestors, which costs more than sharing a few tokens saves."""
SHARED_BLOCK = 16
"""Different examples share whole blocks of this many tokens, so that a common word or two makes no node."""


class PrefixNode(NamedTuple):
    """Consecutive tokens that belong to one or more sequences."""

    ids: np.ndarray
    start: int
    """The position of its first token."""
    follows: int | None
    """The index of the node that it continues."""


class PrefixTree(NamedTuple):
    """Some sequences, with each shared prefix stored once."""

    nodes: list[PrefixNode]
    paths: list[list[int]]
    """For each sequence, the indices of the nodes that make it up."""


def build_prefix_tree(sequences: Sequence[np.ndarray]) -> PrefixTree:
    """Shares what all of an example's sequences start with, and then what each has in common with the last.

    The last sequence of a conversation holds all its history, from which each earlier one branches off.
    """
    *earlier, last = sequences
    shared = [common_prefix_length([ids, last]) for ids in earlier]
    boundaries = [0, common_prefix_length(sequences)]
    for length in sorted(shared):
        if length >= boundaries[-1] + MIN_SHARED_TOKENS:
            boundaries.append(length)
    spans = [(start, end) for start, end in pairwise(boundaries) if end > start]
    nodes = [
        PrefixNode(last[start:end], start, index - 1 if index else None) for index, (start, end) in enumerate(spans)
    ]
    paths = []
    for ids, length in zip(sequences, [*shared, len(last)], strict=True):
        path = [index for index, (_, end) in enumerate(spans) if end <= length]
        start = spans[path[-1]][1] if path else 0
        if start < len(ids):
            nodes.append(PrefixNode(ids[start:], start, path[-1] if path else None))
            path.append(len(nodes) - 1)
        paths.append(path)
    return PrefixTree(nodes, paths)


def build_unshared_tree(sequences: Sequence[np.ndarray]) -> PrefixTree:
    """Gives each sequence one node of its own."""
    return PrefixTree([PrefixNode(ids, 0, None) for ids in sequences], [[index] for index in range(len(sequences))])


class PrefixOrder(NamedTuple):
    """An order of prefixes in which each stands beside those that it has most in common with."""

    indices: list[int]
    overlaps: list[int]
    """For each place in the order, the number of tokens that are shared with the place before."""


def sort_prefixes(prefixes: Sequence[np.ndarray]) -> PrefixOrder:
    indices = sorted(range(len(prefixes)), key=lambda index: prefixes[index].astype(np.int64).tobytes())
    lengths = (common_prefix_length([prefixes[first], prefixes[second]]) for first, second in pairwise(indices))
    overlaps = [length - length % SHARED_BLOCK if length >= MIN_SHARED_TOKENS else 0 for length in lengths]
    return PrefixOrder(indices, [0, *overlaps][: len(indices)])


def build_shared_tree(prefixes: Sequence[np.ndarray]) -> PrefixTree:
    """Returns only the nodes that several prefixes have in common. A path ends where its prefix shares no more."""
    indices, overlaps = sort_prefixes(prefixes)
    tree = PrefixTree([], [[] for _ in prefixes])
    # Each entry is a range of the order, whose prefixes all have their first `start` tokens in nodes already.
    pending: list[tuple[int, int, int, int | None]] = [(0, len(indices), 0, None)]
    while pending:
        first, last, start, parent = pending.pop()
        if last - first < 2:
            continue
        end = min(overlaps[first + 1 : last])
        if end > start:
            tree.nodes.append(PrefixNode(prefixes[indices[first]][start:end], start, parent))
            parent = len(tree.nodes) - 1
            for index in indices[first:last]:
                tree.paths[index].append(parent)
        branches = [first, *(place for place in range(first + 1, last) if overlaps[place] == end), last]
        pending += [(begin, stop, end, parent) for begin, stop in pairwise(branches)]
    return tree


def append_tree(tree: PrefixTree, branch: PrefixTree, path: Sequence[int]) -> None:
    """Adds a branch's nodes and sequences to a tree, in which they continue the nodes of `path`."""
    offset = len(tree.nodes)
    root = path[-1] if path else None
    length = sum(len(tree.nodes[index].ids) for index in path)
    for ids, start, parent in branch.nodes:
        tree.nodes.append(PrefixNode(ids, length + start, root if parent is None else offset + parent))
    tree.paths.extend([*path, *(offset + index for index in own)] for own in branch.paths)
