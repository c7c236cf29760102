"""Distillation against TRL's losses on plain transformers models, one sequence at a time."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from trl.experimental.async_distillation.async_distillation_trainer import _add_tail_bucket, _jsd_divergence
from trl.experimental.gkd import GKDTrainer

from harness.core.types import Logits
from harness.execution.aux_models import AuxModels
from harness.execution.aux_runners import SharedAuxModel
from harness.models.heads import lm_head
from harness.stages.distill.divergences import Divergence
from harness.storage.run_folder import read_jsonl
from tests.support.counting import MemoryCounter
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal, compute_gradients, sft_loss
from tests.support.runs import RunOutputs, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import DECODER, VOCABULARY, load_plain, make_tokenizer, save_model
from tests.support.tiny.rows import assistant, chats, stage_rows, texts, user, write_jsonl

TRL_BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.3}


def job(teacher, *overrides):
    common = ("stage=distill", f"data.path={stage_rows('distill', 6)}", "train.batch_size=4", "optimizer.eps=1e-3")
    return (*common, f"stage.teacher={teacher}", *overrides)


def choose(loss):
    return (f"stage.loss={loss}", *["stage.beta=0.3"] * (loss == "jsd"))


def compute_logits(model, sequences):
    """Returns a row for each supervised token."""
    rows = (model(torch.tensor(ids.tolist())[None]).logits[0, :-1][torch.tensor(mask[1:])] for ids, mask in sequences)
    return torch.cat(list(rows))


def trl_loss(student, teacher, loss, temperature=1.0, top_k=None):
    size = min(student.shape[1], teacher.shape[1])
    student, teacher = student[None, :, :size], teacher[None, :, :size].detach()
    if not top_k:
        labels = torch.zeros(student.shape[:2], dtype=torch.long)
        return GKDTrainer.generalized_jsd_loss(student, teacher, labels, TRL_BETAS[loss], temperature)
    ids = teacher.topk(top_k).indices
    kept = [(each.double() / temperature).log_softmax(-1).gather(-1, ids) for each in (student, teacher)]
    (student, mask), (teacher, _) = (_add_tail_bucket(each, torch.ones_like(ids, dtype=torch.bool)) for each in kept)
    return _jsd_divergence(student, teacher, TRL_BETAS[loss], mask).sum(-1).mean()


def list_sequences(examples):
    return [sequence for example in examples for sequence in example.sequences]


def assert_matches(loop, student, loss):
    metrics, gradients = compute_loss_and_gradients(loop)
    expected = compute_gradients(student, loss)
    assert_equal((metrics["loss"], gradients), (loss.item(), {name: expected[name] for name in gradients}))
    return metrics


@pytest.mark.parametrize(
    ("loss", "temperature", "top_k", "method"),
    [
        ("forward_kl", 1.0, None, "full"),
        ("reverse_kl", 2.0, None, "freeze"),
        ("jsd", 0.7, None, "freeze"),
        ("jsd", 1.0, None, "full"),
        ("forward_kl", 2.0, 5, "freeze"),
        ("reverse_kl", 1.0, 1, "full"),
        ("jsd", 1.0, 20, "freeze"),
    ],
)
def test_the_loss_and_the_gradient_are_trls(harness, models, monkeypatch, loss, temperature, top_k, method):
    """The student scales its logits, and the teacher caps its own. `freeze` leaves the head frozen."""
    monkeypatch.setattr(lm_head, "CPU_CHUNK_LOGITS", 2_000)
    options = (f"stage.temperature={temperature}", f"stage.top_k={top_k or 'null'}", "train.micro_batch_tokens=90")
    loop = harness.loop(
        *job(models("gemma2"), *choose(loss), *options), f"model.name={models('granite')}", f"method={method}"
    )
    student = load_plain(models("granite"))
    sequences = list_sequences(loop.batches.at(1))
    own, taught = (compute_logits(model, sequences) for model in (student, load_plain(models("gemma2"))))
    metrics = assert_matches(loop, student, trl_loss(own, taught, loss, temperature, top_k))
    assert_equal(metrics["divergence"], metrics["loss"])
    assert_equal(metrics["cross_entropy"], sft_loss(student, loop.batches.at(1)).item())
    assert_equal(metrics["agreement"], (own.argmax(1) == taught.argmax(1)).double().mean().item())


@given(st.integers(0, 999), st.sampled_from(list(TRL_BETAS)), st.floats(0.1, 30))
def test_more_likeliest_tokens_raise_the_divergence_until_it_is_exact(seed, loss, spread):
    student, teacher = spread * torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(seed))
    student.requires_grad_()
    values = [
        Divergence(loss, 0.3, k)(Logits(student, 1), {"teacher": Logits(teacher, 1)}, torch.zeros(5))["divergence"]
        for k in (1, 3, 8, 9, 99, None)
    ]
    assert (torch.stack(values).diff(dim=0) > -1e-4).all() and values[0].min() > -1e-6
    torch.testing.assert_close(values[2:5], [values[-1]] * 3, rtol=1e-4, atol=1e-5)
    assert torch.autograd.grad(sum(values).sum(), student)[0].isfinite().all()


@pytest.mark.parametrize("top_k", [None, 4])
@pytest.mark.parametrize("padding", [0, 24])
def test_a_teacher_may_be_wider_and_pad_its_vocabulary_otherwise(harness, models, tmp_path, padding, top_k):
    teacher = save_model(tmp_path / "wide", "llama", DECODER | {"hidden_size": 48, "vocab_size": VOCABULARY + padding})
    loop = harness.loop(*job(teacher, "method=full", f"stage.top_k={top_k or 'null'}"))
    student = load_plain(models())
    logits = (compute_logits(model, list_sequences(loop.batches.at(1))) for model in (student, load_plain(teacher)))
    assert_matches(loop, student, trl_loss(*logits, "forward_kl", top_k=top_k))


def test_no_tensor_has_all_the_tokens_by_the_vocabulary(harness, models, monkeypatch):
    monkeypatch.setattr(lm_head, "CPU_CHUNK_LOGITS", 4_000)
    rows = write_jsonl("long.jsonl", [{"text": "water is 7 " * 60}])
    for method in ("lora", "full"):
        loop = harness.loop(*job(models(seed=1), f"data.path={rows}", f"method={method}", "stage.loss=jsd"))
        with MemoryCounter() as counter:
            compute_loss_and_gradients(loop)
        assert counter.largest < 4 * loop.batches.at(1)[0].target_count * VOCABULARY / 3


def capture_update(loop):
    loop.services.begin("train", 1)
    return loop.stage.objective(loop.batches.at(1))


@pytest.mark.parametrize(("share", "sft_weight"), [(1, 0), (0.5, 0), (0.5, 0.7), (1, 0.7), (0, 0.7)])
@pytest.mark.parametrize("rows", [chats, texts])
def test_on_policy_examples_continue_their_prompts_and_only_the_data_gets_cross_entropy(
    harness, models, rows, share, sft_weight
):
    options = (f"stage.on_policy={share}", f"stage.sft_weight={sft_weight}", "stage.max_new_tokens=5", "method=full")
    loop = harness.loop(*job(models(seed=1), *options, f"data.path={write_jsonl('rows.jsonl', rows(4))}"))
    distilled = [example for example in capture_update(loop).examples if example.aux_input]
    sampled = list_sequences(example for example in distilled if not example.fields["is_data"])
    assert (len(distilled), len(sampled)) == (4, 4 * share)
    tokenizer = make_tokenizer()
    if rows is chats:
        prompts = [
            tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
            for row in rows(4)
        ]
    else:
        prompts = [ids[: (len(ids) + 1) // 2] for ids in (tokenizer.encode(row["text"]) for row in rows(4))]
    assert all(ids[~mask].tolist() in prompts and 0 < mask.sum() <= 5 for ids, mask in sampled)
    student = load_plain(models())
    logits = (compute_logits(model, list_sequences(distilled)) for model in (student, load_plain(models(seed=1))))
    loss = trl_loss(*logits, "reverse_kl" if share else "forward_kl")
    assert_matches(loop, student, loss + (sft_weight and sft_weight * sft_loss(student, loop.batches.at(1))))


CONTEXT_ROWS = [
    {"instruction": "how many days", "input": "it is 7", "output": "7 days"},
    {"instruction": "what is water", "input": "", "output": "blue"},
]


@pytest.mark.parametrize("options", ["stage.top_k=null", "stage.top_k=3", "stage.on_policy=1", "stage.on_policy=0.5"])
def test_only_the_teacher_sees_the_context_column(harness, models, options):
    """Without the key, `input` would be part of the student's prompt."""
    data = f"data.path={write_jsonl('rows.jsonl', CONTEXT_ROWS)}"
    loop = harness.loop(
        *job(
            "self",
            data,
            "stage.teacher_context=input",
            "method=full",
            "data.shuffle=false",
            options,
            "stage.loss=jsd",
            "stage.beta=0.3",
        )
    )
    examples = capture_update(loop).examples
    tokenizer = make_tokenizer()

    def render(*questions):
        return {
            tokenizer.apply_chat_template([user(each)], tokenize=False, add_generation_prompt=True)
            for each in questions
        }

    def read_prompts(sequences):
        return {tokenizer.decode(ids[: mask.argmax()]) for ids, mask in sequences}

    own = list_sequences(examples)
    seen = [sequence for example in examples for sequence in example.aux_input.sequences]
    assert read_prompts(own) == render("how many days", "what is water")
    assert read_prompts(seen) == render("how many days\n\nit is 7", "what is water")
    assert [ids[mask].tolist() for ids, mask in own] == [ids[mask].tolist() for ids, mask in seen]
    student = load_plain(models())
    top_k = 3 if options == "stage.top_k=3" else None
    assert_matches(
        loop, student, trl_loss(compute_logits(student, own), compute_logits(student, seen), "jsd", top_k=top_k)
    )


def test_a_context_goes_into_the_last_question_or_before_a_document_and_counts_towards_the_limit(harness):
    rows = [
        {"messages": [user("a"), assistant("b"), user("c"), assistant("d")], "note": "blue"},
        {"text": "water is", "note": "blue"},
        {"text": "water", "note": "planet " * 99},
    ]
    data = (f"data.path={write_jsonl('rows.jsonl', rows)}", "data.shuffle=false", "data.max_length=60")
    loop = harness.loop(*job("self", *data, "stage.teacher_context=Note"))
    chat, document = (
        make_tokenizer().decode(each.aux_input.sequences[0].ids) for each in capture_update(loop).examples
    )
    assert "user\na<|im_end|>" in chat and "user\nc\n\nblue<|im_end|>" in chat
    assert document == "blue\n\nwater is<|im_end|>"


def test_generated_metrics_do_not_see_the_context(harness):
    data = (f"data.{key}={write_jsonl('rows.jsonl', CONTEXT_ROWS)}" for key in ("path", "eval_path"))
    spec = harness.inputs(*job("self", *data, "stage.teacher_context=input", "eval.metrics=exact_match"))
    prompts = [make_tokenizer().decode(example.sequences[0].ids) for example in spec.dataset.prompts["eval"][0]]
    assert len(prompts) == 2 and not any("it is 7" in prompt for prompt in prompts)


def two_sources(first, second, *overrides):
    files = [write_jsonl(f"{name}.jsonl", chats(count, seed)) for name, count, seed in (("a", 5, 0), ("b-1", 2, 1))]
    sources = f"+data.sources={{a:{{path:{files[0]}}},b-1:{{path:{files[1]},eval_path:{files[0]}}}}}"
    return ("stage=distill", sources, f"stage.teacher={{a:{first},b-1:{second}}}", "optimizer.eps=1e-3", *overrides)


@pytest.mark.parametrize("top_k", [None, 4])
def test_each_source_has_its_own_teacher(harness, models, top_k):
    teachers = {"a": models("gemma2"), "b-1": models("gpt2")}
    loop = harness.loop(*two_sources(*teachers.values(), "method=full", f"stage.top_k={top_k or 'null'}"))
    student = load_plain(models())
    batch = loop.batches.at(1)
    assert {example.source for example in batch} == teachers.keys()
    taught = torch.cat([compute_logits(load_plain(teachers[each.source]), each.sequences) for each in batch])
    assert_matches(
        loop, student, trl_loss(compute_logits(student, list_sequences(batch)), taught, "forward_kl", top_k=top_k)
    )


def test_one_teacher_of_two_sources_is_loaded_once(harness, models):
    first, second = harness.loop(*two_sources(models(seed=1), models(seed=1))).executor.aux_models.values()
    assert first is second


@pytest.mark.slow
def test_an_adapter_on_the_students_base_shares_it_and_a_quantized_teacher_is_close(harness, models):
    base = f"model.name={models('llama_wide')}"
    teacher = harness.train(base, "train.max_steps=3", "optimizer.lr=0.01", "method.rank=2")
    loop = harness.loop(*job(teacher.path), base)
    assert isinstance(loop.executor.aux_models["teacher"], SharedAuxModel)
    sequences = list_sequences(loop.batches.at(1))
    logits = (compute_logits(load_plain(folder), sequences) for folder in (models("llama_wide"), teacher.model))
    exact = trl_loss(*logits, "forward_kl").item()
    assert_equal(compute_loss_and_gradients(loop)[0]["loss"], exact)
    quantized = compute_loss_and_gradients(harness.loop(*job(teacher.path, "stage.teacher_bits=8"), base))[0]["loss"]
    assert quantized == pytest.approx(exact, rel=0.1) and quantized != pytest.approx(exact, rel=1e-5)


@pytest.mark.slow
def test_a_cached_teacher_is_loaded_once_for_a_sweep_and_the_runs_do_not_depend_on_that(harness, models, monkeypatch):
    common = job(models(seed=1), "stage.top_k=8", "train.precision=bf16", "data.eval_fraction=0.2", "train.max_steps=3")
    alone = harness.train(*common, "data.cache_dir=own")
    harness.train(*common, "data.cache_dir=shared", "seed=4", "method=full", "stage.loss=jsd")
    tokens = sum(
        example.target_count for role in ("train", "eval") for example in harness.inputs(*common).dataset.examples(role)
    )
    assert (
        sum(file.stat().st_size - 200 for file in Path("shared/top_k").glob("*/*.safetensors")) < (6 * 8 + 2) * tokens
    )
    with monkeypatch.context() as patch:
        patch.setattr(AuxModels, "load_apart", None)
        assert_same_run(harness.train(*common, "data.cache_dir=shared"), alone)
        assert harness.command("eval", alone.path).status == 0
    for change in ("stage.temperature=2", "stage.top_k=7", f"stage.teacher={models(seed=2)}"):
        harness.train(*common, "data.cache_dir=shared", change)
        assert "Computing the teacher's" in harness.last.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["stage.on_policy=0.5 stage.max_new_tokens=4 stage.sft_weight=0.3", "stage.top_k=4"]
)
def test_a_resumed_run_is_the_uninterrupted_one_and_evaluates_the_same_afterwards(harness, models, options):
    data = (
        f"data.path={write_jsonl('rows.jsonl', [row | {'hint': 'blue'} for row in chats(8)])}",
        "data.eval_fraction=0.25",
    )
    common = job("self", *data, "stage.teacher_context=hint", "method=full", "optimizer.lr=0.01", *options.split())
    common += ("train.max_steps=3", "train.save_every=1", "train.keep_checkpoints=null")
    run = harness.train(*common)
    assert_same_run(harness.train(*common, f"run.resume={run.checkpoint(1)}", "data.cache_dir=empty"), run)
    assert harness.command("eval", run.path).status == 0
    assert_equal(run.record["evaluations"][-1]["metrics"]["eval/divergence"], run.column("eval/divergence")[-1])
    assert "top_k" in options or read_jsonl(run.samples_file)[0].keys() >= {"prompt", "reply"}


@pytest.mark.slow
@pytest.mark.parametrize("part", ["fsdp", pytest.param("others", marks=pytest.mark.full)])
def test_ranks_with_different_teachers_and_samples_equal_one_process(harness, models, part):
    """One source has fewer examples in a step than there are ranks."""
    variants = {
        "sampled": ("stage.on_policy=0.5", "stage.max_new_tokens=3", "stage.sft_weight=0.3"),
        "cached": ("stage.top_k=4",),
    }
    engines = (
        ["engine=fsdp"]
        if part == "fsdp"
        else ["engine=ddp", "engine=zero2", "engine=zero3", "engine=fsdp engine.context_parallel=2"]
    )
    jobs = {
        name: two_sources(models("qwen3"), models(seed=1), "train.batch_size=4", "train.max_steps=2", *own)
        for name, own in variants.items()
    }
    cells = {f"{name}{index}": (name, engine) for name in jobs for index, engine in enumerate(engines)}
    train_on_ranks(
        tiny(models(), *jobs[name], *engine.split(), f"run.dir={cell}") for cell, (name, engine) in cells.items()
    )
    alone = {name: harness.train(*overrides) for name, overrides in jobs.items()}
    for cell, (name, _) in cells.items():
        run = RunOutputs(Path(cell))
        assert_equal((run.results(), run.weights()), (alone[name].results(), alone[name].weights()))


def test_another_tokenizer_is_refused_without_weights_and_the_message_names_the_way(harness, models, tmp_path):
    other = shutil.copytree(models(), tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    make_tokenizer(eos="</s>").save_pretrained(other)
    message = harness.refusal(*job(other))
    assert "another vocabulary" in message and "harness predict" in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage.teacher=null", "needs a teacher"),
        ("stage.beta=0.2", "applies to stage.loss=jsd"),
        ("stage.loss=jsd stage.beta=1", "stage.beta"),
        ("stage.on_policy=2", "stage.on_policy"),
        ("stage.teacher_bits=4", "applies to a teacher that stage.teacher names"),
        ("stage.teacher={x:self}", "A source in stage.teacher"),
        ("stage.teacher={default:a/b} stage.teacher_revision=main", "mapping by source"),
        ("stage.teacher_context=missing", "stage.teacher_context names it"),
        ("stage.teacher_context=messages", "the student reads it too"),
    ],
)
def test_bad_settings_are_refused(harness, overrides, message):
    assert message in harness.refusal(*job("self", *overrides.split()))


def test_prompts_alone_need_every_completion_to_be_sampled(harness, models):
    data = f"data.path={stage_rows('grpo', 4)}"
    assert "needs a prompt and a completion" in harness.refusal(*job(models(seed=1), data, "stage.on_policy=0.9"))
    assert np.isfinite(
        compute_loss_and_gradients(
            harness.loop(*job(models(seed=1), data, "stage.on_policy=1", "stage.max_new_tokens=2"))
        )[0]["loss"]
    )


@pytest.mark.slow
def test_the_demo_needs_no_keys_and_can_be_planned(harness):
    run = harness.train("stage=distill", "train.max_steps=8", "optimizer.lr=0.003", "eval.at_start=true")
    assert run.column("eval/divergence")[-1] < run.column("eval/divergence")[0]
    assert harness.command("plan", *tiny(harness.models(), "stage=distill", "stage.on_policy=0.5")).status == 0


@pytest.mark.slow
@pytest.mark.full
def test_it_verifies_with_a_teacher_for_each_source(harness, models):
    result = harness.command("verify", *tiny(models(), *two_sources(models("qwen3"), "self", "stage.on_policy=0.5")))
    assert result.status == 0, result


@pytest.mark.slow
def test_a_pipeline_gives_its_students_the_teacher_that_it_trained(harness, models):
    steps = {
        "teacher": {"params": {"stage": "sft", "method": "full", "data.path": str(stage_rows("sft", 4))}},
        "student": {
            "params": {
                "stage": "distill",
                "+data.sources": f"{{a:{{path:{stage_rows('sft', 4)}}}}}",
                "stage.teacher": "{a:'${run:teacher}'}",
            }
        },
    }
    Path("pipeline.yaml").write_text(yaml.safe_dump({"steps": steps}))
    result = harness.command("sweep", "pipeline.yaml", *tiny(models(), "train.max_steps=1", "run.dir=sweep"))
    assert result.status == 0, result
    (teacher,), (student,) = ([RunOutputs(path) for path in Path("sweep").glob(f"{name}*")] for name in steps)
    assert Path(student.record["teacher_a"]["name"]) == teacher.model.absolute()
