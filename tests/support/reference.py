"""Reference implementations of the losses: plain transformers, one sequence at a time, with all the logits."""

import torch


def token_log_probs(model, sequence):
    ids = torch.tensor(sequence.ids.tolist())
    log_probs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[:, 0][torch.tensor(sequence.supervised[1:])]


def sft_loss(model, examples):
    return -torch.cat([token_log_probs(model, example.sequences[0]) for example in examples]).mean()


def dpo_terms(model, reference, examples, loss="sigmoid", beta=0.1, label_smoothing=0.0, gamma=0.5, sft_weight=0.0):
    """Written from the formulas in docs/guides/stages.md."""

    def scores(scorer, side, reduce):
        return torch.stack([reduce(token_log_probs(scorer, example.sequences[side]).double()) for example in examples])

    def odds(x):
        return x - torch.log(1 - x.exp())

    sigma = torch.sigmoid
    log = torch.log
    reduce = torch.mean if loss in ("ipo", "orpo", "simpo") else torch.sum
    c = scores(model, 0, reduce)
    r = scores(model, 1, reduce)
    dc = c
    dr = r
    if loss not in ("orpo", "simpo"):
        dc = c - scores(reference, 0, reduce).detach()
        dr = r - scores(reference, 1, reduce).detach()
    h = dc - dr
    kc = torch.relu(dc.mean())
    kr = torch.relu(dr.mean())
    per_pair = {
        "sigmoid": lambda: -(1 - label_smoothing) * log(sigma(beta * h)) - label_smoothing * log(sigma(-beta * h)),
        "hinge": lambda: torch.relu(1 - beta * h),
        "ipo": lambda: (h - 1 / (2 * beta)) ** 2,
        "kto_pair": lambda: ((1 - sigma(beta * (dc - kr))) + (1 - sigma(beta * (kc - dr)))) / 2,
        "orpo": lambda: -c - beta * log(sigma(odds(c) - odds(r))),
        "simpo": lambda: -log(sigma(beta * (c - r) - gamma)),
    }[loss]()
    return {
        "loss": per_pair.mean() - sft_weight * scores(model, 0, torch.mean).mean(),
        "rewards/chosen": (beta * dc).mean(),
        "rewards/rejected": (beta * dr).mean(),
        "rewards/margin": (beta * h).mean(),
        "rewards/accuracy": (dc > dr).double().mean(),
        "logps/chosen": c.mean(),
        "logps/rejected": r.mean(),
    }


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: value.grad for name, value in model.named_parameters() if value.requires_grad}


def assert_equal(actual, expected):
    """Asserts equality to the project's tolerance for fp32."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)
