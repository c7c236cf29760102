"""A row's values under our column names, and advice when the names do not fit."""

import shlex
from collections.abc import Mapping
from typing import Any, get_args

from harness.config.data import Column, Reading
from harness.config.overrides import quoted
from harness.data.rows import BadRowError, is_blank
from harness.errors import did_you_mean

CONVERSATIONS = ("messages", "conversations")
PROMPTS = (*CONVERSATIONS, "instruction", "prompt", "question")
DOCUMENTS = ("text", "input_ids")
REPLIES = ("completion", "answer", "output")
PAIR = ("chosen", "rejected")
ALL_COLUMNS = get_args(Column)
# Naming one of these in `data.columns` sets the others aside, so that recognition cannot overrule it.
RIVALS = ({*PROMPTS, *DOCUMENTS}, {*REPLIES, *PAIR, *CONVERSATIONS, *DOCUMENTS})


def known_columns(reading: Reading) -> set[str]:
    return {*ALL_COLUMNS, *(theirs.strip().lower() for theirs in reading.columns.values() if theirs)}


class Columns:
    def __init__(self, row: Mapping[str, Any], mapping: Mapping[Column, str | None]) -> None:
        self._row = row
        # Letter case does not matter, but of `Text` and `text` the second is meant.
        self._spellings = {name.strip().lower(): name for name in sorted(row)}
        mapped = {str(ours): self.find(theirs, f"data.columns.{ours}") for ours, theirs in mapping.items() if theirs}
        set_aside = {*mapping, *(name for rivals in RIVALS if rivals & mapped.keys() for name in rivals)}
        if mapped.keys() & {*PAIR}:
            set_aside -= {*PAIR, *CONVERSATIONS} - mapping.keys()
        self._names = {
            ours: self._spellings[ours]
            for ours in ALL_COLUMNS
            if ours in self._spellings and ours not in set_aside and self._spellings[ours] not in mapped.values()
        } | mapped

    def find(self, name: str, key: str) -> str:
        """The row's own spelling of a column that the setting `key` names."""
        spelling = name if name in self._row else self._spellings.get(name.strip().lower())
        if spelling is None:
            hint = did_you_mean(name, self._row)
            raise BadRowError(name, f"{key} names it, but the row has only {self.found}.{hint} Correct {key}")
        return spelling

    def __getitem__(self, ours: str) -> Any:
        return self._row[self._names[ours]] if ours in self._names else None

    def field(self, ours: str) -> str:
        """The name to use in a message."""
        return self._names.get(ours, ours)

    def first(self, *candidates: str) -> str | None:
        """The first of these columns that is filled; else the first that is there, though blank."""
        present = [name for name in candidates if name in self._names]
        return next((name for name in present if not is_blank(self[name])), next(iter(present), None))

    def filled(self, *candidates: str) -> str | None:
        name = self.first(*candidates)
        return None if name is None or is_blank(self[name]) else name

    def has_images(self) -> bool:
        return any(self._row[self._spellings[name]] for name in ("image", "images") if name in self._spellings)

    @property
    def found(self) -> str:
        return ", ".join(list(self._row)[:30])

    def suggest_mapping(self, *wanted: str) -> str:
        """A `data.columns` setting that would supply the wanted columns, from those that nothing reads yet."""
        spare = {name: value for name, value in self._row.items() if name not in self._names.values()}
        lists = [name for name, value in spare.items() if isinstance(value, list) and value]
        if wanted == ("prompt", "completion") and lists and isinstance(spare[lists[0]][0], Mapping):
            return f"Set {_setting('messages', lists[0])}"
        missing = [name for name in wanted if not (name == "prompt" and self.first(*PROMPTS))]
        missing = [name for name in missing if not (name == "completion" and self.first(*REPLIES))]
        missing = [name for name in missing if name not in self._names]
        texts = [name for name, value in spare.items() if isinstance(value, str | list)]
        # Identifiers and categories are short; prompts come before replies.
        longest = sorted(texts, key=lambda name: len(str(spare[name])), reverse=True)[: len(missing)]
        guesses = [name for name in texts if name in longest]
        if len(guesses) < len(missing):
            return f"Add {' and '.join(missing)}, or name other columns with data.columns"
        return "If they mean the same, set " + " ".join(map(_setting, missing, guesses))


def _setting(ours: str, theirs: str) -> str:
    return shlex.quote(f"data.columns.{ours}={theirs if theirs.isidentifier() else quoted(theirs)}")
