"""The examples, outputs and updates that the parts of a run exchange."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Tokens(NamedTuple):
    """One sequence of token ids with its loss mask. Token `i` is in the loss where `supervised[i]` is true.

    All the tokens of an image have one negative id, which is a hash of its content. Code that compares, concatenates
    or hashes ids therefore handles images too.
    """

    ids: np.ndarray
    supervised: np.ndarray


def common_prefix_length(arrays: Sequence[np.ndarray]) -> int:
    """Returns the number of leading items that all the arrays share."""
    length = min(map(len, arrays))
    for other in arrays[1:]:
        differences = (arrays[0][:length] != other[:length]).nonzero()[0]
        length = int(differences[0]) if len(differences) else length
    return length


class AuxInput(NamedTuple):
    """An auxiliary model that runs on one example, beside those that `Wants.aux_models` names for all."""

    model: str
    sequences: tuple[Tokens, ...]
    """What it reads. The supervised tokens must be those of the example, and the others may differ."""


@dataclass(frozen=True)
class Example:
    """One training example: a sequence, or several that share a prefix. It is never split over micro-batches."""

    sequences: tuple[Tokens, ...]
    """The `Tokens` of each sequence, such as the chosen and the rejected one of a pair."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Anything else that its loss needs, such as a label, the columns for rewards, or advantages."""
    group_sizes: tuple[int, ...] = ()
    """How many consecutive sequences are scored together as one completion. Empty if each is one by itself.

    A conversation needs several sequences where the chat template writes a turn in another way once it is history.
    """
    id: str | None = None
    """Which validation or test example it is. A stage that makes a new example from one passes this on, so that the
    results are kept for each example.
    """
    source: str | None = None
    """The name of the data source that it comes from."""
    aux_input: AuxInput | None = None
    """An auxiliary model whose logits the token functions receive for this example, and what that model reads."""

    @classmethod
    def of_groups(cls, groups: Iterable[Sequence[Tokens]], fields: Mapping[str, Any] | None = None) -> Example:
        """Returns an example with one completion for each group of sequences."""
        listed = list(groups)
        sizes = tuple(map(len, listed)) if any(len(group) > 1 for group in listed) else ()
        return cls(tuple(sequence for group in listed for sequence in group), fields or {}, sizes)

    @property
    def groups(self) -> list[tuple[Tokens, ...]]:
        """The sequences of each completion."""
        bounds = accumulate(self.group_sizes or [1] * len(self.sequences), initial=0)
        return [self.sequences[start:end] for start, end in pairwise(bounds)]

    @property
    def target_count(self) -> int:
        """The number of supervised tokens."""
        return sum(int(sequence.supervised.sum()) for sequence in self.sequences)


IMAGE_TOKEN = "<image>"


class ImageTokenizer(Protocol):
    """Turns an image into the token ids that represent it in a VLM's input."""

    token_id: int
    """The id of `IMAGE_TOKEN`."""

    def ids(self, width: int, height: int) -> np.ndarray:
        """Returns `token_id` for each of the image's embeddings, along with any tokens that frame them."""

    def fingerprint(self) -> str: ...


class TextTokenizer(Protocol):
    """Tokenizes a text for an embedding model. In its result, `supervised` marks the tokens that are pooled."""

    def route(self, name: str | None) -> str | None:
        """Returns the route of that name, or the default one. It is None in a model without a router."""

    def encode(self, text: str, prompt: str, route: str | None, limit: int) -> tuple[Tokens, bool]:
        """Returns the tokens, and whether they were truncated."""

    def fingerprint(self) -> str: ...


class Logits:
    """One model's next-token distribution at a chunk of supervised tokens, in fp32, with a row for each token."""

    def __init__(self, unscaled: Tensor, temperature: float) -> None:
        self._unscaled = unscaled
        self._temperature = temperature
        self.vocab_size = unscaled.shape[-1]

    @property
    def logits(self) -> Tensor:
        """The logits, divided by the temperature."""
        return self._unscaled.float() if self._temperature == 1 else self._unscaled.float() / self._temperature

    @functools.cached_property
    def log_probs(self) -> Tensor:
        """The log-softmax of the logits, which all functions of the chunk share. Do not change it in place."""
        return self.logits.log_softmax(dim=-1)

    def truncate(self, vocab_size: int) -> Logits:
        """Returns the distribution over the first `vocab_size` tokens."""
        return self if vocab_size == self.vocab_size else Logits(self._unscaled[:, :vocab_size], self._temperature)


TokenFunction = Callable[[Logits, Mapping[str, Logits], "Tensor"], Mapping[str, "Tensor"]]
"""Maps the policy's logits, the auxiliary models' logits by name, and the target ids to named per-token outputs.

It is called on one chunk of tokens at a time, and again in the backward pass, so it must be pure and treat each token
on its own.
"""


class AuxStates(NamedTuple):
    """An auxiliary model's states at the supervised tokens of a micro-batch, and the head that makes them logits."""

    states: Tensor
    head: Callable[[Tensor], Tensor | Logits]


class Wants(NamedTuple):
    """The outputs that a forward pass computes."""

    log_probs: bool = True
    """Whether to run the language-model head. The entropy and the token functions need it."""
    values: bool = False
    """Whether to run the value head or the score head."""
    entropy: bool = False
    """Whether to add the entropy at each supervised token, without a gradient."""
    temperature: float = 1.0
    """The temperature that divides the logits of every model."""
    token_functions: Sequence[TokenFunction] = ()
    """Functions from the policy's `Logits`, the auxiliary models' `Logits` by name, and the target ids to a dict of
    per-token outputs, which have gradients. Each must be pure, and treat each token on its own.
    """
    token_metrics: Sequence[TokenFunction] = ()
    """Functions like `token_functions`, whose outputs have no gradients. They cost less."""
    aux_models: Sequence[str] = ()
    """The names of the auxiliary models whose logits the token functions receive."""
    head_inputs: bool = False
    """Whether to return `hidden_states` at the supervised tokens, or `logits` if the model's head cannot run apart."""
    router_loss: bool = False
    """Whether each sequence's load-balancing loss is computed, for a mixture of experts."""
    expert_counts: bool = False
    """Whether a mixture of experts counts the micro-batch's tokens for each expert. The executor sets it itself."""
    gradient_of: str | None = None
    """The one output of a token function that the loss needs a gradient of. Naming it spares a frozen head a pass."""


Outputs = Mapping[str, "Tensor"]
"""The tensors that the model returns for some examples, by name, in the examples' order. `token_log_probs`, `values`
and the outputs of token functions have an entry for each supervised token. `log_probs` (their sum) and `target_counts`
(their number) have an entry for each completion.
"""

OutputUnit = Literal["token", "sequence", "completion", "example"]
BUILT_IN_OUTPUTS: Mapping[str, OutputUnit] = {
    "token_log_probs": "token",
    "values": "token",
    "hidden_states": "token",
    "logits": "token",
    "log_probs": "completion",  # the sums, in float64
    "target_counts": "completion",
    "router_loss": "sequence",
    "embeddings": "example",
}
"""What each output has one entry for. A token is a supervised token, and the entry comes from the position before it.

The outputs of token functions are per token.
"""


def count_entries(example: Example, output: str) -> int:
    """Returns the number of entries that an example has in the named output."""
    counts: dict[OutputUnit, int] = {
        "token": example.target_count,
        "sequence": len(example.sequences),
        "completion": len(example.groups),
        "example": 1,
    }
    return counts[BUILT_IN_OUTPUTS.get(output, "token")]


Terms = Mapping[str, "Tensor"]
"""The `loss` and any metrics, each with one value for each token, pair or example. Their means are logged."""


@dataclass(frozen=True)
class Update:
    """The examples and the loss of one optimizer step."""

    examples: Sequence[Example]
    """The examples that the loss covers, over all micro-batches and ranks."""
    terms: Callable[[Sequence[Example], Outputs], Terms]
    """A pure function from examples and their `Outputs` to `Terms`. It is called on any subset of the examples, in any
    order.
    """
    count: int
    """The number of loss values in the whole update. Their sum is divided by it."""
    coupled: bool = False
    """Whether an example's loss depends on other examples, so that `terms` must see them all at once."""
    wants: Wants = Wants()
    """The `Wants` that say which outputs the forward pass computes for `terms`."""


State = Mapping[str, Any]
"""What a part keeps in a checkpoint: tensors and JSON values, by name."""


class Stateful:
    """A part whose state is saved in checkpoints."""

    def state(self) -> Iterable[tuple[str, object]] | Mapping[str, object]:
        """Returns the tensors and JSON values to save, by name."""
        return ()

    def restore(self, state: State) -> None:
        """Takes back what `state` returned, when a run resumes."""
