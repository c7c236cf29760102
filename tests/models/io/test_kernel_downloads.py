"""No library downloads compiled code unless the user asks for it."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import kernels
import pytest
from huggingface_hub import constants, get_session

from harness import api
from harness.core.library_variables import UNREQUESTED_KERNELS, prevent_kernel_downloads
from harness.tracking.console import setup_logging


@pytest.fixture
def hub_requests(monkeypatch):
    """The addresses that were requested. No request leaves the process."""
    requests = []

    def send(_, request, **__):
        requests.append(str(request.url))
        raise ValueError("there is no Hub")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(type(get_session()), "send", send)
    monkeypatch.delenv("LOCAL_KERNELS")
    return requests


def request_every_kernel():
    for repository in UNREQUESTED_KERNELS:
        with pytest.raises((ValueError, OSError)):
            kernels.get_kernel(repository, version=1)


def test_a_command_does_not_ask_the_hub_for_kernels(hub_requests):
    request_every_kernel()
    assert len(hub_requests) == len(UNREQUESTED_KERNELS)
    hub_requests.clear()
    setup_logging()
    request_every_kernel()
    assert hub_requests == []


def test_loading_a_run_in_a_notebook_does_not_either(harness, hub_requests):
    run = harness.train("train.max_steps=1")
    del os.environ["LOCAL_KERNELS"]
    api.load(run.path)
    request_every_kernel()
    assert hub_requests == []


def test_every_kernel_that_bitsandbytes_downloads_is_listed():
    package = Path(find_spec("bitsandbytes").origin).parent
    source = "".join(file.read_text() for file in package.rglob("*.py"))
    requested = set(re.findall(r'get_kernel\(\s*"([^"]+)"', source))
    assert requested and requested <= set(UNREQUESTED_KERNELS)


def test_the_users_own_kernels_are_kept(monkeypatch):
    own = [f"{UNREQUESTED_KERNELS[0]}=/opt/first", "someone/kernel=/opt/second"]
    monkeypatch.setenv("LOCAL_KERNELS", ":".join(own))
    prevent_kernel_downloads()
    prevent_kernel_downloads()
    others = [f"{repository}={os.devnull}" for repository in UNREQUESTED_KERNELS[1:]]
    assert os.environ["LOCAL_KERNELS"].split(":") == own + others


def test_a_models_config_cannot_choose_a_kernel(models):
    folder = Path(shutil.copytree(models("mixtral"), "model"))
    config = json.loads((folder / "config.json").read_text())
    chosen = {"attn_implementation": "someone/attention", "experts_implementation": "sonicmoe"}
    (folder / "config.json").write_text(json.dumps(config | chosen))
    model, _ = api.load(folder)
    assert model.config._attn_implementation == "sdpa"
    assert model.config._experts_implementation == api.load(models("mixtral"))[0].config._experts_implementation
