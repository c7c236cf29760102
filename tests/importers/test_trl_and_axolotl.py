"""`harness import` on the files of TRL and Axolotl."""

import dataclasses
import re
from functools import reduce
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UserError
from harness.importers import trl
from harness.importers.convert import import_file
from harness.settings.composition.composer import Composer
from harness.settings.option_map import AXOLOTL, TRL
from tests.support.fuzzing import VALUES
from tests.support.runs import REPOSITORY, RunOutputs, assert_same_run
from tests.support.tiny.rows import chats, write_jsonl

FOR_TRL = {"model_name_or_path": "some/model", "dataset_name": "some/data"}
FOR_AXOLOTL = {"base_model": "some/model", "datasets": [{"path": "some/data", "type": "chat_template"}]}


def imported(harness, options, *flags, file="theirs.yaml"):
    """Returns our settings, through the printed experiment, and the notes."""
    Path(file).write_text(yaml.safe_dump(options))
    result = harness.command("import", file, *flags)
    assert result.status == 0, result.err
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/moved.yaml").write_text(result.out)
    composer = Composer(config_dirs=[Path("mine")])
    return composer.settings(composer.parse_single(["experiment=moved"])), result.err


def pick(ours, keys):
    return {key: reduce(getattr, key.split("."), ours) for key in keys}


@pytest.mark.slow
def test_both_files_train_as_the_same_settings_typed_by_hand(harness, models):
    rows = str(write_jsonl("rows.jsonl", chats(8)))
    shared = {"lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "learning_rate": "1e-2", "max_steps": 3}
    shared |= {"gradient_accumulation_steps": 2, "warmup_steps": 1, "bf16": False}
    for_trl = {
        "model_name_or_path": str(models()), "datasets": [{"path": "json", "data_files": rows}], "use_peft": True,
        "lora_target_modules": "all-linear", "per_device_train_batch_size": 2, "lr_scheduler_type": "cosine",
        "assistant_only_loss": True, "output_dir": "trl",
    }  # fmt: skip
    for_axolotl = {
        "base_model": str(models()), "datasets": [{"path": rows, "type": "chat_template"}], "adapter": "lora",
        "lora_target_linear": True, "micro_batch_size": 2, "output_dir": "axolotl",
    }  # fmt: skip
    by_hand = harness.train(
        f"data.path={rows}", "method.rank=4", "train.batch_size=4", "optimizer.lr=0.01", "train.max_steps=3",
        "schedule=cosine", "schedule.warmup=1", "seed=42",
    )  # fmt: skip
    for options in (for_trl, for_axolotl):
        imported(harness, options | shared)
        assert harness.command("train", "--config-dir", "mine", "experiment=moved").status == 0, harness.last
        assert_same_run(RunOutputs(Path(options["output_dir"])), by_hand)


@pytest.mark.slow
def test_the_defaults_are_those_of_trls_own_classes(harness):
    import trl as theirs

    def defaults(config):
        return {field.name: field.default for field in dataclasses.fields(config)}

    model = defaults(theirs.ModelConfig)
    for command in trl.LEARNING_RATES:
        own = defaults(getattr(theirs, "RewardConfig" if command == "reward" else f"{command.upper()}Config"))
        ours, _ = imported(harness, FOR_TRL | {"use_peft": True}, "--stage", command)
        keys = TRL["any"] | TRL["lora"] | TRL.get("grpo" if command == "rloo" else command, {})
        keys |= {"max_length": "data.max_length"}
        expected = {key: value for name, key in keys.items() if (value := (own | model).get(name))}
        expected.pop("model.revision", None)
        expected.pop("model.router_loss", None)
        assert pick(ours, expected) == expected, command


@pytest.mark.parametrize(
    ("file", "theirs", "ours"),
    [
        ("dpo.yaml", FOR_TRL | {"loss_type": "ipo", "beta": 0.2, "eval_strategy": "steps", "eval_steps": 5},
         {"stage.loss": "ipo", "stage.beta": 0.2, "method.name": "full", "data.eval_split": "test",
          "train.eval_every": 5}),
        ("a.yaml", FOR_TRL | {"reward_funcs": ["accuracy_reward"], "loss_type": "cispo", "epsilon_high": 4,
                              "num_generations": 4, "gradient_accumulation_steps": 2, "scale_rewards": "none"},
         {"stage.surrogate": "cispo", "stage.ratio_cap": 4, "train.batch_size": 4, "stage.advantage": "unscaled"}),
        ("sft.yaml", FOR_TRL | {"use_peft": True, "load_in_4bit": True, "report_to": ["tensorboard", "mlflow"]},
         {"model.quantization.bits": 4, "method.target": ["q_proj", "v_proj"], "logger.name": "tensorboard+mlflow"}),
        ("a.yaml", FOR_AXOLOTL | {"adapter": "qlora", "lora_r": 32, "val_set_size": 0.05, "wandb_project": "p"},
         {"model.quantization.bits": 4, "method.rank": 32, "data.eval_fraction": 0.05, "logger.project": "p",
          "schedule.name": "cosine", "data.overlong": "drop"}),
        ("a.yaml", FOR_AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3, "fsdp_config": {"offload_params": True}},
         {"stage.loss": "orpo", "stage.beta": 0.3, "engine.name": "fsdp", "engine.offload": True}),
        ("a.yaml", FOR_AXOLOTL | {"rl": "grpo", "trl": {"reward_funcs": ["accuracy_reward"], "beta": 0.01}},
         {"stage.name": "grpo", "stage.beta": 0.01}),
        ("a.yaml", FOR_AXOLOTL | {"datasets": [{"path": "some/data", "type": "completion", "field": "body"}]},
         {"stage.name": "pt", "data.columns": {"text": "body"}}),
        ("a.yaml", FOR_AXOLOTL | {"adapter": "lora", "lora_target_modules": r".*\.\d{1,2}\.mlp\.(up|down)_proj"},
         {"method.target": [r".*\.\d{1,2}\.mlp\.(up|down)_proj"]}),
        ("a.yaml", FOR_AXOLOTL | {"datasets": [{"path": "some/data", "split": "extra[:100]"}], "optimizer": "muon"},
         {"data.split": "extra", "data.max_examples": 100, "optimizer.name": "muon"}),
        ("a.yaml", FOR_AXOLOTL | {"batch_size": 8, "micro_batch_size": 2, "optimizer": "adamw_torch_4bit"},
         {"train.batch_size": 8, "optimizer.name": "adamw_8bit"}),
        ("a.yaml", FOR_AXOLOTL | {"gradient_checkpointing": "offload"}, {"train.offload_activations": True}),
        ("sft.yaml", FOR_TRL | {"activation_offloading": True}, {"train.offload_activations": True}),
    ],
)  # fmt: skip
def test_options(harness, file, theirs, ours):
    assert pick(imported(harness, theirs, file=file)[0], ours) == ours


def test_devices_that_split_a_sequence_count_once_in_the_batch_size(harness):
    theirs = FOR_AXOLOTL | {"context_parallel_size": 4, "micro_batch_size": 3}
    ours, _ = imported(harness, theirs, "--devices", "8")
    assert (ours.engine.context_parallel, ours.train.batch_size) == (4, 6)


@pytest.mark.parametrize("objective", [{"process_reward_model": True}, {"diffusion": {"eps": 0.1}}, {"rl": "ebft"}])
def test_an_objective_that_we_lack_does_not_become_sft(harness, objective):
    Path("theirs.yaml").write_text(yaml.safe_dump(FOR_AXOLOTL | objective))
    result = harness.command("import", "theirs.yaml")
    assert (result.status, result.out) == (2, "")
    assert f"{min(objective)}: " in result.err


def test_no_note_is_about_what_needs_none(harness):
    mapping = {"message_property_mappings": {"role": "from", "content": "value"}}
    _, notes = imported(harness, FOR_AXOLOTL | {"datasets": [{"path": "a/b", "type": "completion"} | mapping]})
    assert "message_property_mappings" not in notes and "excess_length_strategy" not in notes
    _, notes = imported(harness, FOR_AXOLOTL | {"use_ray": True})
    assert "use_ray" in notes and "Did you mean" not in notes


@pytest.mark.parametrize("base", [FOR_TRL | {"packing": True}, FOR_AXOLOTL])
def test_whatever_is_left_out_is_named_and_no_secret_is_printed(harness, base):
    left_out = {"hub_token": "hf_SECRET", "neftune_noise_alpha": 5, "use_liger_kernel": True, "learning_rat": 1}
    _, notes = imported(harness, base | left_out)
    assert all(re.search(rf"^[^:]*\b{name}\b", notes, re.MULTILINE) for name in left_out)
    assert "Did you mean learning_rate" in notes and "SECRET" not in harness.last.out + notes


def test_a_file_of_trl_that_does_not_show_its_trainer(harness):
    Path("theirs.yaml").write_text(yaml.safe_dump(FOR_TRL))
    assert harness.command("import", "theirs.yaml").status == 2 and "Add --stage sft|dpo" in harness.last.err


SOURCE = "".join(file.read_text() for file in (REPOSITORY / "harness/importers").glob("*.py"))
RENAMED = [name for table in (*TRL.values(), *AXOLOTL.values()) for name in table]
OPTIONS = sorted({*re.findall(r'take\("(\w+)"', SOURCE), *RENAMED, "trl"})


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.sampled_from([(FOR_TRL, "sft"), (FOR_TRL, "grpo"), (FOR_AXOLOTL, None), (FOR_AXOLOTL | {"rl": "grpo"}, None)]),
    st.dictionaries(st.sampled_from(OPTIONS), VALUES, max_size=3),
)
def test_any_file_gives_an_experiment_or_a_message(base, options):
    Path("theirs.yaml").write_text(yaml.safe_dump(base[0] | options))
    try:
        experiment = import_file(Path("theirs.yaml"), 1, base[1])
    except UserError as error:
        assert str(error)
    else:
        assert yaml.safe_load(experiment.text)["model"]["name"]
