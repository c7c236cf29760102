"""Hub data through the real client, from its cache. The files have the public sets' names and columns."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants

from harness.errors import UserError
from tests.support.data import chatml, dataset_of, texts
from tests.support.rows import assistant, user

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(repository, files, configs=None, commit=COMMIT):
        root = tmp_path / "hub" / f"datasets--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        for name, rows in files.items():
            path = root / "snapshots" / commit / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".parquet"):
                pq.write_table(pa.Table.from_pylist(rows), path)
            else:
                content = "\n".join(map(json.dumps, rows)).encode()
                path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        card = {"license": "mit"} | ({"configs": configs} if configs else {})
        (root / "snapshots" / commit / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")

    return publish


def in_splits(row, *splits):
    files = {f"data/{split}-00000-of-00001.parquet": [row(split)] for split in splits}
    return files, [
        {"config_name": "default", "data_files": [{"split": name, "path": f"data/{name}-*"} for name in splits]}
    ]


def chat(question, reply="A"):
    return [user(question), assistant(reply)]


def test_ultrachat(publish):
    def row(split):
        return {"prompt": split, "prompt_id": "1", "messages": chat(split)}

    publish("HuggingFaceH4/ultrachat_200k", *in_splits(row, "train_sft", "test_sft", "train_gen"))
    dataset = dataset_of("data=ultrachat")
    assert texts(dataset) == [chatml("train_sft", "«A»")]
    assert dataset.describe()["sources"][0]["revision"] == COMMIT
    with pytest.raises(UserError, match="Did you mean train_sft"):
        dataset_of("data=ultrachat", "data.split=trainsft")


def test_ultrafeedback(publish):
    def row(split):
        return {"prompt": split, "chosen": chat(split), "rejected": chat(split, "B"), "messages": chat(split)}

    publish("HuggingFaceH4/ultrafeedback_binarized", *in_splits(row, "train_prefs", "test_prefs", "train_sft"))
    dataset = dataset_of("data=ultrafeedback", "stage=dpo")
    for role, split in (("train", "train_prefs"), ("eval", "test_prefs")):
        assert texts(dataset, role) == [chatml(split, "«A»"), chatml(split, "«B»")]


def test_hh_rlhf_whose_card_lists_no_files(publish):
    names = [f"{folder}/{split}" for folder in ("helpful-base", "harmless-base") for split in ("train", "test")]
    pair = {"chosen": "A", "rejected": "B"}
    files = {
        f"{name}.jsonl.gz": [{key: f"\n\nHuman: {name}\n\nAssistant: {reply}" for key, reply in pair.items()}]
        for name in names
    }
    publish("Anthropic/hh-rlhf", files)
    dataset = dataset_of("data=hh_rlhf")
    assert [texts(dataset, role) for role in ("train", "eval")] == [[chatml(name, "«A»")] for name in names[:2]]


def test_alpaca_and_kto_mix(publish):
    rows = [{"instruction": "Q", "input": "", "output": output, "text": "T"} for output in ("A", "")]
    publish("tatsu-lab/alpaca", {"data/train-00000-of-00001-a09b74b3ef9c3b56.parquet": rows})
    assert texts(dataset_of("data=alpaca")) == [chatml("Q", "«A»")]
    files = in_splits(
        lambda split: {"prompt": [user(split)], "completion": [assistant("A")], "label": True}, "train", "test"
    )
    publish("trl-lib/kto-mix-14k", *files)
    assert texts(dataset_of("data=kto_mix")) == [chatml("train", "«A»")]


def test_configs_revisions_and_what_is_missing(publish):
    configs = [{"config_name": name, "data_files": f"{name}/**/*.jsonl"} for name in ("small", "large")]
    for commit in (COMMIT, "f" * 40):
        files = {
            f"{name}/rows.jsonl": [{"prompt": f"{name} {commit[0]}", "completion": "A"}] for name in ("small", "large")
        }
        publish("lab/set", files, configs, commit)
    assert texts(dataset_of("data.path=lab/set", "data.config=large")) == [chatml("large f", "«A»")]
    assert texts(dataset_of("data.path=lab/set", "data.config=small", f"data.revision={COMMIT}")) == [
        chatml("small c", "«A»")
    ]
    with pytest.raises(UserError, match=r"data\.config.*Choices: large, small"):
        dataset_of("data.path=lab/set")
    with pytest.raises(UserError, match="not on this disk, and the hub did not give it"):
        dataset_of("data.path=lab/other")


def test_a_resumed_run_keeps_the_commit_that_it_started_on(publish, harness):
    publish("lab/set", {"all.jsonl": [{"prompt": "old", "completion": "A"}]})
    run = harness.train("data.path=lab/set", "train.max_steps=1")
    publish("lab/set", {"all.jsonl": [{"prompt": "new", "completion": "A"}]}, commit="f" * 40)
    harness.train("data.path=lab/set", "train.max_steps=2", into=run)
    assert yaml.safe_load(run.config_file.read_text())["data"]["revision"] == COMMIT
