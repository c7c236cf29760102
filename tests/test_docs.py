import re
import runpy
import shlex
import subprocess
from pathlib import Path

from harness.cli.main import main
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
        for group, key in re.findall(rf"(?<![\w./])({'|'.join(GROUPS)})\.([a-z_]\w*)", page.read_text("utf-8")):
            known = {name for owner in (GROUPS[group], *choices(group).values()) for name in owner.model_fields}
            assert key in known | FILE_ENDINGS, f"{page.name}: {group}.{key}"


def test_the_readme_trains_on_ones_own_file(models):
    """Its commands as they stand, but for the model."""
    block = re.search(r"```sh\n(cat > mine.*?)```", (REPOSITORY / "README.md").read_text(encoding="utf-8"), re.DOTALL)[
        1
    ]
    writing, _, commands = block.partition("\nEND\n")
    subprocess.run(["sh", "-c", f"{writing}\nEND"], check=True)
    for line in commands.splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        model = [] if "model.name" in line else [f"model.name={models()}"]
        assert main([command if program == "harness" else "train", *arguments, *model, "logger=none"]) == 0
    assert len(list(Path("runs").glob("*/model/adapter_model.safetensors"))) == 2


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
