"""Builds from each record the examples that a stage needs, within the length limit."""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from harness.core.requirements import RowView
from harness.core.types import Example, Tokens
from harness.data.chat.renderer import Renderer
from harness.data.lengths import compute_percentiles
from harness.data.messages.values import Turns
from harness.data.report import SourceReport
from harness.data.rows import BadRowError
from harness.data.schemas.columns import RowColumns
from harness.data.schemas.records import Conversation, Document, Record
from harness.data.tokenization.context import (
    CONTEXT_FIELD,
    Edit,
    add_context,
    append_to_prompt,
    count_document_prompt_tokens,
    find_edits,
)
from harness.data.tokenization.counts import RecordCounts

TOO_LONG = "with no completion within data.max_length"
OVERLONG = "longer than data.max_length"
LONG_PROMPT = "with a prompt over data.max_length"
LONG_CONTEXT = "longer than data.max_length with stage.teacher_context"
IDENTICAL = "with identical completions"
CUT_IDENTICAL = "identical within data.max_length"
UNSUPERVISED = "with nothing to train on"
ADD_A_LABEL = "Add a label, true or false, or name one with data.columns.label"
CHOICE = re.compile(r"[A-Ja-j0-9]")
UNDESIRABLE = "labelled undesirable"


def check_record_kind(view: RowView, record: Record | None, columns: RowColumns) -> Record:
    """Returns the record if it has what the stage needs, and otherwise raises `BadRowError` with advice."""
    completions = len(record.completions) if isinstance(record, Conversation) else 0
    if view.kind == "pairs" and completions != 2:
        advice = columns.suggest_mapping("prompt", "chosen", "rejected")
        other_stage = "" if record is None else ". For data with one completion, use stage=sft"
        raise _make_kind_error("a chosen and a rejected completion", columns, advice + other_stage)
    if view.kind in ("documents", "blocks") and not isinstance(record, Document):
        other_stage = "" if record is None else ". For conversations, use stage=sft"
        raise _make_kind_error("documents", columns, columns.suggest_mapping("text") + other_stage)
    has_label = isinstance(record, Conversation) and record.desirable is not None
    if view.kind == "labelled" and completions != 2 and not has_label:
        advice = ADD_A_LABEL if completions else columns.suggest_mapping("prompt", "completion")
        raise _make_kind_error("a prompt, a completion and a label", columns, advice)
    is_unwanted_document = isinstance(record, Document) and not view.continues_documents
    if (record is None or is_unwanted_document) and view.kind == "prompts":
        raise _make_kind_error("a prompt", columns, columns.suggest_mapping("prompt"))
    if record is None or not (completions or isinstance(record, Document) or view.kind == "prompts"):
        raise _make_kind_error("a prompt and a completion", columns, columns.suggest_mapping("prompt", "completion"))
    columns.check_mapped_were_read()
    if isinstance(record, Conversation) and completions == 1:
        _check_choices_are_shown(record.completions[0][-1]["content"], columns)
    return record


def _make_kind_error(needs: str, columns: RowColumns, advice: str) -> BadRowError:
    return BadRowError(None, f"this stage needs {needs}. Found {columns.found}. {advice}")


def _check_choices_are_shown(completion: str, columns: RowColumns) -> None:
    """Rejects a multiple-choice row whose prompt lacks the choices, since its answer could not be learnt."""
    unread = (name for name in columns.unread() if name.strip().lower() in ("choices", "options"))
    if CHOICE.fullmatch(completion.strip()) and (name := next(unread, None)):
        fix = f"Show them with data.prompt_template, as in '{{prompt}} {{{name}}}'"
        raise BadRowError(
            name, f"is not in the prompt, but the completion '{completion.strip()}' names one of its items. {fix}"
        )


class ExampleBuilder:
    """Turns records into examples, and collects the counts and warnings for the source's report."""

    def __init__(self, view: RowView, renderer: Renderer) -> None:
        self.view = view
        self.kind = view.kind
        self._renderer = renderer
        self._is_added = np.zeros(len(renderer.tokenizer), dtype=bool)
        self._is_added[list(renderer.tokenizer.added_tokens_decoder)] = True
        self.counts = RecordCounts()

    def build(self, record: Record | None, columns: RowColumns, context: str = "") -> list[tuple[Example, bool]]:
        """Returns each example with whether it was cut, or none at all if the row is dropped.

        `context` is text that only a teacher sees.
        """
        record = check_record_kind(self.view, record, columns)
        built = self._build(record)
        if not context:
            return built
        with_context = [(self._add_context(example, record, context), was_cut) for example, was_cut in built]
        limit = self._renderer.max_length
        kept = [each for each in with_context if max(map(_get_trained_length, add_context(each[0]))) <= limit]
        self.counts.dropped.update([LONG_CONTEXT] * (len(built) - len(kept)))
        return kept

    def _add_context(self, example: Example, record: Record, context: str) -> Example:
        renderer = self._renderer
        edits: list[Edit]
        if isinstance(record, Document):  # the context comes first, after any BOS token
            start = int(example.sequences[0].ids[0] == renderer.tokenizer.bos_token_id)
            edits = [(start, start, renderer.tokenizer.encode(f"{context}\n\n", add_special_tokens=False))]
        else:
            own, seen = (self._render_whole(each) for each in (record, append_to_prompt(record, context)))
            edits = find_edits(own, seen)[: len(example.sequences)]
            # In a sequence that was cut before the context's place, there is nothing to change.
            edits = [
                edit if edit[1] <= len(ids) else (0, 0, [])
                for edit, (ids, _) in zip(edits, example.sequences, strict=True)
            ]
        return replace(example, fields={**example.fields, CONTEXT_FIELD: edits})

    def _render_whole(self, record: Conversation) -> list[Tokens]:
        if self.kind == "prompts":
            ids = self._renderer.prompt_ids(record)
            return [Tokens(ids, np.zeros(len(ids), dtype=bool))]
        return self._renderer.conversation(record, record.completions[0], self._get_supervised_turns(record))

    def _build(self, record: Record) -> list[tuple[Example, bool]]:
        if isinstance(record, Document):
            return self._build_from_document(record)
        self._check_conversation(record)
        if self.kind == "prompts":
            return self._build_prompt(record)
        if self.kind == "labelled":
            return list(self._build_labelled(record))
        if self.kind == "pairs":
            return self._fit_to_limit(
                [self._render(record, completion, "last_completion") for completion in record.completions]
            )
        return self._build_demonstration(record)

    def report(self) -> SourceReport:
        """Returns the notes, warnings and measurements of all the records so far."""
        warnings = sorted(self.counts.warnings)
        if len(self.counts.labels) == 1:
            warnings.append(f"has only {'desirable' if True in self.counts.labels else 'undesirable'} completions")
        if self.counts.rows_with_markers:
            warnings.append(
                f"has the chat template's own tokens in the messages of {self.counts.rows_with_markers:,} of "
                f"{self.counts.conversations:,} rows. There they are tokenized as plain text"
            )
        return {
            "notes": sorted(self.counts.notes),
            "warnings": warnings,
            "lengths": compute_percentiles(array("i", self.counts.lengths.elements())),
            "longest_measured": self._renderer.longest_measured,
            "conversations": self.counts.conversations,
            "rows_with_markers": self.counts.rows_with_markers,
            "added_ids_read": sorted(self.counts.added_ids_read),
            "added_ids_predicted": sorted(self.counts.added_ids_predicted),
        }

    def _check_conversation(self, record: Conversation) -> None:
        conversations = self._renderer.conversations
        self.counts.conversations += 1
        self.counts.rows_with_markers += conversations.contains_markers(record)
        turns = record.all_turns
        if not conversations.template.writes_names and any("name" in turn and turn["role"] != "tool" for turn in turns):
            self.counts.warnings.add("has messages with a `name`, which the chat template leaves out")
        for option in filterfalse(conversations.template.reads, record.template_options):
            self.counts.warnings.add(
                f"has '{option[:40]}' in chat_template_kwargs, which the chat template does not read"
            )

    def _render(self, record: Conversation, completion: Turns, supervise: str) -> list[Tokens]:
        sequences = self._renderer.conversation(record, completion, supervise)
        for sequence in sequences:
            self._note_added_tokens(
                sequence.ids[: _get_trained_length(sequence) - 1], sequence.ids[sequence.supervised]
            )
        return sequences

    def _note_added_tokens(self, read: np.ndarray, predicted: np.ndarray) -> None:
        read = read[read >= 0]  # without images
        self.counts.added_ids_read.update(read[self._is_added[read]].tolist())
        self.counts.added_ids_predicted.update(predicted[self._is_added[predicted]].tolist())

    def _build_from_document(self, record: Document) -> list[tuple[Example, bool]]:
        if self.kind == "blocks":
            return [(Example((piece,)), False) for piece in self._renderer.pieces(record)]
        if self.kind == "prompts":
            self.counts.notes.add("holds documents, so the first half of each is the prompt")
            return [self._start_document(tokens.ids) for tokens in self._renderer.document(record)]
        if self.kind == "demonstrations":
            self.counts.notes.add("holds documents, so every token is trained on that no `labels` column masks")
        return [result for tokens in self._renderer.document(record) for result in self._fit_to_limit([[tokens]])]

    def _start_document(self, ids: np.ndarray) -> tuple[Example, bool]:
        prompt = ids[: min(count_document_prompt_tokens(len(ids)), self._renderer.max_length)]
        self.counts.lengths[len(prompt)] += 1
        return Example((Tokens(prompt, np.zeros(len(prompt), dtype=bool)),)), False

    def _build_prompt(self, record: Conversation) -> list[tuple[Example, bool]]:
        """Builds a prompt to sample from. A long prompt is dropped, since truncating would change the question."""
        ids = self._renderer.prompt_ids(record)
        self.counts.lengths[len(ids)] += 1
        self._note_added_tokens(ids, np.array(self._renderer.conversations.answer_stop_ids, dtype=int))
        if len(ids) > self._renderer.max_length:
            self.counts.dropped[LONG_PROMPT] += 1
            return []
        return [(Example((Tokens(ids, np.zeros(len(ids), dtype=bool)),), record.columns), False)]

    def _build_labelled(self, record: Conversation) -> Iterator[tuple[Example, bool]]:
        if len(record.completions) > 1:
            self.counts.notes.add("holds preferences, so each gives a desirable and an undesirable row")
        labels = (True, False) if record.desirable is None else (record.desirable,)
        for completion, label in zip(record.completions, labels, strict=True):
            for example, was_cut in self._fit_to_limit([self._render(record, completion, "last_completion")]):
                self.counts.labels.add(label)
                yield replace(example, fields={"desirable": label}), was_cut

    def _build_demonstration(self, record: Conversation) -> list[tuple[Example, bool]]:
        if len(record.completions) > 1:
            self.counts.notes.add("holds preferences, so the chosen completions are trained on")
        if record.desirable is False:
            self.counts.dropped[UNDESIRABLE] += 1
            self.counts.warnings.add(_describe_label_column(str(record.label_column)))
            return []
        return self._fit_to_limit([self._render(record, record.completions[0], self._get_supervised_turns(record))])

    def _get_supervised_turns(self, record: Conversation) -> str:
        was_judged = len(record.completions) > 1 or record.desirable is not None
        return "last_completion" if was_judged and self.view.supervise == "completions" else self.view.supervise

    def _fit_to_limit(self, completions: Sequence[Sequence[Tokens]]) -> list[tuple[Example, bool]]:
        """Returns the example that the sequences of each completion make within the limit, unless it is dropped."""
        limit, truncates, _ = self._renderer.limit
        longest = max((_get_trained_length(sequence) for group in completions for sequence in group), default=0)
        self.counts.lengths[longest] += 1
        is_long = longest > limit
        cut = [[Tokens(ids[:limit], supervised[:limit]) for ids, supervised in group] for group in completions]
        kept = [[sequence for sequence in group if sequence.supervised.any()] for group in cut]
        if is_long and not truncates:
            self.counts.dropped[OVERLONG] += 1
        elif not all(kept):
            self.counts.dropped[TOO_LONG if is_long else UNSUPERVISED] += 1
        elif len(kept) == 2 and _are_identical(*kept):
            self.counts.dropped[CUT_IDENTICAL if is_long else IDENTICAL] += 1
        else:
            return [(Example.of_groups(kept), is_long)]
        return []


def _get_trained_length(sequence: Tokens) -> int:
    """Returns the length up to the last supervised token. What follows, such as a line break, need not fit."""
    targets = sequence.supervised.nonzero()[0]
    return int(targets[-1]) + 1 if len(targets) else len(sequence.ids)


def _are_identical(chosen: Sequence[Tokens], rejected: Sequence[Tokens]) -> bool:
    return [ids.tobytes() for ids, _ in chosen] == [ids.tobytes() for ids, _ in rejected]


def _describe_label_column(column: str) -> str:
    name = "kto_tag" if column.strip().lower() == "kto_tag" else "label"
    return (
        f"has a column '{column}', which is read as whether a completion is desirable, so rows where it is false or 0 "
        f"are dropped. If it means something else, hide it with data.columns.{name}=null"
    )
