"""The presets of GRPO against TRL, away from a ratio of 1, and however a step is divided."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from harness.stages.rl.grpo.advantages import compute_leave_one_out_advantages, compute_overlong_penalty
from tests.support import reference
from tests.support.distributed import train_on_ranks
from tests.support.gradients import copy_weights
from tests.support.mocks.rollouts import FakeSampler, RecordingSampler, wave, wave_reward
from tests.support.mocks.vllm_server import serve
from tests.support.reference import assert_equal
from tests.support.runs import REPOSITORY, RunOutputs, compute_loss_and_gradients, tiny
from tests.support.tiny.language_models import load_plain, make_tokenizer
from tests.support.tiny.rows import stage_rows

LR = 0.05
LIMIT = 6
GROUP = 4
JOB = (
    "method=full", "optimizer=sgd", f"optimizer.lr={LR}", "schedule=constant", "train.max_grad_norm=null",
    "train.batch_size=2", f"stage.group_size={GROUP}", f"stage.max_new_tokens={LIMIT}", "data.eval_fraction=0",
)  # fmt: skip
TRL_OPTIONS = {
    "grpo": {"loss_type": "bnpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "sapo": {"loss_type": "sapo"},
    "rloo": {},
}
OWN_PARTS = """
import numpy as np


def centred(rewards):
    return rewards - np.nanmean(rewards, axis=1, keepdims=True)


def geometric_mean(log_ratios):
    return log_ratios.mean()


def gate(ratio, log_probs, advantages, settings):
    return {"loss": -advantages * 4 * (ratio - 1).sigmoid(), "gate": ratio - 1}


def by_length(lengths, limit):
    return len(lengths) * lengths


def wrong(*arguments):
    return -1.0
"""


class StoppingSampler(FakeSampler):
    """One completion in three is cut off, and the others have stopped by themselves."""

    def sample(self, requests):
        return [
            [each._replace(finish_reason="stop" if each.ids[0] % 3 else "length") for each in group]
            for group in super().sample(requests)
        ]


def build_loop(harness, *overrides):
    loop = harness.loop(*JOB, wave_reward(), f"data.path={stage_rows('grpo', 8)}", *overrides)
    loop.services.sampler = RecordingSampler(StoppingSampler())
    return loop


def build_trl(preset, model, **options):
    import trl

    shared = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_completion_length": LIMIT}
    if preset == "rloo":
        kind, config = trl.RLOOTrainer, trl.RLOOConfig("trl", beta=0.0, **shared)
    else:
        config = trl.GRPOConfig("trl", use_bias_correction_kl=False, **shared, **TRL_OPTIONS[preset], **options)
        kind = trl.GRPOTrainer
    rows = Dataset.from_list([{"prompt": "a"}])
    trainer = kind(model, lambda **_: [], config, train_dataset=rows, processing_class=make_tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@torch.no_grad()
def score(model, rows):
    """Returns the completions' log-probabilities, padded."""
    scores = []
    for prompt, completion in rows:
        logits = model(torch.cat([prompt, completion])[None]).logits[0, len(prompt) - 1 : -1]
        scores.append(logits.log_softmax(-1).gather(1, completion[:, None])[:, 0])
    return pad_sequence(scores, True)


def to_trl_inputs(rows, advantages, old_model, frozen):
    inputs = {"advantages": advantages, "old_per_token_logps": score(old_model, rows)}
    for name, column, side in zip(("prompt", "completion"), zip(*rows, strict=True), ("left", "right"), strict=True):
        inputs[f"{name}_ids"] = pad_sequence(list(column), True, padding_side=side)
        inputs[f"{name}_mask"] = pad_sequence([torch.ones_like(ids) for ids in column], True, padding_side=side)
    return inputs | {
        "old_logps": inputs["old_per_token_logps"].sum(1),
        "ref_per_token_logps": score(frozen, rows),
        "num_items_in_batch": inputs["completion_mask"].sum(),
    }


def compute_advantages(preset, rows, model, frozen):
    from trl.rewards import get_soft_overlong_punishment

    rewards = torch.tensor([wave(completion) for _, completion in rows])
    if preset == "dapo":
        rewards += torch.tensor(get_soft_overlong_punishment(LIMIT, 3)([ids.tolist() for _, ids in rows]))
    if preset == "rloo":
        rewards -= 0.05 * (score(model, rows) - score(frozen, rows)).sum(1)
    rewards = rewards.view(-1, GROUP)
    if preset == "rloo":
        return (rewards - (rewards.sum(1, keepdim=True) - rewards) / (GROUP - 1)).flatten()
    centred = rewards - rewards.mean(1, keepdim=True)
    return (centred if preset == "dr_grpo" else centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


@pytest.mark.slow
@pytest.mark.parametrize("preset", TRL_OPTIONS)
def test_each_update_has_trls_loss_and_gradient(harness, models, preset):
    own = {"dapo": ["stage.overlong_buffer=0.5"], "rloo": []}.get(preset, ["stage.beta=0.1"])
    frozen_key = [] if preset == "dapo" else [f"stage.ref_model={models(seed=1)}"]
    division = ("stage.mini_batches=2", "stage.epochs=2", "train.micro_batch_tokens=1")
    loop = build_loop(harness, f"stage={preset}", *own, *frozen_key, *division)
    model, old_model, frozen = load_plain(models()), load_plain(models()), load_plain(models(seed=1))
    trainer = build_trl(preset, model, beta=0.1 * ("stage.beta=0.1" in own))
    policy = loop.executor.engine.policy
    loop.services.begin("train", 1)
    farthest = 0
    for number, update in enumerate(loop.stage.updates(loop.batches.at(1))):
        if number == 0:
            turns = loop.services.sampler.turns
            rows = [(torch.tensor(prompt).long(), torch.tensor(sample.ids).long()) for prompt, sample in turns]
            advantages = compute_advantages(preset, rows, model, frozen)
            trained = [index for index, (_, ids) in enumerate(rows) if preset != "dapo" or ids[0] % 3]
            assert preset != "dapo" or len(trained) < len(rows)
        part = np.array_split(trained, 2)[number % 2].tolist()
        inputs = to_trl_inputs([rows[index] for index in part], advantages[part], old_model, frozen)
        theirs = trainer.compute_loss(model.train(), inputs)
        expected = reference.compute_gradients(model, theirs)
        accumulator = loop.services.new_accumulator()
        policy.zero_grad()
        loop.executor.train(update, accumulator)
        gradients = {name.removeprefix("lm."): value.grad for name, value in policy.trainable_parameters()}
        assert_equal((accumulator.means(loop.executor.ranks)["loss"], gradients), (theirs.item(), expected))
        farthest = max(farthest, (score(model, [rows[i] for i in part]) - inputs["old_per_token_logps"]).abs().max())
        step_size = 2 * LR / max(1, torch.nn.utils.get_total_norm(expected.values()))
        with torch.no_grad():  # the same step for both, so that the later updates start from equal weights
            for name, gradient in expected.items():
                for parameter in (model.get_parameter(name), policy.lm.get_parameter(name)):
                    parameter -= step_size * gradient
    assert number == 3 and farthest > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["token_cap", "token_mask", "sequence_cap", "sequence_mask"])
def test_the_correction_for_a_servers_probabilities_equals_trls(harness, models, correction):
    with serve(models(), noise=0.3) as server:
        keys = (*server.keys, f"sampler.correction={correction}", "sampler.correction_bound=1.2", "sampler.tolerance=1")
        loop = harness.loop("stage=grpo", *JOB, wave_reward(), f"data.path={stage_rows('grpo', 8)}", *keys)
        groups = []
        loop.stage.select_groups = lambda sampled, size: groups.extend(sampled) or sampled
        means, gradients = compute_loss_and_gradients(loop)
        loop.runtime.close()
    turns = [trajectory.turns[0] for group in groups for trajectory in group]
    rows = [(torch.tensor(turn.prompt_ids).long(), torch.tensor(turn.ids).long()) for turn in turns]
    model = load_plain(models())
    trainer = build_trl("grpo", model)
    trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
    trainer.vllm_importance_sampling_mode = correction.replace("cap", "truncate")
    trainer.vllm_importance_sampling_clip_max = 1.2
    inputs = to_trl_inputs(rows, compute_advantages("grpo", rows, model, model), model, model)
    inputs["sampling_per_token_logps"] = pad_sequence([torch.tensor(turn.log_probs) for turn in turns], True)
    theirs = trainer.compute_loss(model.train(), inputs)
    assert_equal((means["loss"], gradients), (theirs.item(), reference.compute_gradients(model, theirs)))
    assert 0 < means["sampler/beyond_bound"] < 1 and means["sampler/mismatch"] > 0.1


@pytest.mark.slow
def test_two_ranks_with_small_micro_batches_equal_one_rank_with_one(harness, models):
    environment = f"stage.environment={REPOSITORY}/examples/plugins/second_try.py:SecondTry"
    rewriting = Path("rewrites.jinja")  # it drops earlier answers, so that a trajectory has two sequences
    rewriting.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if m.role != 'assistant' or loop.last else '' }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    cases = [[f"stage={preset}"] for preset in TRL_OPTIONS if preset not in ("grpo", "dapo")]
    cases += [
        ["stage=dapo", "stage.mask_truncated=false"],
        ["stage=gspo", environment, f"model.chat_template={rewriting}"],
    ]
    shared = (*JOB, wave_reward(), "train.max_steps=1", "stage.mini_batches=3", "optimizer.lr=0.02")
    train_on_ranks(
        [
            tiny(models(), *case, *shared, "train.micro_batch_tokens=1", f"run.dir=two{n}")
            for n, case in enumerate(cases)
        ]
    )
    for number, case in enumerate(cases):
        one = harness.train(*case, *shared, "train.micro_batch_tokens=4000")
        two = RunOutputs(Path(f"two{number}"))
        assert_equal((two.column("train/loss"), two.weights()), (one.column("train/loss"), one.weights()))
        assert one.column("train/ratio") != [1]


def test_own_functions_take_the_place_of_each_part(harness):
    Path("parts.py").write_text(OWN_PARTS)
    own = "advantage=parts.py:centred ratio_level=parts.py:geometric_mean surrogate=parts.py:gate "
    own += "averaging=parts.py:by_length"
    built_in = "advantage=unscaled ratio_level=sequence_mean surrogate=sapo "
    built_in += "sapo_negative_temperature=1 averaging=sequence"
    results = []
    for keys in (own, built_in):
        loop = build_loop(harness, "stage=grpo", "stage.mini_batches=2", *(f"stage.{key}" for key in keys.split()))
        results.append((loop.step(1), copy_weights(loop.executor.engine.policy), loop.settings.code_files()))
    assert_equal(results[0][1], results[1][1])
    assert results[0][0]["train/gate"] != 0 and Path("parts.py").absolute() in results[0][2]


@pytest.mark.parametrize("key", ["advantage", "surrogate", "averaging"])
def test_an_own_function_with_a_wrong_result_fails_clearly(harness, key):
    Path("parts.py").write_text(OWN_PARTS)
    harness.train("stage=grpo", *JOB, f"stage.{key}=parts.py:wrong", status=1)
    assert f"stage.{key} must return" in harness.last.err


@pytest.mark.parametrize(("share", "refills", "trained"), [(2, 9, 4), (2, 0, 2), (0, 2, 0)])
def test_dynamic_sampling_refills_a_bounded_number_of_times(harness, share, refills, trained):
    Path("some.py").write_text(
        "def varied(completions):\n"
        f"    return [index % 4 * bool({share} and index // 4 % {share or 1} == 0) "
        "for index in range(len(completions))]"
    )
    keys = ("stage.dynamic_sampling=true", f"stage.max_refills={refills}", "stage.rewards=some.py:varied")
    loop = build_loop(harness, "stage=grpo", "train.batch_size=4", *keys)
    accumulator = loop.services.begin("train", 1)
    updates = list(loop.stage.updates(loop.batches.at(1)))
    sampled = len(loop.services.sampler.turns) // GROUP
    means = accumulator.means(loop.executor.ranks)
    assert sum(len(example.sequences) for update in updates for example in update.examples) == trained * GROUP
    assert (means["sampled_groups"], means["trained_groups"]) == (sampled, trained)
    assert sampled == {4: 8, 2: 4, 0: 12}[trained] and means["no_variance"] == (0.5 if share else 1)


@given(st.lists(st.none() | st.floats(-5, 5), min_size=2, max_size=6))
def test_a_leave_one_out_advantage_is_the_reward_minus_the_mean_of_the_scored_others(rewards):
    (advantages,) = compute_leave_one_out_advantages(np.array([rewards], dtype=float))
    for index, reward in enumerate(rewards):
        others = [each for place, each in enumerate(rewards) if place != index and each is not None]
        expected = reward - np.mean(others) if others and reward is not None else 0
        assert advantages[index] == pytest.approx(expected, abs=1e-9)


def test_the_overlong_penalty_is_that_of_the_paper():
    assert compute_overlong_penalty(np.array([1, 16384, 18432, 20480]), 20480, 0.2).tolist() == [0, 0, 0.5, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage.surrogate=cispoo", "Did you mean cispo?"),
        ("stage.averaging=parts.py", "FILE.py:FUNCTION"),
        ("stage.ratio_level=parts.py:missing", "has no function missing"),
        ("stage.mini_batches=9", "more than a step's 8 completions"),
        ("stage.max_refills=1", "stage.dynamic_sampling=true"),
    ],
)
def test_mistakes(harness, overrides, message):
    Path("parts.py").write_text(OWN_PARTS)
    assert message in harness.refusal("stage=grpo", *JOB, *overrides.split())
