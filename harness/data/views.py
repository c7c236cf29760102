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
IDENTICAL, CUT_IDENTICAL = "with identical replies", "identical within data.max_length"
UNSUPERVISED = "with nothing to train on"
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
    if record is None or not (replies or isinstance(record, Document)):
        advice = columns.suggest_mapping("prompt", "completion")
        raise BadRowError(None, f"this stage needs a prompt and a reply. Found {columns.found}. {advice}")
    columns.check_mapped_were_read()
    return record


class View:
    """Turns records into examples, and counts what became of them."""

    def __init__(self, view: RowView, renderer: Renderer) -> None:
        self._view = view
        self._renderer = renderer
        self.dropped: Counter[str] = Counter()
        self.notes: set[str] = set()
        self.warnings: set[str] = set()

    def examples(self, record: Record | None, columns: Columns) -> list[tuple[Example, bool]]:
        """Each with whether it was cut. None at all if the row is dropped."""
        take = {"demonstrations": self._demonstrations, "pairs": self._pairs}[self._view.kind]
        return [result for sequences in take(suitable(self._view, record, columns)) if (result := self._cut(sequences))]

    def _demonstrations(self, record: Record) -> Iterator[list[Tokens]]:
        if isinstance(record, Document):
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
