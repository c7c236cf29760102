"""Finding tokens that a model has rows for but never trained, as a base model often has for its chat template."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.models.introspection import is_tied

NEAR_ZERO = 0.1
"""A row is near zero if its norm is below this fraction of the median norm."""
ALIKE = 0.08
"""Two rows are alike if their distance is below this fraction of the median distance from the mean row.

SmolLM2-135M's turn markers are 0.02 to 0.03 from an unused row, and 0.17 to 0.2 after its instruction tuning.
"""
SAMPLE_ROWS = 4096
CHUNK_ROWS = 8192


class TemplateTokens(NamedTuple):
    """The added tokens, such as the chat template's, that occur in a run's conversations.

    Only those that are read need a row in the embedding, and only those that are predicted need one in the head. An
    instruction-tuned model may never have trained the other rows, and does well without them.
    """

    read: frozenset[int] = frozenset()
    predicted: frozenset[int] = frozenset()


def find_untrained_template_rows(
    lm: PreTrainedModel, tokens: TemplateTokens, adapted: Collection[str]
) -> dict[str, list[int]]:
    """Returns the untrained rows by the name of the embedding or the head, unless that is `adapted` anyway."""
    if not any(tokens):
        return {}
    names = {module: name for name, module in lm.named_modules()}
    embedding = lm.get_input_embeddings()
    head = lm.get_output_embeddings()
    # The padding row of an embedding gets no gradient from the input, so it cannot be trained there.
    read = tokens.read - {getattr(embedding, "padding_idx", None)}
    needed = {embedding: read, head: tokens.predicted}
    if is_tied(lm):  # PEFT ties the head's rows to the embedding's
        needed = {} if names[head] in adapted else {embedding: read | tokens.predicted}
    frozen = {module: ids for module, ids in needed.items() if ids and module in names and names[module] not in adapted}
    found = {names[module]: find_untrained_rows(module.weight, sorted(ids)) for module, ids in frozen.items()}
    return {name: ids for name, ids in found.items() if ids}


@torch.no_grad()
def find_untrained_rows(weight: Tensor, ids: Sequence[int]) -> list[int]:
    """Returns those of `ids` whose rows in an embedding or a head are near zero, near the mean, or like another row.

    A token that never occurs gets no gradient in the embedding, where weight decay shrinks its row. In the head, all
    such tokens get the same gradient, so that their rows end up alike, and no hidden state can tell them apart.
    """
    if not ids or weight.is_meta:
        return []
    sample = weight[:: max(1, len(weight) // SAMPLE_ROWS)].float()
    mean = sample.mean(dim=0)
    rows = weight[list(ids)].float()
    is_small = rows.norm(dim=1) < NEAR_ZERO * sample.norm(dim=1).median()
    nearest = torch.minimum(_distance_to_nearest(weight, ids, mean), (rows - mean).norm(dim=1))
    is_alike = nearest < ALIKE * (sample - mean).norm(dim=1).median()
    return [index for index, is_untrained in zip(ids, (is_small | is_alike).tolist(), strict=True) if is_untrained]


def _distance_to_nearest(weight: Tensor, ids: Sequence[int], mean: Tensor) -> Tensor:
    """The mean is subtracted, since distances lose precision where all rows share a large part."""
    rows = weight[list(ids)].float() - mean
    distances = torch.cat([torch.cdist(rows, chunk.float() - mean) for chunk in weight.split(CHUNK_ROWS)], dim=1)
    distances[range(len(ids)), list(ids)] = torch.inf
    return distances.min(dim=1).values
