"""Reads definitions and their docstrings from the source, since Python keeps no docstring of a field or a constant."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple


class Definition(NamedTuple):
    """A function, field or constant as it is written, with its docstring."""

    node: ast.stmt
    docstring: str


@functools.cache
def read_definitions(owner: type | ModuleType) -> dict[str, Definition]:
    """Returns what the body of a class or a module defines, by name."""
    match ast.parse(textwrap.dedent(inspect.getsource(owner))).body:
        case [ast.ClassDef(body=body)] if isinstance(owner, type):
            return dict(_list_definitions(body))
        case body:
            return dict(_list_definitions(body))


def _list_definitions(body: list[ast.stmt]) -> Iterator[tuple[str, Definition]]:
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node:
            case ast.FunctionDef(name=name):
                yield name, Definition(node, ast.get_docstring(node) or "")
            case ast.AnnAssign(target=target) | ast.Assign(targets=[target, *_]):
                yield ast.unparse(target), Definition(node, _read_string(following))


def _read_string(node: ast.stmt | None) -> str:
    match node:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return ""
