"""Different examples of a micro-batch share what they start with."""

from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.core.types import Example, Tokens
from harness.execution.micro_batches import shard_micro_batches
from harness.models.packing.collate import PackedCollator, get_input_ids
from tests.support import reference
from tests.support.mocks import flash_attention
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import ROWS, WORDS, write_jsonl

CPU = torch.device("cpu")
SYSTEM = f"data.system_prompt={' '.join(WORDS * 3)}"


def make_example(*parts):
    ids = np.concatenate(parts).astype(np.int32)
    return Example((Tokens(ids, np.arange(len(ids)) > 0),))


@st.composite
def related_examples(draw):
    """Sequences of a few long runs of one token, so that they branch anywhere, repeat, or contain one another."""
    runs = st.lists(st.tuples(st.integers(5, 6), st.sampled_from([1, 15, 16, 33, 48])), min_size=1, max_size=3)
    prompt = draw(runs)
    sequences = []
    for _ in range(draw(st.integers(1, 2))):
        ids = np.concatenate([np.full(length, token, np.int32) for token, length in prompt + draw(runs)])
        sequences.append(Tokens(ids, np.arange(len(ids)) >= draw(st.integers(1, len(ids) - 1))))
    return Example(tuple(sequences))


@given(st.lists(related_examples(), min_size=1, max_size=8))
def test_each_path_of_the_tree_spells_its_sequence(examples):
    nodes, paths = PackedCollator().build_tree(examples)
    sequences = [sequence for example in examples for sequence in example.sequences]
    for sequence, path in zip(sequences, paths, strict=True):
        assert np.concatenate([nodes[index].ids for index in path]).tolist() == get_input_ids(sequence).tolist()
        assert [nodes[index].follows for index in path] == [None, *path[:-1]]
        assert [nodes[index].start for index in path] == [0, *np.cumsum([len(nodes[i].ids) for i in path])[:-1]]
    assert all(len(node.ids) and (node.follows or 0) <= index for index, node in enumerate(nodes))


@given(st.lists(related_examples(), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 600))
def test_the_ranks_get_every_example_once_within_the_budget(examples, ranks, budget):
    collator = PackedCollator()
    micro_batches = list(chain(*shard_micro_batches(examples, collator, ranks, budget)))
    assert sorted(map(id, chain(*micro_batches))) == sorted(map(id, examples))
    for micro_batch in micro_batches:
        if len(micro_batch) > 1:
            assert collator.collate(micro_batch, CPU).input_ids.numel() <= collator.cost(micro_batch) <= budget


@pytest.mark.parametrize(("ranks", "budget"), [(1, 700), (2, 4096)])
def test_examples_with_the_same_system_prompt_go_together(ranks, budget):
    examples = [make_example(np.full(400, row % 2), np.full(11, 10 + row)) for row in range(8)]
    micro_batches = list(chain(*shard_micro_batches(examples, PackedCollator(), ranks, budget)))
    assert [PackedCollator().collate(each, CPU).input_ids.numel() for each in micro_batches] == [440, 440]


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize("family", ["mistral", "llama4", "gemma2", "gpt_oss"])
def test_no_sequence_sees_another_branch(harness, models, family):
    executor = harness.loop(f"model.name={models(family)}").executor
    plain = load_plain(models(family))

    @given(st.lists(related_examples(), min_size=2, max_size=3))
    def check(batch):
        with torch.no_grad():
            alone = [reference.token_log_probs(plain, sequence) for row in batch for sequence in row.sequences]
        assert_equal(executor.run_micro_batch(batch)["token_log_probs"], torch.cat(alone))

    assert executor.collator.shares_across_examples
    check()


@pytest.mark.parametrize(
    ("stage", "family", "option"),
    [
        ("sft", "llama", "train.gradient_checkpointing=true"),
        ("sft", "mistral", "stage.train_on_prompt=true"),
        ("sft", "mixtral", "model.router_loss=0.1"),
        ("dpo", "llama", "train.micro_batch_tokens=400"),
    ],
)
def test_the_gradient_equals_that_of_the_padded_path(harness, models, stage, family, option):
    job = (f"stage={stage}", f"model.name={models(family)}", "method=full", SYSTEM, option)
    job += (f"data.path={write_jsonl('rows.jsonl', ROWS[stage](8))}",)
    job += (f"stage.ref_model={models(family, seed=1)}",) * (stage == "dpo")
    expected = compute_loss_and_gradients(harness.loop(*job, "model.fast_path=false"))
    loop = harness.loop(*job)
    collator = loop.executor.collator
    assert collator.cost(loop.batches.at(1)) < 0.8 * sum(map(collator.size, loop.batches.at(1)))
    assert_equal(compute_loss_and_gradients(loop), expected)
    with flash_attention.mock_flash_kernels():
        assert_equal(compute_loss_and_gradients(harness.loop(*job)), expected)


@pytest.mark.parametrize(
    ("overrides", "shares"),
    [((), True), (("method.dropout=0.1",), False), (("method.dropout=0.1", "stage=dpo"), True)],
)
def test_examples_share_nothing_while_there_is_dropout(harness, overrides, shares):
    collator = harness.loop(*overrides).executor.collator
    assert (collator.shares_prefixes, collator.shares_across_examples) == (True, shares)


def test_the_default_micro_batch_of_a_cpu_holds_several_examples_with_a_long_system_prompt(harness):
    rows = write_jsonl("rows.jsonl", [{"prompt": str(row), "completion": "blue"} for row in range(8)])
    loop = harness.loop(f"data.path={rows}", f"data.system_prompt={' '.join(WORDS * 20)}", "data.max_length=1024")
    batch = loop.batches.at(1)
    assert loop.executor.collator.size(batch[0]) > 256
    assert len(loop.executor.collator.group(batch, loop.executor.token_budget)) == 1


@pytest.mark.slow
def test_two_ranks_equal_one_process(harness):
    job = (SYSTEM, f"data.path={write_jsonl('rows.jsonl', ROWS['sft'](16))}", "train.max_steps=2", "optimizer=sgd")
    alone = harness.train(*job, "model.fast_path=false")
    for split in ((), ("engine=fsdp", "engine.context_parallel=2")):
        run = harness.train(*job, "engine.processes=2", *split)
        for metric in ("train/loss", "train/grad_norm"):
            assert run.column(metric) == pytest.approx(alone.column(metric), rel=1e-5)
