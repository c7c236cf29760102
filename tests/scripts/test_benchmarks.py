"""The benchmarks' runner. Most benchmarks take minutes, so only the quickest are run."""

import re

import pytest

from benchmarks.__main__ import MODULES, main
from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("name", MODULES)
def test_each_benchmark_imports_and_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name}")


def test_the_docs_show_each_benchmark():
    text = (REPOSITORY / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`python -m benchmarks ([a-z_]+)", text)) == set(MODULES)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.cold_start
def test_the_report_benchmark_prints_a_row_for_each_size(harness, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    main(["report", str(harness.train("train.max_steps=2").path), "8"])
    assert re.search(r"^\| 8 \| [\d.]+ s \| [\d.]+ s \|$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.cold_start
def test_the_methods_benchmark_finds_the_planned_sizes(harness, models, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    main(["methods", "--only", "=lora$", f"model.name={models()}", "train.max_steps=2"])
    assert re.search(r"^\| `method=lora` \|.* \| 0\.\d% \| [+-]\d+% \|$", capsys.readouterr().out, re.MULTILINE)
