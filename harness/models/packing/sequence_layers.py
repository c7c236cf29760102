"""Tells the layers that do not read `position_ids` where each packed sequence starts.

A mixer is the recurrent or convolutional layer of a hybrid model, such as Mamba or Gated DeltaNet. It would carry its
state from one sequence into the next.
"""

import copy
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextAttention

from harness.models.introspection import get_blocks, get_decoder
from harness.models.packing.context_parallel import gather_tokens
from harness.models.packing.segments import Segments, to_device
from harness.models.packing.unsupported import is_probing, report_unsupported
from harness.models.subclassing import wrap_forward

KERNEL_MODULES = {"causal-conv1d": "causal_conv1d", "flash-linear-attention": "fla", "mamba-ssm": "mamba_ssm"}
"""The packages whose kernels transformers uses for a mixer, and the names under which they are imported."""


def get_mixers(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the mixers of a model's decoder. Each is known by its short convolution."""
    return [mixer for block in get_blocks(get_decoder(model)) for mixer in block.modules() if is_mixer(mixer)]


def is_mixer(module: nn.Module) -> bool:
    children = (getattr(child, "original_module", child) for child in module.children())
    is_wrapper = isinstance(module, nn.ModuleDict) or hasattr(module, "original_module")
    return not is_wrapper and any(isinstance(child, nn.Conv1d) for child in children)


def find_missing_kernels(mixers: list[nn.Module]) -> list[str]:
    """Returns the packages that the mixers need for their GPU kernels, and that are not installed."""
    needed = {"causal-conv1d"} if mixers else set()
    for name in {type(mixer).__name__ for mixer in mixers}:
        if "Delta" in name:
            needed.add("flash-linear-attention")
        elif "Mamba" in name or "Mixer" in name:
            needed.add("mamba-ssm")
    return sorted(package for package in needed if not find_spec(KERNEL_MODULES[package]))


def prepare_sequence_layers(model: PreTrainedModel, *, uses_kernels: bool) -> None:
    """Prepares the layers for packed passes. With `uses_kernels`, a mixer gets all the sequences in one call."""
    for mixer in get_mixers(model):
        wrap_forward(mixer, _run_mixer)
        vars(mixer)["takes_packed_sequences"] = uses_kernels
    for block in get_blocks(get_decoder(model)):
        attention = getattr(block, "self_attn", None)
        if isinstance(attention, Llama4TextAttention) and attention.attn_temperature_tuning and not attention.use_rope:
            wrap_forward(attention, _scale_queries_by_position)
            block.register_forward_pre_hook(_pass_positions_on, with_kwargs=True)


def _run_mixer(
    forward: Callable[..., Tensor],
    mixer: nn.Module,
    *arguments: Tensor,
    segments: Segments | None = None,
    **options: Tensor,
) -> Tensor:
    if segments is None:
        if is_probing():
            report_unsupported("its recurrent or convolutional layers are not told where sequences end")
        return forward(mixer, *arguments, **options)
    hidden, *others = arguments or (options.pop("hidden_states"),)

    options.pop("attention_mask", None)  # nothing is padded

    def run(rows: Tensor, **boundaries: Tensor) -> Tensor:
        return forward(mixer, rows, *others, **options | boundaries)

    # A recurrence has no heads to divide, so each rank of a context-parallel group runs it on all the tokens.
    output = _run_each_sequence(run, gather_tokens(hidden, segments.cp), segments, bool(mixer.takes_packed_sequences))
    return output if segments.cp.size == 1 else output.chunk(segments.cp.size, dim=1)[segments.cp.rank]


@torch.compiler.disable
def _run_each_sequence(run: Callable[..., Tensor], hidden: Tensor, segments: Segments, uses_kernels: bool) -> Tensor:
    if uses_kernels:
        lengths = [segment.length for segment in segments.segments]
        indices = to_device(np.repeat(np.arange(len(lengths)), lengths), hidden.device, np.int32)
        return run(hidden, cu_seq_lens_q=segments.get_cu_seqlens(hidden.device).queries, seq_idx=indices[None])
    return torch.cat([run(rows[:, 0]).flatten(0, 1) for rows in segments.split(hidden[:, None])])[None]


def _pass_positions_on(
    block: nn.Module, arguments: tuple[object, ...], options: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Llama 4's layer keeps `position_ids` from its attention, and passes on the arguments that it does not know."""
    return arguments, options | {"query_positions": options["position_ids"]}


def _scale_queries_by_position(
    forward: Callable[..., object], attention: Llama4TextAttention, *, query_positions: Tensor, **options: object
) -> object:
    """Llama 4 scales each query by its index in the row, which is not its position in a packed or left-padded row."""
    scales = torch.log1p(torch.floor((query_positions + 1.0) / attention.floor_scale)) * attention.attn_scale + 1.0

    def project(hidden: Tensor) -> Tensor:
        queries: Tensor = attention.q_proj(hidden)
        return (queries * scales[:, :, None]).to(queries.dtype)

    shell = copy.copy(attention)
    vars(shell).update(attn_temperature_tuning=False, q_proj=project)
    return forward(shell, **options)
