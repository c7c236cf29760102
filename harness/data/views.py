"""What each kind of stage takes from a record, cut to length."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from harness.config.stages import RowView
from harness.contracts import Example, Tokens
from harness.data.columns import Columns
from harness.data.layouts import Conversation, Document, Record
from harness.data.rendering import Renderer
from harness.data.rows import BadRowError

TOO_LONG = "with no reply within data.max_length"
LONG_PROMPT = "with a prompt over data.max_length"
IDENTICAL, CUT_IDENTICAL = "with identical replies", "identical within data.max_length"
UNSUPERVISED = "with nothing to train on"
ADD_A_LABEL = "Add a label, true or false, or name one with data.columns.label"
UNDESIRABLE = "labelled undesirable"


def suitable(view: RowView, record: Record | None, columns: Columns) -> Record:
    """The record, if it has what the stage needs."""
    replies = len(record.replies) if isinstance(record, Conversation) else 0
    if view.kind == "pairs" and replies != 2:
        advice = columns.suggest_mapping("prompt", "chosen", "rejected")
        other = "" if record is None else ". For data with one reply, use stage=sft"
        raise BadRowError(
            None, f"this stage needs a chosen and a rejected reply. Found {columns.found}. {advice}{other}"
        )
    if view.kind in ("documents", "blocks") and not isinstance(record, Document):
        other = "" if record is None else ". For conversations, use stage=sft"
        raise BadRowError(
            None, f"this stage needs documents. Found {columns.found}. {columns.suggest_mapping('text')}{other}"
        )
    if view.kind == "labelled" and replies != 2 and getattr(record, "desirable", None) is None:
        advice = ADD_A_LABEL if replies else columns.suggest_mapping("prompt", "completion")
        raise BadRowError(None, f"this stage needs a prompt, a reply and a label. Found {columns.found}. {advice}")
    if record is None or not (replies or isinstance(record, Document) or view.kind == "prompts"):
        wanted = ("prompt",) if view.kind == "prompts" else ("prompt", "completion")
        needs = "a prompt" if view.kind == "prompts" else "a prompt and a reply"
        raise BadRowError(None, f"this stage needs {needs}. Found {columns.found}. {columns.suggest_mapping(*wanted)}")
    columns.check_mapped_were_read()
    return record


class View:
    """Turns records into examples, and counts what became of them."""

    def __init__(self, view: RowView, renderer: Renderer) -> None:
        self._view, self.kind = view, view.kind
        self._labels: set[bool] = set()
        self._renderer = renderer
        self.dropped: Counter[str] = Counter()
        self.notes: set[str] = set()
        self.warnings: set[str] = set()

    def examples(self, record: Record | None, columns: Columns) -> list[tuple[Example, bool]]:
        """Each with whether it was cut. None at all if the row is dropped."""
        record = suitable(self._view, record, columns)
        if isinstance(record, Document) and self.kind == "blocks":
            return [(Example((piece,)), False) for piece in self._renderer.pieces(record)]
        if isinstance(record, Conversation) and self.kind == "prompts":
            return self._prompt(record)
        if isinstance(record, Conversation) and self.kind == "labelled":
            return list(self._labelled(record))
        take = self._pairs if self.kind == "pairs" else self._demonstrations
        return [result for sequences in take(record) if (result := self._cut(sequences))]

    def final_warnings(self) -> list[str]:
        one_class = [f"has only {'desirable' if label else 'undesirable'} replies" for label in self._labels]
        return sorted(self.warnings) + (one_class if len(one_class) == 1 else [])

    def _prompt(self, record: Conversation) -> list[tuple[Example, bool]]:
        """A prompt that was cut would ask something else."""
        ids = self._renderer.prompt_ids(record)
        if len(ids) > self._renderer.max_length:
            self.dropped[LONG_PROMPT] += 1
            return []
        return [(Example((Tokens(ids, np.zeros(len(ids), dtype=bool)),), record.columns), False)]

    def _labelled(self, record: Conversation) -> Iterator[tuple[Example, bool]]:
        if len(record.replies) > 1:
            self.notes.add("holds preferences, so each gives a desirable and an undesirable row")
        labels = (True, False) if record.desirable is None else (record.desirable,)
        for reply, label in zip(record.replies, labels, strict=True):
            if result := self._cut([self._renderer.conversation(record, reply, "last_reply", self.warnings.add)]):
                self._labels.add(label)
                yield Example(result[0].sequences, {"desirable": label}), result[1]

    def _demonstrations(self, record: Record) -> Iterator[list[Tokens]]:
        if isinstance(record, Document):
            if self.kind == "demonstrations":
                self.notes.add("holds documents, so every token is trained on that no `labels` column masks")
            yield from ([tokens] for tokens in self._renderer.document(record))
            return
        supervise = self._view.supervise
        if len(record.replies) > 1:
            self.notes.add("holds preferences, so the chosen replies are trained on")
        if record.desirable is not None:
            self.notes.add("holds labelled replies, so the desirable ones are trained on")
        if supervise == "replies" and (len(record.replies) > 1 or record.desirable is not None):
            supervise = "last_reply"  # only that reply was judged
        if record.desirable is False:
            self.dropped[UNDESIRABLE] += 1
        else:
            yield [self._renderer.conversation(record, record.replies[0], supervise, self.warnings.add)]

    def _pairs(self, record: Record) -> Iterator[list[Tokens]]:
        assert isinstance(record, Conversation)
        yield [self._renderer.conversation(record, reply, "last_reply", self.warnings.add) for reply in record.replies]

    def _cut(self, sequences: list[Tokens]) -> tuple[Example, bool] | None:
        limit = self._renderer.max_length
        kept = tuple(Tokens(ids[:limit], supervised[:limit]) for ids, supervised in sequences)
        was_cut = any(len(sequence.ids) > limit for sequence in sequences)
        if not all(sequence.supervised.any() for sequence in kept):
            self.dropped[TOO_LONG if was_cut else UNSUPERVISED] += 1
        elif len(kept) == 2 and np.array_equal(kept[0].ids, kept[1].ids):
            self.dropped[CUT_IDENTICAL if was_cut else IDENTICAL] += 1
        else:
            return Example(kept), was_cut
        return None
