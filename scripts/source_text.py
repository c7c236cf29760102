"""Finds the docstrings that the reference pages quote, and formats them as Markdown."""

import re
from collections.abc import Iterable

from harness.core.definitions import Definition, read_definitions


def find_member(owner: type, name: str) -> Definition:
    """Returns a member's definition, from this class or the nearest base class that describes it."""
    for base in owner.__mro__:
        definition = read_definitions(base).get(name) if base.__module__.startswith("harness.") else None
        if definition and definition.docstring:
            return definition
    raise LookupError(f"{owner.__name__}.{name} has no docstring")


def to_one_line(text: str) -> str:
    return " ".join(text.split())


def format_names(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Returns a Markdown table."""
    titles = list(header)
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(re.sub(r"\|", r"\\|", cell) for cell in line) + " |" for line in lines)


def join_blocks(blocks: Iterable[str]) -> str:
    """Returns a page that has a blank line between its blocks."""
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"
