"""The manual agrees with the code, and its links work."""

import re

import pytest

import api_reference
import command_reference
import key_reference
from harness import api
from harness.core.settings.base import BaseSettings
from harness.core.settings.registry import get_choices
from harness.settings.aggregate import GROUPS
from tests.support.runs import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")]
FILE_ENDINGS = {"py", "json", "jsonl", "log", "md", "yaml", "safetensors"}
DEPENDS_ON_ITS_NEIGHBOURS = re.compile(r"\bkeys? (above|below)\b|\bnext \w+ keys\b|\bas in the other\b")
COINED_WORDS = re.compile(r"\b(repl(y|ies)|members?|end token|moments|masters|so many|refused|(?<!learning )rates?)\b")
"""Words for which the field has others: completion, run, stop token, optimizer state, learning rate and so on."""


@pytest.mark.parametrize(
    "generator", [command_reference, key_reference, api_reference], ids=lambda each: each.PAGE.name
)
def test_a_generated_page_is_current(generator):
    """tests/engines/test_support_table.py checks the fourth."""
    assert generator.PAGE.read_text(encoding="utf-8") == generator.render_page(), "Run scripts/write_reference.py"


def test_every_keys_description_can_be_read_alone():
    for key, default, description in sorted(key_reference.list_all_rows()):
        prose = re.sub(r"`[^`]*`", "CODE", description)
        opening = prose.split(". ")[0].split()
        assert prose.endswith(".") and len(opening) >= 5, f"{key}: write a whole sentence"
        # This rules out "Of later rewards.", "Its weight." and "Use the last N layers."
        openers = ("The", "A", "How", "What", "Which", "Whether", "Further", "Options", "Overrides", "Several", "Your")
        assert opening[0] in openers, f"{key}: start by saying what the value is"
        assert default not in ("`true`", "`false`") or opening[0] in ("Whether", "How"), f"{key}: start with Whether"
        assert not DEPENDS_ON_ITS_NEIGHBOURS.search(prose), f"{key}: name the other keys"
        assert not COINED_WORDS.search(prose), f"{key}: use the field's word"


def test_the_api_reference_shows_every_public_name():
    shown = {name for section in api_reference.SECTIONS for name in section.members}
    assert shown - api_reference.RECEIVED_CLASSES.keys() == set(api.__all__)


def test_every_key_that_the_docs_name_exists():
    for page in PAGES:
        # In Python, `run.metrics` is an attribute and not a key.
        text = re.sub(r"^```python$.*?^```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
        for group, key, inner in re.findall(rf"(?<![\w./])({'|'.join(GROUPS)})\.([a-z_]\w*)(?:\.([a-z_]+))?", text):
            known = {
                field.alias or name: field
                for each in (GROUPS[group], *get_choices(group).values())
                for name, field in each.model_fields.items()
            }
            assert key in known.keys() | FILE_ENDINGS, f"{page.name}: {group}.{key}"
            if inner and key in known and isinstance(section := known[key].default, BaseSettings):
                assert inner in type(section).model_fields, f"{page.name}: {group}.{key}.{inner}"


def test_every_link_between_pages_leads_somewhere():
    """This is what GitHub needs. `mkdocs build --strict` checks the site."""
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {name}#{anchor}"


def read_prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
