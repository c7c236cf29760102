"""Stand-ins for the kernels of `causal-conv1d` and `flash-linear-attention` in Qwen3.5, from their documented rules."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen


@contextmanager
def mock_mixer_kernels(keeps_rows_apart):
    """Yields the number of sequences that each call of the recurrence was told about."""
    convolve = qwen.causal_conv1d_fn
    recur = qwen.torch_chunk_gated_delta_rule
    calls = []

    def causal_conv1d_fn(x, weight, bias=None, activation=None, seq_idx=None, **_):
        assert seq_idx is None or (seq_idx.dtype, seq_idx.shape) == (torch.int32, (1, x.shape[2]))
        lengths = x.shape[2] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat([convolve(part, weight, bias, activation=activation) for part in x.split(lengths, 2)], 2)

    def chunk_gated_delta_rule(query, key, value, g, beta, cu_seqlens=None, use_qk_l2norm_in_kernel=False, **_):
        calls.append(1 if cu_seqlens is None else len(cu_seqlens) - 1)
        lengths = cu_seqlens.diff().tolist() if cu_seqlens is not None and keeps_rows_apart else query.shape[1]
        parts = zip(*(tensor.split(lengths, 1) for tensor in (query, key, value, g, beta)), strict=True)
        return torch.cat([recur(*part, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for part in parts], 1), None

    with patch.multiple(qwen, causal_conv1d_fn=causal_conv1d_fn, torch_chunk_gated_delta_rule=chunk_gated_delta_rule):
        yield calls
