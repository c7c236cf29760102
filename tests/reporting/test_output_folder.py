"""Reports and dashboards replace only files that they wrote and that nobody has changed."""

import json
import re
from pathlib import Path

import pytest

from harness.reporting.render.output_folder import RECORD, OutputFolder
from tests.support.mocks.sweep_results import write_fake_grid
from tests.support.runs import tiny

NAMES = ["report.tex", "report_table.tex", "report.md", "report.html", "report.csv", "report_differences.csv"]


def contents(folder, names):
    return {name: Path(folder, name).read_text() for name in names}


def write_own(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"my own {name}")
    return contents(folder, names)


def new(name):
    return name.replace(".", ".new.")


@pytest.mark.parametrize("folder", ["root", "paper"])
def test_the_users_files_stay_and_the_report_goes_beside_them(harness, folder):
    root = write_fake_grid("ab", rates=1)
    harness.command("report", root, "--out", "clean")
    own = write_own(folder, NAMES)
    for _ in range(2):
        assert harness.command("report", root, *["--out", folder] * (folder != "root")).status == 0
        assert contents(folder, NAMES) == own
        assert list(contents(folder, map(new, NAMES)).values()) == list(contents("clean", NAMES).values())
        assert all(f"the new one is {folder}/{new(name)}" in harness.last.err for name in NAMES)
        assert f"Written: {folder}/report.new.html" in harness.last.out
    assert not list(Path(folder).glob("*.new-2.*"))


def test_our_files_are_replaced_until_they_are_edited(harness):
    harness.command("report", write_fake_grid("ab", rates=1), "--out", "paper")
    first = contents("paper", NAMES)
    Path("paper/report.tex").write_text(first["report.tex"] + "% a note")
    harness.command("report", write_fake_grid("abc", rates=1, root="larger"), "--out", "paper")
    assert Path("paper/report.tex").read_text().endswith("% a note")
    assert all(text != first[name] for name, text in contents("paper", NAMES).items())
    assert [file.name for file in Path("paper").glob("*.new*")] == ["report.new.tex"]
    Path("paper/report.tex").unlink()
    harness.command("report", "root", "--out", "paper")
    assert Path("paper/report.tex").exists() and not list(Path("paper").glob("*.new*"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_outdated_differences_are_removed_only_if_they_are_ours(harness, is_edited):
    harness.command("report", write_fake_grid("ab", rates=1), "--out", "paper")
    if is_edited:
        write_own("paper", ["report_differences.csv"])
    assert harness.command("report", write_fake_grid("a", rates=1, root="one-arm"), "--out", "paper").status == 0
    assert Path("paper/report_differences.csv").exists() == is_edited


@pytest.mark.parametrize("record", [None, "", "[1]", '{"report.md": 3}'])
def test_a_report_without_a_record_is_ours_only_where_it_equals_the_new_one(harness, record):
    harness.command("report", write_fake_grid("ab", rates=1))
    Path("root", RECORD).unlink()
    if record is not None:
        Path("root", RECORD).write_text(record)
    own = write_own("root", ["report.md"])
    harness.command("report", "root")
    harness.command("report", write_fake_grid("abc", rates=1, root="larger"), "--out", "root")
    assert contents("root", own) == own
    assert [file.name for file in Path("root").glob("*.new*")] == ["report.new.md"]


@pytest.mark.plots
def test_the_markdown_shows_our_plot_where_the_user_has_one_of_its_name(harness):
    own = write_own("root", ["plots/report_curves_train_loss.svg"])
    harness.command("report", write_fake_grid("ab", rates=1))
    plots = re.findall(r"!\[\]\((.*)\)", Path("root/report.md").read_text())
    assert contents("root", own) == own
    assert "plots/report_curves_train_loss.new.svg" in plots
    assert all("<svg" in text for text in contents("root", plots).values())


def test_links_and_folders_are_the_users(tmp_path):
    output = OutputFolder(tmp_path)
    output.write("a.md", "ours").rename(tmp_path / "moved.md")
    (tmp_path / "a.md").symlink_to("moved.md")
    (tmp_path / "a.new.md").symlink_to("missing")
    own = write_own(tmp_path, ["a.new-2.md/notes", "plots"])
    assert output.write("a.md", "ours again").name == "a.new-3.md"
    assert output.subfolder("plots") == "plots.new"
    assert (tmp_path / "a.md").read_text() == "ours" and contents(tmp_path, own) == own


def test_a_sweep_and_its_dashboard_keep_the_users_files_in_its_root(harness, models, started):
    own = write_own("root", ["report.md", "report_differences.csv", "dashboard.json"])
    assert harness.command("train", "-m", *tiny(models()), "train.max_steps=1", "seed=0", "run.dir=root").status == 0
    assert "the new one is root/report.new.md" in harness.last.err
    assert "1 finished" in Path("root/report.new.md").read_text()
    report_runs = set()
    for _ in range(2):
        assert "are in root/dashboard.new.json" in harness.command("dashboard", "root", "--dry-run").out
        report_runs.add(json.loads(Path("root/dashboard.new.json").read_text())["report_run"])
    assert contents("root", own) == own
    Path("root/dashboard.json").unlink()
    harness.command("dashboard", "root", "--dry-run")
    assert report_runs == {json.loads(Path("root/dashboard.json").read_text())["report_run"]}


def test_a_dashboard_without_a_record_keeps_its_view_and_its_run(harness):
    memory = {"url": "http://127.0.0.1/view", "report_run": "earlier"}
    root = write_fake_grid("ab", rates=1)
    Path(root, "dashboard.json").write_text(json.dumps(memory))
    assert harness.command("dashboard", root, "--dry-run").status == 0
    assert json.loads(Path(root, "dashboard.json").read_text()) == memory
    assert memory.items() <= json.loads(Path(root, "dashboard.new.json").read_text()).items()
