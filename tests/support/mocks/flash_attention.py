"""Stand-ins on the CPU for torch's two flash attention kernels, written from their documented rules."""

from contextlib import contextmanager
from itertools import pairwise

import torch

from harness.models.packing.flash_attention import is_flash_available


def _scores(query, key, query_offsets, key_offsets, longest, scale, left, right):
    """(heads, queries, keys). Each sequence's mask is aligned at its bottom right."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (int(query_offsets[-1]), int(key_offsets[-1])) == (len(query), len(key))
    assert longest == (int(query_offsets.diff().max()), int(key_offsets.diff().max()))
    allowed = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        behind = (torch.arange(q0, q1) - q1)[:, None] - (torch.arange(k0, k1) - k1)
        allowed[q0:q1, k0:k1] = ((left < 0) | (behind <= left)) & ((right < 0) | (-behind <= right))
    scores = torch.einsum("qhd,khd->hqk", query.double(), _repeat(key, query)) * scale
    return scores.masked_fill(~allowed, -torch.inf)


def _repeat(grouped, query):
    """Consecutive query heads share a head of keys or values."""
    assert grouped.shape[2] == query.shape[2] and grouped.stride(2) == query.stride(2) == 1
    return grouped.double().repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def _forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale, **options):
    window = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    scores = _scores(query, key, cu_q, cu_k, (max_q, max_k), scale, *window)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), _repeat(value, query)).to(query.dtype).contiguous()
    return output, scores.logsumexp(dim=-1).float(), *(torch.zeros(1) for _ in range(3))


def _backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, scale, **options):
    """Like the kernel, it takes the weights from the log-sum-exp, and their mean gradient from the output."""
    window = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    weights = (_scores(query, key, cu_q, cu_k, (max_q, max_k), scale, *window) - lse[:, :, None]).exp()
    of_weights = torch.einsum("qhd,khd->hqk", grad.double(), _repeat(value, query))
    of_scores = scale * weights * (of_weights - torch.einsum("qhd,qhd->hq", grad.double(), out.double())[:, :, None])
    gradients = (
        torch.einsum("hqk,khd->qhd", of_scores, _repeat(key, query)),
        torch.einsum("hqk,qhd->khd", of_scores, query.double()).unflatten(1, (key.shape[1], -1)).sum(dim=2),
        torch.einsum("hqk,qhd->khd", weights, grad.double()).unflatten(1, (key.shape[1], -1)).sum(dim=2),
    )
    return tuple(gradient.to(query.dtype).contiguous() for gradient in gradients)


@contextmanager
def mock_flash_kernels(forward=_forward):
    """Yields the number of queries in each call."""
    calls = []

    def counted(query, *arguments, **options):
        calls.append(len(query))
        return forward(query, *arguments, **options)

    is_flash_available.cache_clear()
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_flash_attention_forward", counted, "CPU")
            library.impl("_flash_attention_backward", _backward, "CPU")
            yield calls
    finally:
        is_flash_available.cache_clear()


def forward_ignoring_window(*arguments, **options):
    return _forward(*arguments, **options | {"window_size_left": -1})
