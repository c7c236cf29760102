"""Both implementations of packed attention equal the formula, for any segments, mask, cap and sinks."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.models.packing import attention, segment_attention
from harness.models.packing.segment_attention import AttentionOptions
from harness.models.packing.segments import MaskSpec, Segment, Segments
from tests.support.mocks.flash_attention import mock_flash_kernels
from tests.support.reference import assert_equal

MASKS = st.one_of(
    st.builds(MaskSpec, st.none() | st.integers(1, 9), st.booleans()),
    st.builds(MaskSpec, st.none(), chunk=st.integers(1, 9)),
)


@st.composite
def segment_lists(draw, shares):
    count = draw(st.integers(1, 4))
    parents = [draw(st.none() | st.integers(0, index - 1)) if index and shares else None for index in range(count)]
    return [Segment(draw(st.integers(1, 12)), parent) for parent in parents]


def attend_by_the_formula(query, key, value, segments, options):
    """One dense matrix of scores, in which each token sees the tokens of its own path."""
    paths = []
    positions = []
    is_on_path = torch.zeros(query.shape[2], query.shape[2], dtype=torch.bool)
    for length, parent in segments:
        own = list(range(len(positions), len(positions) + length))
        paths.append(([] if parent is None else paths[parent]) + own)
        positions += range(len(paths[-1]) - length, len(paths[-1]))
        is_on_path[own[0] : own[-1] + 1, paths[-1]] = True
    positions = torch.tensor(positions)
    distance = positions[:, None] - positions
    mask = options.mask
    is_seen = is_on_path & ((distance >= 0) | (not mask.is_causal)) & (distance.abs() < (mask.window or 99))
    if mask.chunk:
        is_seen &= positions[:, None] // mask.chunk == positions // mask.chunk
    scores = query @ key.repeat_interleave(2, 1).mT * options.scale
    scores = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
    weights = scores.exp() * is_seen
    total = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    return (weights / total @ value.repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.parametrize("has_flash_kernel", [False, True])
def test_outputs_and_gradients_equal_the_formula(monkeypatch, has_flash_kernel):
    monkeypatch.setattr(segment_attention, "MAX_BLOCK_QUERIES", 5)
    monkeypatch.setattr(attention, "is_flash_available", lambda *_: has_flash_kernel)

    @given(st.data(), MASKS, st.sampled_from([None, 0.7]), st.booleans())
    def check(data, mask, softcap, has_sinks):
        segments = data.draw(segment_lists(shares=mask.is_causal))
        tokens = sum(segment.length for segment in segments)
        torch.manual_seed(tokens)
        inputs = [torch.randn(1, heads, tokens, 8, requires_grad=True) for heads in (4, 2, 2)]
        options = AttentionOptions(mask, 0.3, softcap=softcap)
        if has_sinks:
            options = replace(options, sinks=torch.randn(4, requires_grad=True))
        direction = torch.randn(1, tokens, 4, 8)
        outputs = (
            attention._attend(*inputs, Segments(segments), options),
            attend_by_the_formula(*inputs, segments, options),
        )
        leaves = inputs + [options.sinks] * has_sinks
        assert_equal(*((output, torch.autograd.grad(output, leaves, direction)) for output in outputs))

    with mock_flash_kernels():
        check()
