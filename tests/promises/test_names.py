"""Whatever a user may have typed keeps working. Lines are added to `names.txt`, and never taken from it."""

import contextlib
import inspect
import io
import re
from pathlib import Path

from harness import api
from harness.cli.main import COMMANDS, main
from harness.core.settings.base import find_nested_settings, package_resource
from harness.core.settings.registry import get_choices
from harness.settings.aggregate import GROUPS
from harness.sweeps.schema import SweepFile
from tests.support.runs import REPOSITORY

LISTED = Path(__file__).with_name("names.txt")


def keys_of(section, prefix):
    for name, field in section.model_fields.items():
        yield prefix + (field.alias or name)
        if inner := find_nested_settings(field.annotation):
            yield from keys_of(inner, f"{prefix}{name}.")


def flags_of(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(
        r"(?<=[\[ ])--?[a-z][a-z-]*", " ".join(re.findall(r"^  -.*?(?=  |$)", text.getvalue(), re.MULTILINE))
    )


def members_of(name):
    value = getattr(api, name)
    if inspect.isfunction(value):
        return [f"{name}({parameter})" for parameter in inspect.signature(value).parameters]
    ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("harness")]
    members = [member for base in ours for member in (*vars(base), *inspect.get_annotations(base))]
    return [f"{name}.{member}" for member in members if not member.startswith(("_", "model_"))]


def public_names():
    for command in COMMANDS:
        yield from (f"harness {command} {flag}".strip() for flag in ("", *flags_of(command)))
    yield from (f"{file.parent.name}={file.stem}" for file in package_resource("conf").glob("*/*.yaml"))
    yield from (f"harness sweep {file.stem}" for file in package_resource("sweeps").glob("*.yaml"))
    for group, base in GROUPS.items():
        shared = set(keys_of(base, f"{group}."))
        yield from shared
        for choice, section in get_choices(group).items():
            yield from (f"{group}={choice} {key}" for key in set(keys_of(section, f"{group}.")) - shared)
    yield from keys_of(SweepFile, "sweep file: ")
    for name in api.__all__:
        yield from (f"api.{each}" for each in (name, *members_of(name)))


def list_documented_words():
    """Returns the identifiers in the manual's code. The generated key reference names no member of the API."""
    pages = [page for page in (REPOSITORY / "docs").rglob("*.md") if page.name != "keys.md"]
    pages.append(REPOSITORY / "README.md")
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = re.findall(r"```python\n.*?```|`[^`\n]+`", text, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def list_promised_names():
    """Of `harness.api`, only what the manual mentions is promised."""
    documented = list_documented_words()
    return {name for name in public_names() if name[:4] != "api." or documented >= set(re.findall(r"\w+", name[4:]))}


def test_every_public_name_is_listed_and_every_listed_one_exists():
    listed, present = set(LISTED.read_text(encoding="utf-8").splitlines()), set(public_names())
    assert not listed - present, "These were promised, and are gone"
    assert not list_promised_names() - listed, f"These are new. Add them to {LISTED.name}"
