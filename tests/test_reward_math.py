"""The head, loss, normalization and rate estimates, against closed forms, SciPy and simulations."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import tensor

from pipeline.data.examples import Ranking
from pipeline.rewards.pairwise_metrics import ScoredPairs
from reward_model.head import ScalarHead, compute_label_score
from reward_model.losses import compute_ranking_loss
from reward_model.metrics import compute_win_credit, estimate_clustered_rate, estimate_rate, format_rate
from reward_model.normalization import Normalization


def compute_softplus(x):
    return math.log1p(math.exp(x))


def test_a_ranking_with_a_tie_averages_five_strict_pairs_and_one_tie():
    scores = tensor([0.5, 2.0, -1.0, 0.0])
    ranks = tensor([2, 1, 3, 2])
    strict = [compute_softplus(0.25 - gap) for gap in (1.5, 3.0, 2.0, 1.5, 1.0)]
    tie = (compute_softplus(0.5) + compute_softplus(-0.5)) / 2
    assert compute_ranking_loss(scores, ranks, margin=0.25).item() == pytest.approx((sum(strict) + tie) / 6)


def test_accuracy_ignores_tied_ranks_and_gives_equal_scores_half():
    pairs = ScoredPairs.from_rankings([Ranking([], [1, 2, 2, 3], 0, [1, 1, 1, 1])], [0], [[1.0, 1.0, 0.0, 5.0]])
    assert compute_win_credit(pairs.score_gaps).tolist() == [0.5, 1, 0, 0, 0]
    assert pairs.compute_accuracy()["accuracy"] == pytest.approx(1.5 / 5)


@pytest.mark.parametrize("wins", [0, 7, 20, 40])
def test_the_interval_on_independent_trials_is_clopper_pearson(wins):
    expected = binomtest(wins, 40).proportion_ci(method="exact")
    estimate = estimate_clustered_rate((torch.arange(40) < wins).float(), torch.ones(40))
    assert estimate == pytest.approx((wins / 40, expected.low, expected.high))


def test_the_clustered_interval_has_nominal_coverage_with_correlated_pairs():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        wins = rng.binomial(6, rng.beta(1.4, 0.6, size=80))
        _, low, high = estimate_clustered_rate(tensor(wins), torch.full((80,), 6))
        covered += low <= 0.7 <= high
    assert 930 <= covered <= 970


@pytest.mark.parametrize("wins", [0, 8, 20])
def test_alpha_sets_the_confidence_level(wins):
    exact, wilson = (binomtest(wins, 20).proportion_ci(0.99, method) for method in ("exact", "wilson"))
    expected = (wins / 20, min(exact.low, wilson.low), max(exact.high, wilson.high))
    assert estimate_rate(wins, 20 - wins, alpha=0.01) == pytest.approx(expected)


def test_win_credit_accepts_tensors_arrays_and_numbers():
    assert compute_win_credit(tensor([2.0, 0.0, -0.1])).tolist() == [1, 0.5, 0]
    np.testing.assert_equal(compute_win_credit(np.array([2, 0, -0.1, np.nan])), [1, 0.5, 0, np.nan])
    assert [compute_win_credit(difference) for difference in (2, 0, -0.1)] == [1, 0.5, 0]


def test_rate_estimates_do_not_import_torch():
    code = "import sys, reward_model.metrics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_formatted_bound_shows_which_side_of_half_it_is_on():
    assert format_rate(0.95, 0.921, 0.97) == "95.0% (95% CI 92.1 to 97.0)"
    assert format_rate(0.6, 0.5004, 0.7, digits=0) == "60% (95% CI 50.04 to 70)"
    assert format_rate(0.4, 0.3, 0.5) == "40.0% (95% CI 30.0 to 50.0)"


def test_label_score_is_the_log_odds():
    logits = tensor([[0.2, 1.0, -0.5]])
    probability = logits.softmax(-1)[0, 1].item()
    assert compute_label_score(logits, 1).item() == pytest.approx(math.log(probability / (1 - probability)))
    assert compute_label_score(logits, 1, exclusive=False).item() == 1.0


def test_equal_scores_normalize_to_zero():
    assert Normalization.from_scores(torch.full((4,), 3.0))(tensor(3.0)).item() == 0


def test_the_head_stays_in_fp32_under_autocast():
    linear = torch.nn.Linear(8, 1)
    hidden = torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        scores = ScalarHead.create_normalized(linear, Normalization(2.0, 4.0))(hidden)
    torch.testing.assert_close(scores, (linear(hidden) - 2) / 4)
