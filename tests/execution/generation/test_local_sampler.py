import os
import signal
from dataclasses import replace
from itertools import chain
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from benchmarks.measuring import run_in_new_process
from harness.core.sampler import SampleRequest, SamplingParams, SamplingSpec, Seed, generate
from harness.execution.generation import graphs, local_sampler, packed_decoder
from harness.execution.generation.completions import sample_token, uniform_noise
from harness.models.fused.projection import Projection
from harness.models.packing.collate import PaddedCollator
from harness.models.packing.kv_cache import KvCache
from harness.storage.run_folder import read_jsonl
from tests.support.counted_sampling import count_sampling
from tests.support.distributed import train_on_ranks
from tests.support.mocks.cuda_graph import record_operators
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, start_training, tiny
from tests.support.sweeps import FaultInjector
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

ENDS = list(range(0, 400, 5))


def start_sampler(harness, folder, *overrides):
    """Returns a sampler, four prompts, and a list that receives the shape of each forward pass."""
    loop = harness.loop(
        "stage=grpo", f"model.name={folder}", f"data.path={stage_rows('grpo', 4)}", "stage.rewards=length", *overrides
    )
    shapes = []
    loop.executor.engine.policy.register_forward_pre_hook(
        lambda _, arguments: shapes.append(tuple(arguments[0].input_ids.shape))
    )
    return loop.services.sampler, [row.sequences[0].ids for row in loop.batches.at(1)], shapes


def to_lists(groups):
    return [[sample.ids.tolist() for sample in group] for group in groups]


ENDING_EARLY = SamplingParams(stop_token_ids=tuple(ENDS[::3]))
PADDED = ["bloom", "lfm2", "deepseek"]


@pytest.mark.parametrize(
    "family", ["llama", "qwen", "gemma2", "gpt2", "mixtral", "gpt_oss", "llama4", "gemma4", *PADDED]
)
def test_completions_are_those_of_a_row_at_a_time_without_a_cache(harness, models, family):
    sampler, prompts, shapes = start_sampler(harness, models(family))
    groups = generate(sampler, SamplingSpec(12, 3), prompts, ENDS, np.random.default_rng(0))
    model = load_plain(models(family))
    vocabulary = len(AutoTokenizer.from_pretrained(models(family)))
    noise = np.random.default_rng(0).random((4, 3, 12))
    for prompt, group_noise, group in zip(prompts, noise, groups, strict=True):
        for uniform, (ids, log_probs, reason) in zip(group_noise, group, strict=True):
            logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1, :vocabulary]
            probs = logits.double().softmax(-1).detach().numpy()
            assert ids.tolist() == [np.searchsorted(row.cumsum(), u) for row, u in zip(probs, uniform, strict=False)]
            assert log_probs == pytest.approx(np.log(probs[np.arange(len(ids)), ids]), abs=1e-4)
            assert not set(ids[:-1]) & set(ENDS)
            assert reason == ("stop" if ids[-1] in ENDS else "length") and (reason == "stop" or len(ids) == 12)
    lengths = np.array([len(sample.ids) for group in groups for sample in group])
    if family in PADDED:  # each prompt is read once, and a finished row leaves
        assert shapes == [(4, max(map(len, prompts))), *(((lengths > n).sum(), 1) for n in range(1, lengths.max()))]
    else:
        assert shapes[:2] == [(1, sum(map(len, prompts))), (1, 12)] and len(shapes) == lengths.max()


def make_requests(prompts, n, limits, params=ENDING_EARLY):
    random = np.random.default_rng(0)
    pairs = zip(prompts, limits, strict=True)
    return [SampleRequest(prompt, limit, params, Seed.reserve(random, n * limit), n) for prompt, limit in pairs]


def sample_one_by_one(sampler, requests):
    """With the model's own cache and attention."""
    return [replace(sampler, collator=PaddedCollator()).sample([request])[0] for request in requests]


def assert_same_samples(actual, expected):
    assert to_lists(actual) == to_lists(expected)
    for first, second in zip(chain(*actual), chain(*expected), strict=True):
        assert first.log_probs == pytest.approx(second.log_probs, abs=1e-4)
        assert first.finish_reason == second.finish_reason


@pytest.mark.slow
def test_completions_depend_neither_on_their_rows_nor_on_how_often_the_host_looks(harness, models, monkeypatch):
    sampler, _, _ = start_sampler(harness, models("qwen"))
    for name, parameter in sampler.engine.policy.trainable_parameters():
        parameter.data += 0.1 * ("lora_B" in name) * torch.randn_like(parameter)

    @settings(max_examples=12)
    @given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40)), min_size=1, max_size=5), st.data())
    def check(sizes, data):
        n, rows, wait = (data.draw(st.sampled_from(each)) for each in ((1, 3), (1, 2, 4), (1, 16)))
        monkeypatch.setattr(packed_decoder, "CPU_TOKENS_PER_WAIT", wait)
        prompts = [np.append(np.arange(1, length), index + 3) for index, (length, _) in enumerate(sizes)]
        requests = make_requests(prompts, n, [limit for _, limit in sizes])
        assert_same_samples(
            replace(sampler, batch_size=rows * n).sample(requests), sample_one_by_one(sampler, requests)
        )

    check()


def test_a_finished_row_takes_the_next_prompt_and_a_row_holds_its_prompt_once(harness, models, monkeypatch):
    sampler, _, shapes = start_sampler(harness, models(), "stage.generation_batch=6")
    caches = []
    monkeypatch.setattr(packed_decoder, "KvCache", lambda shape: caches.append(KvCache(shape)) or caches[-1])
    prompts = [np.arange(length) + length for length in (61, 62, 63, 64)]
    sampler.sample(make_requests(prompts, 3, [9, 3, 3, 3], SamplingParams()))
    assert [tokens for _, tokens in shapes] == [61 + 62, 6, 6, 63, 6, 6, 64, 6, 6, 3, 3]
    entries = sum(tensor.numel() for layer in caches[0]._layers for tensor in layer)
    assert entries == 2 * (64 + 3 * 16) * 2 * 2 * 16  # rows, positions, layers, keys and values, width


def test_in_half_precision_a_small_adapter_still_changes_what_is_sampled(harness, models):
    """Merged into weights in bf16, it would be rounded away."""
    sampler, prompts, _ = start_sampler(harness, models(), "train.precision=bf16")
    requests = make_requests(prompts[:1], 2, [40], SamplingParams())
    before = sampler.sample(requests)[0][0].log_probs
    for name, parameter in sampler.engine.policy.trainable_parameters():
        parameter.data += 1e-4 * ("lora_B" in name)
    with patch.object(Projection, "merge", side_effect=AssertionError):
        assert sampler.sample(requests)[0][0].log_probs.tolist() != before.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "waits", "is wrong"])
def test_a_replayed_pass_samples_the_same_or_is_not_used(harness, models, monkeypatch, fault):
    sampler, prompts, shapes = start_sampler(harness, models("gemma2"), "stage.generation_batch=4")
    requests = make_requests(prompts, 2, [40, 20, 18, 1], SamplingParams())
    expected = sample_one_by_one(sampler, requests)
    monkeypatch.setattr(local_sampler, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(packed_decoder, "CPU_TOKENS_PER_WAIT", 16)
    monkeypatch.setattr(packed_decoder, "GRAPH_LENGTH_STEP", 32)
    monkeypatch.setattr(graphs, "record_cuda_graph", record_operators)
    if fault == "waits":
        sampler.engine.policy.register_forward_hook(
            lambda *arguments: arguments[2]["next_logits"][0, 0].item() and None
        )
    elif fault:
        monkeypatch.setattr(graphs, "record_cuda_graph", lambda run: lambda: -run())
    shapes.clear()
    assert_same_samples(sampler.sample(requests), expected)
    assert sampler._recorder.is_enabled == (not fault)
    assert (len(shapes) < 15) == (not fault)


def test_one_call_takes_requests_of_any_size_limit_and_parameters(harness, models):
    sampler, prompts, _ = start_sampler(harness, models())
    random = np.random.default_rng(0)
    kinds = [(SamplingParams(), 2, 3), (SamplingParams(), 7, 1), (SamplingParams(top_k=1), 4, 2)]
    requests = [
        SampleRequest(prompt, limit, params, Seed.reserve(random, n * limit), n)
        for prompt, (params, limit, n) in zip(prompts, kinds, strict=False)
    ]
    together = to_lists(sampler.sample(requests))
    assert together == [to_lists(sampler.sample([request]))[0] for request in requests]
    assert [list(map(len, group)) for group in together] == [[2, 2, 2], [7], [4, 4]]


def test_seeds_are_consecutive_stretches_of_the_generators_stream():
    random = np.random.default_rng(3)
    first = Seed.reserve(random, 6)
    second = Seed.reserve(random, 2)
    stream = np.random.default_rng(3).random(9).tolist()
    assert uniform_noise(first, (2, 3)).tolist() == [stream[:3], stream[3:6]]
    assert uniform_noise(first.advance(4), (2,)).tolist() == stream[4:6]
    assert [*uniform_noise(second, (2,)), random.random()] == stream[6:]


@given(
    st.integers(0, 99),
    st.sampled_from([0.5, 1.0, 1.7]),
    st.sampled_from([0, 1, 4, 50]),
    st.sampled_from([0.1, 0.7, 1.0]),
)
def test_the_probabilities_are_those_of_transformers(seed, temperature, top_k, top_p):
    logits = 2 * torch.randn(1, 12, generator=torch.Generator().manual_seed(seed))
    params = SamplingParams(temperature, top_k, top_p)
    warpers = LogitsProcessorList(
        [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p)]
    )
    expected = warpers(None, logits).softmax(-1)[0]
    grid = torch.linspace(0, 1 - 1e-12, 2000, dtype=torch.float64)
    tokens, log_probs = sample_token(logits.expand(2000, -1), grid, params)
    torch.testing.assert_close(log_probs, expected[tokens].log())
    shares = tokens.bincount(minlength=12) / 2000
    torch.testing.assert_close(shares, expected, rtol=0, atol=1e-3)
    assert not shares[expected == 0].any()


def job(stage):
    own = {
        "ppo": "stage.epochs=2 stage.score_norm=true stage.kl_horizon=10",
        "grpo": "stage.group_size=3 stage.beta=0.1 stage.advantage=gdpo stage.gdpo.ema_decay=0.5",
    }
    common = "train.batch_size=3 stage.max_new_tokens=6 stage.rewards=length stage.sample_every=1"
    common += " optimizer.lr=1e-3 optimizer.eps=1e-3"
    files = (f"data.path={stage_rows(stage, 7)}", f"data.eval_path={stage_rows(stage, 1)}")
    return (f"stage={stage}", *own[stage].split(), *common.split(), *files, "train.max_steps=3", "train.eval_every=1")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ppo", "grpo"])
def test_a_resumed_run_is_the_uninterrupted_one_and_another_seed_samples_otherwise(harness, models, stage):
    common = (
        *job(stage),
        f"model.name={models('llama_terse')}",
        "train.precision=bf16",
        "train.save_every=1",
        "train.keep_checkpoints=null",
    )
    uninterrupted = harness.train(*common)
    resumed = harness.train(*common, f"run.resume={uninterrupted.checkpoint(1)}")
    assert_same_run(resumed, uninterrupted)
    assert read_jsonl(resumed.samples_file) == read_jsonl(uninterrupted.samples_file)
    assert read_jsonl(harness.train(*common, "seed=1").samples_file)[0] != read_jsonl(uninterrupted.samples_file)[0]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ppo", "grpo"])
def test_a_killed_run_ends_bit_for_bit_like_an_uninterrupted_one(harness, models, monkeypatch, tmp_path, stage):
    common = (*job(stage), f"model.name={models('llama_terse')}", "train.max_steps=5", "train.save_every=2")
    faults = FaultInjector(tmp_path / "faults", monkeypatch)
    run = RunOutputs(tmp_path / "killed")
    faults.hold(4)
    process = start_training(*tiny(models(), *common, f"run.dir={run.path}"), env=os.environ | {"RANK": "0"})
    faults.held(4, ranks=1, process=process)
    process.kill()
    assert (process.wait(), run.checkpoint_steps()) == (-signal.SIGKILL, [2])
    uninterrupted = harness.train(*common)
    assert_same_run(harness.train(*common, into=run), uninterrupted)
    assert read_jsonl(run.samples_file) == read_jsonl(uninterrupted.samples_file)


@pytest.mark.slow
@pytest.mark.full
def test_every_engine_samples_and_scores_as_one_process_while_ranks_finish_apart(harness, models, tmp_path):
    """Replies end early and unevenly, and the third step and every evaluation have one prompt for two ranks."""
    terse = models("llama_terse")
    rm = harness.train("stage=rm", f"model.name={terse}", "train.max_steps=2", "optimizer.lr=0.01")
    jobs = [
        (*job("ppo"), f"stage.reward_model={rm.path}"),
        (
            *job("grpo"),
            f"stage.reward_model={rm.path}",
            "method=full",
            "stage.generation_batch=3",
            "train.gradient_checkpointing=true",
        ),
    ]
    cases = [(overrides, engine) for overrides in jobs for engine in ("ddp", "fsdp", "zero2", "zero3")]
    train_on_ranks(
        tiny(terse, *overrides, f"engine={engine}", f"run.dir={tmp_path / str(n)}")
        for n, (overrides, engine) in enumerate(cases)
    )
    alone = {overrides: harness.train(f"model.name={terse}", *overrides) for overrides in jobs}
    for n, (overrides, _) in enumerate(cases):
        run = RunOutputs(tmp_path / str(n))
        expected = alone[overrides]
        assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))
        assert [line["reply"] for line in read_jsonl(run.samples_file)] == [
            line["reply"] for line in read_jsonl(expected.samples_file)
        ]
    assert 0 < alone[jobs[0]].column("train/cut_off")[0] + alone[jobs[1]].column("train/cut_off")[0] < 2


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.cold_start
def test_on_an_accelerator_the_host_waits_once_in_16_tokens(tmp_path):
    kernels, waits = run_in_new_process(count_sampling, tmp_path, 2, "lora")
    assert waits == 1 / 16 and kernels < 120
