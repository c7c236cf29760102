"""Mistakes that come from other trainers each get our spelling."""

import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from harness.core.settings.registry import get_choices
from harness.settings import option_map
from harness.settings.aggregate import GROUPS
from harness.tracking.regression import describe_regression


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learning_rate=1e-4", "Here that is optimizer.lr."),
        ("+Learning_Rate=1e-4", "Here that is optimizer.lr."),
        ("train.learning_rate=1e-4", "Here that is optimizer.lr."),
        ("--lr 1e-4", "Did you mean optimizer.lr?"),
        ("--learning-rate=1e-4", "Here that is optimizer.lr."),
        ("--optimizer.lr 1e-4", "Did you mean optimizer.lr=VALUE?"),
        ("lora_rank=4", "Here that is method.rank."),
        ("method.r=4", "Here that is method.rank."),
        ("template=llama3", "Here that is model.chat_template."),
        ("gradient_accumulation_steps=4", "Here that is train.batch_size, which counts"),
        ("method.target=all-linear", "method.target=all"),
        ("run.resume=true", "run.resume=must"),
        ("eval.monitor=eval/los eval.patience=1 train.eval_every=1", "Did you mean eval/loss?"),
    ],
)
def test_the_message_has_our_spelling(harness, arguments, message):
    result = harness.command("train", *arguments.split())
    assert result.status == 2 and message in result.err


def test_every_key_in_the_option_map_exists():
    tables = [*option_map.TRL.values(), *option_map.AXOLOTL.values(), *option_map.LLAMA_FACTORY.values()]
    text = " ".join(ours for table in (*tables, option_map.REPLACED) for ours in table.values())
    for group, key in re.findall(r"\b([a-z]+)\.(\w+)", text):
        assert any(key in each.model_fields for each in (GROUPS[group], *get_choices(group).values())), (group, key)


def test_an_experiment_without_its_header_and_a_list_in_a_sweep_file(harness):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("optimizer:\n  lr: 0.1\n")
    assert "first line: # @package _global_" in harness.refusal("-cd", "mine", "experiment=own")
    Path("lists.yaml").write_text("params:\n  seed: [0,1,2]\n  optimizer.lr: [1e-4, 1e-3]\n")
    assert "A YAML list is one value. To sweep, write commas" in harness.command("sweep", "lists.yaml").err


def test_an_unknown_metric_to_monitor_is_caught_before_the_first_step(harness):
    keys = ("eval.monitor=accuracy", "eval.keep=best", "train.eval_every=50", "eval.at_start=false")
    run = harness.train(*keys, status=2)
    assert "eval.monitor" in harness.last.err and not run.column("train/loss")


def test_a_nan_in_the_loaded_weights_is_named(harness, models):
    file = shutil.copytree(models(), Path("damaged")) / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.1.mlp.up_proj.weight"][3, 4] = float("nan")
    save_file(weights, file, {"format": "pt"})
    assert "model.layers.1.mlp.up_proj.weight of" in harness.refusal("model.name=damaged", "train.max_steps=1")
    assert "holds NaN" in harness.last.err and "optimizer.lr" not in harness.last.err


def test_a_run_that_ends_far_worse_says_so(harness):
    job = ("method=full", "train.max_steps=3", "data.max_examples=8", "schedule=constant")
    harness.train(*job, "optimizer.lr=3")
    assert "ends far worse than it began: eval/loss" in harness.last.err
    harness.train(*job, "optimizer.lr=0.001")
    assert "worse" not in harness.last.err


@pytest.mark.parametrize(
    ("name", "values", "is_worse"),
    [
        ("eval/reward", [0.6, 0.9, 0.1], True),
        ("eval/reward", [0.05, 0.0], False),
        ("eval/loss", [0.01, 0.05], False),
        ("train/loss", [2, 2, 2, 9, 9, 9], True),
        ("train/loss", [2, 2, 2, 2, 2, 2, 2, 2, 2, 6], False),
    ],
)
def test_noise_is_not_far_worse(name, values, is_worse):
    assert bool(describe_regression([{name: value} for value in values])) == is_worse
