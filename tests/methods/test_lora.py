import json

import pytest
import torch

from tests.support.tiny.language_models import load_plain

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}

EXPERTS = {"experts", "base_layer"}  # PEFT wraps them once for each stack of weights


def adapted(run):
    return {name.partition(".lora_")[0].rpartition(".")[2] for name in run.weights() if ".lora_" in name}


@pytest.mark.parametrize(
    ("family", "target", "expected"),
    [
        ("llama", "all", ATTENTION | {"gate_proj", "up_proj", "down_proj"}),
        ("llama", "[q_proj,mlp.up_proj]", {"q_proj", "up_proj"}),
        ("llama", "'q_proj, v_proj'", {"q_proj", "v_proj"}),
        ("llama_tied", "[lm_head,embed_tokens]", {"lm_head", "embed_tokens"}),
        ("gpt2", "all", {"c_attn", "c_proj", "c_fc"}),
        ("mixtral", "all", ATTENTION | EXPERTS),
        ("phimoe", "all", ATTENTION | EXPERTS),
    ],
)
def test_the_targets_are_adapted_and_all_of_them_move(harness, models, family, target, expected):
    run = harness.train(f"model.name={models(family)}", f"method.target={target}", "train.max_steps=2")
    assert adapted(run) == expected
    assert all(weight.any() for weight in run.weights().values())
    assert load_plain(run.model)(torch.tensor([[5, 6]])).logits.isfinite().all()


@pytest.mark.parametrize(("overrides", "alpha"), [((), 8), (("method.alpha=0",), 8), (("method.alpha=3",), 3)])
def test_alpha_is_twice_the_rank_unless_given(harness, overrides, alpha):
    run = harness.train("method.rank=4", "train.max_steps=1", *overrides)
    config = json.loads((run.model / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, alpha)


def test_extra_modules_are_matched_by_whole_names(harness):
    run = harness.train("method.extra_modules=norm", "train.max_steps=1")
    assert [name for name in run.weights() if "lora_" not in name] == ["base_model.model.model.norm.weight"]


def test_a_mistyped_target_is_refused_before_weights_load(harness, models, tmp_path):
    import shutil

    weightless = shutil.copytree(models(), tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    message = harness.refusal(f"model.name={weightless}", "method.target=[q_proj,v_prj]")
    assert "'v_prj'" in message and "Did you mean v_proj?" in message
    assert "matches no whole name" in harness.refusal(f"model.name={weightless}", "method.target='(q|v)_proj'")
    assert "not a valid regular expression" in harness.refusal(f"model.name={weightless}", "method.target='.*(q_proj'")
    assert "no safetensors weights" in harness.refusal(f"model.name={weightless}")
