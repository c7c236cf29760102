"""Rows with images."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies
from PIL import Image

from harness.core.types import Example, Tokens
from harness.data.sampling.batch_sampler import BatchSampler
from harness.storage import images
from tests.support.data import mark_supervised
from tests.support.tiny.rows import write_jsonl
from tests.support.tiny.vision import draw_captioned_images, make_vision_model, mixed_rows

IMAGE = "▩" * 9
CAPTIONS = "model.chat_template=llava_pretrain"


@pytest.fixture
def vlm(models):
    return f"model.vision_tower={make_vision_model(models, 'clip')}"


@pytest.fixture
def shown(harness, vlm):
    """Each row's text, with what is trained on in «»."""

    def texts(rows, *overrides):
        file = rows if isinstance(rows, str) else write_jsonl("rows.jsonl", rows)
        inputs = harness.inputs(vlm, f"data.path={file}", *overrides)
        tokenizer = inputs.meta_model.tokenizer
        token = tokenizer.convert_tokens_to_ids("<image>")
        sequences = [example.sequences[0] for example in inputs.dataset.examples("train")]
        assert not any((ids == token).any() or supervised[ids < 0].any() for ids, supervised in sequences)
        tokenizer.add_tokens(["▩"])
        return [
            mark_supervised(Tokens(np.where(ids < 0, len(tokenizer) - 1, ids), mask), tokenizer)
            for ids, mask in sequences
        ]

    return texts


def llava(image, *turns):
    speakers = ("human", "gpt") * len(turns)
    turns = [{"from": speaker, "value": text} for speaker, text in zip(speakers, turns, strict=False)]
    return {"id": "7", "conversations": turns} | ({"image": image} if image else {})


def test_every_spelling_of_a_row_gives_the_same_tokens(harness, vlm):
    ((name, _),) = draw_captioned_images(1)
    content = Path(name).read_bytes()
    answer = {"role": "assistant", "content": "A heron."}
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"

    def parts(image):
        return [{"role": "user", "content": [image, {"type": "text", "text": "Which?"}]}, answer]

    greeted = llava(name, "<image>\nWhich?", "A heron.")
    greeted["conversations"].insert(0, {"from": "gpt", "value": "Hello"})
    rows = [
        llava(name, "<image>\nWhich?", "A heron."),
        llava([name], "Which?\n<image>", "A heron."),
        greeted,
        {"messages": [{"role": "user", "content": "<image>Which?"}, answer], "images": [name]},
        {"messages": parts({"type": "image"}), "images": [name]},
        {"messages": parts({"type": "image", "text": None, "image": f"file://{Path(name).absolute()}"})},
        {"messages": parts({"type": "image_url", "image_url": {"url": uri}})},
        {"question": "Which?", "answer": "A heron.", "Image": f" .\\{name}"},
    ]
    Path("rows.json").write_text(json.dumps(rows, indent=2))
    Path("rows.csv").write_text(f"prompt;completion;images\nWhich?;A heron.;{name}\n")
    embedded = {"prompt": "Which?", "completion": "A heron.", "image": {"bytes": content, "path": None}}
    pq.write_table(pa.Table.from_pylist([embedded]), "rows.parquet")
    examples = list(harness.inputs(vlm, "data.path=rows.*").dataset.examples("train"))
    assert len(examples) == len(rows) + 2
    assert len({tuple(map(bytes, example.sequences[0])) for example in examples}) == 1


def test_several_images_captions_and_text_among_them(shown):
    first, second = (name for name, _ in draw_captioned_images(2))
    rows = [
        llava([first, second], "Is <image>\n like <image>?", "No."),
        llava([first, second], "<image>\nThis?", "A.", "And this? <image>", "B."),
        llava(None, "What is <image> or <video>?", "A tag."),
        {"image": first, "caption": "A heron."},
    ]
    assert shown(rows, "model.chat_template=llava", "model.system_prompt=''") == [
        f"USER: Is {IMAGE}\n like {IMAGE}\n? ASSISTANT:« No.<|im_end|>»",
        f"USER: {IMAGE}\nThis? ASSISTANT:« A.<|im_end|>»USER: {IMAGE}\nAnd this? ASSISTANT:« B.<|im_end|>»",
        "USER: What is <image> or <video>? ASSISTANT:« A tag.<|im_end|>»",
        f"USER: {IMAGE}\n ASSISTANT:« A heron.<|im_end|>»",
    ]
    assert shown(rows[1:2], "data.ignore_images=true", "model.chat_template=llava", "model.system_prompt=''") == [
        "USER: This? ASSISTANT:« A.<|im_end|>»USER: And this? ASSISTANT:« B.<|im_end|>»"
    ]


@pytest.mark.slow
def test_the_prompt_formats(shown, harness):
    rows = [llava(next(draw_captioned_images(1))[0], "<image>\nWhich?", "A heron.")]
    assert shown(rows, CAPTIONS) == [f"{IMAGE}«A heron.\n»"]
    endings = {"llama": "</s>", "gemma": "<eos>", "phi": "<|endoftext|>", "qwen2_base": "<|endoftext|>"}
    for name, ending in (endings | {"qwen2_instruct": "<|im_end|>"}).items():
        texts = shown(rows, f"model.chat_template=llava_{name}", """model.system_prompt='Say "{{ 1 }}" -%}'""")
        # Where the ending is no token of this tokenizer, generation could not stop at it, so the end token follows.
        trained = f" A heron.{ending.removesuffix('<|im_end|>')}<|im_end|>"
        assert texts == [f'Say "{{{{ 1 }}}}" -%}} USER: {IMAGE}\nWhich? ASSISTANT:«{trained}»']


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        (llava("absent.png", "<image>", "A."), (), "absent.png is not there. Check the path and data.image_folder"),
        (llava("short.png", "<image>", "A."), (), "short.png is damaged"),
        (llava("rows.jsonl", "<image>", "A."), (), "is no image in JPEG"),
        (llava("huge.png", "<image>", "A."), (), "over the limit of 80,000,000 pixels"),
        (llava("https://example.invalid/a.png", "<image>", "A."), (), "we fetch no images"),
        (llava("good.png", "<image><image>", "A."), (), "2 <image> markers for 1 images"),
        (llava("good.png", "Which?", "A."), (), "0 <image> markers for 1 images"),
        (llava("good.png", "Which?", "<image>"), (), "outside the user's questions"),
        (llava("good.png", "<image>", "A.", "And?"), (), "a question that has no answer"),
        (
            llava(["good.png"] * 2, "<image>", "A.", "<image>", "B."),
            (CAPTIONS, "data.max_length=16"),
            "inside an image",
        ),
        (
            llava(["good.png"] * 3, "<image>" * 3, "A."),
            (CAPTIONS, "data.max_length=27"),
            "leaves no room for the answer",
        ),
        ({"image": "good.png", "text": "A."}, ("stage=pt",), "cannot pack"),
        (llava("good.png", "<image>", "A."), ("model.vision_tower=null",), "the model takes no images"),
    ],
)
def test_a_bad_row_is_named_before_training(harness, vlm, row, overrides, message):
    Path(next(draw_captioned_images(1))[0]).rename("good.png")
    Path("short.png").write_bytes(Path("good.png").read_bytes()[:-40])
    if "huge" in str(row):
        Image.new("1", (9000, 9000)).save("huge.png")
    good = {"text": "A."} if "stage=pt" in overrides else llava(None, "A?", "B.")
    file = write_jsonl("rows.jsonl", [good, row])
    refusal = harness.refusal(vlm, f"data.path={file}", "run.dir=run", *overrides)
    assert "rows.jsonl, line 2" in refusal and message in refusal, refusal
    assert not Path("run").exists()


@pytest.mark.slow
def test_cached_tokens_follow_the_images(harness, vlm):
    (name, _), (other, _) = draw_captioned_images(2)
    file = write_jsonl("elsewhere/rows.jsonl", [llava(each, "<image>", "A.") for each in (name, "late.png")])

    def ids():
        inputs = harness.inputs(vlm, f"data.path={file}", "data.image_folder=.", "data.on_invalid=skip")
        return [example.sequences[0].ids.min() for example in inputs.dataset.examples("train")]

    (first,) = ids()
    Path("late.png").write_bytes(Path(name).read_bytes())
    assert ids() == [first, first]
    Path(other).replace(name)
    assert ids()[0] != first == ids()[1]
    Path(name).unlink()
    assert ids() == [first]


@pytest.mark.slow
def test_an_image_that_changes_under_a_run_stops_it(harness, vlm):
    overrides = (vlm, f"data.path={mixed_rows()}", "train.max_steps=1")
    run = harness.train(*overrides)
    loop = harness.loop(*overrides, "data.feature_cache_gb=0")
    Path("picture-0-1.png").replace("picture-0-0.png")
    Path("picture-0-1.png").write_bytes(Path("picture-0-0.png").read_bytes())
    with pytest.raises(Exception, match=r"picture-0-0\.png has changed since the run began"):
        loop.step(1)
    assert "the data, or its tokens" in harness.refusal(*overrides, "train.max_steps=2", f"run.dir={run.path}")


def test_the_pixels_are_those_that_a_viewer_shows():
    def opened(image, name, **options):
        image.save(name, **options)
        return np.array(images.inspect_image(name).open()).astype(int)

    upright = np.zeros((32, 16, 3), dtype=np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.abs(opened(Image.fromarray(np.rot90(upright)), "turned.jpg", exif=exif) - upright).max() < 8
    assert images.inspect_image("turned.jpg")[-2:] == (16, 32)
    assert (opened(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "clear.png") == 255).all()
    assert (opened(Image.fromarray(np.full((2, 2), 257 * 100, dtype=np.uint16)), "deep.png") == 100).all()


def test_the_rows_of_one_image_stay_on_one_side_of_the_split(harness, vlm):
    rows = [
        llava(name, f"<image>{question}", "A.")
        for name, _ in draw_captioned_images(8)
        for question in ("Which?", "Why?")
    ]
    dataset = harness.inputs(vlm, f"data.path={write_jsonl('rows.jsonl', rows)}", "data.eval_fraction=0.25").dataset
    train, held_out = ({row.sequences[0].ids.min() for row in dataset.examples(role)} for role in ("train", "eval"))
    assert (len(train), len(held_out), train & held_out) == (6, 2, set())


@given(
    strategies.lists(strategies.booleans(), min_size=1, max_size=40), strategies.integers(1, 6), strategies.booleans()
)
def test_grouping_by_modality_mixes_only_the_pooled_batches(has_image, size, shuffle):
    class Rows:
        rows = np.arange(len(has_image))
        weight = 1
        origin = SimpleNamespace(source="default")
        table = SimpleNamespace(
            image_counts=lambda: np.array(has_image), in_epoch=lambda row, epoch: Example((), id=row)
        )

    batches = BatchSampler([Rows], size, 0, shuffle, by_modality=True)
    epoch = [[example.id for example in batches.at(step + 1)] for step in range(batches.steps_in(1))]
    assert sorted(row for batch in epoch for row in batch) == list(Rows.rows)
    assert all(len(batch) == size for batch in epoch[:-1])
    assert all(len({has_image[row] for row in batch}) == 1 for batch in epoch[1:-1])


@pytest.mark.slow
def test_preview_and_plan_count_image_tokens(harness, models):
    options = (f"model.name={make_vision_model(models, 'llava')}", f"data.path={mixed_rows()}")
    preview = harness.command("preview", *options).out
    assert "9 for images" in preview and "[9 tokens of picture-0-0.png]" in preview and "6 images" in preview
    frozen, trained = (harness.command("plan", *options, f"method.parts.tower={way}").out for way in ("frozen", "lora"))
    assert "54 of those in an epoch are image tokens" in frozen
    printed = (plan.partition("activations")[2].split()[:2] for plan in (frozen, trained))
    sizes = [float(number) * {"KiB": 1, "MiB": 1024}[unit] for number, unit in printed]
    assert sizes[0] < sizes[1]
