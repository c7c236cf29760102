"""`harness predict`, against plain transformers and sentence-transformers."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import api
from harness.core.sampler import Sample
from harness.execution.generation.local_sampler import LocalSampler
from harness.inference.prediction.predictors import CompletionPredictor
from harness.storage.run_folder import read_jsonl
from tests.support.reference import assert_equal
from tests.support.tiny.embedding import make_sentence_transformer
from tests.support.tiny.language_models import load_plain, make_tokenizer
from tests.support.tiny.rows import assistant, pairs, prompts, user, write_jsonl
from tests.support.tiny.vision import make_vision_model

ON_CPU = ("engine.device=cpu", "train.precision=fp32")


def predict(harness, model, rows, *arguments, out="out.jsonl"):
    file = write_jsonl("rows.jsonl", rows) if isinstance(rows, list) else rows
    result = harness.command("predict", model, file, "--out", out, *ON_CPU, *arguments)
    assert result.status == 0, result.err
    return read_jsonl(Path(out))


def test_each_row_comes_back_with_what_transformers_decodes(harness, models):
    rows = [row | {"id": index} for index, row in enumerate(prompts(5))]
    lines = predict(harness, models("llama_terse"), rows, "--max-new-tokens", 6, "--batch-size", 1)
    model, tokenizer = load_plain(models("llama_terse")), make_tokenizer()
    for row, line in zip(rows, lines, strict=True):
        inputs = tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True, return_tensors="pt")
        padding = list(range(len(tokenizer), model.config.vocab_size))
        whole = model.generate(**inputs, max_new_tokens=6, do_sample=False, suppress_tokens=padding)
        ids = whole[0, inputs["input_ids"].shape[1] :].tolist()
        stops = ids[-1] % 5 == 0
        text = tokenizer.decode(ids[:-1] if stops else ids, skip_special_tokens=True)
        ending = {"finish_reason": "stop" if stops else "length"} | ({} if stops and text.strip() else {"label": False})
        assert line == row | {"completion": text} | ending


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"question": "how many", "answer": "OLD"}, ()),
        ({"prompt": "how many", "completion": "OLD", "label": False}, ()),
        ({"messages": [user("blue"), assistant("7"), user("how many"), assistant("OLD")]}, ()),
        ({"conversations": [{"from": "human", "value": "how many"}, {"from": "gpt", "value": "OLD"}]}, ()),
        ({"chosen": [user("how many"), assistant("OLD")], "rejected": [user("how many"), assistant("OLDER")]}, ()),
        ({"Frage": "how many", "output": "OLD"}, ("data.columns.prompt=Frage", "data.system_prompt=water")),
    ],
)
def test_the_output_trains_on_the_new_completion_and_loses_no_column(harness, models, monkeypatch, row, overrides):
    ids = np.array(make_tokenizer().encode("the capital<|im_end|>", add_special_tokens=False))
    monkeypatch.setattr(LocalSampler, "sample", lambda self, requests: [[Sample(ids, np.zeros(len(ids)), "stop")]])
    (line,) = predict(harness, models(), [row | {"topic": "x"}], *overrides)
    assert (row | {"topic": "x"}).items() <= (line | line.get("original", {})).items()
    (example,) = harness.inputs("data.path=out.jsonl", "stage.last_reply_only=true").dataset.examples("train")
    ids, supervised = example.sequences[0]
    tokenizer = make_tokenizer()
    assert tokenizer.decode(ids[supervised], skip_special_tokens=True) == line["completion"] == "the capital"
    assert "user\nhow many<|im_end|>" in tokenizer.decode(ids) and "OLD" not in tokenizer.decode(ids)
    assert ("water" in tokenizer.decode(ids)) == bool(overrides)


def test_a_completion_that_is_empty_or_cut_off_is_not_trained_on(harness, models):
    lines = predict(harness, models("llama_terse"), prompts(6), "--max-new-tokens", 4, "-n", 4)
    kinds = Counter(line["finish_reason"] if line["completion"].strip() else "empty" for line in lines)
    assert len(kinds) == 3 and harness.inputs("data.path=out.jsonl").dataset.size("train") == kinds["stop"]


def test_an_interrupted_job_goes_on_to_the_same_file_and_overwrites_nothing(harness, models, monkeypatch):
    options = ("-n", 2, "--batch-size", 2, "--max-new-tokens", 3)
    whole = predict(harness, models(), prompts(10), *options, out="whole.jsonl")
    assert len(whole) == 20 and len({line["completion"] for line in whole}) > 10
    numbers = []

    def interrupt_once(self, rows, *others, original=CompletionPredictor.predict, **options):
        numbers.append(rows[0].number)
        if numbers == [0, 4]:
            raise KeyboardInterrupt
        return original(self, rows, *others, **options)

    monkeypatch.setattr(CompletionPredictor, "predict", interrupt_once)
    command = ("predict", models(), "rows.jsonl", "--out", "out.jsonl", *ON_CPU, *options)
    assert harness.command(*command).status and not Path("out.jsonl").exists()
    with Path("out.jsonl.partial").open("a") as file:
        file.write('{"half a li')
    assert "from another model, file or options" in harness.command(*command, "--seed", 1).err
    assert harness.command(*command).status == 0
    assert (read_jsonl(Path("out.jsonl")), numbers) == (whole, [0, 4, 4, 8])
    assert "exists" in harness.command(*command).err


@pytest.mark.slow
def test_a_reward_model_gives_scores_and_an_embedding_model_vectors(harness, models):
    from sentence_transformers import SentenceTransformer

    run = harness.train("stage=rm", "train.max_steps=2", "optimizer.lr=0.01")
    pair, single = predict(harness, run.path, [pairs(1)[0], {"prompt": "a", "completion": "b", "score": 9}])
    model, tokenizer = api.load(run.path, device="cpu")

    def score(prompt, completion):
        with torch.no_grad():
            return model(
                **tokenizer.apply_chat_template([user(prompt), assistant(completion)], return_tensors="pt")
            ).logits.item()

    expected = [score(pair["prompt"], pair["chosen"]), score(pair["prompt"], pair["rejected"]), score("a", "b")]
    assert_equal([pair["chosen_score"], pair["rejected_score"], single["score"]], expected)
    assert single["original"] == {"score": 9}
    encoder = make_sentence_transformer(models)
    lines = predict(harness, encoder, [{"Text": "blue water"}, {"Text": "7"}], out="vectors.jsonl")
    vectors = SentenceTransformer(str(encoder), device="cpu").encode(["blue water", "7"], convert_to_tensor=True)
    assert_equal(torch.tensor([line["embedding"] for line in lines]), vectors)


@pytest.mark.slow
def test_a_vlm_sees_the_images_and_its_output_trains(harness, models):
    vlm = make_vision_model(models, "idefics3")
    lines = predict(harness, vlm, "demo:shapes", "data.max_examples=3", "--max-new-tokens", 3, "--temperature", 1)
    write_jsonl("out.jsonl", [line | {"label": True} for line in lines])  # a random model's are cut off
    assert len(lines) == harness.inputs(f"model.name={vlm}", "data.path=out.jsonl").dataset.image_count("train") == 3


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_ranks_write_what_one_does(harness, models, engine):
    options = ("-n", 2, "--max-new-tokens", 5)
    alone = predict(harness, models("llama_terse"), prompts(5), *options, out="alone.jsonl")
    assert (
        predict(harness, models("llama_terse"), prompts(5), *options, f"engine={engine}", "engine.processes=2") == alone
    )


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"prompt": "a"}, {"title": "b"}], (), "line 2"),
        ([{"prompt": "a"}], ("--max-new-tokens", 9999), "the model takes 2,048"),
        ([{"prompt": "a"}], ("optimizer.lr=1",), "does not apply to predictions"),
        ([{"prompt": "a"}], ("-n", 2, "--temperature", 0), "decodes greedily"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(harness, models, rows, arguments, message):
    result = harness.command("predict", models(), write_jsonl("rows.jsonl", rows), "--out", "out.jsonl", *arguments)
    assert result.status == 2 and message in result.err
    assert not list(Path().glob("*out.jsonl*"))
