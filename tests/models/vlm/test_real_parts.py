"""Models from the hub, on photographs."""

import json

import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageTextToText, AutoProcessor

from benchmarks.vision import swapped
from tests.support.reference import assert_equal
from tests.support.tiny.rows import write_jsonl

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.full
def test_smolvlm_takes_lora_steps_from_the_loss_of_plain_transformers(harness, public_data):
    image = public_data / "images/text.png"
    question = "What is this?"
    answer = "Formulas on lined paper."
    file = write_jsonl("rows.jsonl", [{"image": str(image), "question": question, "answer": answer}])
    # Two tiles beside the whole image, in place of eight.
    smaller = {"size": {"longest_edge": 1024}}
    run = harness.train(
        f"model.name={SMOLVLM}",
        "model.image_processor={size:{longest_edge:1024}}",
        f"data.path={file}",
        "train.max_steps=2",
    )
    assert "plain, padded" not in harness.last.out

    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    asking = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([asking, {"role": "assistant", "content": [{"type": "text", "text": answer}]}])
    inputs = processor(text=text.rstrip(), images=[Image.open(image)], return_tensors="pt", **smaller)
    labels = inputs["input_ids"].clone()
    replied = len(processor.tokenizer.encode(f" {answer}<end_of_utterance>"))
    labels[:, :-replied] = -100
    with torch.no_grad():
        assert_equal(run.column("train/loss")[0], model(**inputs, labels=labels).loss.item())
    assert inputs["pixel_values"].shape[1] == 3
    assert run.column("train/loss")[1] < run.column("train/loss")[0]
    assert AutoProcessor.from_pretrained(run.model).image_processor.size["longest_edge"] == 1024


@pytest.mark.full
def test_smollm_with_dinov2_learns_captions_from_the_images(harness, public_data, tmp_path):
    """On four of the photographs, at a quarter of the tower's usual side. A benchmark does all twelve at full size.

    The new connector's first gradients are ill-conditioned: in fp32, plain transformers is 2 to 3% from fp64. Rounding
    therefore shifts the curve by several steps, and the run is long enough to end past its steep part.
    """
    rows = list(map(json.loads, (public_data / "images/captions.jsonl").read_text().splitlines()))
    file = write_jsonl("rows.jsonl", rows[2::3])
    run = harness.train(
        "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", f"model.vision_tower={smaller_dinov2(tmp_path / 'tower')}",
        "model.chat_template=llava_pretrain", "method=connector", "train.max_steps=50", "schedule=constant",
        f"data.image_folder={public_data / 'images'}", f"data.path={file}", f"data.eval_path={file}",
        f"data.test_path={swapped(file, tmp_path)}",
    )  # fmt: skip
    losses = run.record["metrics"]
    assert losses["eval/loss"] < 0.2 * run.column("eval/loss")[0]
    assert losses["test/loss"] > 2 * losses["eval/loss"] + 0.3


def smaller_dinov2(folder):
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    AutoModel.from_pretrained("facebook/dinov2-small").save_pretrained(folder)
    AutoImageProcessor.from_pretrained("facebook/dinov2-small", **sizes).save_pretrained(folder)
    return folder
