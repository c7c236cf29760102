"""Runs a layer's experts as grouped matmuls on the tokens sorted by expert, with LoRA as two thin ones.

PEFT would add its adapter to a copy of the whole stack of weights in every pass, and keep that for the backward pass.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from harness.models.subclassing import wrap_forward

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
"""The parameters that each stack one weight of all the experts of a layer."""
ALIGNMENT = 8
"""The grouped kernel needs widths that are multiples of this."""


class ComputedStack(nn.Module):
    """The base class of a stack of frozen weights that exists only while it is used, such as a quantized one."""

    shape: torch.Size
    dtype: torch.dtype

    def unpack(self) -> Tensor:
        raise NotImplementedError


class SortedTokens(NamedTuple):
    """The pairs of a token and one of its experts, sorted by expert."""

    experts: Tensor
    order: Tensor
    """For each pair, its index in the flattened choices of the router."""
    ends: Tensor
    """For each expert, the index after its last pair."""


def is_experts_module(module: nn.Module) -> bool:
    """Returns whether this module holds a layer's experts, in a layout that the grouped matmuls can run."""
    if isinstance(module, Llama4TextExperts):
        return True
    # transformers marks a module as expert-parallel if a token may choose an expert that the module does not have.
    return (
        hasattr(module, "has_gate") and hasattr(module, "is_transposed") and not vars(module).get("_is_expert_parallel")
    )


def get_expert_stacks(model: nn.Module) -> dict[str, Tensor | ComputedStack]:
    """Returns the stacks of weights that the grouped matmuls can run, by name."""
    return {
        f"{name}.{stack}": getattr(module, stack)
        for name, module in model.named_modules()
        if is_experts_module(module)
        for stack in STACK_NAMES
        if hasattr(module, stack)
    }


def use_grouped_matmuls(model: nn.Module) -> None:
    """Has the model's experts, and any LoRA adapters on them, run by the code here."""
    for module in model.modules():
        if is_experts_module(module):
            wrap_forward(module, _run_experts)
        elif is_expert_adapter(module):
            wrap_forward(module, _pass_adapter_on)
        elif isinstance(module, Llama4TextMoe):
            wrap_forward(module, _run_llama4_layer)


def is_expert_adapter(module: nn.Module) -> TypeGuard[ParamWrapper]:
    """Returns whether this is PEFT's LoRA layer for one of the stacks."""
    if not isinstance(module, ParamWrapper):
        return False
    return module.parameter_name in STACK_NAMES and is_experts_module(module.get_base_layer())


def _pass_adapter_on(
    forward: object,
    adapter: ParamWrapper,
    *arguments: Tensor,
    adapters: Mapping[str, ParamWrapper] = {},
    **options: Tensor,
) -> Tensor:
    """PEFT wraps the experts once for each stack. Each wrapper hands itself to the next, and so to the experts."""
    if not (adapter.merged or adapter.disable_adapters):
        adapters = {**adapters, adapter.parameter_name: adapter}
    output: Tensor = adapter.base_layer(*arguments, adapters=adapters, **options)
    return output


def _run_llama4_layer(forward: object, layer: Llama4TextMoe, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own code runs every expert on every token, and gives zeros to those that were not chosen."""
    hidden = hidden.flatten(0, -2)
    scores, logits = layer.router(hidden)
    chosen = logits.topk(layer.top_k).indices
    return layer.shared_expert(hidden) + layer.experts(hidden, chosen, scores.gather(1, chosen)), logits


def _run_experts(
    forward: object,
    experts: Any,  # each family has a class of its own
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, ParamWrapper] = {},
) -> Tensor:
    is_llama4 = isinstance(experts, Llama4TextExperts)
    tokens = _sort_by_expert(top_k_index, experts.down_proj.shape[0])
    weights = top_k_weights.flatten().index_select(0, tokens.order)[:, None]
    rows = hidden_states.index_select(0, tokens.order // top_k_index.shape[1])
    if is_llama4:  # it weights an expert's input, and the other families its output
        rows = rows * weights

    def project(name: str, inputs: Tensor) -> Tensor:
        return _project(experts, name, inputs, tokens, adapters.get(name))

    if is_llama4:
        gate, up = project("gate_up_proj", rows).chunk(2, dim=-1)
        inner = up * experts.act_fn(gate)
    elif experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", rows))
    else:
        inner = experts.act_fn(project("up_proj", rows))
    outputs = project("down_proj", inner)
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, tokens.experts)
    if not is_llama4:
        outputs = outputs * weights
    # Unlike `index_add`, this sums each token's experts in a fixed order on a GPU too.
    by_token = outputs.index_select(0, tokens.order.argsort()).unflatten(0, top_k_index.shape)
    return by_token.sum(dim=1).to(hidden_states.dtype)


def _sort_by_expert(chosen: Tensor, count: int) -> SortedTokens:
    experts, order = chosen.flatten().long().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(1, count + 1, device=chosen.device), out_int32=True)
    return SortedTokens(experts, order, ends)


def _project(experts: nn.Module, name: str, rows: Tensor, tokens: SortedTokens, adapter: ParamWrapper | None) -> Tensor:
    """Multiplies each row by its expert's weight in the named stack."""
    stack = getattr(experts, name)
    is_in_by_out = getattr(experts, "is_transposed", True)
    device_type = rows.device.type
    # Autocast leaves the grouped kernel alone, so the operands are cast here.
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else stack.dtype
    rows = rows.to(dtype)

    def get_weights() -> Tensor:
        weights = (stack.unpack() if isinstance(stack, ComputedStack) else stack).to(dtype)
        return weights if is_in_by_out else weights.mT

    if isinstance(stack, ComputedStack):
        output: Tensor = _RecomputingMatmul.apply(rows, get_weights, tokens.ends)
    else:
        output = multiply_grouped(rows, get_weights(), tokens.ends)
    if getattr(experts, "has_bias", False):
        output = output + getattr(experts, f"{name}_bias").index_select(0, tokens.experts).to(dtype)
    for active in adapter.active_adapters if adapter else ():
        if adapter and active in adapter.lora_A:
            first, second = _get_factors(adapter, active, dtype)
            narrow = multiply_grouped(adapter.lora_dropout[active](rows), first, tokens.ends) * adapter.scaling[active]
            output = output + multiply_grouped(narrow, second, tokens.ends)
    return output


def _get_factors(adapter: ParamWrapper, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the factors as (experts, inputs, rank) and (experts, rank, outputs), with the rank padded by zeros."""
    a = adapter.lora_A[name].weight.unflatten(0, (adapter.num_experts, -1))
    b = adapter.lora_B[name].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
    # Llama 4's experts do not tell PEFT their layout, so there its B multiplies the input.
    first, second = (b, a) if isinstance(adapter.get_base_layer(), Llama4TextExperts) else (a.mT, b.mT)
    padding = -first.shape[2] % ALIGNMENT
    padded = (functional.pad(first, (0, padding)), functional.pad(second, (0, 0, 0, padding)))
    return padded[0].to(dtype).contiguous(), padded[1].to(dtype).contiguous()


class _RecomputingMatmul(torch.autograd.Function):
    """A grouped matmul that computes its frozen weights again in the backward pass, instead of keeping them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, get_weights: Callable[[], Tensor], ends: Tensor) -> Tensor:
        ctx.get_weights = get_weights
        ctx.save_for_backward(ends)
        return multiply_grouped(rows, get_weights(), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return multiply_grouped(gradient, ctx.get_weights().mT, *ctx.saved_tensors), None, None


def multiply_grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of consecutive rows by its own matrix of the shape (inputs, outputs)."""
    if _has_grouped_kernel(weights):
        return functional.grouped_mm(rows.contiguous(), weights, offs=ends)
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weights.unbind(), strict=True)])


def _has_grouped_kernel(weights: Tensor) -> bool:
    device = weights.device
    if weights.dtype == torch.float64 or any(width % ALIGNMENT for width in weights.shape[1:]):
        return False
    if torch.compiler.is_compiling() and weights.dtype != torch.bfloat16:
        return False
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))
