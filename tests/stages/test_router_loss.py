import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support import reference
from tests.support.models import load_plain
from tests.support.reference import assert_equal
from tests.support.runs import loss_and_gradients

WEIGHT = 0.7


def balancing(model, sequence):
    """transformers' own, on what the model reads of one row."""
    ids = torch.tensor(sequence.ids[: sequence.supervised.nonzero()[0][-1]].tolist())
    return load_balancing_loss_func(model(ids[None], output_router_logits=True).router_logits, 4, 2)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize(
    "way",
    [
        "train.micro_batch_tokens=4000",
        "train.micro_batch_tokens=1 train.gradient_checkpointing=true",
        "model.fast_path=false",
    ],
)
def test_it_is_the_mean_of_each_rows_own_however_the_batch_is_cut(harness, models, stage, way):
    options = ("stage.loss=kto_pair",) * (stage == "dpo")
    loop = harness.loop(
        "method=full",
        f"stage={stage}",
        *options,
        f"model.name={models('mixtral')}",
        f"model.router_loss={WEIGHT}",
        *way.split(),
    )
    means, gradients = loss_and_gradients(loop)
    model, batch = load_plain(models("mixtral")), loop.batches.at(1)
    own = (
        reference.sft_loss(model, batch)
        if stage == "sft"
        else reference.dpo_terms(model, model, batch, "kto_pair")["loss"]
    )
    router = torch.stack([balancing(model, sequence) for example in batch for sequence in example.sequences]).mean()
    assert_equal((means["loss"], means["router_loss"]), (own.item(), router.item()))
    if stage == "sft":  # kto_pair starts on the kink of its clamp, where rounding picks the gradient
        assert_equal(gradients, reference.gradients_of(model, own + WEIGHT * router))
    else:
        plain = harness.loop("method=full", "stage=dpo", *options, f"model.name={models('mixtral')}", *way.split())
        added = {name: gradients[name] - value for name, value in loss_and_gradients(plain)[1].items()}
        expected = {
            name: value for name, value in reference.gradients_of(model, WEIGHT * router).items() if value is not None
        }
        assert_equal({name: added[name] for name in expected}, expected)


def test_it_is_off_unless_asked_for(harness, models):
    run = harness.train(f"model.name={models('mixtral')}", "train.max_steps=1")
    assert run.column("train/loss") and not run.column("train/router_loss")
