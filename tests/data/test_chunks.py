"""A source that is tokenized in chunks, on several processes, gives the table of a single pass."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pytest

from harness.core.errors import RunError, UserError
from harness.data.tokenization import chunks
from harness.data.tokenization.job import TokenizationJob
from harness.storage.atomic import is_locked
from tests.support.data import build_dataset
from tests.support.runs import wait_until
from tests.support.tiny.rows import ROWS, chats, write_jsonl


@pytest.fixture
def in_chunks(monkeypatch):
    def use(cores):
        monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
        monkeypatch.setattr(chunks, "count_usable_cores", lambda: cores)

    return use


def read_and_clear_cache(*overrides):
    """Returns the source's report, which has the hash of its tokens, and all the columns of its table."""
    dataset = build_dataset(*overrides)
    (file,) = Path("cache").rglob("*.arrow")
    rows = pa.ipc.open_file(file).read_all().to_pylist()
    assert not list(Path("cache").rglob("*.part*"))
    shutil.rmtree("cache")
    return dataset.tables[0][1].report, rows


def write_untidy_rows():
    rows = chats(40)
    rows[9] |= {"topic": "water"}
    rows[17]["messages"][0]["mood"] = "glad"
    rows[23]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    rows[30]["messages"][0]["content"] += "<|im_end|>"
    path = write_jsonl("rows.jsonl", [*rows, {"messages": 7}])
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:12], "{broken", *lines[12:]]))
    return path


@pytest.mark.parametrize("cores", [1, 2])
def test_untidy_rows_give_the_same_table_report_and_error(in_chunks, cores):
    job = (f"data.path={write_untidy_rows()}", "data.max_length=40", "data.system_prompt=Hi")
    expected = read_and_clear_cache(*job, "data.on_invalid=skip")
    with pytest.raises(UserError, match="line 13") as single:
        build_dataset(*job)
    in_chunks(cores)
    assert read_and_clear_cache(*job, "data.on_invalid=skip") == expected
    assert expected[0]["cut"] and len(expected[0]["warnings"]) >= 3 and expected[0]["dropped"]["invalid"] == 2
    with pytest.raises(UserError) as chunked:
        build_dataset(*job)
    assert str(chunked.value) == str(single.value)
    assert not list(Path("cache").rglob("*.part*"))


@pytest.mark.parametrize("stage", ["pt", "dpo", "kto", "grpo"])
def test_every_kind_of_example_is_the_same(in_chunks, stage):
    job = (f"stage={stage}", f"data.path={write_jsonl('rows.jsonl', ROWS[stage](30))}", "data.max_length=64")
    job += ("stage.rewards=length",) * (stage == "grpo")
    expected = read_and_clear_cache(*job)
    in_chunks(2)
    assert read_and_clear_cache(*job) == expected


def act_at_row(monkeypatch, first, act):
    """Calls `act` before the chunk that starts at that row. Returns the first rows of this process's chunks."""
    seen = []

    def tokenize_rows(job, rows, number=1, original=TokenizationJob.tokenize_rows):
        seen.append(number)
        if number == first:
            act()
        return original(job, rows, number)

    monkeypatch.setattr(TokenizationJob, "tokenize_rows", tokenize_rows)
    return seen


def test_an_interrupted_run_continues_and_repeats_a_damaged_chunk(in_chunks, monkeypatch):
    job = f"data.path={write_jsonl('rows.jsonl', chats(30))}"
    expected = read_and_clear_cache(job)
    in_chunks(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        act_at_row(patch, 22, lambda: signal.default_int_handler(signal.SIGINT, None))
        build_dataset(job)
    (damaged,) = Path("cache").rglob("*.8.part")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    seen = act_at_row(monkeypatch, None, None)
    assert read_and_clear_cache(job) == expected
    assert seen == [8, 22, 29]


def test_a_killed_worker_is_an_error_with_a_cause(in_chunks, monkeypatch):
    in_chunks(2)
    act_at_row(monkeypatch, 15, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RunError, match="tokenizing process was killed"):
        build_dataset(f"data.path={write_jsonl('rows.jsonl', chats(30))}")


def test_the_workers_of_a_killed_run_do_not_keep_its_lock(in_chunks, monkeypatch):
    in_chunks(2)
    act_at_row(monkeypatch, 15, lambda: os.kill(os.getppid(), signal.SIGKILL))
    job = f"data.path={write_jsonl('rows.jsonl', chats(30))}"
    run = multiprocessing.get_context("fork").Process(target=build_dataset, args=(job,))
    run.start()
    run.join()
    assert run.exitcode == -signal.SIGKILL
    (lock,) = Path("cache").rglob("*.lock")
    wait_until(lambda: not is_locked(lock), seconds=60)
