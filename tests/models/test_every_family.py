"""A sample of the families that `scripts/model_table.py` checks gives what the docs' table of models says."""

import re

import pytest

import model_table

SAMPLE = [
    "cohere2", "deepseek_v2", "falcon", "falcon_h1", "gemma4", "glm4_moe", "gpt_neox", "kimi_linear", "minicpm3",
    "minimax_m2", "mistral3", "mistral4", "olmo3", "opt", "phi3", "qwen3_5_moe", "qwen3_vl", "recurrent_gemma",
    "reformer", "xlnet",
]  # fmt: skip


def read_table():
    """Returns each family's section and the text of its row."""
    entries = {}
    for section in model_table.PAGE.read_text(encoding="utf-8").split("\n## ")[1:]:
        status = next(status for status, title in model_table.SECTIONS.items() if section.startswith(title))
        for line in section.splitlines():
            *cells, names = line.strip("| ").split(" | ")
            if names.startswith("`"):
                entries |= dict.fromkeys(re.findall(r"`([^`]+)`", names), (status, "".join(cells).lower()))
    return entries


@pytest.mark.slow
@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_is_right_or_refused_as_the_table_says(family):
    outcome = model_table.check_family(family)
    assert outcome.status != "unchecked"
    assert (outcome.status, outcome.detail.lower()) == read_table()[family]


def test_the_table_has_every_family_of_the_installed_transformers():
    assert set(read_table()) == set(model_table.list_families())
