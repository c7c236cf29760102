"""Every combination of method, stage and engine equals one process, or is rejected before weights load.

The default suite runs enough combinations to cover every pair of the three. `--full` runs the others too.
"""

import functools
import re
import shutil
from collections import Counter
from itertools import combinations

import pytest
import torch

import support_table
from harness.storage.checkpoint import Checkpoint
from support_table import ENGINES, STAGES, find_rejection
from tests.support.distributed import train_on_ranks
from tests.support.mocks.rollouts import wave_reward
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.rows import chats, stage_rows, write_jsonl

ROWS = [(row, stage) for row in support_table.list_method_rows() for stage in STAGES]
ROWS += [(f"method=full {row}", "sft") for row in support_table.list_optimizer_rows()]
LIKE_VERA = ("method=ia3", "method=lokr", "method=miss", "method=oft")
"""These run the code of `method=vera`, so only `--full` runs them under every stage."""
VARIANTS = tuple(
    f"method={name}"
    for name in (
        "adalora",
        "dora",
        "llama_pro",
        "lora_fa",
        "loraplus",
        "pissa",
        "qlora model.quantization.bits=8",
        "rslora",
    )
)
"""These are options of another method. By default they run on every engine, but under two stages only."""
DEFAULT_ROWS = [
    (row, stage) for row, stage in ROWS if row not in LIKE_VERA and (row not in VARIANTS or stage in ("sft", "grpo"))
]
STEPS = 2
SAMPLING = ("stage.rewards={name:regex,pattern:'[a-e]'}", "stage.max_new_tokens=2", "stage.beta=0.1")
STAGE_OVERRIDES = {
    "pt": ("data.max_length=40",),
    "ppo": (*SAMPLING, "stage.epochs=1"),
    "grpo": (*SAMPLING, "stage.group_size=3"),
}
METHOD_OVERRIDES = {"badam": "method.switch_interval=1", "galore": "method.rank=4", "unfreeze": "method.step=2"}
JOB = ("train.batch_size=3", f"train.max_steps={STEPS}", "train.micro_batch_tokens=70", "train.max_grad_norm=0.5")


def job(row, stage):
    """Returns the overrides of a cell, without its engine."""
    extra = [override for word, override in METHOD_OVERRIDES.items() if word in row]
    if not re.search("sgd|adafactor|lion", row):
        extra.append("optimizer.eps=1e-3")  # with a small epsilon, Adam would magnify rounding
    if stage == "distill":  # the student's own weights, with a context, so that nothing else must be loaded
        rows = write_jsonl("hinted.jsonl", [row | {"hint": "blue water"} for row in chats(7)])
        return (
            *job(row, "sft"),
            "stage=distill",
            "stage.teacher=self",
            "stage.teacher_context=hint",
            f"data.path={rows}",
        )
    if stage == "ppo":
        extra.append(wave_reward())  # a pattern would often give all three completions the same reward
    return (
        *JOB,
        *row.split(),
        *STAGE_OVERRIDES.get(stage, ()),
        *extra,
        "optimizer.lr=3e-4",
        f"stage={stage}",
        f"data.path={stage_rows(stage, 7)}",
    )


@pytest.mark.slow
def test_the_docs_table_is_current():
    assert support_table.PAGE.read_text(encoding="utf-8") == support_table.render_page()


@pytest.mark.slow
def test_a_rejected_cell_needs_no_weights_and_names_an_engine_that_works(harness, models, tmp_path):
    weightless = shutil.copytree(models(), tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    rejected = [(row, stage, engine) for row, stage in ROWS for engine in ENGINES if find_rejection(row, stage, engine)]
    assert rejected
    for row, stage, engine in rejected:
        message = find_rejection(row, stage, engine)
        if stage == "sft":  # the settings reject it, so one stage shows that no weights are needed
            overrides = (*job(row, stage), f"model.name={weightless}", f"engine={engine}", "engine.processes=2")
            assert message in harness.refusal(*overrides)
        nearest = re.search(r"Use engine=(\w+)", message)[1]
        if "with one process" not in message:
            assert not find_rejection(row, stage, nearest)
            assert nearest == {"zero1": "ddp", "zero2": "fsdp", "zero3": "fsdp"}[engine]


@functools.cache
def list_supported_cells():
    return [(row, stage, engine) for row, stage in ROWS for engine in ENGINES if not find_rejection(row, stage, engine)]


@functools.cache
def list_pairwise_cells():
    """Gives each row and stage the engine that it has used least, then adds a cell for each pair still missing."""
    chosen = []
    uses = Counter()

    def choose(candidates):
        row, stage, engine = min(candidates, key=lambda cell: (uses[cell[0], cell[2]], uses[cell[1], cell[2]]))
        chosen.append((row, stage, engine))
        uses.update([(row, engine), (stage, engine)])

    for pair in DEFAULT_ROWS:
        if candidates := [cell for cell in list_supported_cells() if cell[:2] == pair]:
            choose(candidates)
    for row, stage, engine in list_supported_cells():
        if (row, stage) in DEFAULT_ROWS and not (uses[row, engine] and uses[stage, engine]):
            choose([(row, stage, engine)])
    return chosen


def test_the_default_cells_cover_every_pair():
    def pairs(cells):
        return {pair for cell in cells for pair in combinations(cell, 2)}

    assert pairs(list_pairwise_cells()) == pairs(cell for cell in list_supported_cells() if cell[:2] in DEFAULT_ROWS)


def test_continual_backprop_is_rejected_for_an_embedding_model(harness):
    assert "needs a language model" in harness.refusal(*job("method=continual_backprop", "embed"))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["pairwise", pytest.param("others", marks=pytest.mark.full)])
@pytest.mark.parametrize("stage", STAGES)
def test_supported_cells_equal_one_process(harness, models, tmp_path, stage, part):
    selected = (
        list_pairwise_cells()
        if part == "pairwise"
        else sorted(set(list_supported_cells()) - set(list_pairwise_cells()))
    )
    cells = [(row, engine) for row, own_stage, engine in selected if own_stage == stage]
    rows = dict.fromkeys(row for row, _ in cells)
    if part == "pairwise":  # with the methods that run in one process only
        rows = [row for row, own_stage in DEFAULT_ROWS if own_stage == stage]
        if stage == "embed":
            rows.remove("method=continual_backprop")
    # The bases of GaLore and SOAP may flip on rounding, so the ranks go on from the step that made them.
    alone = {row: harness.train(*job(row, stage), "train.save_every=1", "train.keep_checkpoints=null") for row in rows}
    start = {
        row: f"run.resume={run.checkpoint(1) if re.search('galore|soap', row) else 'auto'}"
        for row, run in alone.items()
    }
    train_on_ranks(
        tiny(models(), *job(row, stage), start[row], f"engine={engine}", f"run.dir={tmp_path / f'cell{index}'}")
        for index, (row, engine) in enumerate(cells)
    )
    for index, (row, engine) in enumerate(cells):
        run = RunOutputs(tmp_path / f"cell{index}")
        assert all(run.column("train/grad_norm"))
        assert (run.record["status"], run.record["engine"], run.record["hardware"]["ranks"]) == ("finished", engine, 2)
        try:
            assert_equal((run.results(), run.weights()), (alone[row].results(), alone[row].weights()))
        except AssertionError as error:
            raise AssertionError(f"{row} on {engine}") from error


def train_and_compare_replicas(ranks, settings):
    """Runs on each rank. Their SVDs return different signs, as they might on different hardware."""
    from unittest.mock import patch

    from harness.training import run

    def svd(*arguments, original=torch.linalg.svd, **options):
        left, values, right = original(*arguments, **options)
        return (-left, values, -right) if ranks.rank else (left, values, right)

    def save(engine, *arguments, original=run.write_final_model):
        first, second = ranks.gather(dict(engine.gather_weights(engine.policy.ever_trainable_names())))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        original(engine, *arguments)

    with patch.object(torch.linalg, "svd", svd), patch.object(run, "write_final_model", save):
        run.train_on_rank(ranks, settings)


@pytest.mark.slow
@pytest.mark.full
def test_ranks_share_one_basis_and_resume_exactly_across_refreshes_and_switches(harness, models, tmp_path):
    common = (*JOB, "train.max_steps=5", "optimizer.lr=0.01", f"data.path={stage_rows('sft', 7)}")
    half = "train.precision=bf16"
    galore = "method=galore method.update_interval=2"
    cases = [
        *(f"{galore} engine={engine}" for engine in ("ddp", "fsdp")),
        f"{galore} engine=fsdp engine.offload=true optimizer=adamw_8bit method.target=lm_head train.precision=fp16",
        *(f"method=badam method.switch_interval=2 {half} engine={engine}" for engine in ("ddp", "fsdp")),
        "method=badam method.switch_interval=2 method.mode=ratio method.mask=scatter engine=fsdp",
        *(f"method=pissa method.pissa_iterations=-1 {half} engine={engine}" for engine in ("ddp", "zero3")),
        *(f"method=qlora method.dora=true {half} engine={engine}" for engine in ("fsdp", "zero2")),
    ]
    ways = (("uninterrupted",), ("resumed", "@stop=2"), ("resumed", "@stop=3"), ("resumed",))
    train_on_ranks(
        (
            tiny(models(), *common, *case.split(), f"run.dir={tmp_path / f'{name}{index}'}", *stop)
            for index, case in enumerate(cases)
            for name, *stop in ways
        ),
        module="tests.engines.test_support_table",
    )
    for index, case in enumerate(cases):
        uninterrupted, resumed = (RunOutputs(tmp_path / f"{name}{index}") for name in ("uninterrupted", "resumed"))
        assert_same_run(resumed, uninterrupted)
        alone = harness.train(*common, *(word for word in case.split() if not word.startswith("engine")))
        assert uninterrupted.column("train/loss")[:3] == pytest.approx(alone.column("train/loss")[:3], rel=0.03)
        slots = [set(Checkpoint.open(run.checkpoint(5)).parts["optimizer"]) for run in (uninterrupted, alone)]
        assert slots[0] == slots[1]


if __name__ == "__main__":
    from tests.support import distributed

    distributed.main(train_and_compare_replicas)
