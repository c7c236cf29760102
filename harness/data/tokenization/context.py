"""A column that only a teacher sees, and the prompts from which a student samples.

An example stores only how the teacher's tokens differ from its own, which is in one span of each sequence.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.core.types import Example, Tokens, common_prefix_length
from harness.data.rows import BadRowError
from harness.data.schemas.records import Conversation

CONTEXT_FIELD = "context_edits"
"""The field of an example that has, for each sequence, the start and the end of a span, and the ids that replace it."""
Edit = tuple[int, int, list[int]]


def append_to_prompt(conversation: Conversation, context: str) -> Conversation:
    """Returns the conversation with the context after a blank line, at the end of its prompt's last user turn."""
    turns = list(conversation.prompt)
    index = next((index for index in reversed(range(len(turns))) if turns[index]["role"] == "user"), None)
    if index is None:
        raise BadRowError(None, "has no user turn, to which stage.teacher_context would be added")
    turns[index] = turns[index] | {"content": f"{turns[index]['content']}\n\n{context}"}
    return replace(conversation, prompt=turns)


def find_edits(own: Sequence[Tokens], with_context: Sequence[Tokens]) -> list[Edit]:
    """Returns how each sequence must change to have the context."""
    edits = []
    for (ids, supervised), (other, _) in zip(own, with_context, strict=False):
        start = common_prefix_length([ids, other])
        kept = common_prefix_length([ids[start:][::-1], other[start:][::-1]])
        if supervised[start : len(ids) - kept].any():
            break
        edits.append((start, len(ids) - kept, other[start : len(other) - kept].tolist()))
    if not len(edits) == len(own) == len(with_context):
        raise BadRowError(None, "has other tokens in its completion once stage.teacher_context is added to its prompt")
    return edits


def apply_edit(sequence: Tokens, edit: Edit) -> Tokens:
    start, end, inserted = edit
    ids, supervised = sequence
    return Tokens(
        np.concatenate([ids[:start], np.array(inserted, ids.dtype), ids[end:]]),
        np.concatenate([supervised[:start], np.zeros(len(inserted), bool), supervised[end:]]),
    )


def add_context(example: Example) -> tuple[Tokens, ...]:
    """Returns the example's sequences as the teacher sees them. Their supervised tokens are the same."""
    edits = example.fields.get(CONTEXT_FIELD)
    return tuple(map(apply_edit, example.sequences, edits)) if edits else example.sequences


def get_prompt(example: Example) -> Example:
    """Returns what precedes an example's last completion. That of a document is its first half."""
    ids, supervised = example.sequences[-1]
    if not supervised.any():
        return example
    start = int(np.flatnonzero(supervised[1:] & ~supervised[:-1])[-1]) + 1
    prompt = ids[: start if start > 1 else count_document_prompt_tokens(len(ids))]
    fields = {CONTEXT_FIELD: example.fields[CONTEXT_FIELD][-1:]} if CONTEXT_FIELD in example.fields else {}
    return replace(example, sequences=(Tokens(prompt, np.zeros(len(prompt), bool)),), fields=fields, group_sizes=())


def count_document_prompt_tokens(length: int) -> int:
    return max(1, length // 2)
