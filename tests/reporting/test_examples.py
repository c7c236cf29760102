"""What a report makes of each example's result: findings, splits by a column, disagreements and the paper's table."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from harness.reporting.render import plots
from harness.reporting.render.options import RenderOptions
from harness.reporting.report import read_report
from harness.reporting.stats import MeanCI
from tests.support.mocks.sweep_results import FakeSweep
from tests.support.runs import REPOSITORY

EXAMPLES = 200
SKILLS = {"lora": 0.62, "dora": 0.6, "vera": 0.3}
RANDOM = np.random.default_rng(0)
DIFFICULTY = RANDOM.random(EXAMPLES)
COLUMNS = [{"Topic": "=sums" if each < 0.5 else "maps", "length": str(index)} for index, each in enumerate(DIFFICULTY)]
RIGHT = {arm: DIFFICULTY + 0.15 * RANDOM.normal(size=(3, EXAMPLES)) < skill for arm, skill in SKILLS.items()}


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def study():
    sweep = FakeSweep("study")
    sweep.add_scored("untuned", 0, [0] * EXAMPLES, COLUMNS, role="untuned", total_steps=0, validation=3)
    for arm, table in RIGHT.items():
        for seed, right in enumerate(table):
            sweep.add_scored(arm, seed, right.tolist(), COLUMNS, validation=2 - SKILLS[arm])
    sweep.manifest.selections[""] = {"metric": "eval/loss"}
    return sweep.saved()


def test_the_report_opens_with_who_differs_and_who_does_not(harness, study):
    text = " ".join(harness.command("report", study).out.split())
    assert f"On test/accuracy, lora has the highest mean, {RIGHT['lora'].mean():.1%}." in text
    assert "cannot tell lora from dora. It shows that lora is better than vera and untuned." in text
    assert text.startswith("On test/") and "Some for eval/loss, test/loss cover seeds only" in text
    rows = {
        (row["first"], row["second"]): row
        for row in rows_of(study / "report_differences.csv")
        if "acc" in row["metric"]
    }
    assert len(rows) == 6 and rows["lora", "untuned"]["n"] == "3"
    close = rows["lora", "dora"]
    assert float(close["p_holm"]) == pytest.approx(float(close["p_total"])) and float(close["p_total"]) > 0.05
    assert float(close["p"]) == pytest.approx(stats.ttest_rel(RIGHT["lora"].mean(1), RIGHT["dora"].mean(1)).pvalue)
    estimate = MeanCI.from_table(RIGHT["lora"].astype(float) - RIGHT["dora"])
    assert [float(close["ci95_total"]), float(close["detectable"])] == pytest.approx(
        [estimate.half_width, estimate.detectable]
    )
    lora = next(row for row in rows_of(study / "report.csv") if row["arm"] == "lora")
    assert float(lora["test/accuracy:ci95_total"]) == pytest.approx(1.97 * stats.sem(RIGHT["lora"].mean(0)), rel=0.05)


def test_a_difference_on_a_few_rows_is_not_certain_though_every_seed_agrees(harness):
    sweep = FakeSweep()
    for seed in range(3):
        sweep.add_scored("a", seed, [1] * 7 + [0] * 5, [{}] * 12)
        sweep.add_scored("b", seed, [1] * 6 + [0] * 6, [{}] * 12)
    text = " ".join(harness.command("report", sweep.saved()).out.split())
    assert "8 ± 18" in text and "cannot tell a from b" in text and not re.search(r"± 0(\.0*)? ", text)


def test_examples_that_share_a_unit_count_once(harness):
    widths = []
    for name, copies in (("once", 1), ("fourfold", 4)):
        sweep = FakeSweep(name)
        sweep.add_scored(
            "a", 0, RIGHT["lora"][0].tolist() * copies, COLUMNS * copies, units=[*range(EXAMPLES)] * copies
        )
        assert "not the seeds" in " ".join(harness.command("report", sweep.saved()).out.split())
        widths.append(float(rows_of(f"{name}/report.csv")[0]["test/accuracy:ci95_total"]))
    assert widths[0] == pytest.approx(widths[1])


def test_a_tie_is_broken_by_the_loss_and_is_not_starred_as_a_win(harness):
    sweep = FakeSweep()
    for rate, loss, accuracy in ((0.1, 1.5, 0.5), (0.2, 1.2, 0.5), (0.3, 1.0, 0.25)):
        sweep.add("a", {"optimizer.lr": rate}, 0, loss, metrics={"eval/accuracy": accuracy})
    text = " ".join(harness.command("report", sweep.saved(), "--metric", "eval/accuracy").out.split())
    assert (
        "0.1 1 50.0 1.5000 =" in text and "0.2 1 50.0 1.2000 *" in text and "the lower eval/loss broke the tie" in text
    )


def test_scores_are_split_by_a_column_in_any_letter_case(harness, study):
    assert "test/accuracy (%) by Topic" in harness.command("report", study, "--by", " topic").out
    rows = {(row["arm"], row["value"]): row for row in rows_of(study / "report_by_column.csv")}
    assert float(rows["vera", "'=sums"]["mean"]) == pytest.approx(RIGHT["vera"][:, DIFFICULTY < 0.5].mean())
    assert int(rows["vera", "maps"]["examples"]) == (DIFFICULTY >= 0.5).sum()
    harness.command("report", study, "--by", "length")
    ranges = [
        (row["value"], row["examples"]) for row in rows_of(study / "report_by_column.csv") if row["arm"] == "lora"
    ]
    assert ranges == [(f"{start} to {start + 39}", "40") for start in range(0, 200, 40)]
    assert harness.command("report", study, "--by", "topics").status == 2 and "Did you mean Topic?" in harness.last.err
    harness.command("report", study)
    assert not (study / "report_by_column.csv").exists()


def test_the_page_lists_the_examples_on_which_two_arms_disagree_most(harness, study):
    harness.command("report", study, "--pair", "lora", "dora")
    page = (study / "report.html").read_text()
    lead = RIGHT["lora"].mean(0) - RIGHT["dora"].mean(0)
    assert f"lora is better on {(lead > 0).sum()} examples and dora on {(lead < 0).sum()}" in page
    shown = [int(index) for index in re.findall(r"dora says (\d+)", page)]
    assert lead[shown].tolist() == pytest.approx([*np.sort(lead)[:-6:-1], *np.sort(lead)[:5]])
    assert f"&lt;b&gt;{shown[0]}" in page and "<b>" not in page and "vera says" not in page


def test_the_papers_table_has_what_was_chosen_and_no_warning(harness, study):
    flags = [
        "--columns",
        "test/accuracy,trainable",
        "--rename",
        "lora=LoRA & co",
        "--rename",
        "test/accuracy=GSM8K",
        "--digits",
        "test/accuracy=2",
    ]
    assert harness.command("report", study, *flags).status == 0
    table = (study / "report_table.tex").read_text()
    assert r"Method & GSM8K & Trainable \\" in table and r"\label{tab:study:results}" in table
    assert rf"LoRA \& co & \textbf{{{100 * RIGHT['lora'].mean():.2f} $\pm$" in table
    assert [line.split(" &")[0] for line in table.splitlines() if r"\textbf" in line] == [r"LoRA \& co", "dora"]
    harness.command("report", study)
    assert r"Accuracy (\%) $\uparrow$" in (study / "report_table.tex").read_text()
    for flags in ("--columns test/acuracy", "--rename lroa=LoRA", "--digits many", "--pair lora nobody"):
        assert harness.command("report", study, *flags.split()).status == 2 and flags.split()[0] in harness.last.err


@pytest.mark.slow
def test_the_papers_table_fits_the_text_of_an_article(harness, study):
    pdflatex = shutil.which("pdflatex") or pytest.skip("needs: apt-get install texlive-latex-base")
    harness.command("report", study)
    (study / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{report_table}\end{document}")
    command = [pdflatex, "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=study, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0 and "Overfull" not in result.stdout, result.stdout[-2000:]


@pytest.mark.slow
@pytest.mark.plots
def test_each_plot_is_a_pdf_too_and_its_axes_stay_within_the_metrics_range(harness, study, monkeypatch):
    harness.command("report", study)
    names = {ending: {file.stem for file in study.glob(f"plots/*.{ending}")} for ending in ("svg", "pdf")}
    assert names["svg"] == names["pdf"] and "report_results_test_accuracy" in names["pdf"]
    assert all(
        file.read_bytes().startswith(b"%PDF") and b"Type3" not in file.read_bytes()
        for file in study.glob("plots/*.pdf")
    )
    sweep = FakeSweep("noisy")
    for rate in (0.1, 0.2):
        for seed in range(2):
            sweep.add("a", {"optimizer.lr": rate}, seed, 0.1 + seed, metrics={"eval/accuracy": (0.02, 0.97)[seed]})
    limits = {}
    monkeypatch.setattr(plots.Plot, "from_axes", lambda axes, *_: limits.update({axes.get_ylabel(): axes.get_ylim()}))
    for metric in ("eval/accuracy", "eval/loss"):
        comparison = read_report(sweep.saved(), metric).comparisons[0]
        list(plots.draw_plots(comparison, RenderOptions()))
    assert limits["eval/accuracy (%)"] == (0, 100) and limits["eval/loss"][0] == 0


def test_a_report_on_format_1_says_that_it_covers_seeds_only(harness):
    root = shutil.copytree(REPOSITORY / "tests/promises/format-1/sweep", "old")
    assert "They cover seeds only" in " ".join(harness.command("report", root).out.split())
    assert harness.command("report", root, "--by", "topic").status == 2 and "harness eval" in harness.last.err
