"""`sampler=vllm` against a mock of the server: what is synced, what is checked, and what a failure costs."""

import json
import os
import signal
import threading
from itertools import count
from pathlib import Path

import pytest

from harness.core.errors import UserError
from harness.execution.vllm import session
from harness.storage.run_folder import read_jsonl
from harness.sweeps.launchers.spawn import count_processes
from harness.training.trainer import Trainer
from tests.support.distributed import train_on_ranks
from tests.support.mocks.rollouts import wave_reward
from tests.support.mocks.vllm_server import RejectedError, install_as_vllm, serve
from tests.support.reference import assert_equal
from tests.support.runs import (
    REPOSITORY,
    RunOutputs,
    assert_same_run,
    compose_settings,
    start_training,
    tiny,
    wait_until,
)
from tests.support.tiny.language_models import load_plain, make_tokenizer
from tests.support.tiny.rows import stage_rows

EXACT = "sampler.tolerance=1e-4"
COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def short_pauses_and_probes(monkeypatch):
    monkeypatch.setattr(session, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("harness.execution.vllm.probe.NEW_TOKENS", 4)


@pytest.fixture
def server(models):
    with serve(models()) as mock:
        yield mock


def job(*overrides, stage="grpo"):
    sizes = ("train.batch_size=2", "train.max_steps=3", "stage.max_new_tokens=4", "data.eval_fraction=0")
    groups = ["stage.group_size=3"] if stage == "grpo" else []
    optimizer = ("optimizer=sgd", "optimizer.lr=0.3", "schedule=constant", "train.log_every=1")
    return (
        f"stage={stage}",
        wave_reward(),
        f"data.path={stage_rows('grpo', 8)}",
        *sizes,
        *groups,
        *optimizer,
        *overrides,
    )


def is_rollout(route, body):
    return route == COMPLETIONS and body["stop_token_ids"]


@pytest.mark.slow
@pytest.mark.default_cases(6)
@pytest.mark.parametrize(
    ("family", "method", "syncs"),
    [
        ("llama", "method=lora", "adapter"),
        ("gpt2", "method=lora", "adapter"),
        ("llama", "method=rslora +method.peft.rank_pattern.q_proj=2", "adapter"),
        ("llama", "method=pissa", "adapter"),
        ("llama", "method=lora stage.beta=0.1", "adapter"),
        ("gpt2", "method=full", "whole"),
        ("llama", "method=qlora", "both"),
        ("llama", "method=ia3", "whole"),
        ("llama", "method=oft", "whole"),
        ("llama", "method=full", "whole"),
        ("llama", "method=qlora method.dora=true", "whole"),
        ("llama", "method=lora method.extra_modules=norm", "whole"),
        ("llama", "method=dora", "whole"),
        ("llama", "method=lora model.new_tokens=[zz]", "whole"),
        ("qwen3_moe", "method=qlora", "whole"),
        ("qwen3_moe", "method=lora", "whole"),
    ],
)
def test_after_every_update_the_server_has_the_policys_probabilities(harness, models, family, method, syncs):
    with serve(models(family)) as server:
        run = harness.train(*job(*server.keys, *method.split(), EXACT, f"model.name={models(family)}"))
        reloads = len(server.list_calls("/collective_rpc"))
        counts = {"adapter": (3, 0), "whole": (0, 4), "both": (3, 2)}  # the last reload restores the server
        assert (len(server.list_calls("/v1/load_lora_adapter")), reloads) == counts[syncs]
        assert (server.adapters, server.version) == ({}, "default")
    assert max(run.column("train/sampler/mismatch")) < 1e-4 < min(run.column("train/grad_norm"))
    assert not list(Path("cache/sampler").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_both_sides_normalise_over_the_same_candidates(harness, server, stage):
    sampling = ("stage.temperature=0.7", "stage.top_k=12", "stage.top_p=0.8", "stage.epochs=2", "train.max_steps=1")
    run = harness.train(*job(*server.keys, EXACT, *sampling, stage=stage))
    assert run.column("train/sampler/mismatch")[0] < 1e-4


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"processed": False}, "stage.temperature=0.95", "--logprobs-mode processed_logprobs"),
        ({"dev_mode": False}, "method=full", "VLLM_SERVER_DEV_MODE=1"),
        ({"max_lora_rank": 0}, "method=lora", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({}, "method.rank=32", "greater than max_lora_rank"),
        ({"key": "secret"}, "method=lora", "VLLM_API_KEY"),
    ],
)
def test_a_server_that_lacks_an_option_stops_the_run_and_the_option_is_named(
    harness, models, options, overrides, message
):
    with serve(models(), **options) as server:
        run = harness.train(*job(*server.keys, overrides), status=1)
    assert message in harness.last.err and "Traceback" not in harness.last.err
    assert not run.column("train/loss")


def test_another_model_stops_the_run_before_any_update(harness, models):
    with serve(models(seed=1)) as server:
        run = harness.train(*job(*server.keys), status=1)
    assert "It serves another model" in harness.last.err and not run.column("train/loss")


def test_an_ignored_adapter_stops_the_run_while_it_is_still_within_the_tolerance(harness, server):
    server.skipped_modules = ("_proj",)
    run = harness.train(*job(*server.keys, "sampler.tolerance=100"), status=1)
    assert "ignores the weights that it is sent" in harness.last.err and len(run.column("train/loss")) == 1


def test_the_key_is_sent_and_never_stored(harness, models, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    with serve(models(), key="a-secret-key") as server:
        run = harness.train(*job(*server.keys, "train.max_steps=1"))
    assert not any(b"a-secret-key" in content for content in run.snapshot().values())


def raising(error):
    def fail(server, respond):
        raise error

    return fail


def changing(**changes):
    def change(server, respond):
        response = respond()
        response["choices"][0] |= changes
        return response

    return change


def restarting(server, respond):
    server.restart()
    return respond()


FAULTS = {
    "restart": restarting,
    "error": raising(RejectedError(500, "The engine failed.")),
    "hang up": raising(ConnectionResetError()),
    "slow": lambda server, respond: threading.Event().wait(4),
    "not JSON": lambda server, respond: b"<html>",
    "aborted": changing(finish_reason="abort"),
    "no log-probabilities": changing(logprobs=None),
    "NaN": changing(token_ids=[5] * 4, logprobs={"token_logprobs": [float("nan")] * 4}),
    "too few": changing(token_ids=[5] * 4, logprobs={"token_logprobs": [-1.0]}),
    "too short": changing(token_ids=[5], logprobs={"token_logprobs": [-1.0]}),
    "too long": changing(token_ids=[5] * 5, logprobs={"token_logprobs": [-1.0] * 5}),
    "unknown token": changing(token_ids=[10**6] * 4, logprobs={"token_logprobs": [-1.0] * 4}),
    "other prompt": changing(prompt_token_ids=[1]),
    "other weights": changing(weight_versions=[{"version": "stale"}]),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_each_fault_costs_a_retry_and_changes_nothing(harness, server, method):
    overrides = job(*server.keys, f"method={method}", "train.batch_size=4", "sampler.retries=20")
    clean = harness.train(*overrides)
    numbers = count(-12)  # from the second step on, when the weights are no longer the server's own
    waiting = [fault for name, fault in FAULTS.items() if name != "slow" or method == "lora"]

    def intercept(route, body, respond):
        if is_rollout(route, body) and next(numbers) >= 0 and waiting:
            return waiting.pop(0)(server, respond)
        return respond()

    server.intercept = intercept
    assert_same_run(harness.train(*overrides, "sampler.timeout=3"), clean)
    assert not waiting and "Trying again" in harness.last.err


@pytest.mark.parametrize("fault", ["error", "too short"])
def test_a_fault_that_persists_fails_the_run_without_an_update(harness, server, fault):
    server.intercept = lambda route, body, respond: (
        FAULTS[fault](server, respond) if is_rollout(route, body) else respond()
    )
    run = harness.train(*job(*server.keys, "sampler.retries=1"), status=1)
    assert "failed on try 2" in harness.last.err and "Traceback" not in harness.last.err
    assert not run.column("train/loss")


def test_a_server_that_comes_back_with_another_model_stops_the_run(harness, models, server):
    other = str(models(seed=1))

    def intercept(route, body, respond):
        with server.lock:
            if is_rollout(route, body) and server.root != other:
                server.root = other
                server.restart()
        return respond()

    server.intercept = intercept
    run = harness.train(*job(*server.keys), status=1)
    assert "other log-probabilities for the same weights" in harness.last.err and not run.column("train/loss")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_server_with_another_runs_weights_is_left_alone(harness, server, method):
    server.version = "harness-another"
    harness.train(*job(*server.keys, f"method={method}"), status=1)
    assert "harness-another" in harness.last.err
    assert server.version == "harness-another" and not server.list_calls("/collective_rpc")


def test_a_server_that_never_answers_fails_the_run(harness, server):
    server.intercept = lambda route, body, respond: FAULTS["hang up"](server, respond)
    harness.train(*job(*server.keys, "sampler.start_timeout=0.1"), status=1)
    assert "is not ready after sampler.start_timeout" in harness.last.err


@pytest.mark.slow
def test_with_a_lag_a_batch_comes_from_the_weights_of_a_step_earlier_while_that_step_trains(
    harness, server, monkeypatch
):
    has_trained = threading.Event()
    numbers = count()

    def update_weights(trainer, step, update, original=Trainer._update_weights):
        norm = original(trainer, step, update)
        has_trained.set()
        return norm

    def intercept(route, body, respond):  # the second batch is answered only after the first update
        assert not is_rollout(route, body) or next(numbers) < 6 or has_trained.wait(60)
        return respond()

    monkeypatch.setattr(Trainer, "_update_weights", update_weights)
    server.intercept = intercept
    run = harness.train(*job(*server.keys, EXACT, "sampler.lag=1", "train.max_steps=4"))
    versions = [body["lora_name"] for body in server.list_calls("/v1/load_lora_adapter")]
    used = [versions.index(body["model"]) for route, body in server.requests if is_rollout(route, body)]
    assert used == [0] * 12 + [1] * 6 + [2] * 6
    first, *later = run.column("train/sampler/mismatch")
    assert first < 1e-4 < min(later)


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "case",
    [
        "sampler.lag=1 stage.dynamic_sampling=true data.path=null "
        "stage.environment=examples/plugins/second_try.py:SecondTry",
        "sampler.lag=0",
        "sampler.lag=1 method=full stage.mini_batches=2 data.eval_fraction=0.25 train.eval_every=2 eval.metrics=length",
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(harness, server, case):
    saving = ("train.max_steps=4", "train.save_every=1", "train.keep_checkpoints=null", "eval.max_new_tokens=3")
    overrides = job(*server.keys, *saving, *case.replace("examples/", f"{REPOSITORY}/examples/").split())
    whole = harness.train(*overrides)
    assert_same_run(harness.train(*overrides, f"run.resume={whole.checkpoint(2)}"), whole)


@pytest.mark.slow
def test_two_ranks_equal_one_and_resume(harness, models, server):
    cases = ["engine=fsdp method=dora sampler.lag=1", "engine=zero3 method=lora", "engine=fsdp method=qlora"]
    shared = (*server.keys, EXACT, "train.max_steps=3", "optimizer.lr=0.05")
    runs = [tiny(models(), *job(*shared, *case.split(), f"run.dir=two{index}")) for index, case in enumerate(cases)]
    train_on_ranks([[*runs[0], "@stop=2"], *runs])
    for index, case in enumerate(cases):
        one = harness.train(*job(*shared, *case.split()[1:]))
        assert_equal(RunOutputs(Path(f"two{index}")).weights(), one.weights())


@pytest.mark.slow
def test_generated_metrics_predictions_and_distillation_use_the_server(harness, models, server):
    unpadded = load_plain(models())  # a random model would choose the rows that only pad its vocabulary
    unpadded.resize_token_embeddings(len(make_tokenizer()))
    for part in (unpadded, make_tokenizer()):
        part.save_pretrained("unpadded")
    server.root = "unpadded"
    server.restart()
    data = stage_rows("sft", 8)
    metrics = ("eval.metrics=length", "eval.max_new_tokens=5", "data.eval_fraction=0.5", "train.max_steps=1")
    overrides = ("model.name=unpadded", f"data.path={data}", "optimizer.lr=0.05", *metrics)
    local, served = harness.train(*overrides), harness.train(*overrides, *server.keys, EXACT)
    assert read_jsonl(served.predictions_file("eval", 1)) == read_jsonl(local.predictions_file("eval", 1))
    for command in (("eval", local.path), ("predict", local.path, data, "--max-new-tokens=5", "--out=served.jsonl")):
        server.requests.clear()
        assert harness.command(*command, *server.keys, EXACT).status == 0, harness.last.err
        assert len(server.list_calls("/v1/load_lora_adapter")) == 1
    harness.command("predict", local.path, data, "--max-new-tokens=5", "--out=local.jsonl")
    assert Path("served.jsonl").read_text() == Path("local.jsonl").read_text()

    server.requests.clear()
    distill = (
        "stage=distill",
        "model.name=unpadded",
        "stage.teacher=unpadded",
        "stage.on_policy=1",
        "stage.max_new_tokens=3",
    )
    harness.train(*distill, f"data.path={data}", "data.eval_fraction=0", "train.max_steps=2", *server.keys, EXACT)
    assert sum(bool(is_rollout(*request)) for request in server.requests) == 16


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def own_server(*overrides):
    Path("weights").mkdir()
    return job("sampler=vllm", f"sampler.python={install_as_vllm('mock')}", "sampler.weights_dir=weights", *overrides)


@pytest.mark.slow
@pytest.mark.cold_start
def test_a_server_of_its_own_is_started_again_if_it_dies_and_ends_with_a_failed_run(harness, monkeypatch):
    def step(trainer, number, original=Trainer.step):
        if number == 2:
            os.kill(read_jsonl(Path("mock/starts.jsonl"))[0]["pid"], signal.SIGKILL)
        if number == 3:
            raise UserError("planted")
        return original(trainer, number)

    monkeypatch.setattr(Trainer, "step", step)
    run = harness.train(*own_server("method=llama_pro", "model.expand_layers=1", EXACT), status=2)
    starts = read_jsonl(Path("mock/starts.jsonl"))
    assert len(starts) == len(run.column("train/loss")) == 2, harness.last.err
    assert not any(is_running(start["pid"]) for start in starts) and not list(Path("weights").iterdir())


@pytest.mark.slow
@pytest.mark.cold_start
@pytest.mark.default_cases(1)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_server_of_its_own_ends_when_the_run_is_killed_or_preempted(models, number):
    run = RunOutputs(Path("run"))
    overrides = own_server("train.max_steps=1000", "optimizer.lr=1e-3", "method.rank=9", "sampler.lag=1", "run.dir=run")
    process = start_training(*tiny(models(), *overrides))
    wait_until(lambda: run.metrics_file.exists() and run.metrics_file.read_text(), process)
    (start,) = read_jsonl(Path("mock/starts.jsonl"))
    os.kill(start["pid"], signal.SIGTERM)  # as SLURM sends it to every process of a job
    process.send_signal(number)
    process.communicate()
    wait_until(lambda: not is_running(start["pid"]) and not list(Path("weights").iterdir()))
    assert (start["host"], start["max_lora_rank"], start["dtype"]) == ("127.0.0.1", 16, "float32")
    assert bool(run.checkpoint_steps()) == (number == signal.SIGTERM)
    assert len(read_jsonl(Path("mock/starts.jsonl"))) == 1


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.cold_start
def test_a_server_that_does_not_start_says_why(harness):
    harness.train(*own_server("sampler.args=[--no-such-option]"), status=1)
    assert "did not start: error: unrecognized arguments: --no-such-option" in harness.last.err


def test_the_server_takes_its_gpus_from_the_job():
    own = ("stage=grpo", "sampler=vllm", "sampler.gpus=2")
    assert count_processes(compose_settings(*own), list("01234567")) == 6
    assert count_processes(compose_settings("stage=grpo", "sampler=vllm", "sampler.url=http://127.0.0.1:1"), ["0"]) == 1
    assert compose_settings(*own, "cluster=slurm", "cluster.gpus_per_node=8", "cluster.nodes=2").rank_count() == 12
    with pytest.raises(UserError, match=r"With sampler\.gpus=0"):
        count_processes(compose_settings(*own), list("01"))


def test_where_the_server_runs_is_no_part_of_a_runs_identity():
    def describe(*overrides):
        values = compose_settings("stage=grpo", "sampler=vllm", *overrides).result_affecting_values()
        return json.dumps(list(values))

    assert describe("sampler.url=http://127.0.0.1:1") == describe("sampler.gpus=2") != describe("sampler.lag=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage=grpo sampler.lag=1", "use sampler=vllm"),
        ("stage=sft sampler=vllm", "samples nothing"),
        ("stage=distill stage.on_policy=1 sampler=vllm sampler.lag=1", "is for reinforcement learning"),
        ("stage=grpo sampler=vllm", "has no vLLM"),
        ("stage=grpo sampler=vllm sampler.python=/no/python", "is not a program"),
        ("stage=grpo sampler=vllm sampler.url=127.0.0.1:1", "http://HOST:PORT"),
        ("stage=grpo sampler=vllm sampler.url='http://me:secret@127.0.0.1:1'", "VLLM_API_KEY"),
        ("stage=grpo sampler=vllm sampler.url=http://127.0.0.1:1 sampler.gpus=2", "a server that the run starts"),
        ("stage=grpo sampler=vllm sampler.args=['--host=127.0.0.2']", "cannot set --host"),
        ("stage=grpo sampler=vllm cluster=slurm", "more than the 1 GPUs"),
    ],
)
def test_mistakes(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())
