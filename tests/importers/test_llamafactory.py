import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UserError
from harness.importers.convert import import_file
from harness.importers.llamafactory.key_map import UNMAPPED
from harness.settings.composition.composer import Composer
from harness.settings.option_map import LLAMA_FACTORY as RENAMED
from tests.support.fuzzing import VALUES
from tests.support.runs import REPOSITORY, RunOutputs, assert_same_run
from tests.support.tiny.rows import chats, pairs, texts, write_jsonl

CATALOGUE = {
    "own": {"file_name": "own.jsonl", "columns": {"prompt": "ask", "response": "say"}},
    "talks": {
        "file_name": "talks.jsonl", "formatting": "sharegpt", "columns": {"messages": "turns"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    },
    "pairs": {
        "file_name": "own.jsonl", "ranking": True, "columns": {"prompt": "ask", "chosen": "say", "rejected": "worse"},
    },
    "votes": {"file_name": "own.jsonl", "columns": {"prompt": "ask", "response": "say", "kto_tag": "liked"}},
    "prose": {"file_name": "prose.jsonl", "columns": {"prompt": "body"}},
    "hub": {"hf_hub_url": "some/set", "subset": "en", "split": "train_sft", "num_samples": 9},
    "odd": {"ms_hub_url": "some/set", "formatting": "sharegpt", "tags": {"user_tag": "customer"}},
    "lost": {"file_name": "lost.json"},
}  # fmt: skip
BASE = {"model_name_or_path": "some/model", "dataset": "own", "do_train": True}


@pytest.fixture(autouse=True)
def their_folder():
    rows = [
        {"ask": row["prompt"], "say": row["chosen"], "worse": row["rejected"], "liked": bool(index % 2), "system": "x"}
        for index, row in enumerate(pairs(8))
    ]
    write_jsonl("data/own.jsonl", rows)
    write_jsonl("data/talks.jsonl", [{"turns": row["messages"]} for row in chats(5)])
    write_jsonl("data/prose.jsonl", [{"body": row["text"]} for row in texts(8)])
    Path("data/dataset_info.json").write_text(json.dumps(CATALOGUE))
    Path("mine/experiment").mkdir(parents=True)


def imported(harness, *flags, file="theirs.yaml", **options):
    """Our settings, through the printed experiment, and the notes."""
    Path(file).write_text(yaml.safe_dump(BASE | options))
    result = harness.command("import", file, *flags)
    assert result.status == 0, result.err
    Path("mine/experiment/moved.yaml").write_text(result.out)
    composer = Composer(config_dirs=[Path("mine")])
    return composer.settings(composer.parse_single(["experiment=moved"])), result.err


def value_of(ours, key):
    for name in key.split("."):
        ours = getattr(ours, name)
    return ours


@pytest.mark.slow
def test_it_trains_as_the_same_settings_typed_by_hand(harness, models):
    imported(
        harness, "--devices=2", model_name_or_path=str(models()), dataset="own, talks",
        lora_rank=4, lora_target="q_proj,v_proj",
        per_device_train_batch_size=1, gradient_accumulation_steps=2, learning_rate="1e-2", max_steps=3, warmup_steps=1,
        lr_scheduler_type="cosine", val_size=0.2, cutoff_len=40, output_dir="saves/out", report_to="none",
    )  # fmt: skip
    assert "Assuming 2 devices" in harness.last.err
    assert harness.command("train", "--config-dir", "mine", "experiment=moved").status == 0, harness.last
    own = write_jsonl("own.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(8)])
    talks = write_jsonl("talks.jsonl", chats(5))
    by_hand = harness.train(
        f"data.sources=[{own},{talks}]", "method.rank=4", "method.target=[q_proj,v_proj]",
        "train.batch_size=4", "optimizer.lr=0.01", "train.max_steps=3", "schedule.warmup=1", "data.eval_fraction=0.2",
        "data.max_length=40", "seed=42",
    )  # fmt: skip
    assert_same_run(RunOutputs(Path("saves/out")), by_hand)


@pytest.mark.slow
def test_every_stage_reads_the_columns_that_the_catalogue_names(harness, models):
    common = {"model_name_or_path": str(models()), "max_steps": 1, "report_to": "none", "cutoff_len": 32}
    stages = {"pt": "prose", "rm": "pairs", "dpo": "pairs", "kto": "votes", "ppo": "own"}
    for stage, name in stages.items():
        more = {"reward_model": "rm", "max_new_tokens": 2} if stage == "ppo" else {}
        imported(harness, **common, **more, stage=stage, dataset=name, eval_dataset=name, output_dir=stage)
        assert harness.command("train", "--config-dir", "mine", "experiment=moved").status == 0, harness.last
        assert RunOutputs(Path(stage)).read_config()["stage"]["name"] == stage and RunOutputs(Path(stage)).column(
            "eval/loss"
        )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {},
            {"optimizer.lr": 5e-5, "schedule.name": "linear", "seed": 42, "train.batch_size": 8, "method.name": "lora",
             "data.max_length": 2048, "train.precision": "fp32", "train.gradient_checkpointing": True},
        ),
        (
            {"stage": "ppo", "reward_model": "some/reward", "top_k": 7},
            {"stage.temperature": 0.95, "stage.top_p": 0.7, "stage.top_k": 7},
        ),
        (
            {"finetuning_type": "freeze", "use_galore": True, "galore_rank": 4, "lora_rank": 64, "pure_bf16": True},
            {"method.name": "galore", "method.rank": 4, "method.layers": 2, "method.scale": 2.0,
             "train.precision": "pure_bf16"},
        ),
        (
            {"finetuning_type": "full", "use_badam": True, "badam_switch_mode": "random", "max_grad_norm": 0},
            {"method.name": "badam", "method.order": "random", "method.layers": None, "train.max_grad_norm": None},
        ),
        (
            {"use_llama_pro": True, "freeze_trainable_layers": 8, "pissa_init": True, "new_special_tokens": "<a>, <b>"},
            {"method.layers": 8, "method.llama_pro": True, "method.pissa_iterations": 16,
             "model.new_tokens": ["<a>", "<b>"]},
        ),
        (
            {"quantization_type": "fp4", "quantization_bit": 4, "optim": "adamw_bnb_8bit", "adam_beta2": 0.95},
            {"model.quantization.type": "fp4", "optimizer.name": "adamw_8bit", "optimizer.betas": (0.9, 0.95)},
        ),
        (
            {"stage": "dpo", "simpo_gamma": 1.5, "pref_loss": "simpo", "pref_ftx": 0.1, "fp16": True},
            {"stage.loss": "simpo", "stage.gamma": 1.5, "stage.sft_weight": 0.1, "train.precision": "fp16"},
        ),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.5},
             "warmup_ratio": 0.1},
            {"schedule.name": "cosine", "schedule.min_lr": 2.5e-5, "schedule.warmup": 0.1},
        ),
        ({"lr_scheduler_type": "constant", "warmup_steps": 5}, {"schedule.warmup": 0}),
        (
            {"val_size": 0.1, "evaluation_strategy": "steps", "logging_steps": 0.1, "max_steps": 50, "save_steps": 20,
             "early_stopping_steps": 2, "load_best_model_at_end": True},
            {"train.eval_every": 5, "train.save_every": 20, "train.keep_checkpoints": None, "eval.patience": 2,
             "eval.keep": "best"},
        ),
        ({"eval_strategy": False, "eval_steps": 5}, {"train.eval_every": None}),
        (
            {"deepspeed": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}},
            {"engine.name": "zero2", "engine.offload": True},
        ),
        ({"deepspeed": {"zero_optimization": {"stage": 0}}}, {"engine.name": "ddp"}),
        ({"fsdp": "full_shard auto_wrap"}, {"engine.name": "fsdp", "engine.offload": False}),
        ({"dataset": "hub"}, {"data.path": "some/set", "data.config": "en", "data.split": "train_sft"}),
        ({"dataset": "a/b", "dataset_dir": "ONLINE"}, {"data.path": "a/b"}),
        ({"template": "alpaca"}, {"model.chat_template": "plain"}),
        ({"default_system": "Be ${brief}."}, {"data.system_prompt": "Be ${brief}."}),
        ({"enable_thinking": False}, {"model.chat_template_kwargs": {"enable_thinking": False}}),
        ({"template": "llama3"}, {"model.chat_template": None}),
        (
            {"finetuning_type": "full", "train_mm_proj_only": True, "train_from_scratch": False},
            {"method.parts.language_model": "frozen", "method.parts.tower": "frozen"},
        ),
        ({"add_tokens": r"${oc.env:HOME},\${a}"}, {"model.new_tokens": ["${oc.env:HOME}", r"\${a}"]}),
    ],
)  # fmt: skip
def test_options_and_their_defaults(harness, theirs, ours):
    result, _ = imported(harness, **theirs)
    assert {key: value_of(result, key) for key in ours} == ours


def test_whatever_is_left_out_is_named_with_its_reason_and_no_secret_is_printed(harness):
    left_out = {
        "hf_hub_token": ("hf_SECRET", "No secret"), "galore_rank": (4, "only for galore"), "packing": (True, "padded"),
        "lora_rnak": (4, "Did you mean lora_rank"), "rope_scaling": ("yarn", "does not have"),
        "val_size": (100, "fraction"),
        "lora_dropout": (7, "method.dropout=7"), "optim": ("lion", "does not have lion"),
        "save_strategy": ("epoch", "steps"),
        "dataset": ("hub,odd,lost,onw", "'customer'"), "report_to": ("comet_ml", "comet_ml"),
    }  # fmt: skip
    _, notes = imported(harness, **{name: value for name, (value, _) in left_out.items()})
    for name, (_, reason) in left_out.items():
        assert re.search(rf"^[^:]*\b{name}\b[^:]*: .*{reason}", notes, re.MULTILINE), name
    for reason in (
        "hub: num_samples",
        "no loading script",
        "lost.json here",
        "Did you mean own",
        "In 0.8.2 it was 1024",
    ):
        assert reason in notes
    assert "SECRET" not in harness.last.out + notes
    _, notes = imported(harness, finetuning_type="full", use_galore=True, deepspeed={"zero_optimization": {"stage": 3}})
    assert "deepspeed: Left out: method=galore does not work with engine=zero3" in notes


def test_a_missing_file_leaves_its_key_to_fill_in_and_never_trains_on_the_demo(harness, models):
    ours, notes = imported(
        harness, model_name_or_path=str(models()), dataset_dir="gone", deepspeed="gone/z3.json", stage="ppo",
        adapter_name_or_path="saves/llama/lora/sft",
    )  # fmt: skip
    assert (ours.data.path, ours.engine.name, ours.stage.reward_model) == ("FILL_IN", "auto", "FILL_IN")
    for missing in ("gone/dataset_info.json", "gone/z3.json", "saves/llama/lora/sft", "Fill in stage.reward_model"):
        assert missing in notes
    assert "data.path=FILL_IN" in harness.command("train", "--config-dir", "mine", "experiment=moved").err


def test_paths_are_found_from_a_folder_above_the_file(harness, tmp_path, monkeypatch):
    Path("examples/lora").mkdir(parents=True)
    Path("examples/z3.json").write_text('{"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}', "utf-16")
    Path("elsewhere/mine/experiment").mkdir(parents=True)
    monkeypatch.chdir("elsewhere")
    ours, _ = imported(harness, file=str(tmp_path / "examples/lora/a.yaml"), deepspeed="examples/z3.json")
    assert (ours.data.path, ours.engine.name) == (str(tmp_path / "data/own.jsonl"), "zero3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model_name_or_path"),
        ("- a", "but a list"),
        ("model_name_or_path: a/b\nexport_dir: out", "does not train"),
        ("model_name_or_path: a/b\ndataset: own\nstage: rlhf", "stage should be 'pt'"),
        ("model_name_or_path: a/b\ndataset: own\nbf16: maybe", "bf16 should be a valid boolean"),
        ("model_name_or_path: a/b\ndataset: own\ndeepspeed: data/own.jsonl", "is not a JSON object"),
    ],
)
def test_what_is_no_training_file(harness, text, message):
    Path("theirs.yaml").write_text(text)
    result = harness.command("import", "theirs.yaml")
    assert (result.status, result.out) == (2, "") and message in result.err


FILES = [
    *(REPOSITORY / "harness/importers/llamafactory").glob("*.py"),
    REPOSITORY / "harness/importers/training_args.py",
]
SOURCE = "".join(file.read_text() for file in FILES)
OPTIONS = sorted({*re.findall(r'take\("(\w+)"', SOURCE), *(name for names in RENAMED.values() for name in names)})
ENTRY_KEYS = st.sampled_from(
    ["file_name", "hf_hub_url", "folder", "formatting", "ranking", "columns", "tags", "prompt"]
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(OPTIONS), VALUES, max_size=2), st.dictionaries(ENTRY_KEYS, VALUES, max_size=1))
def test_any_file_gives_an_experiment_or_a_message(options, entry):
    Path("data/dataset_info.json").write_text(json.dumps({"own": CATALOGUE["own"] | entry}))
    Path("theirs.yaml").write_text(yaml.safe_dump(BASE | options))
    try:
        experiment = import_file(Path("theirs.yaml"), 1)
    except UserError as error:
        assert str(error)
    else:
        assert yaml.safe_load(experiment.text)["model"]["name"]


def test_the_docs_have_every_option_that_it_knows():
    rows = (REPOSITORY / "docs/guides/migrating.md").read_text(encoding="utf-8").splitlines()
    for name, key in (pair for names in RENAMED.values() for pair in names.items()):
        assert any(f"`{name}`" in row and f"`{key}`" in row for row in rows), name
    for name in (*OPTIONS, *" ".join(UNMAPPED.values()).split()):
        assert any(f"`{name}`" in row for row in rows), name
