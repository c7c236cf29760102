"""Auxiliary models in half precision, on the padded path, and beside a method that changes its initial values."""

import pytest
import torch

from harness.api import Lora, LoraSettings, UserError, register
from harness.settings.plugins import import_files
from tests.support.runs import REPOSITORY, compute_loss_and_gradients
from tests.support.tiny.language_models import VOCABULARY


@pytest.fixture(autouse=True)
def teacher_stage():
    import_files([REPOSITORY / "examples" / "plugins" / "stage" / "teacher_kl.py"])


class RandomB(Lora):
    def initialise(self, policy):
        for name, parameter in policy.trainable_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)


@pytest.mark.slow
def test_the_base_never_stands_for_a_policy_whose_adapter_starts_from_other_values(harness):
    @register("random_b")
    class RandomBSettings(LoraSettings):
        implementation = RandomB

    @register("declared")
    class DeclaredSettings(RandomBSettings):
        @property
        def leaves_base_unchanged(self):
            return False

    with pytest.raises(UserError, match="Return False from `leaves_base_unchanged`"):
        harness.loop("stage.name=teacher_kl", "method.name=random_b")
    means, _ = compute_loss_and_gradients(harness.loop("stage.name=teacher_kl", "method.name=declared"))
    assert means["loss"] == pytest.approx(0, abs=1e-6)


def test_a_teachers_states_suit_its_head_where_layer_norm_gives_fp32(harness, models, monkeypatch):
    """CUDA's autocast does that, and the CPU's does not."""
    layer_norm = torch.nn.functional.layer_norm
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda *arguments: layer_norm(*arguments).float())
    loop = harness.loop("stage.name=teacher_kl", f"stage.teacher={models('gpt2')}", "train.precision=bf16")
    with torch.no_grad():
        states, head = loop.executor.aux_models["teacher"].compute_states(loop.batches.at(1)[:1])
        assert head(states).shape == (len(states), VOCABULARY + 8)  # without autocast, as under ZeRO


def test_a_padded_teacher_leaves_its_hidden_states_and_not_its_logits(harness, models):
    loop = harness.loop("stage.name=teacher_kl", f"stage.teacher={models('bloom')}")
    batch = loop.batches.at(1)
    states, _ = loop.executor.aux_models["teacher"].compute_states(batch)
    assert states.shape == (sum(example.target_count for example in batch), 32)
