"""The example stage that minimises the KL divergence from a teacher."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.models.heads import lm_head
from harness.settings.plugins import import_files
from tests.support.distributed import main, train_on_ranks
from tests.support.exports import export_run
from tests.support.reference import assert_equal, compute_gradients
from tests.support.runs import REPOSITORY, RunOutputs, assert_same_run, compute_loss_and_gradients, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.language_models import DECODER, VOCABULARY, load_plain, save_model
from tests.support.tiny.rows import stage_rows

PLUGINS = REPOSITORY / "examples" / "plugins"
FILE = PLUGINS / "stage" / "teacher_kl.py"
SGD = ("optimizer=sgd", "optimizer.lr=0.05")


@pytest.fixture
def job(models):
    import_files([FILE])
    data = (f"data.path={stage_rows('sft', 6)}", f"data.eval_path={stage_rows('sft', 3)}")
    sizes = ("train.batch_size=3", "train.max_steps=2", "train.micro_batch_tokens=90")
    return ("stage.name=teacher_kl", f"stage.teacher={models(seed=1)}", *data, *sizes)


def compute_plain_kl(student, teacher, examples, temperature=1.0):
    """Returns the mean divergence from whole logits, one example at a time."""
    values = []
    for example in examples:
        ids, supervised = map(torch.tensor, example.sequences[0])
        logits = [model(input_ids=ids.long()[None]).logits[0, :-1][supervised[1:]] for model in (student, teacher)]
        width = min(each.shape[-1] for each in logits)
        own, target = ((each[:, :width] / temperature).log_softmax(-1) for each in logits)
        values.append(torch.nn.functional.kl_div(own, target.detach(), log_target=True, reduction="none").sum(-1))
    return torch.cat(values).mean()


@pytest.mark.parametrize(
    ("student", "teacher"), [("llama", "gemma2"), ("gemma2", "wider"), ("llama", "bloom"), ("bloom", "granite")]
)
def test_loss_and_gradient_equal_those_from_whole_logits(harness, models, monkeypatch, job, student, teacher):
    """Gemma and Granite transform their logits, Bloom is padded, and `wider` has a vocabulary with more padding."""
    monkeypatch.setattr(lm_head, "CPU_CHUNK_LOGITS", 1_500)
    wider = DECODER | {"vocab_size": VOCABULARY + 24}
    folder = save_model(Path("wider").absolute(), "llama", wider) if teacher == "wider" else models(teacher, seed=1)
    overrides = (f"model.name={models(student)}", f"stage.teacher={folder}", "stage.temperature=2", "method=full")
    loop = harness.loop(*job, *overrides)
    means, gradients = compute_loss_and_gradients(loop)
    plain = load_plain(models(student))
    expected = compute_plain_kl(plain, load_plain(folder), loop.batches.at(1), temperature=2.0)
    assert means["loss"] > 0.01
    assert_equal(means["loss"], expected.item())
    assert_equal(gradients, compute_gradients(plain, expected))


def test_no_tensor_has_a_row_of_logits_for_every_token(harness, monkeypatch, job):
    vocab_size = VOCABULARY + 8
    monkeypatch.setattr(lm_head, "get_chunk_logit_count", lambda **_: 2 * 5 * vocab_size)
    loop = harness.loop(*job, "train.micro_batch_tokens=4096")
    hidden_size = DECODER["hidden_size"]
    rows = set()

    class RecordingRows(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            rows.update(each.numel() // vocab_size for each in tensors if vocab_size in each.shape)
            return result

    with RecordingRows():
        compute_loss_and_gradients(loop)
    assert sum(example.target_count for example in loop.batches.at(1)) > 2 * hidden_size
    assert max(rows - {hidden_size}) == 5  # a tensor with `hidden_size` rows is a head's weight


@pytest.mark.slow
def test_the_student_at_step_0_teaches_from_the_adapters_own_base(harness, models, job):
    overrides = ("stage.teacher=null", "method.target=[q_proj,lm_head]")
    loop = harness.loop(*job, *overrides)
    policy = loop.executor.engine.policy
    assert loop.executor.aux_models["teacher"].executor.engine.policy is policy
    plain = load_plain(models())
    torch.manual_seed(0)
    with torch.no_grad():
        for name, layer in policy.lm.named_modules():
            if hasattr(layer, "lora_B"):
                layer.lora_B["default"].weight.normal_(std=0.05)
                plain.get_submodule(name).weight += layer.get_delta_weight("default")
    expected = compute_plain_kl(plain, load_plain(models()), loop.batches.at(1))
    assert expected > 0.01
    assert_equal(compute_loss_and_gradients(loop)[0]["loss"], expected.item())


@pytest.mark.slow
def test_a_run_resumes_evaluates_and_exports(harness, models, job):
    job = (*job, *SGD, "train.save_every=1", "train.keep_checkpoints=null")
    run = harness.train(*job)
    assert run.record["aux_models"] == ["teacher"]
    assert run.record["teacher"]["name"] == str(models(seed=1))
    resume = f"run.resume={run.checkpoint(1)}"
    assert_same_run(harness.train(*job, resume), run)
    assert "the teacher: " in harness.refusal(*job, resume, f"stage.teacher={models(seed=2)}", "run.dir=other")

    assert harness.command("eval", run.path, "--config-dir", PLUGINS).status == 0, harness.last
    measured = json.loads(run.record_file.read_text())["evaluations"][-1]["metrics"]["eval/loss"]
    examples = list(harness.inputs(*job).dataset.examples("eval"))
    expected = compute_plain_kl(
        load_plain(export_run(harness, run.path, "--merge")), load_plain(models(seed=1)), examples
    )
    assert_equal([measured, run.column("eval/loss")[-1]], [expected.item()] * 2)


@pytest.mark.slow
def test_verify_passes(harness, models, job):
    overrides = tiny(models(), "stage=teacher_kl", f"stage.teacher={models(seed=1)}", "engine=fsdp")
    result = harness.command("verify", "--config-dir", PLUGINS, *overrides)
    assert result.status == 0, result
    assert [row[-1] for row in parse_table(result.out, "against one plain run")] == ["ok"] * 5


@pytest.mark.slow
@pytest.mark.full
def test_two_ranks_equal_one_process_on_every_kind_of_engine(harness, models, job, tmp_path):
    """The second job continues an adapter, and its teacher is another adapter on the same base."""
    first, second = (harness.train(*job, *SGD, "optimizer.lr=0.5", f"seed={seed}") for seed in (0, 1))
    jobs = [("method=full",), (f"model.name={first.path}", f"stage.teacher={second.path}")]
    cases = [(engine, index) for engine in ("ddp", "fsdp", "zero3") for index in range(len(jobs))]
    train_on_ranks(
        [
            tiny(models(), *job, *SGD, *jobs[index], f"engine={engine}", f"run.dir={tmp_path / f'{engine}{index}'}")
            for engine, index in cases
        ],
        module="tests.examples.test_teacher_kl",
    )
    alone = [harness.train(*job, *SGD, *each) for each in jobs]
    for engine, index in cases:
        run = RunOutputs(tmp_path / f"{engine}{index}")
        assert (run.record["engine"], run.record["hardware"]["ranks"]) == (engine, 2)
        assert all(run.column("train/grad_norm"))
        assert_equal((run.results(), run.weights()), (alone[index].results(), alone[index].weights()))


if __name__ == "__main__":
    import_files([FILE])
    main()
