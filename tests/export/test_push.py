"""`harness export --push`, with the real client against a server on loopback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.support.mocks.hub_server import TOKEN, serve_hub
from tests.support.reference import assert_equal
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import chats, write_jsonl

JOB = ("train.max_steps=1", "optimizer.lr=0.01")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield server


def publish_base(models, tmp_path, monkeypatch):
    """Puts the tiny model in the client's cache, as `lab/base`, which is then read without a request."""
    commit = "c0ffee" * 6 + "abcd"
    shutil.copytree(models(), tmp_path / "hub/models--lab--base/snapshots" / commit)
    (tmp_path / "hub/models--lab--base/refs").mkdir()
    (tmp_path / "hub/models--lab--base/refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.slow
def test_the_upload_is_private_loads_and_holds_no_path_and_no_token(harness, hub, tmp_path):
    run = harness.train(*JOB, f"data.path={write_jsonl('rows.jsonl', chats(4)).absolute()}")
    before = set(Path().iterdir())
    result = harness.command("export", run.path, "--merge", "--push", "tuned")
    assert result.status == 0 and f"{hub.url}/lab/tuned, which is private" in result.out, result
    assert hub.repositories["lab/tuned"]["private"] and set(Path().iterdir()) == before
    files = hub.repositories["lab/tuned"]["files"]
    for name, content in files.items():
        assert str(tmp_path.parent).encode() not in content and TOKEN.encode() not in content, name
        Path("download", name).parent.mkdir(exist_ok=True)
        Path("download", name).write_bytes(content)
    assert b"lab/tuned" in files["README.md"]
    tokens = torch.arange(5, 30)[None]
    assert_equal(load_plain(Path("download"))(tokens).logits, load_plain(run.model)(tokens).logits)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


@pytest.mark.slow
def test_an_adapter_names_its_base_on_the_hub_and_a_later_model_replaces_it(
    harness, hub, models, tmp_path, monkeypatch
):
    from harness.export.hub_upload import HubUpload

    def go_online(method):
        def online(*arguments, **options):
            with monkeypatch.context() as patch:
                patch.setattr(constants, "HF_HUB_OFFLINE", False)
                return method(*arguments, **options)

        monkeypatch.setattr(HubUpload, method.__name__, online)

    publish_base(models, tmp_path, monkeypatch)
    go_online(HubUpload.check)
    go_online(HubUpload.upload)
    run = harness.train(*JOB, "model.name=lab/base")
    assert harness.command("export", run.path, "out", "--push", "lab/tuned", "--public").status == 0, harness.last
    repository = hub.repositories["lab/tuned"]
    assert json.loads(repository["files"]["adapter_config.json"])["base_model_name_or_path"] == "lab/base"
    assert not repository["private"] and repository["files"].keys() == {file.name for file in Path("out").iterdir()}
    assert not [name for name, content in repository["files"].items() if str(tmp_path.parent).encode() in content]

    assert "exists, and is public" in harness.command("export", run.path, "--merge", "--push", "lab/tuned").err
    assert harness.command("export", run.path, "--merge", "--push", "lab/tuned", "--public").status == 0
    assert "model.safetensors" in repository["files"] and not any("adapter" in name for name in repository["files"])


def test_what_would_stop_the_upload_is_named_and_a_failure_keeps_the_export(harness, hub, monkeypatch):
    run = harness.train(*JOB)

    def push(*arguments):
        return harness.command("export", run.path, *arguments)

    assert "Add --merge" in push("--push", "a/b").err
    assert "not the name of a repository" in push("--merge", "--push", "a/b/c").err
    assert "--public requires --push" in push("out", "--public").err
    hub.is_full = True
    assert push("out", "--merge", "--push", "a/b").status == 1 and "The upload to a/b failed" in harness.last.err
    assert Path("out/model.safetensors").exists()
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert push("other", "--merge", "--push", "a/b").status == 2 and "hf auth login" in harness.last.err
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in push("other", "--merge", "--push", "a/b").err and not Path("other").exists()
