"""The language-model head. It runs on chunks of the supervised tokens, so no tokens-by-vocabulary tensor exists."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint

from harness.core.errors import UserError
from harness.core.types import BUILT_IN_OUTPUTS, AuxStates, Logits, TokenFunction, Wants

# A chunk needs enough rows that multiplying by the head takes longer than reading it.
CPU_CHUNK_LOGITS = 2**23
ACCELERATOR_CHUNK_LOGITS = 2**27
CPU_BLOCK_LOGITS = 2**20
"""A CPU takes the softmax of a chunk in blocks that stay in its cache."""


def entropy(policy: Logits, aux: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
    """A token function that gives the entropy of the policy's distribution."""
    probabilities = policy.log_probs.detach().exp()
    return {"entropy": torch.special.entr(probabilities, out=probabilities).sum(dim=-1)}


def is_argmax(policy: Logits, aux: Mapping[str, Logits], targets: Tensor) -> dict[str, Tensor]:
    """A token function that says whether greedy decoding would choose each target."""
    return {"is_argmax": policy.log_probs.argmax(dim=-1) == targets}


def get_chunk_logit_count(*, on_cpu: bool, recomputes: bool) -> int:
    """Returns the number of logits in a chunk. The last chunk is never recomputed, so a CPU gains from larger ones."""
    if not on_cpu:
        return ACCELERATOR_CHUNK_LOGITS
    return 4 * CPU_CHUNK_LOGITS if recomputes else CPU_CHUNK_LOGITS


def run_frozen_head(
    head: nn.Linear, hidden: Tensor, targets: Tensor, aux: Mapping[str, AuxStates], wants: Wants
) -> dict[str, Tensor]:
    """Returns the per-token outputs of a frozen linear head, where only the log-probabilities need a gradient.

    That gradient is known as soon as the logits are, so they are neither kept nor recomputed.
    """
    parts = []
    hidden_grads = []
    for rows in _split_into_chunks(hidden, head.weight.shape[0], aux, recomputes=False):
        logits = head(hidden[rows].detach())
        aux_logits = _compute_aux_logits(aux, rows, wants)
        size = max(1, CPU_BLOCK_LOGITS // logits.shape[1] if logits.is_cpu and not aux else len(logits))
        for block, block_targets in zip(logits.split(size), targets[rows].split(size), strict=True):
            policy = Logits(block, wants.temperature)
            parts.append(_compute_outputs(policy, block_targets, aux_logits, wants))
            if hidden.requires_grad:
                # The softmax minus the one-hot target is written over the logits, to save memory.
                torch.exp(policy.log_probs, out=block)
                block.scatter_(1, block_targets[:, None], parts[-1]["token_log_probs"][:, None].expm1().to(block.dtype))
            del policy, block
        if hidden.requires_grad:
            hidden_grads.append(logits @ head.weight / -wants.temperature)
        del logits, aux_logits  # before the next chunk's logits take memory
    outputs = _concatenate(parts)
    if hidden.requires_grad:
        outputs["token_log_probs"] = KnownGradient.apply(hidden, outputs["token_log_probs"], torch.cat(hidden_grads))
    return outputs


def run_head_with_one_gradient(
    head: Callable[[Tensor], Tensor],
    vocab_size: int,
    hidden: Tensor,
    targets: Tensor,
    aux: Mapping[str, AuxStates],
    wants: Wants,
) -> dict[str, Tensor]:
    """Returns the per-token outputs of any frozen head, where only `wants.gradient_of` needs a gradient.

    Each token's value depends on its own hidden state alone, so the gradient of their sum is that of each.
    """
    name = str(wants.gradient_of)
    parts = []
    hidden_grads: list[Tensor] = []
    for rows in _split_into_chunks(hidden, vocab_size, aux, recomputes=True):
        states = hidden[rows].detach().requires_grad_()
        aux_logits = _compute_aux_logits(aux, rows, wants)
        outputs = _compute_outputs(Logits(head(states), wants.temperature), targets[rows], aux_logits, wants)
        del aux_logits
        hidden_grads += torch.autograd.grad(outputs[name].sum(), states)
        parts.append({each: values.detach() for each, values in outputs.items()})
        del outputs  # with what its graph has saved, before the next chunk's logits take memory
    outputs = _concatenate(parts)
    return outputs | {name: KnownGradient.apply(hidden, outputs[name], torch.cat(hidden_grads))}


class KnownGradient(torch.autograd.Function):
    """Attaches a value for each token to the graph, given its gradient with respect to that token's hidden state."""

    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, values: Tensor, hidden_grad: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_grad)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # torch has no type with `saved_tensors`
        return gradient[:, None] * ctx.saved_tensors[0], None, None


def run_chunked_head(
    head: Callable[[Tensor], Tensor],
    vocab_size: int,
    hidden: Tensor,
    targets: Tensor,
    aux: Mapping[str, AuxStates],
    wants: Wants,
    max_over_ranks: Callable[[int], int],
) -> dict[str, Tensor]:
    """Returns the per-token outputs of any head. The backward pass recomputes each chunk's logits."""

    def run_chunk(states: Tensor, rows: slice) -> dict[str, Tensor]:
        # These come first. A model that shares the head would make ZeRO-3 release the weight that backward needs.
        aux_logits = _compute_aux_logits(aux, rows, wants)
        policy = Logits(head(states), wants.temperature)
        return _compute_outputs(policy, targets[rows], aux_logits, wants)

    slices = _split_into_chunks(hidden, vocab_size, aux, recomputes=True)
    chunks = list(zip(hidden.split(slices[0].stop), slices, strict=True))
    # Where each call gathers the head's weights, all ranks must make equally many calls.
    chunks += [(hidden[:1], slice(0, 1))] * (max_over_ranks(len(chunks)) - len(chunks))
    *earlier, last = chunks
    parts = [checkpoint(run_chunk, *chunk, use_reentrant=False) for chunk in earlier]
    # The backward pass starts with the last chunk, so keeping its logits costs nothing more.
    parts.append(run_chunk(*last))
    return {name: values[: len(targets)] for name, values in _concatenate(parts).items()}


def compute_token_outputs(
    logits: Tensor, targets: Tensor, aux: Mapping[str, AuxStates], wants: Wants
) -> dict[str, Tensor]:
    """Returns the per-token outputs from logits that the model has computed itself."""
    aux_logits = _compute_aux_logits(aux, slice(None), wants)
    return _compute_outputs(Logits(logits, wants.temperature), targets, aux_logits, wants)


def _split_into_chunks(
    hidden: Tensor, vocab_size: int, aux: Mapping[str, AuxStates], *, recomputes: bool
) -> list[slice]:
    budget = get_chunk_logit_count(on_cpu=hidden.device.type == "cpu", recomputes=recomputes)
    rows = max(1, budget // (vocab_size * (1 + len(aux))))
    return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]


@torch.no_grad()
def _compute_aux_logits(aux: Mapping[str, AuxStates], rows: slice, wants: Wants) -> dict[str, Logits]:
    computed = {name: model.head(model.states[rows]) for name, model in aux.items()}
    return {
        name: each if isinstance(each, Logits) else Logits(each, wants.temperature) for name, each in computed.items()
    }


def _compute_outputs(policy: Logits, targets: Tensor, aux: Mapping[str, Logits], wants: Wants) -> dict[str, Tensor]:
    outputs = {"token_log_probs": -nn.functional.nll_loss(policy.log_probs, targets, reduction="none")}
    # Models with one tokenizer may pad their vocabularies to different sizes.
    vocab_size = min(each.vocab_size for each in (policy, *aux.values()))
    policy = policy.truncate(vocab_size)
    aux = {name: logits.truncate(vocab_size) for name, logits in aux.items()}
    for function in wants.token_functions:
        _add_outputs(outputs, function, function(policy, aux, targets))
    metrics = (entropy, *wants.token_metrics) if wants.entropy else wants.token_metrics
    with torch.no_grad():
        for function in metrics:
            _add_outputs(outputs, function, function(policy, aux, targets))
    return outputs


def _add_outputs(outputs: dict[str, Tensor], function: TokenFunction, returned: Mapping[str, Tensor]) -> None:
    label = f"The token function {getattr(function, '__name__', function)}"
    if not isinstance(returned, Mapping):
        raise UserError(f"{label} must return a dict from names to tensors.")
    for name, values in returned.items():
        if name in outputs or name in BUILT_IN_OUTPUTS:
            raise UserError(f"{label} returns '{name}', which is already the name of an output. Choose another.")
        if not isinstance(values, Tensor) or values.shape[:1] != outputs["token_log_probs"].shape:
            raise UserError(f"{label} must return a value of '{name}' for each token, and not their sum or mean.")
        outputs[name] = values.clone()  # a view would keep the chunk's logits in memory


def _concatenate(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
