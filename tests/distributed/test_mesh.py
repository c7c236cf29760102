"""Context parallelism, and FSDP that holds a copy of the model on each node, equal one process."""

import json

import pytest

from harness.distributed.mesh import RankGroup, build_mesh
from harness.storage.checkpoint import Checkpoint
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.rows import stage_rows

# SGD without clipping shows a gradient that is scaled by the wrong number of ranks.
COMMON = ("optimizer=sgd", "optimizer.lr=0.02", "train.max_grad_norm=null", "train.max_steps=2", "train.batch_size=3")
SAMPLING = "stage.max_new_tokens=2 stage.rewards={name:regex,pattern:'[a-e]'} stage.beta=0.1"
CHECKPOINTING = "train.gradient_checkpointing=true"
SPLIT_JOBS = [
    ("ddp", "llama", "sft", "method=lora train.micro_batch_tokens=1"),  # the first rank often has no target
    ("fsdp", "mistral", "dpo", f"method=full {CHECKPOINTING}"),  # with a window and a shared prompt
    ("fsdp", "gpt_oss", "pt", "method=full data.max_length=41 model.router_loss=0.5"),
    ("ddp", "qwen3_5", "sft", f"method=full {CHECKPOINTING}"),
    ("fsdp", "llama4", "grpo", f"method=full stage.group_size=3 {SAMPLING}"),
]
MORE_SPLIT_JOBS = [
    ("ddp", "gemma2", "dpo", "method=lora stage.loss=kto_pair train.micro_batch_tokens=70"),
    ("fsdp", "deepseek", "rm", "method=lora"),
    ("ddp", "gpt2", "kto", "method=lora"),
    ("fsdp", "llama", "ppo", f"method=lora stage.epochs=1 {SAMPLING}"),
    ("fsdp", "nemotron_h", "sft", "method=qlora"),
    ("ddp", "gemma4", "sft", "method=lora"),
]


def make_job(models, family, stage, own):
    data = (f"data.path={stage_rows(stage, 6)}", f"data.eval_path={stage_rows(stage, 3)}")
    return (*COMMON, f"model.name={models(family)}", f"stage={stage}", *data, *own.split())


def assert_equal_to_one_process(harness, run, job):
    expected = harness.train(*job)
    assert max(expected.column("train/grad_norm")) > 0
    assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))
    return expected


def test_by_default_every_process_has_its_own_share_of_the_data():
    mesh = build_mesh(RankGroup(rank=2, size=3))
    assert (mesh.dp.rank, mesh.dp.size, mesh.cp.rank, mesh.cp.size) == (2, 3, 0, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("engine.context_parallel=2", "does not divide the run's number of processes, which is 1"),
        ("engine.shard_size=2", "does not divide the run's 1 ranks"),
        ("cluster=slurm cluster.gpus_per_node=6 engine.context_parallel=4", "does not divide the run's 6 ranks"),
        ("engine=zero2 engine.context_parallel=2", "context_parallel"),
        ("train.offload_activations=true train.gradient_checkpointing=false", "Keep one"),
    ],
)
def test_groups_that_the_run_cannot_form_are_refused(harness, overrides, message):
    assert message in harness.refusal(*overrides.split())


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", "engine.context_parallel=3", "4 heads. Use one of 1, 2, 4"),
        ("bloom", "engine.context_parallel=2", "this model runs padded"),
        ("llama", "engine.context_parallel=2 stage=pt stage.chunk_length=8", "in chunks already"),
    ],
)
def test_rows_that_cannot_be_split_are_refused_from_the_config(harness, models, family, overrides, message):
    result = harness.command("plan", *tiny(models(family), *overrides.split()), "--devices", 6)
    assert result.status == 2 and message in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases", [SPLIT_JOBS, pytest.param(MORE_SPLIT_JOBS, marks=pytest.mark.full)], ids=["main", "more"]
)
def test_rows_that_are_split_over_two_ranks_equal_one_process(harness, models, tmp_path, cases):
    jobs = [make_job(models, *case[1:]) for case in cases]
    train_on_ranks(
        tiny(models(), *job, f"engine={case[0]}", "engine.context_parallel=2", f"run.dir={tmp_path / str(index)}")
        for index, (job, case) in enumerate(zip(jobs, cases, strict=True))
    )
    for index, job in enumerate(jobs):
        assert_equal_to_one_process(harness, RunOutputs(tmp_path / str(index)), job)


@pytest.mark.slow
def test_two_nodes_of_two_ranks_equal_one_process_and_all_write_the_checkpoint(harness, models, tmp_path):
    own = "method=full optimizer.momentum=0.9 train.micro_batch_tokens=1 train.batch_size=6 train.save_every=1"
    job = make_job(models, "llama", "sft", own)
    ways = {
        "by_node": ["engine=fsdp"],
        "resumed": ["engine=fsdp", f"run.resume={tmp_path / 'by_node' / 'checkpoints' / 'step-1'}"],
        "pairs": ["engine=fsdp", "engine.context_parallel=2"],
        "one_row": ["engine=fsdp", "engine.context_parallel=4", "engine.shard_size=4"],  # more ranks than key heads
    }
    cases = (tiny(models(), *job, *more, f"run.dir={tmp_path / name}") for name, more in ways.items())
    assert train_on_ranks(cases, size=4, per_node=2).count("each node holds a copy") == 3
    runs = {name: RunOutputs(tmp_path / name) for name in ways}
    expected = assert_equal_to_one_process(harness, runs["by_node"], job)
    assert_same_run(runs["resumed"], runs["by_node"])
    alone = harness.train(*job, f"run.resume={runs['by_node'].checkpoint(1)}")
    for run in (runs["pairs"], runs["one_row"], alone):
        assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))

    folder = runs["by_node"].checkpoint(2)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    for part in ("weights", "optimizer"):
        sizes = [manifest["checksums"][file]["size"] for file in manifest["parts"][part]["files"]]
        assert len(sizes) == 4 and max(sizes) < sum(sizes) / 2
        stored = [dict(Checkpoint.open(each, tmp_path).parts[part]) for each in (folder, expected.checkpoint(2))]
        assert_equal(*({name: value for name, value in each.items() if name != "origin"} for each in stored))


@pytest.mark.slow
@pytest.mark.full
def test_verify_splits_rows_over_its_two_ranks(harness, models):
    result = harness.command(
        "verify", *tiny(models(), "engine=fsdp", "engine.context_parallel=4", "engine.shard_size=8")
    )
    assert result.status == 0 and "two ranks, engine=fsdp" in result.out, result
