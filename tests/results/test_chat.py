import io
import os
import pty
import subprocess
import sys

import pytest
import torch

from harness import api
from tests.support.rows import assistant, user, write_jsonl
from tests.support.runs import REPOSITORY

CONVERSATIONS = [
    [user("first"), assistant("one is blue"), user("again"), assistant("still blue")],
    [user("again"), assistant("nothing yet")],
    [{"role": "system", "content": "shout"}, user("first"), assistant("ONE\x1b")],
]


@pytest.fixture
def run(harness):
    data = write_jsonl("rows.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    return harness.train(
        "method=full", f"data.path={data}", "train.max_steps=60", "optimizer.lr=0.01", "train.log_every=99"
    )


def test_from_a_pipe_it_gives_the_replies_that_it_was_trained_on_and_nothing_else(harness, run, monkeypatch):
    def chat(text, *options):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        result = harness.command("chat", run.path, "--device", "cpu", *options)
        assert result.status == 0, result.err
        return result.out

    assert chat("\ufefffirst\r\n\nagain\n/clear\nagain") == "one is blue\nstill blue\nnothing yet\n"
    assert chat("first\n", "--system", "shout") == "ONE\\x1b\n"
    assert (
        "one is blue".startswith(short := chat("first\n", "--max-new-tokens", "2").strip()) and short != "one is blue"
    )
    wild = [chat("first\n", "--temperature", "50", "--max-new-tokens", "9", "--seed", seed) for seed in (1, 1, 2)]
    assert wild[0] == wild[1] != wild[2]
    monkeypatch.setattr(sys, "stdin", io.StringIO("7 " * 3000))
    assert "outgrown the model's 2,048 tokens" in harness.command("chat", run.path).err
    model, tokenizer = api.load(run.model, device="cpu")
    prompt = tokenizer.apply_chat_template([user("again")], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("nothing yet<|im_end|>")
    assert not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.slow
def test_in_a_terminal_it_prompts_and_answers_each_line_before_the_next(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "harness", "chat", str(run.path), "--device", "cpu"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=REPOSITORY) as process:
        os.close(theirs)

        def until_prompt():
            seen = b""
            while b"> " not in seen:
                seen += os.read(ours, 1024)
            return seen.decode()

        until_prompt()
        for typed, reply in (("first", "one is blue"), ("again", "still blue")):
            os.write(ours, f"{typed}\n".encode())
            assert reply in until_prompt()
        os.write(ours, b"\x04")
    assert process.returncode == 0
