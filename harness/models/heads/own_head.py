"""Runs a model's own code from its last hidden states to its logits, without its layers.

Families scale, cap or transform what goes into the head and what comes out of it, each under other config keys. So the
model's `forward` is called on a shallow copy, whose backbone only returns the hidden states that it was given.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.models.introspection import get_base_model


class _BackboneOutput:
    """An output that has only the last hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int | slice) -> Tensor | tuple[Tensor, ...]:
        return (self.last_hidden_state,)[index]


class Substitute:
    """Takes the place of a module. Calling it runs a function, and its other attributes are the module's."""

    def __init__(self, module: nn.Module, function: Callable[..., object]) -> None:
        self._module = module
        self._function = function

    def __call__(self, *arguments: object, **options: object) -> object:
        return self._function(*arguments, **options)

    def __getattr__(self, name: str) -> object:
        return self if name == "decoder" else getattr(self._module, name)  # OPT and BART call their decoder directly


def compute_logits(lm: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Returns the fp32 logits for a matrix of last hidden states. What follows the head's matmul runs in fp32."""
    head = lm.get_output_embeddings()
    return _run_forward(lm, hidden, lambda states: head(states).float()).float()


def _run_forward(lm: PreTrainedModel, hidden: Tensor, run_head: Callable[[Tensor], Tensor]) -> Tensor:
    output = _BackboneOutput(hidden[None])
    functions: dict[nn.Module, Callable[..., object]] = {
        get_base_model(lm): lambda *_, **__: output,
        lm.get_output_embeddings(): run_head,
    }
    shell = copy.copy(lm)
    vars(shell).update(
        {name: Substitute(child, functions[child]) for name, child in lm.named_children() if child in functions}
    )
    ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
    logits: Tensor = type(lm).forward(shell, input_ids=ids, use_cache=False).logits
    return logits.squeeze(0)


@torch.no_grad()
def applies_only_its_head(lm: PreTrainedModel) -> bool:
    """Returns whether the logits are just the head's output for the last hidden states. This needs no weights."""
    if set(lm.children()) != {get_base_model(lm), lm.get_output_embeddings()} or lm._parameters:
        return False
    hidden = torch.logspace(-3, 3, 7, device="cpu").expand(2, 7)
    try:
        return torch.equal(_run_forward(lm, hidden, lambda states: states.flip(-1)), hidden.flip(-1))
    except Exception:  # it needs more than that, and a model's own code may raise anything
        return False


def has_frozen_head(lm: PreTrainedModel) -> bool:
    """Returns whether nothing trains between the last hidden states and the logits."""
    parts = nn.ModuleList(part for part in lm.children() if part is not get_base_model(lm))
    return not any(parameter.requires_grad for parameter in (*lm.parameters(recurse=False), *parts.parameters()))


def copy_without_backbone(lm: PreTrainedModel) -> PreTrainedModel:
    """Returns a deep copy for `compute_logits` that has the head's weights, and none of the layers'."""
    return copy.deepcopy(lm, {id(get_base_model(lm)): nn.Identity()})
