"""Exactly the intended parameters move, at their own rates."""

import re

import pytest
import torch

from harness.models.adapters.quantized_layers import QuantizedLinear
from tests.support.gradients import copy_weights, find_changed_weights
from tests.support.reference import assert_equal
from tests.support.runs import compute_loss_and_gradients
from tests.support.tiny.vision import make_vision_model, mixed_rows

RATES = {"language_model": 0.1, "tower": 0.02, "connector": 0.5}
SGD = ("optimizer=sgd", "schedule=constant", "train.max_grad_norm=null", "optimizer.lr=0.1")
OWN_RATES = ("optimizer.tower_lr=0.02", "optimizer.connector_lr=0.5")
SMALL = ("model.vision.queries=2", "model.vision.width=12")
LANGUAGE = r"model\.(language|text)_model\..*|lm_head\..*"
CONNECTOR = r"model\.(multi_modal_projector|connector)\..*"
# Of three layers, the features come from the second.
TOWER = r"model\.vision_tower\.(\w+\.)?(embeddings\.(?!mask_token)|pre_layrnorm|encoder\.layers?\.[01]\.).*"
LORA = r"(?=.*\.lora_[AB]\.)"
WHOLE = r"(?=.*\.modules_to_save\.)"


def part_of(name):
    return "tower" if ".vision_" in name else "language_model" if re.fullmatch(LANGUAGE, name) else "connector"


def assert_moves(harness, overrides, patterns):
    loop = harness.loop(f"data.path={mixed_rows()}", *SGD, *OWN_RATES, *overrides)
    engine = loop.executor.engine
    policy = loop.executor.engine.policy
    for name, parameter in policy.trainable_parameters():  # or A would have no gradient
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    before = copy_weights(policy)
    gradients = compute_loss_and_gradients(loop)[1]
    assert set(gradients) == {name for name in before if any(re.fullmatch(pattern, name) for pattern in patterns)}
    assert all(any(re.fullmatch(pattern, name) for name in gradients) for pattern in patterns)
    assert all(gradient.any() for name, gradient in gradients.items() if not re.search(r"k_proj|\.key|\.query", name))
    loop.rates.apply(engine.optimizer, 1)
    engine.step()
    after = copy_weights(policy)
    assert find_changed_weights(before, after) <= set(gradients)
    for name, gradient in gradients.items():
        torch.testing.assert_close(after[name], before[name] - RATES[part_of(name)] * gradient, rtol=0, atol=1e-6)
    return policy


@pytest.mark.slow
@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("tower", "connector"),
    [("clip", "linear"), ("siglip", "mlp3x_gelu"), ("dinov2", "resampler"), ("siglip", "qformer"), ("clip", "mof_mlp")],
)
def test_every_tower_and_connector_trains(harness, models, tower, connector):
    joining = [f"model.vision_tower={make_vision_model(models, tower)}", f"model.connector={connector}", *SMALL]
    joining += [f"model.second_tower={make_vision_model(models, 'dinov2')}"] * (connector == "mof_mlp")
    assert_moves(harness, [*joining, "method=connector"], [CONNECTOR])
    assert_moves(harness, [*joining, "method=full", "method.parts.tower=full"], [LANGUAGE, TOWER, CONNECTOR])
    adapters = ("method=lora", "method.parts.tower=lora", "train.gradient_checkpointing=true")
    assert_moves(harness, [*joining, *adapters], [f"{LORA}({LANGUAGE})", LORA + TOWER, WHOLE + CONNECTOR])


@pytest.mark.parametrize(
    ("overrides", "patterns"),
    [
        ("method=full", [LANGUAGE, CONNECTOR]),
        ("method=connector method.parts.embeddings=true", [CONNECTOR, r".*embed_tokens\.weight"]),
        ("method=connector method.parts.tower=full method.parts.tower_from_layer=1", [CONNECTOR, r".*tower.*\.1\..*"]),
        ("method=connector method.parts.tower=full method.parts.tower_from_layer=-1", [CONNECTOR]),
        ("method=freeze method.layers=1 method.parts.connector=frozen", [r".*language_model\.layers\.1\..*"]),
        ("method=badam", [r".*language_model\.layers\.0\..*", CONNECTOR]),
        ("method=lora", [f"{LORA}({LANGUAGE})"]),
        ("method=lora method.target=[q_proj] method.bias=all", [LORA + r".*language_model.*q_proj.*"]),
        ("method=lora method.parts.connector=lora method.parts.language_model=frozen", [LORA + CONNECTOR]),
        (
            "method=lora method.parts={language_model:full,tower:lora,tower_from_layer:1,connector:full}",
            [f"{WHOLE}({LANGUAGE})", LORA + r".*tower.*\.1\..*", WHOLE + CONNECTOR],
        ),
        ("method=lora method.parts.tower=full", [f"{LORA}({LANGUAGE})", WHOLE + TOWER]),
    ],
)
def test_each_part_of_a_ready_made_model_has_its_own_way(harness, models, overrides, patterns):
    assert_moves(harness, [f"model.name={make_vision_model(models, 'llava')}", *overrides.split()], patterns)


@pytest.mark.slow
def test_smolvlm_the_newline_and_no_connector_at_all(harness, models):
    smolvlm = (f"model.name={make_vision_model(models, 'idefics3')}", "method=connector", "method.parts.tower=full")
    assert_moves(harness, smolvlm, [r"model\.vision_model\..*", CONNECTOR])
    tiled = (f"model.vision_tower={make_vision_model(models, 'clip')}", "model.vision.merge=spatial_unpad")
    assert_moves(harness, tiled, [f"{LORA}({LANGUAGE})", WHOLE + CONNECTOR, r"model\.image_newline"])
    wide = (f"model.vision_tower={make_vision_model(models, 'siglip', hidden_size=32)}", "model.connector=identity")
    assert_moves(harness, [*wide, "method=connector", "method.parts.tower=full"], [TOWER])


@pytest.mark.slow
def test_qlora_quantizes_the_parts_that_are_named(harness, models):
    ready = (
        f"model.name={make_vision_model(models, 'llava')}",
        "method=qlora",
        "method.parts={tower:lora,connector:lora}",
    )
    patterns = [f"{LORA}({LANGUAGE})", LORA + TOWER, LORA + CONNECTOR]
    for parts in (["language_model"], ["language_model", "tower", "connector"]):
        policy = assert_moves(harness, [*ready, f"model.quantization.parts=[{','.join(parts)}]"], patterns)
        quantized = [name for name, module in policy.lm.named_modules() if isinstance(module, QuantizedLinear)]
        assert set(map(part_of, quantized)) == set(parts)


def test_galore_projects_only_the_language_model(harness, models):
    loop = harness.loop(f"model.name={make_vision_model(models, 'llava')}", "method=galore", "method.target=[q_proj]")
    trainable = loop.executor.engine.policy.trainable_parameters()
    assert {part_of(name[3:]) for name, _ in trainable} == {"language_model", "connector"}
    assert sum(bool(loop.method.plan(*named).subspace) for named in trainable) == 2


def test_a_step_of_text_alone_gives_the_connector_zeros(harness, models):
    """As a rank with only text does. With no gradient at all, Adam's momentum would stand still."""
    gradients = compute_loss_and_gradients(
        harness.loop(f"model.name={make_vision_model(models, 'llava')}", "method=connector")
    )[1]
    assert len(gradients) == 4
    assert_equal(gradients, {name: torch.zeros_like(gradient) for name, gradient in gradients.items()})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.parts.tower=full", "is for a VLM"),
        ("model.name={llava} method=full method.parts.tower=lora", "needs method=lora"),
        ("model.name={llava} method=galore method.parts.language_model=frozen", "nothing to do"),
        ("model.name={llava} method.parts.language_model=frozen", "no part to adapt"),
        ("model.name={llava} method.parts.tower_from_layer=1", "needs a trainable vision encoder"),
        ("model.name={llava} method.parts.tower=full method.parts.tower_from_layer=2", "raise model.vision.layer"),
        ("model.name={llava} method.target=[fc1]", "there is no 'fc1'"),
        ("model.name={llava} method=qlora method.parts.language_model=full", "trains in full"),
        ("model.vision_tower={clip} method.parts.connector=frozen", "a new projector is random"),
    ],
)
def test_a_part_that_would_silently_not_train_is_refused(harness, models, overrides, message):
    names = {family: make_vision_model(models, family) for family in ("clip", "llava")}
    assert message in harness.refusal(*overrides.format(**names).split())
