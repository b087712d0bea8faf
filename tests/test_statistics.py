"""Win rates, length control, ratings and text metrics, against simulations and worked examples."""

import functools

import numpy as np
import pytest
from scipy import optimize, special, stats

from pipeline.evaluation.statistics import estimate_length_controlled_rate, fit_bradley_terry
from pipeline.generation.text_metrics import (
    compute_repetition,
    compute_similarity,
    compute_word_repetition,
    detect_collapse,
)
from reward_model.metrics import compute_tango_interval


def compute_coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize(("wins", "count"), [(0, 1), (0, 20), (7, 20), (20, 20), (240, 256)])
def test_with_no_ties_the_interval_is_wilsons(wins, count):
    wilson = stats.binomtest(wins, count).proportion_ci(method="wilson")
    estimate = compute_tango_interval(wins, count - wins)
    assert estimate == pytest.approx((wins / count, wilson.low, wilson.high), abs=1e-6)


def test_a_tie_is_half_a_win_and_all_ties_give_a_nonzero_interval_width():
    assert compute_tango_interval(2, 1, 1).value == 0.625
    margin = 1.96**2 / (20 + 1.96**2) / 2  # Tango's bound when no pair differs
    assert compute_tango_interval(0, 0, 20) == pytest.approx((0.5, 0.5 - margin, 0.5 + margin), abs=1e-4)


@pytest.mark.parametrize("count", [60, 250])
@pytest.mark.parametrize(("win", "tie"), [(0.5, 0), (0.9, 0), (0.35, 0.3), (0.6, 0.3), (0.2, 0.7)])
def test_tango_interval_has_nominal_coverage(count, win, tie):
    samples = np.random.default_rng(0).choice([1, 0.5, 0], (2000, count), p=[win, tie, 1 - win - tie])
    compute_interval = functools.cache(compute_tango_interval)  # Many samples have the same counts.
    estimates = [compute_interval(*((row == credit).sum() for credit in (1, 0, 0.5))) for row in samples]
    assert 0.93 <= compute_coverage(estimates, win + tie / 2) <= 0.97


@pytest.mark.parametrize("lead", [0, 30, 60, 300])
@pytest.mark.parametrize("error_rate", [0, 0.2])
def test_length_control_removes_a_pure_length_bias(lead, error_rate):
    rng = np.random.default_rng(1)
    gaps = rng.normal(lead, 40, (200, 500)).round()
    credits = (np.sign(gaps) * np.where(rng.random(gaps.shape) < error_rate, -1, 1) + 1) / 2
    controlled = list(map(estimate_length_controlled_rate, credits, gaps))
    assert np.mean([estimate.value for estimate in controlled]) == pytest.approx(0.5, abs=0.02)
    assert compute_coverage(controlled, 0.5) >= 0.93
    assert lead == 0 or credits.mean() > 0.65


def test_length_control_recovers_quality_and_its_intervals_cover_it():
    rng = np.random.default_rng(2)
    estimates = []
    for _ in range(1000):
        gaps = rng.normal(20, 40, 250)
        credits = rng.random(250) < special.expit(special.logit(0.7) + 1.5 * np.tanh(gaps / 45))
        estimates.append(estimate_length_controlled_rate(credits * 1.0, gaps))
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.7, abs=0.01)
    assert 0.93 <= compute_coverage(estimates, 0.7) <= 0.97


def test_with_equal_lengths_control_changes_nothing():
    estimate = estimate_length_controlled_rate(np.array([1.0] * 80 + [0.0] * 20), np.zeros(100))
    assert estimate.value == pytest.approx(0.8, abs=0.005)


PAIRS = [(1, 0), (2, 0), (2, 1)]


def test_ratings_maximize_the_likelihood_and_ignore_failures():
    credits = np.array([[1] * 600 + [0] * 300 + [np.nan] * 100, [1] * 900 + [0] * 100, [0.5] * 500 + [1] * 500])

    def compute_loss(strengths):
        leads = np.array([strengths[0], strengths[1], strengths[1] - strengths[0]])
        return -(special.log_expit(leads) @ [600, 900, 750] + special.log_expit(-leads) @ [300, 100, 250])

    expected = optimize.minimize(compute_loss, [0, 0]).x * 400 / np.log(10)
    assert [estimate.value for estimate in fit_bradley_terry(PAIRS, credits, 0)] == pytest.approx(
        [0, *expected], abs=0.5
    )


def test_rating_intervals_are_clustered_by_prompt():
    # Scores with Gumbel noise follow Bradley-Terry exactly.
    rng = np.random.default_rng(3)
    strengths = np.array([0, 0.5, 1.2])
    estimates = []
    for _ in range(1000):
        scores = strengths[:, None] + rng.gumbel(size=(3, 150))
        estimates.append(fit_bradley_terry(PAIRS, np.array([scores[a] > scores[b] for a, b in PAIRS]) * 1.0, 0)[2])
    assert 0.93 <= compute_coverage(estimates, 1.2 * 400 / np.log(10)) <= 0.97


def test_repetition_and_similarity():
    assert compute_repetition(["no span comes twice", ""]) == 0
    assert compute_repetition(["ab" * 10]) == pytest.approx(11 / 13)  # 13 spans of 8 characters, of 2 kinds
    assert compute_repetition(["好极了" * 20]) > 0.9
    assert compute_word_repetition(["Great and great, but not so very great"] * 25) == 1 / 8
    assert compute_similarity(["the same reply"] * 3, ["a", "b", "c"]) == 1
    assert compute_similarity(["yes", "yes", "no"], ["a", "b", "c"]) == pytest.approx(1 / 3)
    assert compute_similarity(["yes", "yes", "no", "no"], ["a", "a", "b", "b"]) == 0
    assert compute_similarity(["yes", "yes"], ["a", "a"]) == 1


INITIAL_METRICS = {
    "stutter": 0.02,
    "reply_length": 20,
    "characters": 90,
    "finished": 0.95,
    "empty": 0,
    "repetition": 0.02,
    "sameness": 0.02,
}


@pytest.mark.parametrize(
    ("initial", "current", "stop_reasons"),
    [
        ({}, {"reply_length": 35, "finished": 0.85, "repetition": 0.1, "sameness": 0.15}, []),
        ({}, {"repetition": 0.4}, ["repetition"]),
        ({}, {"stutter": 0.14}, ["repetition"]),
        ({}, {"sameness": 0.5}, ["sameness"]),
        ({}, {"reply_length": 70}, ["long"]),
        ({"reply_length": 80}, {"reply_length": 120}, ["long"]),
        ({}, {"characters": 20}, ["short"]),
        ({}, {"empty": 0.3}, ["empty"]),
        ({}, {"finished": 0.5}, ["unfinished"]),
        ({"reply_length": 125, "characters": 560, "finished": 0.05}, {"reply_length": 128, "finished": 0}, []),
        ({"reply_length": 125, "characters": 560, "finished": 0.05}, {}, []),
    ],
)
def test_collapse_is_detected_relative_to_the_initial_metrics(initial, current, stop_reasons):
    assert list(detect_collapse(INITIAL_METRICS | current, INITIAL_METRICS | initial, 128)) == stop_reasons
