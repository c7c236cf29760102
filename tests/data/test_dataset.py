import fcntl
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.errors import UserError
from harness.data.chat.renderer import Renderer
from harness.data.loading import load_dataset
from harness.data.sampling.batch_sampler import BatchSampler
from harness.data.sources.split_sources import resolve_split_sources
from harness.data.splits.holdout import choose_held_out_keys
from harness.data.tokenization import job
from tests.support.data import build_dataset, texts
from tests.support.runs import compose_settings
from tests.support.tiny.language_models import CHATML, make_tokenizer
from tests.support.tiny.rows import write_jsonl


def numbered(count, prefix="q"):
    return [
        {"prompt": f"{prefix}{index // 2}", "completion": f"a{index}", "group": index // 10} for index in range(count)
    ]


def prompts(dataset, role):
    return {text.split("\n")[1].removesuffix("<|im_end|>") for text in texts(dataset, role)}


def caches():
    return list(Path("cache").rglob("*.arrow"))


def test_the_cache_is_hit_by_content_and_missed_on_any_change(monkeypatch):
    path = write_jsonl("a.jsonl", numbered(4))
    first = texts(build_dataset("data.path=a.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(job, "read_rows", None)
        assert texts(build_dataset(f"data.path={write_jsonl('copy.jsonl', numbered(4))}", "seed=1")) == first
    stamp = path.stat().st_mtime_ns
    write_jsonl(path, numbered(4, "x"))  # of the same size and time
    os.utime(path, ns=(stamp, stamp))
    assert prompts(build_dataset("data.path=a.jsonl"), "train") == {"x0", "x1"}
    wider = make_tokenizer()
    wider.add_tokens(["x0"])
    for tokenizer in (wider, make_tokenizer(CHATML.replace("\n", ":\n"))):
        build_dataset("data.path=a.jsonl", tokenizer=tokenizer)
    for change in ("data.max_length=99", "stage.train_on_prompt=true", "data.columns={prompt:group}"):
        build_dataset("data.path=a.jsonl", change)
    assert len(caches()) == 7


@pytest.mark.parametrize("locks_work", [True, False])
def test_eight_jobs_at_once_leave_one_valid_cache(monkeypatch, locks_work):
    def no_locks(*_):
        raise OSError("Function not implemented")

    if not locks_work:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    settings = compose_settings(f"data.path={write_jsonl('a.jsonl', numbered(60))}")

    def job(tokenizer):
        return texts(
            load_dataset(
                settings.data,
                resolve_split_sources(settings.data),
                settings.stage.view(),
                Renderer(tokenizer, 1024),
            )
        )

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(job, [make_tokenizer() for _ in range(8)]))
    assert len(results[0]) == 60 and results == results[:1] * 8
    assert len(caches()) == 1 and not list(Path("cache").rglob(".unfinished*"))


def test_one_split_whatever_the_seed_weight_repetition_or_limit():
    write_jsonl("a.jsonl", numbered(100))
    base = build_dataset("data.path=a.jsonl", "data.eval_fraction=0.2")
    held_out = prompts(base, "eval")
    assert base.size("eval") == 20 and not held_out & prompts(base, "train")
    for change in ("seed=7", "data.max_examples=10", "model.chat_template=plain"):
        assert prompts(build_dataset("data.path=a.jsonl", "data.eval_fraction=0.2", change), "eval") == held_out
    repeated = build_dataset("data.sources=[{path:a.jsonl,weight:3},a.jsonl]", "data.eval_fraction=0.2")
    assert texts(repeated, "eval") == texts(base, "eval") and not held_out & prompts(repeated, "train")
    assert (
        prompts(build_dataset("data.path=a.jsonl", "data.eval_fraction=0.2", "data.split_seed=1"), "eval") != held_out
    )


def test_rows_that_a_limit_drops_do_not_move_the_split():
    write_jsonl(
        "a.jsonl", [row | {"prompt": row["prompt"] + " water" * 40 * (row["group"] % 2)} for row in numbered(100)]
    )
    whole, short = (
        build_dataset("data.path=a.jsonl", "data.eval_fraction=0.3", f"data.max_length={n}") for n in (999, 30)
    )
    assert prompts(short, "eval") == {prompt for prompt in prompts(whole, "eval") if "water" not in prompt}


def test_split_by_keeps_groups_together():
    write_jsonl("a.jsonl", numbered(100))
    dataset = build_dataset("data.path=a.jsonl", "data.eval_fraction=0.3", "data.split_by=Group")
    train, held_out = ({int(prompt[1:]) // 5 for prompt in prompts(dataset, role)} for role in ("train", "eval"))
    assert (len(train), len(held_out)) == (7, 3)
    with pytest.raises(UserError, match="Did you mean group"):
        build_dataset("data.path=a.jsonl", "data.eval_fraction=0.3", "data.split_by=grup")


@given(
    st.lists(st.integers(0, 30), min_size=2).filter(lambda keys: len(set(keys)) > 1),
    st.floats(0.01, 0.99),
    st.integers(0, 9),
)
def test_a_split_is_near_its_fraction_and_leaves_neither_side_empty(keys, fraction, seed):
    held_out = np.isin(keys, choose_held_out_keys(np.array(keys), {"eval": fraction}, seed)["eval"]).sum()
    assert 0 < held_out < len(keys)
    assert abs(held_out - fraction * len(keys)) <= max(Counter(keys).values())


def test_a_validation_file_that_shares_prompts_is_warned_of(caplog):
    build_dataset(
        f"data.path={write_jsonl('a.jsonl', numbered(4))}", f"data.eval_path={write_jsonl('b.jsonl', numbered(6))}"
    )
    assert "4 of 6 validation rows share a prompt with the training data" in caplog.text


def test_max_examples_stops_the_reading():
    write_jsonl("a.jsonl", [*numbered(5), {"bad": "row"}])
    assert build_dataset("data.path=a.jsonl", "data.max_examples=5").size("train") == 5


def test_sources_have_their_own_settings_and_weights():
    write_jsonl("a.jsonl", numbered(6, "a"))
    Path("b.csv").write_text("q;r\n" + "".join(f"b{index};r\n" for index in range(8)))
    sources = "data.sources={a:{path:a.jsonl,weight:2.5},b:{path:b.csv,columns:{prompt:q,completion:r}}}"
    dataset = build_dataset(sources, "data.sources.b.weight=0.5")
    tokenizer = make_tokenizer()

    @given(st.integers(1, 25), st.integers(0, 99), st.integers(0, 3))
    def check(batch_size, seed, epoch):
        batches = BatchSampler(dataset.parts["train"], batch_size, seed, shuffle=True)
        steps = range(batches.steps_in(epoch) + 1, batches.steps_in(epoch + 1) + 1)
        assert all(len(batches.at(step)) == batch_size for step in steps[:-1])
        seen = Counter(tokenizer.decode(row.sequences[0].ids) for step in steps for row in batches.at(step))
        assert sorted(count for text, count in seen.items() if "user\na" in text) == [2, 2, 2, 3, 3, 3]
        assert sorted(count for text, count in seen.items() if "user\nb" in text) == [1] * 4
        assert len(list(batches.distinct_examples(steps))) == len(seen)

    check()


def test_the_next_steps_rows_are_read_ahead_and_are_the_same(monkeypatch):
    batches = BatchSampler(
        build_dataset(f"data.path={write_jsonl('a.jsonl', numbered(20))}").parts["train"], 8, 0, True
    )
    read = batches.at
    read_here = []

    def noting(step):
        read_here.extend([step] if threading.current_thread() is threading.main_thread() else [])
        return read(step)

    monkeypatch.setattr(batches, "at", noting)
    for step in (2, 3, 4, 5, 1, 2):
        taken, expected = ([row.sequences[0].ids.tolist() for row in way(step)] for way in (batches.take, read))
        assert taken == expected
    assert read_here == [2, 1]


def test_the_order_follows_seed_and_epoch_alone():
    parts = build_dataset(f"data.path={write_jsonl('a.jsonl', numbered(20))}").parts["train"]

    def order(step, seed=0, shuffle=True):
        return [row.sequences[0].ids.tolist() for row in BatchSampler(parts, 20, seed, shuffle).at(step)]

    assert order(1) == order(1) != order(2) != order(1, seed=1) != order(1)
    assert order(2, shuffle=False) == [row.sequences[0].ids.tolist() for row in parts[0]]
