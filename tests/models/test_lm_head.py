"""Token functions give the same outputs and gradients however the head is divided into chunks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.core.errors import UserError
from harness.core.types import AuxStates, Wants
from harness.models.heads import lm_head
from tests.support.reference import assert_equal

VOCAB_SIZE = 11


def reverse_kl(policy, aux, targets):
    return {"kl": (policy.log_probs.exp() * (policy.log_probs - aux["teacher"].log_probs)).sum(dim=-1)}


def z_loss(policy, aux, targets):
    return {"z": policy.logits.logsumexp(dim=-1) ** 2}


@given(st.integers(1, 9), st.integers(1, 4), st.floats(0.5, 2), st.integers(0, 2))
def test_chunks_give_the_outputs_and_the_gradient_of_whole_logits(count, rows, temperature, extra_chunks):
    torch.manual_seed(count)
    head = nn.Linear(5, VOCAB_SIZE)
    teacher = AuxStates(torch.randn(count, 7), nn.Linear(7, VOCAB_SIZE))
    hidden = torch.randn(count, 5, requires_grad=True)
    targets = torch.randint(VOCAB_SIZE, (count,))
    wants = Wants(
        entropy=True, temperature=temperature, token_functions=[reverse_kl, z_loss], token_metrics=[lm_head.is_argmax]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lm_head, "get_chunk_logit_count", lambda **_: 2 * rows * VOCAB_SIZE)
        aux = {"teacher": teacher}
        actual = lm_head.run_chunked_head(head, VOCAB_SIZE, hidden, targets, aux, wants, lambda n: n + extra_chunks)

    logits = head(hidden) / temperature
    own = torch.distributions.Categorical(logits=logits)
    other = torch.distributions.Categorical(logits=teacher.head(teacher.states).detach() / temperature)
    expected = {
        "token_log_probs": own.log_prob(targets),
        "kl": torch.distributions.kl_divergence(own, other),
        "z": logits.exp().sum(dim=-1).log() ** 2,
        "entropy": own.entropy(),
        "is_argmax": logits.argmax(dim=-1) == targets,
    }
    assert_equal(actual, expected)
    assert not actual["entropy"].requires_grad
    losses = [(each["kl"] + each["z"] - each["token_log_probs"]).mean() for each in (actual, expected)]
    assert_equal(*(torch.autograd.grad(loss, [hidden, head.weight]) for loss in losses))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.zeros(3), "must return a dict"),
        ({"kl": torch.zeros(())}, "a value of 'kl' for each token"),
        ({"log_probs": torch.zeros(3)}, "already the name of an output"),
    ],
)
def test_a_token_function_that_returns_something_else_is_named(returned, message):
    def mine(policy, aux, targets):
        return returned

    with pytest.raises(UserError, match=f"The token function mine .*{message}"):
        lm_head.compute_token_outputs(torch.zeros(3, 4), torch.zeros(3).long(), {}, Wants(token_functions=[mine]))
