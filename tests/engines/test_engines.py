"""Every engine on two real ranks, against one process."""

import pytest
import torch

from harness.distributed.devices import DeviceSpec
from harness.engines.auto import resolve_auto_engine
from harness.engines.precision import PRECISIONS
from harness.storage.checkpoint import Checkpoint
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, compose_settings, tiny
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
# Nine examples in batches of four: the third step has one, so a rank has none. SGD shows errors of scale.
BASE = ("train.batch_size=4", "train.max_steps=4", "train.micro_batch_tokens=70", "train.save_every_minutes=null")
SGD = ("optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.5", "optimizer.weight_decay=0.1")
ADAM = ("optimizer.lr=1e-3", "optimizer.eps=1e-3")  # a large epsilon, or Adam would magnify rounding noise


def job(stage, *overrides):
    files = (f"data.path={stage_rows(stage, 9)}", f"data.eval_path={stage_rows(stage, 3)}")
    return (*BASE, f"stage={stage}", *files, *overrides)


def assert_equal_runs(actual, expected):
    assert actual.record["status"] == "finished"
    assert_equal(actual.results(), expected.results())
    assert_equal(actual.weights(), expected.weights())


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_equal_one_process(harness, models, tmp_path, engine):
    unclipped = "train.max_grad_norm=null"
    other = f"stage.ref_model={models(seed=1)}"
    jobs = [
        job("sft", "method=full", *SGD, unclipped),
        job("sft", "method=lora", *SGD, unclipped, "train.gradient_checkpointing=true"),
        job("dpo", "method=full", *SGD, "train.max_grad_norm=0.5", f"model.name={models('llama_tied')}"),
        job("dpo", "method=lora", *ADAM),
        job("dpo", "method=lora", *SGD, "stage.loss=kto_pair", other),
        job(
            "sft",
            "method=full",
            *ADAM,
            f"model.name={models('mixtral')}",
            "train.gradient_checkpointing=true",
            "model.router_loss=0.5",
        ),
        job("sft", "method=lora", *SGD, f"model.name={models('gpt2')}", "model.fast_path=false", "method.rank=3"),
    ]
    runs = [(overrides, ()) for overrides in jobs]
    if engine != "ddp":
        runs += [(overrides, ("engine.offload=true",)) for overrides in (jobs[0], jobs[3])]
    half_precision_jobs = [job("sft", "method=full", *ADAM), job("dpo", "method=lora", *ADAM)]
    precisions = ["bf16", "fp16"] if "zero" in engine else ["bf16", "fp16", "pure_bf16"]
    runs += [(overrides, (f"train.precision={name}",)) for overrides in half_precision_jobs for name in precisions]
    train_on_ranks(
        tiny(models(), *overrides, *extra, f"engine={engine}", f"run.dir={tmp_path / str(index)}")
        for index, (overrides, extra) in enumerate(runs)
    )
    alone = {overrides: harness.train(*overrides) for overrides in (*jobs, *half_precision_jobs)}
    for index, (overrides, extra) in enumerate(runs):
        run = RunOutputs(tmp_path / str(index))
        assert (run.record["engine"], run.record["hardware"]["ranks"]) == (engine, 2)
        if "precision" in str(extra):
            assert run.column("train/loss") == pytest.approx(alone[overrides].column("train/loss"), rel=0.03)
            dtypes = {weight.dtype for weight in run.weights().values()}
            assert dtypes == {torch.bfloat16 if "pure" in str(extra) else torch.float32}
        else:
            assert_equal_runs(run, alone[overrides])
    tokens = torch.arange(5, 25)[None]
    assert_equal(*(load_plain(run.model)(tokens).logits for run in (RunOutputs(tmp_path / "2"), alone[jobs[2]])))


@pytest.mark.slow
def test_a_checkpoint_of_any_engine_resumes_on_any_other(harness, models, tmp_path):
    jobs = {
        "full": job("sft", "method=full", *ADAM, "train.max_steps=8", f"model.name={models('llama_tied')}"),
        "lora": job("dpo", "method=lora", "method.rank=3", *SGD, "train.max_steps=8", "train.eval_every=2"),
    }
    # On even steps of the second job, the signal arrives in time to interrupt an evaluation.
    engine_sequence = ["zero3", "fsdp", "zero2", "ddp", "zero1", "zero3", "fsdp"]  # and then one process
    cases = [
        tiny(models(), *overrides, f"engine={engine}", f"run.dir={tmp_path / name}", f"@stop={step}")
        for name, overrides in jobs.items()
        for step, engine in enumerate(engine_sequence, start=1)
    ]
    # With the same engine and ranks it is exact, dropout and half precision included.
    noisy = job("sft", "method.dropout=0.2", "train.precision=bf16", f"model.name={models('gpt2_dropout')}")
    for engine in ENGINES:
        ways = ((f"{engine}-uninterrupted",), (f"{engine}-resumed", "@stop=2"), (f"{engine}-resumed",))
        cases += [
            tiny(models(), *noisy, f"engine={engine}", f"run.dir={tmp_path / name}", *stop) for name, *stop in ways
        ]
    train_on_ranks(cases)
    for name, overrides in jobs.items():
        run = RunOutputs(tmp_path / name)
        assert (run.record["status"], run.checkpoint_steps()[-1]) == ("interrupted", 7)  # one rank had the signal
        harness.train(*overrides, into=run)
        uninterrupted = harness.train(*overrides)
        assert_equal_runs(run, uninterrupted)
        assert_equal(*(dict(Checkpoint.open(each.checkpoint(8)).parts["optimizer"]) for each in (run, uninterrupted)))
    for engine in ENGINES:
        assert_same_run(RunOutputs(tmp_path / f"{engine}-resumed"), RunOutputs(tmp_path / f"{engine}-uninterrupted"))


@pytest.mark.slow
@pytest.mark.full
def test_one_process_resumes_on_three_ranks_and_merged_weights_are_saved_from_shards(harness, models, tmp_path):
    first = harness.train("train.max_steps=2", "optimizer.lr=0.01")
    overrides = job("sft", f"model.name={first.path}", "method.new_adapter=true", *ADAM, "schedule=constant")
    runs = {engine: harness.train(*overrides, "train.max_steps=2") for engine in ("fsdp", "zero3")}
    train_on_ranks(
        [tiny(models(), *overrides, f"engine={e}", f"run.dir={run.path}") for e, run in runs.items()], size=3
    )
    uninterrupted = harness.train(*overrides)
    for run in runs.values():
        assert_equal(run.weights(), uninterrupted.weights())
        assert_equal(load_plain(run.model).state_dict(), load_plain(uninterrupted.model).state_dict())


def test_auto_shards_only_what_does_not_fit(harness):
    policy = harness.loop("method=full").executor.engine.policy

    def choice(device_bytes, *overrides, size=2):
        settings = compose_settings(*overrides)
        engine, _ = resolve_auto_engine(
            settings.engine,
            policy,
            PRECISIONS["bf16"],
            DeviceSpec(size, device_bytes, are_gpus=True),
            settings.model.quantization,
        )
        return engine.name

    assert [choice(10**8), choice(10**5), choice(10**5, size=1)] == ["ddp", "fsdp", "ddp"]
    assert choice(10**8, "engine.offload=true") == "fsdp"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("engine=zero1 optimizer=adafactor", "Use engine=ddp or engine=fsdp."),
        ("engine=zero3 optimizer=muon", "Use engine=fsdp or engine=ddp."),
        ("engine=zero3 train.precision=pure_bf16", "engine=fsdp"),
        ("engine=ddp engine.offload=true", "does not apply to engine=ddp"),
    ],
)
def test_what_an_engine_would_get_wrong_is_rejected(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())
