import re
import runpy

from harness.config.registry import choices
from harness.config.settings import GROUPS
from tests.support.runs import REPOSITORY

PAGES = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
FILE_ENDINGS = {"py", "json", "jsonl", "log", "md", "yaml", "safetensors"}


def test_the_key_reference_is_current():
    generator = runpy.run_path(str(REPOSITORY / "scripts" / "key_reference.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"]()


def test_every_key_that_the_docs_name_exists():
    for page in PAGES:
        for group, key in re.findall(rf"(?<![\w./])({'|'.join(GROUPS)})\.([a-z_]+)", page.read_text(encoding="utf-8")):
            known = {name for owner in (GROUPS[group], *choices(group).values()) for name in owner.model_fields}
            assert key in known | FILE_ENDINGS, f"{page.name}: {group}.{key}"


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
