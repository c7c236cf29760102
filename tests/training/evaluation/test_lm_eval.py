"""Our answers to lm-evaluation-harness, against those of its own model class."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from transformers import AutoTokenizer

from harness.reporting.example_scores import read_example_scores
from tests.support.reference import assert_equal
from tests.support.tiny.language_models import DECODER, VOCABULARY, load_plain, save_model
from tests.support.tiny.lm_eval_tasks import write_tasks

pytestmark = pytest.mark.slow  # the harness takes seconds to import
# transformers may generate one of the rows that pad an embedding table, which are no tokens. We never do.
UNPADDED = DECODER | {"vocab_size": VOCABULARY}


def their_model(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(load_plain(folder), tokenizer=AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(("shots", "chat"), [(0, False), (2, True)])
def test_every_kind_of_task_scores_as_under_the_harness_itself(harness, tmp_path, shots, chat):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    tasks = write_tasks()
    model = save_model(tmp_path / "model", "llama", UNPADDED)
    keys = (
        f"model.name={model}",
        f"eval.lm_eval=[{','.join(tasks)}]",
        f"eval.lm_eval_shots={shots}",
        f"eval.lm_eval_chat={chat}",
    )
    run = harness.train("train.max_steps=1", "data.max_examples=4", "optimizer.lr=0.01", *keys, "eval.max_examples=4")
    assert "lm_eval/choice/acc" in harness.last.out and not harness.last.err
    options = {"num_fewshot": shots, "apply_chat_template": chat, "limit": 4, "bootstrap_iters": 0}
    manager = TaskManager(include_defaults=False)
    results = simple_evaluate(their_model(run.model), tasks=tasks, task_manager=manager, **options)["results"]
    expected = {
        f"lm_eval/{task}/{key.removesuffix(',none')}": value
        for task, values in results.items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }
    ours = {name: value for name, value in run.record["metrics"].items() if name.startswith("lm_eval/")}
    assert ours == pytest.approx(expected, rel=1e-4) and len(ours) == 6
    scores = read_example_scores(run, run.record)  # it keeps only those whose mean is the logged value
    assert {"lm_eval/choice/acc", "lm_eval/choice/acc_norm", "lm_eval/cloze/acc"} <= scores.keys()
    assert len(scores["lm_eval/choice/acc"].examples) == 4


def test_long_text_greedy_answers_and_stop_strings(harness, tmp_path):
    from harness.training.evaluation.lm_eval_adapter import LmEvalAdapter

    folder = save_model(tmp_path / "short", "llama", UNPADDED | {"max_position_embeddings": 24})
    loop = harness.loop(f"model.name={folder}", "data.max_length=1024")
    ours = LmEvalAdapter(loop.settings.eval, loop.executor, lambda longest: loop.executor, loop.signals)
    theirs = their_model(folder)
    long = "How many days does the water take to reach the capital? " * 4

    def ask(kind, *arguments):
        requests = [SimpleNamespace(args=each) for each in arguments]
        return getattr(ours, kind)(requests), getattr(theirs, kind)(requests)

    assert_equal(*ask("loglikelihood_rolling", (long,), ("blue",)))
    contexts = [long, *(f"{n} is the" for n in range(12))]
    written, expected = ask("generate_until", *((text, {"until": [], "max_gen_toks": 5}) for text in contexts))
    assert written == expected
    stopped, expected = ask("generate_until", *((text, {"until": ["a", "e"], "max_gen_toks": 5}) for text in contexts))
    assert stopped == expected != written
    first, _ = ask("generate_until", *((text, {"until": [], "max_gen_toks": 1}) for text in contexts))
    scores, expected = ask(
        "loglikelihood", *zip(contexts, [f" {text.strip()}" for text in first], strict=True), ("", "a")
    )
    assert_equal(scores, expected)
    assert {is_greedy for _, is_greedy in scores} == {True, False}


@pytest.mark.full
def test_a_task_that_cannot_run_is_refused_before_training(harness):
    (unsafe, broken, _, long) = map(Path, write_tasks())
    assert "does not have 5 few-shot examples" in harness.refusal(f"eval.lm_eval={unsafe}", "eval.lm_eval_shots=5")
    unsafe.write_text(unsafe.read_text() + "unsafe_code: true\n")
    broken.write_text(yaml.safe_dump(yaml.safe_load(broken.read_text()) | {"dataset_kwargs": {"data_files": "/none"}}))
    long.write_text(long.read_text().replace("max_gen_toks: 6", "max_gen_toks: 32768"))
    assert "asks for 32,768 new tokens" in harness.refusal(f"eval.lm_eval={long}")
    assert "runs generated code" in harness.refusal(f"eval.lm_eval={unsafe}")
    assert "a task does not load" in harness.refusal("-m", f"eval.lm_eval={broken}")
    assert "Did you mean hellaswag?" in harness.refusal("eval.lm_eval=helaswag")
    assert not Path("runs").exists()
