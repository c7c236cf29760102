"""Each format is opened by a real reader of it."""

import csv
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from harness.reporting.render.formats import to_csv, to_markdown
from harness.reporting.render.tables import ReportColumn, ReportTable
from tests.support.mocks.sweep_results import FakeSweep, write_fake_grid

ODD_NAMES = [
    "<script>alert(1)</script>", "=1+1", "a|b *c* [d](e) `f` &amp;", "$x^2$ 50% #1 {y} \\input{z} ~", "_private",
    "[first]", "naïve -- 模型", "\x1b[2J\nline",
]  # fmt: skip
OUR_TAGS = {"html", "head", "meta", "link", "title", "style", "body", "h1", "h2", "p", "div", "table", "tr", "th", "td"}
OUR_TAGS |= {"figure", "figcaption", "img", "details", "summary", "thead", "tbody", "em", "strong"}
FIRST_COLOUR = (31, 119, 180)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.addresses = []
        self.cells = []
        self._in_cell = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self._in_cell = tag == "td"
        self.cells += [""] * self._in_cell

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, text):
        if self._in_cell:
            self.cells[-1] += text


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


def program(name, package):
    return shutil.which(name) or pytest.skip(f"needs: apt-get install --no-install-recommends {package}")


def odd_sweep():
    sweep = FakeSweep()
    for place, name in enumerate(ODD_NAMES):
        for value in (name, "-2+3"):
            sweep.add(name, {"@key": value, "number": -place}, 0, place + len(value))
    sweep.add("=1+1", {"@key": "x", "number": 0}, 0, status="failed", error="<img src=x>")
    return sweep.saved()


@pytest.mark.slow
@pytest.mark.plots
def test_odd_names_stay_text(harness):
    result = harness.command("report", odd_sweep())
    assert result.status == 0 and "\x1b" not in result.out + result.err
    html = Page(Path("root/report.html").read_text())
    markdown = rendered(Path("root/report.md").read_text())
    for page in (html, markdown):
        assert page.tags <= OUR_TAGS and {*ODD_NAMES[:-1], "<img src=x>"} <= set(page.cells)
    assert len(markdown.addresses) > 3 and all(Path("root", name).exists() for name in markdown.addresses)
    for name in ("report.csv", "report_differences.csv"):
        with Path("root", name).open(newline="") as stream:
            texts = {
                text for row in csv.reader(stream) for text in row if not text.replace(".", "").lstrip("-").isdigit()
            }
        assert {"'=1+1", ODD_NAMES[0], ODD_NAMES[-1]} <= texts and not any(text[:1] in tuple("=+-@") for text in texts)


@given(st.text("ab1 _*`|\\<>[]()!&#;~$-=+@:/.'\",", min_size=1, max_size=12).map(str.strip).filter(bool))
def test_any_text_survives_markdown_and_csv(text):
    page = rendered(
        to_markdown(
            text, [text], text, [text], [ReportTable(text, text, [ReportColumn("a", [text]), ReportColumn("b", ["b"])])]
        )
    )
    assert page.cells == [text, "b"] and page.tags <= OUR_TAGS - {"img"}
    (_, (stored,)) = csv.reader(io.StringIO(to_csv([{"a": text}])))
    assert stored == ("'" + text if text[0] in "=+-@" else text)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [odd_sweep, lambda: write_fake_grid("abc", rates=100, seeds=2)])
def test_the_latex_compiles_by_itself_and_inside_a_paper(harness, sweep):
    pdflatex = program("pdflatex", "texlive-latex-base")
    pdftotext = program("pdftotext", "poppler-utils")
    harness.command("report", sweep())
    Path("root/paper.tex").write_text(r"\documentclass{article}\begin{document}\input{report}The rest.\end{document}")
    for name in ("report", "paper"):
        command = [pdflatex, "-interaction=nonstopmode", "-halt-on-error", f"{name}.tex"]
        result = subprocess.run(command, cwd="root", capture_output=True, text=True, errors="replace", check=False)
        assert result.returncode == 0 and "too large" not in result.stdout, result.stdout[-2000:]
    text = subprocess.run(
        [pdftotext, "-layout", "root/report.pdf", "-"], capture_output=True, text=True, check=True
    ).stdout
    if sweep is odd_sweep:
        assert all(name in text for name in ("<script>alert(1)</script>", "=1+1", "\\input{z}", "[first]"))
    else:
        assert text.count("±") > 300


@pytest.mark.slow
@pytest.mark.default_cases(1)
@pytest.mark.plots
@pytest.mark.parametrize(
    "sweep", [odd_sweep, lambda: write_fake_grid("abc", rates=1), lambda: write_fake_grid("abc", rates=100)]
)
def test_the_page_opens_in_chromium_with_no_network_and_no_error(harness, tmp_path, sweep):
    harness.command("report", sweep())
    alone = Path(shutil.copy("root/report.html", tmp_path))
    assert all(address.startswith("data:") for address in Page(alone.read_text()).addresses)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += [
        "disable-component-update",
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path / 'profile'}",
    ]
    flags += [
        "enable-logging=stderr",
        "window-size=1200,3000",
        "screenshot=page.png",
        *["no-sandbox"] * (not os.geteuid()),
    ]
    command = [program("chromium", "chromium"), *(f"--{flag}" for flag in flags), alone.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert "CONSOLE" not in result.stderr
    assert FIRST_COLOUR in {colour for _, colour in Image.open("page.png").convert("RGB").getcolors(2**24)}  # a curve
