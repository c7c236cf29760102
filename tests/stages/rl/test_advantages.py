"""Small cases, worked out separately."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.stages.rl.advantages import (
    RunningMoments,
    adaptive_kl_update,
    gae,
    whiten,
)
from harness.stages.rl.grpo.advantages import GdpoAdvantage, compute_group_advantages
from harness.stages.rl.grpo.settings import GdpoSettings

A = np.array


def test_generalised_advantages():
    # The errors are 1 + 0.5·2 - 1 = 1, then 0 + 0.5·4 - 2 = 0, then 6 - 4 = 2; each takes a quarter of the next.
    assert gae(A([1.0, 0, 6]), A([1.0, 2, 4]), 0.5, 0.5).tolist() == [1.125, 0.5, 2]


def test_whitening_takes_the_unbiased_variance_of_real_tokens_only():
    rows = [A([1.0, 3]), A([5.0])]  # mean 3, variance 4
    assert np.concatenate(whiten(rows, keep_mean=False)) == pytest.approx([-1, 0, 1])
    assert np.concatenate(whiten(rows, keep_mean=True)) == pytest.approx([2, 3, 4])
    assert whiten([A([7.0])], keep_mean=True)[0].tolist() == [7]


@pytest.mark.parametrize(("kl", "weight"), [(6, 0.2), (6.6, 0.21), (60, 0.22), (0, 0.18)])
def test_the_kl_weight_moves_by_at_most_a_fifth_over_its_horizon(kl, weight):
    assert adaptive_kl_update(0.2, kl, target=6, share_of_horizon=0.5) == pytest.approx(weight)


@given(st.lists(st.lists(st.integers(-50, 50), min_size=1, max_size=5), min_size=1, max_size=5))
def test_scores_are_standardised_by_all_so_far(batches):
    running = RunningMoments()
    seen = []
    for batch in batches:
        seen += batch
        deviation = np.std(seen, ddof=1) if len(seen) > 1 else 1
        running.update(A(batch, float))
        assert running.standardize(A(batch, float)) == pytest.approx(
            (A(batch) - np.mean(seen)) / (deviation + 2**-23), abs=1e-6
        )


def test_group_relative_advantages():
    totals = A([[1.0, 3, 5], [2, 2, 2]])
    assert compute_group_advantages(totals, scaled=False).tolist() == [[-2, 0, 2], [0, 0, 0]]
    assert compute_group_advantages(totals, scaled=True) == pytest.approx(A([[-2, 0, 2], [0, 0, 0]]) / 2.0001)


# Hard rewards of 0, 0, 1, 1 stand at -1, -1, 1, 1. The easy ones are 2, 0, 2, 0, which stand at 1, -1, 1, -1.
REWARDS = A([[[0.0, 2], [0, 0], [1, 2], [1, 0]]])
ROOT_3 = 3**0.5
GATED = A([-1, -1, 1, 1]) + A([-1, -1, 3, -1]) / ROOT_3  # the easy ones are then 0, 0, 2, 0


@pytest.mark.parametrize(
    ("options", "weights", "summed"),
    [
        ({"gate": "off"}, [1, 1], [0, -2, 2, 0]),
        ({"gate": "off"}, [3, 1], [-2, -4, 4, 2]),
        ({}, [1, 1], GATED),
        ({"gate": "fixed", "threshold": 1}, [1, 1], GATED),
        ({"gate": "fixed", "threshold": 2}, [1, 1], [-1, -1, 1, 1]),
        ({"quantile": 0.0}, [1, 1], [0, -2, 2, 0]),
    ],
)
def test_gdpo_gates_and_standardises_each_reward_apart(options, weights, summed):
    assert GdpoAdvantage(GdpoSettings(**options)).advantages(REWARDS, A(weights))[0] == pytest.approx(
        summed / np.std(summed), abs=1e-5
    )


def test_gdpo_clips_passes_over_what_does_not_apply_and_keeps_running_statistics():
    weights = A([1.0, 1])
    assert GdpoAdvantage(GdpoSettings(gate="off", clip=1)).advantages(REWARDS, weights)[0] == pytest.approx(
        [0, -1, 1, 0], abs=1e-5
    )
    assert GdpoAdvantage(GdpoSettings()).advantages(REWARDS * [1, np.nan], weights)[0] == pytest.approx(
        [-1, -1, 1, 1], abs=1e-5
    )
    running = GdpoAdvantage(GdpoSettings(gate="off", ema_decay=0.75))
    assert not running.advantages(0 * REWARDS, weights).any()  # the variance goes from 1 to 3/4, and then to 13/16
    assert running.advantages(REWARDS, weights)[0] == pytest.approx(A([0, -2, 2, 0]) / (2 * 13 / 16) ** 0.5, abs=1e-5)


def test_gdpos_gate_never_lifts_a_wrong_completion_whose_easy_reward_is_negative():
    hard = A([1.0] * 5 + [0] * 3)
    lengths = A([10, 11, 12, 10, 11, 24, 24, 2])
    advantages = GdpoAdvantage(GdpoSettings()).advantages(np.stack([hard, -lengths / 24], axis=1)[None], A([1.0, 1]))[0]
    assert advantages[:5].min() > advantages[5:].max()


@pytest.mark.filterwarnings("error")
def test_a_completion_without_a_reward_changes_no_other_advantage():
    rewards = np.random.default_rng(0).normal(size=(2, 3, 2))
    with_gaps = np.insert(rewards, 1, np.nan, axis=1)
    with_gaps = np.concatenate([with_gaps, np.full((1, 4, 2), np.nan)])
    for advantages_of in (
        lambda values: compute_group_advantages(values.sum(axis=-1), scaled=True),
        lambda values: compute_group_advantages(values.sum(axis=-1), scaled=False),
        lambda values: GdpoAdvantage(GdpoSettings(ema_decay=0.5)).advantages(values, A([1.0, 0.5])),
    ):
        expected = np.pad(np.insert(advantages_of(rewards), 1, 0, axis=1), ((0, 1), (0, 0)))
        assert advantages_of(with_gaps) == pytest.approx(expected)
        assert not advantages_of(with_gaps[2:]).any()
