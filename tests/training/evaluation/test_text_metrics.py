"""ROUGE, BLEU, chrF and pass@k, against their libraries and their definitions."""

import itertools
import statistics

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from harness.stages.rl.rewards.text_overlap import compute_overlap
from harness.storage.run_folder import read_jsonl
from harness.training.evaluation.generative_metrics import estimate_pass_at
from tests.support.tiny.rows import prompts, write_jsonl

SENTENCES = st.lists(st.sampled_from(["the", "Cat", "sat,", "on", "a", "mat.", "7", "it's"]), max_size=8).map(" ".join)


@pytest.mark.slow
@given(SENTENCES, SENTENCES)
def test_an_examples_score_is_the_librarys(text, reference):
    from rouge_score.rouge_scorer import RougeScorer

    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, text)
    expected = {name.removesuffix("L"): score.fmeasure for name, score in rouge.items()}
    expected |= {"bleu": sacrebleu.sentence_bleu(text, [reference]).score}
    expected |= {"chrf": sacrebleu.sentence_chrf(text, [reference]).score}
    assert {name: compute_overlap(name, text, reference) for name in expected} == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["Кошка сидит на окне дома", "猫坐在垫子上"])
def test_a_perfect_completion_has_the_full_score_in_any_script(text):
    assert [compute_overlap(name, text, text) for name in ("rouge", "bleu", "chrf")] == pytest.approx([1, 100, 100])


@pytest.mark.slow
def test_bleu_and_chrf_are_those_of_the_whole_test_set(harness):
    job = ("train.max_steps=0", "data.eval_fraction=0", "eval.max_new_tokens=12")
    write_jsonl("test.jsonl", [row | {"completion": "a"} for row in prompts(6)])

    def evaluate():
        run = harness.train(*job, "data.test_path=test.jsonl", "eval.metrics=[bleu,chrf,rouge]")
        return run.record["metrics"], [line["reply"] for line in read_jsonl(run.predictions / "test-step-0.jsonl")]

    _, texts = evaluate()
    references = [text[index:].strip() + " and more" * index for index, text in enumerate(texts)]
    write_jsonl("test.jsonl", [row | {"completion": text} for row, text in zip(prompts(6), references, strict=True)])
    metrics, texts = evaluate()
    assert 0 < metrics["test/chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    assert 0 < metrics["test/bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    scores = [compute_overlap("rouge", *pair) for pair in zip(texts, references, strict=True)]
    assert 0 < metrics["test/rouge"] == pytest.approx(statistics.fmean(scores))


def share_of_subsets_that_pass(passes, k):
    return statistics.fmean(any(subset) for subset in itertools.combinations(passes, k))


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_the_estimate_is_the_share_of_subsets_with_a_pass(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert estimate_pass_at(k, len(passes), sum(passes)) == pytest.approx(share_of_subsets_that_pass(passes, k))


def test_pass_at_k_counts_the_sampled_completions_of_each_prompt(harness, tmp_path):
    (tmp_path / "own.py").write_text(
        "import json\n"
        "def odd(completions, id):\n"
        "    scores = [len(str(completion)) % 3 == 0 for completion in completions]\n"
        "    with open('scores.jsonl', 'a') as file:\n"
        "        file.writelines(json.dumps({'id': n, 'passed': s}) + '\\n' for n, s in zip(id, scores))\n"
        "    return list(map(float, scores))\n"
    )
    write_jsonl("test.jsonl", [row | {"completion": "a", "id": index} for index, row in enumerate(prompts(4))])
    keys = ("eval.metrics=own.py:odd", "eval.pass_at=[1,3]", "eval.completions=5", "eval.max_new_tokens=3")
    run = harness.train("train.max_steps=0", "data.eval_fraction=0", "data.test_path=test.jsonl", *keys)
    sampled = read_jsonl(tmp_path / "scores.jsonl")[4:]  # after the greedy ones
    by_prompt = [[line["passed"] for line in sampled if line["id"] == index] for index in range(4)]
    assert list(map(len, by_prompt)) == [5] * 4
    expected = [statistics.fmean(share_of_subsets_that_pass(passes, k) for passes in by_prompt) for k in (1, 3)]
    assert [run.record["metrics"][f"test/odd_pass@{k}"] for k in (1, 3)] == pytest.approx(expected)
    assert 0 < expected[0] < expected[1]
