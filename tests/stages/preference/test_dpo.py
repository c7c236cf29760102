import math
from types import SimpleNamespace

import pytest
import torch

from harness.execution.caching import layout
from harness.execution.executor import Executor
from harness.models.fused.layer_weights import list_active_adapters
from harness.stages.preference import losses
from harness.stages.preference.losses import orpo
from tests.support import reference
from tests.support.reference import assert_equal
from tests.support.runs import compose_settings, compute_loss_and_gradients
from tests.support.tiny.language_models import load_plain, make_tokenizer
from tests.support.tiny.rows import stage_rows

CASES = [
    {"loss": "sigmoid"},
    {"loss": "sigmoid", "label_smoothing": 0.2, "beta": 0.3},
    {"loss": "hinge"},
    {"loss": "ipo", "beta": 0.5},
    {"loss": "kto_pair"},
    {"loss": "orpo"},
    {"loss": "simpo", "beta": 2.0, "gamma": 1.0},
]


def dpo_loop(harness, models, options, *overrides, seeds=(0, 1)):
    policy, other = (models(seed=seed) for seed in seeds)
    if options["loss"] not in ("orpo", "simpo"):
        overrides = (f"stage.ref_model={other}", *overrides)
    keys = [f"stage.{key}={value}" for key, value in options.items()]
    return harness.loop(
        f"model.name={policy}", "stage=dpo", "method=full", f"data.path={stage_rows('dpo', 6)}", *keys, *overrides
    )


@pytest.mark.parametrize("sft_weight", [0.0, 0.7])
@pytest.mark.parametrize("options", CASES, ids=str)
def test_each_loss_and_its_metrics_follow_the_formulas(harness, models, options, sft_weight):
    options = options | {"sft_weight": sft_weight}
    seeds = (1, 0) if sft_weight else (0, 1)  # either way round, so that kto_pair's baselines are not always 0
    loop = dpo_loop(harness, models, options, "train.micro_batch_tokens=100", seeds=seeds)
    means, gradients = compute_loss_and_gradients(loop)
    plain, other = (load_plain(models(seed=seed)) for seed in seeds)
    expected = reference.dpo_terms(plain, other, loop.batches.at(1), **options)
    assert_equal({name: means[name] for name in expected}, {name: value.item() for name, value in expected.items()})
    assert_equal(gradients, reference.compute_gradients(plain, expected["loss"]))
    if options["loss"] == "orpo" and not sft_weight:
        assert_equal(means["loss"], means["sft_loss"] + 0.1 * means["odds_ratio_loss"])


def trl_loss(trainer_class, config, model, examples, **arguments):
    from datasets import Dataset

    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = trainer_class(model, args=config, train_dataset=rows, processing_class=make_tokenizer(), **arguments)
    features = []
    for chosen, rejected in (example.sequences for example in examples):
        reply = {"chosen_ids": chosen.ids[chosen.supervised], "rejected_ids": rejected.ids[rejected.supervised]}
        prompt = {"prompt_ids": chosen.ids[: chosen.supervised.argmax()]}
        features.append({key: ids.tolist() for key, ids in (prompt | reply).items()})
    return trainer.compute_loss(trainer.model, trainer.data_collator(features))


@pytest.mark.parametrize("loss", ["sigmoid", "hinge", "ipo"])
def test_dpo_equals_trl(harness, models, loss):
    from trl import DPOConfig, DPOTrainer

    loop = dpo_loop(harness, models, {"loss": loss, "beta": 0.2})
    means, gradients = compute_loss_and_gradients(loop)
    plain = load_plain(models())
    config = DPOConfig("trl", loss_type=[loss], beta=0.2, use_cpu=True, bf16=False, gradient_checkpointing=False)
    theirs = trl_loss(DPOTrainer, config, plain, loop.batches.at(1), ref_model=load_plain(models(seed=1)))
    assert_equal(means["loss"], theirs.item())
    assert_equal(gradients, reference.compute_gradients(plain, theirs))


def test_the_losses_that_trl_keeps_in_its_experimental_trainers():
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    chosen, rejected = -3 * torch.rand(2, 50, generator=torch.Generator().manual_seed(0))

    def ours(loss, *overrides):
        settings = compose_settings("stage=dpo", f"stage.loss={loss}", "stage.beta=0.3", *overrides).stage
        return getattr(losses, loss)(chosen, rejected, settings)["loss"]

    def trainer(**options):
        return SimpleNamespace(beta=0.3, alpha=0.0, accelerator=SimpleNamespace(device="cpu"), **options)

    simpo = trainer(loss_type="simpo", simpo_gamma=0.7, label_smoothing=0.0)
    assert_equal(ours("simpo", "stage.gamma=0.7"), CPOTrainer.cpo_loss(simpo, chosen, rejected)[0])
    smoothed = trainer(loss_type="sigmoid", label_smoothing=0.2)
    assert_equal(ours("sigmoid", "stage.label_smoothing=0.2"), CPOTrainer.cpo_loss(smoothed, chosen, rejected)[0])
    assert_equal(ours("orpo"), -chosen - ORPOTrainer.odds_ratio_loss(trainer(), chosen, rejected)[0])


@pytest.mark.slow
@pytest.mark.default_cases(4)
@pytest.mark.parametrize(("loss", "start"), [("sigmoid", math.log(2)), ("hinge", 1), ("ipo", 25), ("kto_pair", 0.5)])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_first_loss_is_that_of_equal_models_even_with_dropout_in_the_config(harness, models, method, loss, start):
    folder = models("gpt2_dropout" if method == "lora" else "llama_dropout")
    run = harness.train(
        f"model.name={folder}", "stage=dpo", f"stage.loss={loss}", f"method={method}", "train.max_steps=1"
    )
    assert_equal(run.column("train/loss")[0], float(start))
    if method == "full":
        assert load_plain(run.model).config.attention_dropout == 0.2


@pytest.mark.slow
def test_dropout_that_dpo_turns_off_is_not_ignored_in_silence(harness):
    harness.train("stage=dpo", "method.dropout=0.1", "train.max_steps=1")
    assert "method.dropout" in harness.last.err


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize("extra", [(), ("method.bias=all",), ("method.extra_modules=embed_tokens",)], ids=str)
def test_the_reference_is_the_continued_adapter_at_step_0_and_never_moves(harness, models, extra):
    model, pairs = f"model.name={models('llama_tied')}", f"data.path={stage_rows('dpo', 8)}"
    sft = harness.train(model, *extra, "train.max_steps=3", "optimizer.lr=0.02")
    common = (f"model.name={sft.path}", "stage=dpo", pairs, "optimizer.lr=0.01", "schedule=constant")
    run = harness.train(*common, "train.max_steps=2")
    assert_equal(run.column("train/loss")[0], math.log(2))
    examples = harness.inputs(*common).batches.at(1)
    expected = reference.dpo_terms(load_plain(run.model), load_plain(sft.model), examples)["loss"].item()
    harness.train(*common, "train.max_steps=3", "data.cache_dir=empty", into=run)  # resumed, with nothing cached
    assert_equal(run.column("train/loss")[2], expected)
    assert expected < 0.6


@pytest.mark.slow
def test_a_reference_is_a_model_with_adapters_or_a_run(harness, models):
    sft = harness.train("train.max_steps=3", "optimizer.lr=0.02")
    common = ("stage=dpo", f"data.path={stage_rows('dpo', 6)}")
    examples = harness.inputs(*common).batches.at(1)
    expected = reference.dpo_terms(load_plain(models()), load_plain(sft.model), examples)["loss"].item()
    assert abs(expected - math.log(2)) > 0.01
    for way in (
        [f"stage.ref_model={sft.path}"],
        [f"stage.ref_model={sft.checkpoint(3)}"],
        [f"stage.ref_model={models()}", f"stage.ref_adapters=[{sft.path}]"],
    ):
        assert_equal(compute_loss_and_gradients(harness.loop(*common, *way))[0]["loss"], expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_reference_scores_as_bitsandbytes_does(harness, models, tmp_path, bits):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from tests.support.tiny.language_models import DECODER, save_model

    folder = save_model(
        tmp_path / "wide", "llama", DECODER | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    )
    common = (f"model.name={folder}", "stage=dpo", f"data.path={stage_rows('dpo', 4)}", f"stage.ref_model={folder}")
    loop = harness.loop(*common, f"stage.ref_bits={bits}")
    config = BitsAndBytesConfig(
        load_in_4bit=bits == 4, load_in_8bit=bits == 8, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    quantized = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    quantized.train()  # on a CPU it changes its kernels for evaluation, and ours does not
    examples = loop.batches.at(1)
    ours = loop.stage.services.reference_log_probs(examples)
    with torch.no_grad():
        theirs, exact = (
            torch.stack([reference.token_log_probs(model, s).sum() for row in examples for s in row.sequences])
            for model in (quantized, load_plain(folder))
        )
    assert_equal(ours, theirs)
    assert (exact - theirs).abs().mean() > 0.01


@pytest.mark.slow
def test_reference_scores_are_shared_and_do_not_depend_on_who_computed_them(harness, monkeypatch):
    common = ("stage=dpo", "train.max_steps=2", "train.precision=bf16", f"data.path={stage_rows('dpo', 12)}")
    alone = harness.train(*common, "data.cache_dir=one")
    harness.train(*common, "data.cache_dir=two", "seed=5", "method.rank=2", "train.batch_size=7")
    monkeypatch.setattr(Executor, "run_micro_batch", only_for_probes(Executor.run_micro_batch))
    shared = harness.train(*common, "data.cache_dir=two")
    assert "Scoring" not in harness.last.out
    assert shared.results() == alone.results()


@pytest.mark.parametrize(("steps", "sizes"), [(3, [24]), (1, [1] * 4)])
def test_the_reference_runs_in_full_micro_batches_and_without_the_new_adapter(harness, monkeypatch, steps, sizes):
    """A run that uses few of the examples has only those scored."""
    calls = []

    def run_micro_batch(executor, examples, original=Executor.run_micro_batch):
        layer = executor.engine.policy.decoder_blocks()[0].mlp.up_proj
        calls.append((len(examples), list_active_adapters(layer)))
        return original(executor, examples)

    monkeypatch.setattr(layout, "CPU_TOKENS", 9999)
    monkeypatch.setattr(Executor, "run_micro_batch", run_micro_batch)
    harness.loop("stage=dpo", f"data.path={stage_rows('dpo', 24)}", "train.batch_size=4", f"train.max_steps={steps}")
    assert calls[-len(sizes) - 1 :] == [(2, []), *((size, []) for size in sizes)]


@pytest.mark.slow
def test_in_bf16_no_pair_counts_as_ranked_before_the_first_update(harness):
    files = (f"data.path={stage_rows('dpo', 16)}", f"data.eval_path={stage_rows('dpo', 16)}", "eval.at_start=true")
    run = harness.train("stage=dpo", *files, "train.precision=bf16", "train.max_steps=4", "optimizer.lr=0.003")
    assert run.column("train/rewards/accuracy")[0] == run.column("eval/rewards/accuracy")[0] == 0
    assert run.column("eval/rewards/accuracy")[-1] > 0.5


def only_for_probes(run_micro_batch):
    def checked(executor, examples):
        assert len(examples[0].sequences[0].ids) in (16, 12)  # the lengths of the probe's rows
        return run_micro_batch(executor, examples)

    return checked


@pytest.mark.slow
def test_other_weights_or_another_precision_miss_the_cache(harness, models):
    common = ("stage=dpo", "train.max_steps=1")
    for change in ((), (f"model.name={models(seed=1)}",), ("train.precision=bf16",)):
        harness.train(*common, *change)
        assert "Scoring" in harness.last.out


def test_a_reference_with_another_vocabulary_is_refused(harness, models, tmp_path):
    from tests.support.tiny.language_models import FAMILIES, save_model

    other = save_model(tmp_path / "other", *FAMILIES["llama"])
    make_tokenizer(eos="</s>").save_pretrained(other)
    assert "another vocabulary" in harness.refusal("stage=dpo", f"stage.ref_model={other}")


def test_orpo_is_finite_for_a_certain_reply():
    certain = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    loss = orpo(certain, certain - 1, compose_settings("stage=dpo").stage)["loss"]
    loss.backward()
    assert loss.isfinite().all() and certain.grad.isfinite().all()
