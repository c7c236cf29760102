"""The parts of `harness.api` that are for notebooks."""

import html
import re
from pathlib import Path

import datasets
import pandas
import pytest
from PIL import Image

from harness import api
from harness.data.io.in_memory import save_rows
from harness.storage.run_folder import read_jsonl
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.rows import chats, write_jsonl

JOB = ("train.max_steps=2", "train.batch_size=2", "optimizer.lr=0.01")


def test_a_list_a_dataframe_and_a_dataset_are_the_same_rows(tmp_path):
    rows = [row | {"level": index, "note": "é" if index else None} for index, row in enumerate(chats(3))]
    dataset = datasets.Dataset.from_list(rows)
    forms = [rows, pandas.DataFrame(rows), dataset, dataset.with_format("numpy"), dataset.to_pandas()]
    assert [read_jsonl(save_rows(each, "data", tmp_path)) for each in forms] == [rows] * 5
    assert save_rows(rows, "data", tmp_path) == save_rows(pandas.DataFrame(rows), "data", tmp_path)
    with pytest.raises(api.UserError, match="Of a DatasetDict, give one split"):
        save_rows(datasets.DatasetDict(train=dataset), "data", tmp_path)
    with pytest.raises(api.UserError, match="both given"):
        api.train("data.path=a.jsonl", data=rows)


@pytest.mark.slow
def test_the_images_of_a_dataset_reach_the_model(harness, models, tmp_path):
    from tests.support.tiny.vision import make_vision_model

    rows = [{"prompt": "what", "completion": "blue", "image": Image.new("RGB", (20, 20), "blue")}]
    file = save_rows(datasets.Dataset.from_list(rows), "data", tmp_path)
    spec = harness.inputs(f"model.name={make_vision_model(models, 'idefics3')}", f"data.path={file}")
    assert spec.dataset.image_count("train") == 1


@pytest.mark.slow
def test_a_dataframe_trains_as_its_file_does_under_one_progress_bar(harness, models, monkeypatch, capsys):
    from IPython import display

    from harness.sweeps.launchers import single

    shown = []
    monkeypatch.setattr(single, "is_in_notebook", lambda: True)
    monkeypatch.setattr(display, "display", lambda content, **options: shown.append((content, options["update"])))
    run = api.train(*tiny(models(), *JOB), {"run.dir": "<b>"}, data=pandas.DataFrame(chats(6)), eval_data=chats(2, 1))
    bars = [(re.match(r'<progress value="(\d)" max="2"', each["text/html"])[1], update) for each, update in shown]
    assert bars == [("1", False), ("2", True)] and "eval:" in capsys.readouterr().out
    files = (f"data.path={write_jsonl('a.jsonl', chats(6))}", f"data.eval_path={write_jsonl('b.jsonl', chats(2, 1))}")
    assert_same_run(RunOutputs(run.path), harness.train(*JOB, *files))
    page = run._repr_html_()
    assert f"{run.metrics['eval/loss']:.5g}" in page and "data:image/png" in page and "/&lt;b&gt;" in page


@pytest.mark.slow
def test_a_report_displays_the_page_of_harness_report_and_writes_nothing(harness, started):
    harness.attempt("-m", *JOB, "data.max_examples=6", "method.rank=2,4", "run.dir=root")
    page = Path("root/report.html").read_text()
    Path("root/report.html").unlink()
    report = api.report("root")
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1]) == page
    assert repr(report).startswith("Report of") and not Path("root/report.html").exists()
