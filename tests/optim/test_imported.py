"""Optimizers that `_target_` names, against the same classes in a plain loop."""

import json
from collections import deque
from pathlib import Path

import apollo_torch
import pytest
import pytorch_optimizer
import schedulefree
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from harness import api
from harness.core.errors import UserError
from harness.optim.nested_state import StateCodec
from tests.support.distributed import train_on_ranks
from tests.support.reference import assert_equal, sft_loss
from tests.support.runs import RunOutputs, assert_same_run, compose_settings, tiny
from tests.support.tiny.language_models import load_plain
from tests.support.tiny.rows import stage_rows

LR = 1e-3
STEPS = 5
APOLLO_GROUP = {
    "rank": 4,
    "proj": "random",
    "proj_type": "std",
    "scale_type": "channel",
    "scale": 1,
    "update_proj_gap": 2,
}
# Each has a large epsilon where it has one, since a small one would magnify rounding.
PRESETS = {
    "schedule_free_adamw": ("optimizer.eps=1e-3",),
    "soap": ("optimizer.eps=1e-1", "optimizer.precondition_frequency=2"),
    "lion": (),
    "apollo": ("optimizer.eps=1e-3", "optimizer.matrix_options={rank:4,update_proj_gap:2}"),
}
CUSTOM = """
import torch

class Noisy(torch.optim.Optimizer):
    def __init__(self, params, lr, noise=0.0):
        super().__init__(params, {"lr": lr, "noise": noise})
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(p.grad + group["noise"] * torch.randn_like(p), alpha=-group["lr"] / self.count)

class Normalised(torch.optim.SGD):
    def step(self):
        gradients = [p.grad for group in self.param_groups for p in group["params"]]
        norm = sum(gradient.norm() for gradient in gradients)
        for gradient in gradients:
            gradient /= norm
        super().step()

class Hidden(torch.optim.SGD):
    def step(self):
        self.seen = [*getattr(self, "seen", []), 1]
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(p.grad, alpha=-group["lr"] / len(self.seen))
"""


def job(*overrides):
    common = (
        "method=full",
        "train.batch_size=3",
        f"train.max_steps={STEPS}",
        "schedule=constant",
        f"optimizer.lr={LR}",
    )
    data = (f"data.path={stage_rows('sft', 9)}", "data.eval_fraction=0.25")
    return (*common, *data, "optimizer.weight_decay=0.1", "train.max_grad_norm=null", *overrides)


def preset(name, *overrides):
    return job(f"optimizer={name}", *PRESETS[name], *overrides)


def custom(name):
    Path("mine.py").write_text(CUSTOM)
    return f"optimizer._target_={Path('mine.py').absolute()}:{name}"


def build_reference(name, model):
    """The groups are in our order, since APOLLO seeds each projection by the parameter's position."""
    vocabulary = [model.model.embed_tokens.weight, model.lm_head.weight]
    matrices = [each for each in model.model.layers.parameters() if each.ndim == 2]
    norms = [each for each in model.parameters() if each.ndim == 1]
    own = APOLLO_GROUP if name == "apollo" else {}
    groups = [{"params": vocabulary}, {"params": matrices, **own}, {"params": norms, "weight_decay": 0.0}]
    build = {
        "schedule_free_adamw": lambda **common: schedulefree.AdamWScheduleFree(groups, eps=1e-3, **common),
        "soap": lambda **common: pytorch_optimizer.SOAP(groups, eps=0.1, precondition_frequency=2, **common),
        "lion": lambda **common: pytorch_optimizer.Lion(groups, **common),
        "apollo": lambda **common: apollo_torch.APOLLOAdamW(groups, eps=1e-3, **common),
    }
    return build[name](lr=LR, weight_decay=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_steps_as_its_library_does_on_the_same_gradients(harness, models, name):
    """Lion takes signs and SOAP eigenvectors, so gradients that differed by rounding would give other updates."""
    loop = harness.loop(*preset(name))
    engine = loop.executor.engine
    model = AutoModelForCausalLM.from_pretrained(models())
    optimizer = build_reference(name, model)
    getattr(optimizer, "train", lambda: None)()

    def copy_gradients(step, update):
        for key, gradient in engine.gather_gradients():
            model.get_parameter(key.removeprefix("lm.")).grad = gradient.clone()

    loop.callbacks.on_pre_optimizer_step = copy_gradients
    for step in range(1, STEPS + 1):
        loop.step(step)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    engine.finish_training()
    torch.testing.assert_close(engine.policy.lm.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)
    assert (model.lm_head.weight - load_plain(models()).lm_head.weight).abs().max() > LR / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_resumes_exactly_from_safetensors_and_json(harness, name):
    run = harness.train(*preset(name, "train.save_every=1", "train.keep_checkpoints=null"))
    assert {file.suffix for file in run.checkpoint(3).iterdir()} == {".json", ".safetensors"}
    for step in (1, 3):
        assert_same_run(harness.train(*preset(name, f"run.resume={run.checkpoint(step)}")), run)


@pytest.mark.slow
def test_schedule_free_evaluates_and_saves_its_average_without_changing_the_run(harness):
    quiet = harness.train(*preset("schedule_free_adamw"))
    run = harness.train(
        *preset("schedule_free_adamw", "train.eval_every=1", "train.save_every=1", "train.keep_checkpoints=null")
    )
    torch.testing.assert_close(run.weights(), quiet.weights(), rtol=0, atol=0)
    held_out = list(harness.inputs(*job()).dataset.examples("eval"))
    losses = run.column("eval/loss")
    assert_equal(sft_loss(load_plain(run.model), held_out).item(), losses[-1])
    assert_equal(sft_loss(api.load(run.checkpoint(3))[0], held_out).item(), losses[3])
    worst = harness.train(*preset("schedule_free_adamw", "train.eval_every=2", "eval.keep=best", "eval.mode=max"))
    assert_equal(sft_loss(load_plain(worst.model), held_out).item(), losses[2])
    assert compose_settings("optimizer=schedule_free_adamw").schedule.name == "constant"
    assert compose_settings("optimizer=schedule_free_adamw", "schedule=wsd").schedule.name == "wsd"


def train_with_noise_and_compare_replicas(ranks, settings):
    from unittest.mock import patch

    from harness.training import run

    def save(engine, *arguments, original=run.write_final_model):
        first, second = ranks.gather(dict(engine.gather_weights(engine.policy.ever_trainable_names())))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        original(engine, *arguments)

    with patch.object(run, "write_final_model", save):
        run.train_on_rank(ranks, settings)


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_hand_their_checkpoints_to_one_process(harness, models, tmp_path):
    saving = ("train.save_every=1", "train.keep_checkpoints=null", "train.eval_every=2")
    jobs = {name: preset(name, *saving) for name in ("schedule_free_adamw", "soap", "apollo")}
    jobs["noisy"] = job(custom("Noisy"), "optimizer.noise=1", "optimizer.weight_decay=0", *saving)
    ways = (("whole",), ("resumed", "@stop=3"), ("resumed",))
    train_on_ranks(
        (
            tiny(
                models(),
                *own,
                f"engine={'auto' if name == 'noisy' else 'fsdp'}",
                f"run.dir={tmp_path / (way + name)}",
                *stop,
            )
            for name, own in jobs.items()
            for way, *stop in ways
        ),
        module="tests.optim.test_imported",
    )
    for name, own in jobs.items():
        whole = RunOutputs(tmp_path / f"whole{name}")
        assert_same_run(RunOutputs(tmp_path / f"resumed{name}"), whole)
        assert_equal(harness.train(*own, f"run.resume={whole.checkpoint(STEPS - 1)}").weights(), whole.weights())


@pytest.mark.slow
def test_a_file_in_the_group_needs_only_a_target_and_its_arguments(harness):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/mine.yaml").write_text("_target_: torch.optim.AdamW\n_partial_: true\nbetas: [0.5, 0.9]\n")
    run = harness.train("--config-dir", "conf", *job("optimizer=mine", "optimizer.eps=1e-3"))
    assert_same_run(run, harness.train(*job("optimizer.betas=[0.5,0.9]", "optimizer.eps=1e-3")))
    assert run.read_config()["optimizer"]["_target_"] == "torch.optim:AdamW"
    sweep = harness.attempt(
        "--config-dir", "conf", "-m", "optimizer=mine,lion", "optimizer.betas=[0.5,0.9],[0.6,0.9]", "--dry-run"
    )
    assert "4 of 4 runs" in sweep.out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=lion optimizer.beta=0.9", "Lion has no such argument. Did you mean betas?"),
        ("optimizer=lion optimizer.betas=[2,2]", "rejects its arguments"),
        ("optimizer._target_=torch.nn.Linear", "not a subclass of torch.optim.Optimizer"),
        ("optimizer._target_=no_such_module.Adam", "does not load"),
        ("optimizer._target_=torch.optim.LBFGS", "LBFGS"),
        ("optimizer._target_=torch.optim.RAdam engine=fsdp", "Use engine=ddp"),
        ("optimizer=lion engine=zero2", "Use engine=fsdp"),
        ("optimizer=soap optimizer.update_scope=element", "Set optimizer.update_scope=tensor"),
        ("Normalised optimizer.update_scope=tensor", "Set optimizer.update_scope=model"),
        ("Hidden", "would not resume exactly"),
        ("Noisy optimizer.weight_decay=0.1", "optimizer.weight_decay: Noisy has no such argument"),
        ("optimizer=soap method=unfreeze", "trains the same weights throughout"),
        ("optimizer=soap method=galore", "optimizer=adamw"),
    ],
)
def test_an_optimizer_that_would_be_wrong_is_rejected(harness, overrides, message):
    assert message in harness.refusal(*(word if "=" in word else custom(word) for word in overrides.split()))


def test_the_planner_counts_the_state_that_an_optimizer_really_has():
    shape = (512, 2048)
    sizes = {
        name: compose_settings(f"optimizer={name}").optimizer.for_role("matrix").state_bytes(shape, 1)
        for name in PRESETS
    }
    weights = 512 * 2048
    assert sizes["lion"] == weights and sizes["schedule_free_adamw"] == 2 * weights
    assert sizes["soap"] == 2 * weights + 2 * (512**2 + 2048**2)
    assert sizes["apollo"] == pytest.approx(2 * 256 * 2048 + 256 * 512, abs=2)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.builds(torch.ones, st.integers(0, 2)),
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.lists(inner, max_size=2).map(lambda items: deque(items, 4)),
        st.dictionaries(st.one_of(st.integers(), st.sampled_from(["kind", "items"])), inner, max_size=2),
    ),
)


@given(NESTED)
def test_any_nesting_survives_a_checkpoint(value):
    flat = StateCodec().flatten({"slot": value})
    stored = {key: each if torch.is_tensor(each) else json.loads(json.dumps(each)) for key, each in flat.items()}
    assert repr(StateCodec().unflatten(stored)) == repr({"slot": value})


def test_a_checkpoint_can_name_no_class_outside_the_optimizers_package():
    stored = {"slot": {"kind": "object", "class": ["subprocess", "Popen"], "vars": {"kind": "dict", "items": []}}}
    with pytest.raises(UserError, match="package lacks"):
        StateCodec("apollo_torch.apollo").unflatten(stored)
    with pytest.raises(UserError, match="without pickle"):
        StateCodec("apollo_torch.apollo").flatten({"slot": Path()})


if __name__ == "__main__":
    from tests.support import distributed

    distributed.main(train_with_noise_and_compare_replicas)
