"""Gives access to a row's values by the standard column names, and suggests a mapping when the names do not fit."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import get_args

from harness.core.errors import did_you_mean
from harness.core.settings.override_text import quote
from harness.data.dotted_paths import look_up, path_steps
from harness.data.messages.keys import IgnoredKeys
from harness.data.prompt_templates import get_template_fields
from harness.data.rows import BadRowError, Row, is_blank
from harness.data.schemas.column_names import (
    COMPLETIONS,
    CONVERSATIONS,
    DOCUMENTS,
    PAIR,
    PROMPTS,
    QUESTIONS,
    REFERENCE,
    ColumnRule,
)
from harness.data.schemas.formats import COLUMN_RULES
from harness.data.settings import ColumnName, SourceSettings

ALL_COLUMNS = get_args(ColumnName)
FORMAT_COLUMNS = frozenset(column for rule in COLUMN_RULES for column in rule.columns)
OPTIONAL = {
    "input", "history", "system", "tools", "functions", "label", "kto_tag", "image", "images", "chat_template_kwargs",
}  # fmt: skip
# Mapping a column in `data.columns` disables those that compete with it, so that detection cannot overrule the user.
COMPETING_COLUMNS = {
    QUESTIONS: {*QUESTIONS, *DOCUMENTS},
    COMPLETIONS: {*COMPLETIONS, *PAIR, *DOCUMENTS},
    DOCUMENTS: {*PROMPTS, *COMPLETIONS, *PAIR, *DOCUMENTS},
}
TEMPLATE_PROMPT = "data.prompt_template"
"""The placeholder column of a prompt that only `data.prompt_template` supplies."""
# The longest values that are kept with an example's results.
MAX_UNREAD_CHARACTERS = 2000
MAX_SHORT_CHARACTERS = 100
COMPLETION_LIKE_NAME = re.compile("response|reply|answer|solution|target", re.IGNORECASE)


def get_known_columns(settings: SourceSettings) -> set[str]:
    """Returns the names, in lower case, by which the header of a table can be told from its other lines."""
    named = [
        *filter(None, settings.columns.values()),
        *settings.text_columns,
        *get_template_fields(settings.prompt_template),
    ]
    named += [path_steps(path)[0] for path in named]
    return {*ALL_COLUMNS, *FORMAT_COLUMNS, *(column.strip().lower() for column in named)}


class RowColumns:
    """A row's values under the standard column names. It tracks what is read, so that the rest can be reported.

    A standard name comes from `data.columns`, or else is the column's own, or else comes from a known format's rule.
    """

    def __init__(self, row: Mapping[str, object], mapping: Mapping[ColumnName, str | None]) -> None:
        self._row = row
        self._values = dict(row)
        """The row, and the value at each dotted path that has been looked up."""
        self.ignored = IgnoredKeys()
        # Letter case does not matter, but of `Text` and `text` the second is meant.
        self._spellings = {name.strip().lower(): name for name in sorted(row)}
        self._hidden = {
            self._spellings[standard]
            for standard, column in mapping.items()
            if not column and standard in self._spellings
        }
        self._read = set(self._hidden)
        self.mapped = {
            str(standard): self._require(column, f"data.columns.{standard}")
            for standard, column in mapping.items()
            if column and (standard not in OPTIONAL or self._find_spelling(column))
        }
        """The file's column or path for each name that `data.columns` maps."""
        self._disabled: set[str] = set(mapping)
        """The standard names that detection may not assign."""
        for group, competitors in COMPETING_COLUMNS.items():
            if self.mapped.keys() & group:
                self._disabled |= competitors
        if "answer" in mapping:
            self._disabled.add(REFERENCE)
        self._names: dict[str, str] = {
            standard: self._spellings[standard] for standard in self._spellings.keys() & {*ALL_COLUMNS} - self._disabled
        }
        """The file's column or path for each standard name."""
        self._claimed: set[str] = set()
        self._assign(self.mapped)
        # A row that is a document stays one, whatever its other columns are called.
        if self.first(*PROMPTS) or not self.first_filled(*DOCUMENTS):
            self._apply_format_rules()

    def _assign(self, names: Mapping[str, str]) -> None:
        """Gives columns these standard names, in place of any by which they were recognized before."""
        # With `prompt=input.text`, say, the whole of `input` must not be appended to the prompt as well.
        entered = {path_steps(path)[0] for path in names.values() if path not in self._row}
        for standard, column in list(self._names.items()):
            if column in names.values() or (standard in OPTIONAL and column in entered):
                del self._names[standard]
        self._names |= names
        self._claimed |= set(names.values())

    def _apply_format_rules(self) -> None:
        for rule in COLUMN_RULES:
            if self._spellings.keys() >= rule.columns and self._allows(rule):
                found = {
                    standard: spelling
                    for standard, path in rule.names.items()
                    if (spelling := self._find_spelling(path))
                }
                is_free = self._claimed.isdisjoint(found.values()) and self._hidden.isdisjoint(found.values())
                if is_free and len(found) == len(rule.names):
                    self._assign(found)

    def _allows(self, rule: ColumnRule) -> bool:
        if any(standard in self._names or standard in self._disabled for standard in rule.names):
            return False
        if not self._names.keys().isdisjoint(rule.unless):
            return False
        if rule.beside and self._names.keys().isdisjoint(rule.beside):
            return False
        return rule.when({name: self._row[spelling] for name, spelling in self._spellings.items()})

    def supply_prompt(self, text: str) -> None:
        """Gives the row a prompt that none of its columns holds."""
        self._values[TEMPLATE_PROMPT] = text
        self._names["prompt"] = TEMPLATE_PROMPT
        self._apply_format_rules()

    def __getitem__(self, standard: str) -> object:
        if standard not in self._names:
            return None
        self._read.add(self._names[standard])
        return self._values[self._names[standard]]

    def get(self, column: str) -> object:
        """Returns the value of one of the file's columns, or at a dotted path, or None if it is missing."""
        spelling = self._find_spelling(column)
        if spelling is None:
            return None
        self._read.add(spelling)
        return self._values[spelling]

    def resolve(self, name: str) -> str | None:
        """Returns the column or path that a field of a template means. The field may be a standard name."""
        column = self.mapped.get(name) or self._find_spelling(name) or self._names.get(name)
        return None if column == TEMPLATE_PROMPT else column

    def mark_unread(self, *names: str) -> None:
        """Marks the columns with these standard names as not read."""
        self._read -= {self._names[standard] for standard in names}

    def names(self) -> list[str]:
        """Returns the row's columns in the file's order, except those that `data.columns` hides."""
        return [name for name in self._row if name not in self._hidden]

    def get_required(self, column: str, key: str) -> object:
        """Returns the value of a column that the setting `key` names. Raises `BadRowError` if it is missing."""
        spelling = self._require(column, key)
        self._read.add(spelling)
        return self._values[spelling]

    def withhold(self, column: str, key: str) -> object:
        """Returns the value of a column that the setting `key` names, and keeps the column out of the prompt."""
        spelling = self._require(column, key)
        beside = {"input", "history", "system", *(["question"] if self.first("instruction") else [])}
        for standard in [standard for standard, name in self._names.items() if name == spelling]:
            if standard in beside:
                del self._names[standard]
            elif standard in (*PROMPTS, *DOCUMENTS):
                raise BadRowError(spelling, f"{key} names it, but the student reads it too. Name another column")
        return self.get(spelling)

    def field(self, standard: str) -> str:
        """Returns the file's name for a standard column, for use in error messages."""
        return self._names.get(standard, standard)

    def first_filled(self, *candidates: str) -> str | None:
        """Returns the first of these standard names whose column has a value."""
        present = (name for name in candidates if name in self._names)
        return next((name for name in present if not is_blank(self._values[self._names[name]])), None)

    def first(self, *candidates: str) -> str | None:
        """Returns the first of these standard names that has a value, or else the first that is present but blank."""
        return self.first_filled(*candidates) or next((name for name in candidates if name in self._names), None)

    def unread(self) -> dict[str, object]:
        """Returns the filled columns that were not read, and the other keys of objects that a path led into."""
        entered = [path_steps(path) for path in self._read if path not in self._row]
        unread = {}
        for name, value in self._row.items():
            inner = {steps[1] for steps in entered if steps[0] == name and steps[1:]}
            if name in self._read:
                continue
            if not inner:
                unread[name] = value
            elif isinstance(value, Mapping):
                unread |= {f"{name}.{key}": item for key, item in value.items() if key not in inner}
        return {name: value for name, value in unread.items() if not is_blank(value)}

    def get_other_columns(self) -> dict[str, object]:
        """Returns the columns that describe the example: the unread ones, and all that are short."""
        unread = self.unread()
        kept = {}
        for name, value in (dict(self._row) | unread).items():
            is_scalar = isinstance(value, str | int | float) and not (isinstance(value, float) and math.isnan(value))
            limit = MAX_UNREAD_CHARACTERS if name in unread else MAX_SHORT_CHARACTERS
            if (is_scalar or name in unread) and not isinstance(value, bytes) and len(str(value)) <= limit:
                kept[str(name)] = value
        return kept

    def read_all(self) -> dict[str, object]:
        """Returns the whole row, in which mapped columns also appear under their standard names."""
        self._read |= self._row.keys() | set(self.mapped.values())
        return {**self._row, **{standard: self._values[column] for standard, column in self.mapped.items()}}

    def check_mapped_were_read(self) -> None:
        """Rejects a mapping that has no effect.

        A system column is exempt: the row's own system message may override it.
        """
        for standard, column in self.mapped.items():
            if standard != "system" and column not in self._read and not is_blank(self._values[column]):
                raise BadRowError(
                    column, f"data.columns.{standard} names it, but this format has no {standard}. Remove that"
                )

    @property
    def found(self) -> str:
        """The row's columns, listed for an error message."""
        return ", ".join(list(self._row)[:30])

    def suggest_mapping(self, *wanted: str) -> str:
        """Returns advice that names a `data.columns` override to supply the wanted columns from unrecognized ones."""
        spare = {name: value for name, value in self._row.items() if name not in self._names.values()}
        for name, value in spare.items():
            if isinstance(value, list) and value and isinstance(value[0], Mapping):
                if not {"role", "from"} & value[0].keys():
                    return f"If the rows are inside '{name}', save that list as the whole file"
                if "completion" in wanted:
                    return f"Set {_format_override(CONVERSATIONS[0], name)}"
        alike = {"prompt": PROMPTS, "completion": COMPLETIONS}
        missing = [name for name in wanted if not self.first(*alike.get(name, [name]))]
        for name, value in list(spare.items()):
            if isinstance(value, Mapping):
                spare |= {f"{name}.{key}": item for key, item in value.items()}
        texts = [name for name, value in spare.items() if isinstance(value, str | list)]
        # Identifiers and categories are short, and prompts come before completions.
        likeliest = sorted(texts, key=lambda name: (not COMPLETION_LIKE_NAME.search(name), -len(str(spare[name]))))
        guesses = [name for name in texts if name in likeliest[: len(missing)]]
        if len(guesses) < len(missing) or not missing:
            return f"Add {' and '.join(missing or wanted)}, or name other columns with data.columns"
        return "If they mean the same, set " + " ".join(map(_format_override, missing, guesses))

    def _find_spelling(self, name: str) -> str | None:
        """Returns the row's own spelling of a column, or of a dotted path, whose value is then in `_values`."""
        if name in self._values:
            return name
        if spelling := self._spellings.get(name.strip().lower()):
            return spelling
        root, *steps = path_steps(name)
        if not steps:
            return None
        path = ".".join([root if root in self._row else self._spellings.get(root.lower(), root), *steps])
        try:
            self._values[path] = look_up(self._row, path)
        except KeyError:
            return None
        return path

    def _require(self, name: str, key: str) -> str:
        spelling = self._find_spelling(name)
        if spelling is None:
            root = self._find_spelling(path_steps(name)[0])
            if root is not None:
                inner = self._row[root]
                keys = f", which has {', '.join(map(str, list(inner)[:30]))}" if isinstance(inner, Mapping) else ""
                raise BadRowError(name, f"{key} names it, but there is no such value in {root}{keys}. Correct {key}")
            hint = did_you_mean(name, self._row)
            raise BadRowError(name, f"{key} names it, but the row has only {self.found}.{hint} Correct {key}")
        return spelling


def _format_override(standard: str, column: str) -> str:
    return shlex.quote(
        f"data.columns.{standard}={column if column.replace('.', '_').isidentifier() else quote(column)}"
    )


def to_columns(row: Row, settings: SourceSettings) -> RowColumns:
    """Returns the row's columns. Raises the row's own error if it could not be decoded."""
    if isinstance(row.content, BadRowError):
        raise row.content
    return RowColumns(row.content, settings.columns)
