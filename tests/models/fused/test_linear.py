"""Linear layers that run as one, against PEFT's own layers, one at a time."""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from harness.models.fused.layer_weights import place_side_by_side
from harness.models.fused.layers import fuse_layers
from harness.models.fused.linear import Input, constant_weights, project_jointly
from tests.support.reference import assert_equal

NAMES = ("q", "k", "v")


def make_layers(adapted, bias):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(6, width, bias) for name, width in zip(NAMES, (5, 3, 4), strict=True)})
    if adapted:
        config = LoraConfig(r=2, target_modules=sorted(adapted), init_lora_weights=False)
        inject_adapter_in_model(config, model)
    return model


@given(st.sets(st.sampled_from(NAMES)), st.booleans(), st.randoms(), st.booleans(), st.booleans())
def test_the_outputs_and_gradients_are_those_of_each_layer(adapted, bias, random, side_by_side, recomputes):
    plain = make_layers(adapted, bias)
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(random.random() < 0.6 and not (side_by_side and len(name.split(".")) < 4))
    fused = copy.deepcopy(plain)
    fuse_layers(fused, has_unsharded_layers=True)
    place_side_by_side(fused, NAMES)
    source = torch.randn(7, 6, requires_grad=True)
    x = Input(source.sin(), (source,), torch.sin) if recomputes else Input(source.sin())
    direction = torch.randn(7, 12)

    def with_gradients(model, output):
        inputs = [source, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        return output, torch.autograd.grad(output, inputs, direction)

    expected = with_gradients(plain, torch.cat([plain[name](source.sin()) for name in NAMES], dim=1))
    assert_equal(with_gradients(fused, project_jointly(list(fused.values()), x)), expected)
    for merges in (False, True):
        with constant_weights(merges=merges):
            assert_equal([project_jointly(list(fused.values()), x) for _ in range(2)], [expected[0]] * 2)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_layers_with_dropout_or_different_scalings_are_not_joined():
    model = make_layers(NAMES, bias=False)
    fuse_layers(model, has_unsharded_layers=True)
    x = Input(torch.randn(7, 6))
    model["k"].lora_dropout["default"] = nn.Dropout(0.1)
    assert project_jointly(list(model.train().values()), x) is None
    assert project_jointly(list(model.eval().values()), x) is not None
    model["k"].scaling["default"] *= 2
    assert project_jointly(list(model.values()), x) is None
