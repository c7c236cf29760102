"""Intervals over seeds and examples: their formulas against independent ones, and their coverage in simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from harness.reporting.render.numbers import NumberFormat
from harness.reporting.stats import MeanCI, correct_by_holm, linearise

TRIALS = 3000
SEEDS = 3
EXAMPLES = 200


def covered(estimates, truth):
    """Returns the percentage of intervals that contain the truth. The simulation is accurate to about half a point."""
    return round(100 * np.mean([low <= truth <= high for low, high in (each.bounds for each in estimates)]))


def draw_normal(random, by_seed, by_example, noise):
    effects = by_seed * random.normal(size=(TRIALS, SEEDS, 1)) + by_example * random.normal(size=(TRIALS, 1, EXAMPLES))
    return effects + noise * random.normal(size=(TRIALS, SEEDS, EXAMPLES))


def draw_right_answers(random, skill, difficulty=None):
    """An example is solved if the skill, its ease, the seed's luck and noise add up to more than 0."""
    ease = 1.5 * random.normal(size=(TRIALS, 1, EXAMPLES)) if difficulty is None else difficulty
    luck = 0.08 * random.normal(size=(TRIALS, SEEDS, 1))
    solved = skill + ease + luck + random.normal(size=(TRIALS, SEEDS, EXAMPLES)) > 0
    return solved.astype(float), special.ndtr(skill / np.sqrt(1.5**2 + 0.08**2 + 1))


@pytest.mark.parametrize(
    ("by_seed", "by_example", "noise"),
    [(0, 1, 1), (0.05, 1, 1), (0, 0.3, 1), (0.1, 0.3, 1), (0.2, 1, 1), (0.4, 1, 1), (2, 0.1, 0.1)],
)
def test_intervals_cover_a_continuous_score(by_seed, by_example, noise):
    tables = draw_normal(np.random.default_rng(0), by_seed, by_example, noise)
    assert 94 <= covered(map(MeanCI.from_table, tables), 0) <= 98


@pytest.mark.parametrize("skill", [0.0, 1.5, -3.4])
def test_intervals_cover_an_accuracy_also_near_zero(skill):
    tables, truth = draw_right_answers(np.random.default_rng(0), skill)
    estimates = [MeanCI(**vars(MeanCI.from_table(table)) | {"is_share": True}) for table in tables]
    assert 94 <= covered(estimates, truth) <= 98
    assert all(0 <= each.bounds[0] <= each.mean <= each.bounds[1] <= 1 for each in estimates)
    assert covered((MeanCI.from_values(table.mean(axis=1).tolist()) for table in tables), truth) < 90


def test_intervals_cover_a_paired_difference_and_find_the_detectable_one_four_times_in_five():
    random = np.random.default_rng(0)
    ease = 1.5 * random.normal(size=(TRIALS, 1, EXAMPLES))
    (first, high), (second, low) = (draw_right_answers(random, skill, ease) for skill in (0.2, 0.0))
    assert 94 <= covered(map(MeanCI.from_table, first - second), high - low) <= 98
    tables = draw_normal(random, 0.02, 1, 1)
    size = np.mean([MeanCI.from_table(table).detectable for table in tables])
    assert np.mean([MeanCI.from_table(table + size).p_value < 0.05 for table in tables]) == pytest.approx(0.8, abs=0.03)


def test_intervals_cover_a_loss_that_is_weighted_by_tokens():
    random = np.random.default_rng(0)
    counts = random.integers(1, 200, size=(TRIALS, 1, EXAMPLES)).astype(float)
    per_token = 2 + 20 / (10 + counts) + draw_normal(random, 0.01, 0.4, 0.1)  # short completions are harder
    lengths = np.arange(1, 200)
    truth = np.average(2 + 20 / (10 + lengths), weights=lengths)
    tables = (
        linearise(losses * tokens, np.broadcast_to(tokens, losses.shape))
        for losses, tokens in zip(per_token, counts, strict=True)
    )
    assert 94 <= covered(map(MeanCI.from_table, tables), truth) <= 98


def test_the_variance_is_that_of_a_two_way_analysis_by_least_squares():
    table = draw_normal(np.random.default_rng(1), 0.5, 1, 1)[0, :, :12]
    seeds, examples = table.shape
    design = np.c_[np.repeat(np.eye(seeds), examples, axis=0), np.tile(np.eye(examples), (seeds, 1))]
    residuals = table.ravel() - design @ np.linalg.lstsq(design, table.ravel())[0]
    noise = residuals @ residuals / ((seeds - 1) * (examples - 1)) / table.size
    by_example, by_seed = stats.sem(table.mean(axis=0)) ** 2, stats.sem(table.mean(axis=1)) ** 2
    variance = by_example + max(0, by_seed - noise)
    degrees = max(seeds - 1, variance**2 / (by_example**2 / (examples - 1) + by_seed**2 / (seeds - 1)))
    satterthwaite = stats.t.ppf(0.975, degrees) * variance**0.5
    banerjee = np.hypot(*stats.t.ppf(0.975, [examples - 1, seeds - 1]) * np.sqrt([by_example, variance - by_example]))
    assert MeanCI.from_table(table).half_width == pytest.approx(max(satterthwaite, banerjee))
    one_seed = stats.ttest_1samp(table[0], 0)
    assert MeanCI.from_table(table[:1]).p_value == pytest.approx(one_seed.pvalue)


@pytest.mark.parametrize(("degrees", "standard_errors"), [(2, 5.65), (1000, 2.80)])
def test_the_detectable_difference_has_a_power_of_four_fifths(degrees, standard_errors):
    size = MeanCI(3, 0, 1, degrees).detectable
    assert size == pytest.approx(standard_errors, abs=0.01)
    assert stats.nct.sf(stats.t.ppf(0.975, degrees), degrees, size) == pytest.approx(0.8)


def test_a_score_that_is_always_zero_is_not_certain():
    estimate = MeanCI(**vars(MeanCI.from_table(np.zeros((3, 300)))) | {"is_share": True})
    assert estimate.bounds == pytest.approx(stats.binomtest(0, 300).proportion_ci(method="wilson"), rel=0.02)
    assert NumberFormat.suiting([estimate], is_percent=True).format_estimate(estimate) == "0.0 [0.0, 1.3]"


@given(st.lists(st.floats(0, 1), min_size=1, max_size=9), st.floats(0.001, 0.999))
def test_holm_rejects_what_its_step_down_procedure_rejects(p_values, level):
    rejected = set()
    for position, index in enumerate(np.argsort(p_values)):
        if p_values[index] * (len(p_values) - position) > level:
            break
        rejected.add(index)
    *corrected, missing = correct_by_holm([*p_values, None])
    assert missing is None and {index for index, p in enumerate(corrected) if p <= level} == rejected


@pytest.mark.parametrize(
    ("values", "is_percent", "text"),
    [
        ([1.2345, 1.2445, 1.2545], False, "1.244 ± 0.025"),
        ([100, 140, 180], False, "140 ± 99"),
        ([0.61, 0.62, 0.63], True, "62.0 ± 2.5"),
        ([1 / 12] * 3, False, "0.0833"),
        ([-0.0000001, 0.01, -0.01], False, "0.000 ± 0.025"),
    ],
)
def test_digits_suit_the_interval(values, is_percent, text):
    estimate = MeanCI.from_values(values)
    assert NumberFormat.suiting([estimate], is_percent).format_estimate(estimate) == text
