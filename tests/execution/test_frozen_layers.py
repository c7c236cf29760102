"""The cached output of frozen lower layers changes how long a run takes, and not what it learns."""

import os
from pathlib import Path

import pytest

from harness.core.errors import RunError
from harness.execution.caching import token_store
from harness.training.run import train_on_rank
from tests.support import distributed
from tests.support.reference import assert_equal
from tests.support.runs import RunOutputs, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import DECODER, WINDOWED, save_model
from tests.support.tiny.rows import stage_rows

OFF = "data.feature_cache_gb=0"


def job(models, *overrides, stage="sft"):
    files = (f"data.path={stage_rows(stage, 12)}", "data.eval_fraction=0.25", "data.cache_dir=cache")
    steps = ("train.max_steps=4", "train.batch_size=4", "optimizer.eps=1e-3")
    return (f"model.name={models('llama_deep')}", "method=freeze", f"stage={stage}", *files, *steps, *overrides)


def list_files():
    return sorted(Path("cache/layers").glob("*/*.safetensors"))


@pytest.mark.parametrize(
    ("stage", "overrides", "cached"),
    [
        ("sft", "train.gradient_checkpointing=true", 2),
        ("rm", "method.layers=0 method.extra_modules=norm", 3),
        ("kto", "method=lora method.layers=1", 3),
        ("sft", "method.layers=-1", 0),
        ("sft", "method.extra_modules=embed_tokens", 0),
        ("sft", "method=unfreeze", 0),
        ("sft", "train.max_steps=1", 0),
        ("sft", "data.feature_cache_gb=1e-6", 0),
    ],
)
def test_the_layers_that_never_change_do_not_run_and_the_gradient_is_the_same(
    harness, models, stage, overrides, cached
):
    common = job(models, *overrides.split(), stage=stage)
    loop = harness.loop(*common)
    ran = set()
    for index, block in enumerate(loop.executor.engine.policy.decoder_blocks()):
        block.register_forward_hook(lambda *_, index=index: ran.add(index))
    assert_equal(compute_loss_and_gradients(loop), compute_loss_and_gradients(harness.loop(*common, OFF)))
    assert ran == set(range(cached, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("gemma3_text", WINDOWED), ("granite", {"embedding_multiplier": 3.0})])
def test_it_holds_for_families_that_do_more_around_their_layers(harness, models, tmp_path, kind, options):
    common = job(models, f"model.name={save_model(tmp_path / kind, kind, DECODER | options)}", "method.layers=1")
    assert_equal(*(compute_loss_and_gradients(harness.loop(*common, *off)) for off in ((), (OFF,))))
    assert list_files()


def test_layers_with_dropout_are_not_cached(harness, models):
    assert not harness.loop(
        *job(models, f"model.name={models('llama_dropout')}", "method.layers=1")
    ).executor.layer_cache


@pytest.mark.slow
def test_a_run_is_the_same_whoever_filled_the_cache_and_whatever_happened_to_it(harness, models):
    common = job(models, "train.precision=bf16", "train.save_every=2", "train.keep_checkpoints=null")
    alone = harness.train(*common, "data.cache_dir=own")
    harness.train(*common, "seed=5", "train.batch_size=7", "optimizer.lr=0.1")
    assert "Caching the output of the lowest 2 layers" in harness.last.out
    assert_same_run(harness.train(*common), alone)
    assert "Caching" not in harness.last.out
    first, second, *_ = list_files()
    first.unlink()
    second.write_bytes(second.read_bytes()[:-4] + bytes(4))
    assert_same_run(harness.train(*common, f"run.resume={alone.checkpoint(2)}"), alone)


def test_without_room_or_files_all_the_layers_run(harness, models, monkeypatch, capsys):
    expected = compute_loss_and_gradients(harness.loop(*job(models, OFF)))
    loop = harness.loop(*job(models))
    size = sum(file.stat().st_size for file in list_files())
    other = job(models, f"model.name={models('llama_deep', seed=1)}", f"data.feature_cache_gb={1.5 * size / 2**30:.9f}")
    assert not harness.loop(*other).executor.layer_cache
    os.utime(loop.executor.layer_cache.store.folder, (0, 0))
    assert harness.loop(*other).executor.layer_cache and not loop.executor.layer_cache.store.folder.exists()
    assert_equal(compute_loss_and_gradients(loop), expected)

    def fail(path):
        raise RunError("No space left on device")

    monkeypatch.setattr(token_store, "write_cache_entry", fail)
    assert_equal(compute_loss_and_gradients(harness.loop(*job(models))), expected)
    assert "cannot be cached: No space left" in "".join(capsys.readouterr())


def train_with_a_cache_for_each_rank(ranks, settings):
    if "apart" in settings.run.dir:
        settings = settings.changed("data", cache_dir=f"node{ranks.rank}")
    train_on_rank(ranks, settings)


@pytest.mark.slow
@pytest.mark.full
def test_every_engine_gives_the_result_of_one_process_also_where_the_nodes_share_no_cache(harness, models):
    cases = {engine: (f"engine={engine}", f"data.cache_dir={engine}-cache") for engine in ("ddp", "fsdp", "zero3")}
    cases["apart"] = ("engine=fsdp",)
    commands = (tiny(models(), *job(models, *own, f"run.dir={name}")) for name, own in cases.items())
    output = distributed.train_on_ranks(commands, module=__name__)
    assert output.count("Caching the output") == 4
    assert len(list(Path("node1/layers").glob("*/*.safetensors"))) == len(
        list(Path("ddp-cache/layers").glob("*/*.safetensors"))
    )
    expected = harness.train(*job(models, OFF))
    for name in cases:
        run = RunOutputs(Path(name))
        assert_equal((run.results(), run.weights()), (expected.results(), expected.weights()))


if __name__ == "__main__":
    distributed.main(train_with_a_cache_for_each_rank)
