import re

import pytest
import torch

from tests.support import reference
from tests.support.gradients import copy_weights, find_changed_weights
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.language_models import DECODER, load_plain, save_model

TOKENS = torch.arange(5, 30)[None]


@pytest.mark.parametrize(
    ("family", "overrides", "pattern"),
    [
        ("llama_deep", "", r"model\.layers\.[23]\..*"),
        ("llama_deep", "method.layers=-1 method.modules=mlp", r"model\.layers\.0\.mlp\..*"),
        (
            "llama_deep",
            "method.layers=9 method.modules=[self_attn,input_layernorm]",
            r".*\.(self_attn|input_layernorm)\..*",
        ),
        ("llama_deep", "method.layers=0 method.extra_modules=[norm,lm_head]", r"model\.norm\.weight|lm_head\.weight"),
        ("llama_deep", "method.llama_pro=true", r"model\.layers\.[13]\..*"),
        ("mixtral", "method.layers=1", r"model\.layers\.1\..*"),  # and not expert 1 of layer 0
        ("gpt2", "method.layers=-1 method.extra_modules=ln_f", r"transformer\.(h\.0|ln_f)\..*"),
    ],
)
def test_exactly_the_chosen_parameters_move(harness, models, family, overrides, pattern):
    run = harness.train("method=freeze", f"model.name={models(family)}", "train.max_steps=2", *overrides.split())
    before = copy_weights(load_plain(models(family)))
    assert find_changed_weights(before, copy_weights(load_plain(run.model))) == {
        name for name in before if re.fullmatch(pattern, name)
    }


def test_its_gradients_are_those_of_the_whole_model_and_no_pass_goes_below_them(harness, models):
    loop = harness.loop(
        "method=freeze", "method.layers=1", "train.gradient_checkpointing=true", "data.feature_cache_gb=0"
    )
    below = []
    loop.executor.engine.policy.blocks()[0].register_forward_hook(
        lambda _, __, output: below.append(output.requires_grad)
    )
    _, gradients = compute_loss_and_gradients(loop)
    model = load_plain(models())
    expected = reference.compute_gradients(model, reference.sft_loss(model, loop.batches.at(1)))
    assert_equal(gradients, {name: value for name, value in expected.items() if ".layers.1." in name})
    assert below and not any(below)


def test_a_partly_frozen_model_is_saved_in_one_dtype(harness):
    run = harness.train("method=freeze", "method.layers=-1", "train.precision=bf16", "train.max_steps=1")
    assert {weight.dtype for weight in run.weights().values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.default_cases(3)
@pytest.mark.parametrize("family", ["llama_tied", "qwen", "gemma2", "gpt2", "mixtral", "bloom", "lfm2"])
def test_new_layers_leave_the_logits_as_they_were_and_only_they_train(harness, models, family):
    options = ("method=llama_pro", f"model.name={models(family)}", "schedule=constant")
    original = load_plain(models(family))
    start = harness.train(*options, "optimizer.lr=0", "train.max_steps=1")
    expanded = load_plain(start.model)
    assert expanded.config.num_hidden_layers == 4
    assert torch.equal(expanded(TOKENS).logits, original(TOKENS).logits)
    assert torch.equal(*(model.generate(TOKENS, max_new_tokens=4, do_sample=False) for model in (expanded, original)))
    trained = harness.train(*options, "train.max_steps=2")
    assert {re.search(r"\.(\d)\.", name)[1] for name in find_changed_weights(start.weights(), trained.weights())} == {
        "1",
        "3",
    }
    from_checkpoint = harness.train(
        f"model.name={trained.checkpoint(2)}", "method=full", "optimizer.lr=0", "train.max_steps=1"
    )
    assert_equal(from_checkpoint.weights(), trained.weights())


@pytest.mark.slow
def test_lora_on_new_layers_alone_is_saved_with_the_expanded_base(harness, models):
    options = ("method.llama_pro=true", "model.expand_layers=2", f"model.name={models('llama_deep')}")
    run = harness.train(*options, "train.max_steps=2", "optimizer.lr=0.01")
    assert {re.search(r"\.(\d)\.", name)[1] for name in run.weights()} == {"2", "5"}
    further = harness.loop(f"model.name={run.checkpoint(2)}").executor.engine.policy.unpacked_lm()
    assert_equal(load_plain(run.model)(TOKENS).logits, further(TOKENS).logits)
    longer = harness.train(f"model.name={run.checkpoint(2)}", "optimizer.lr=0", "train.max_steps=1")
    assert_equal(load_plain(longer.model)(TOKENS).logits, further(TOKENS).logits)
    assert_equal(
        harness.loop(f"model.name={longer.checkpoint(1)}").executor.engine.policy.unpacked_lm()(TOKENS).logits,
        further(TOKENS).logits,
    )


def test_a_model_that_new_layers_would_change_is_refused(harness, tmp_path):
    normed_last = {"do_layer_norm_before": False, "ffn_dim": 48, "word_embed_proj_dim": 32}
    by_depth = {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}
    for kind, options in (("opt", DECODER | normed_last), ("gpt2", by_depth)):
        model = save_model(tmp_path / kind, kind, options)
        assert f"would change a {kind} model" in harness.refusal("method=llama_pro", f"model.name={model}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.modules=attn", "Choices: all, input_layernorm, mlp, post_attention_layernorm, self_attn."),
        ("method.modules=q_proj", "there is no 'q_proj'"),
        ("method.extra_modules=mlp", "Choices: embed_tokens, lm_head, norm."),
        ("method.layers=0", "leaves nothing to train"),
        ("method.llama_pro=true method.layers=-2", "must be positive"),
        ("method.llama_pro=true method.layers=3", "method.layers=3 does not divide the 2 layers"),
        ("model.expand_layers=3", "must divide the model's 2 layers. Use 1, 2."),
    ],
)
def test_mistakes(harness, overrides, message):
    assert message in harness.refusal("method=freeze", *overrides.split())
