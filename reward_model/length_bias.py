"""Removal of length bias, by logit adjustment (Menon et al. 2021).

In training, the loss sees `score + slope * log(1 + length)`. That term already explains the labels' preference for
longer responses, so the model gains nothing by learning it. The saved model is the score alone.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

# Both are in units of the mean absolute gap in log length. The limit is a win rate of 73% for the longer response:
# a stronger preference is taken as intended, and the model learns the excess.
_MAX_SLOPE = 1.0
_PRIOR_PRECISION = 10.0  # Halves the slope at about 25 pairs, so that a few pairs cannot introduce a bias.


def compute_length_offsets(lengths: Sequence[int], slope: float) -> Tensor:
    """[responses] -> [responses]"""
    return slope * torch.tensor(lengths).log1p()


def fit_length_slope(rankings: Iterable[tuple[Sequence[int], Sequence[int]]]) -> float:
    """Fit a Bradley-Terry model on log length alone, to the (lengths, ranks) of each ranking.

    The slope is 0 if shorter responses win. As in the ranking loss, a tie is half a win and rankings have equal weight.
    """
    rows = []
    for lengths, ranks in rankings:
        pairs = [(first, second) for first in range(len(ranks)) for second in range(first)]
        rows += [
            (lengths[first], lengths[second], np.sign(ranks[second] - ranks[first]), 1 / len(pairs))
            for first, second in pairs
        ]
    first_lengths, second_lengths, signs, weights = np.array(rows).T
    gaps = np.log1p(first_lengths) - np.log1p(second_lengths)
    mean_gap = np.average(np.abs(gaps), weights=weights)

    def compute_gradient(slope: float) -> float:
        residuals = scipy.special.expit(slope * gaps / mean_gap) - (signs + 1) / 2
        return float((weights * residuals) @ gaps / mean_gap + _PRIOR_PRECISION * slope)

    if not mean_gap or compute_gradient(0.0) >= 0:
        return 0.0
    if compute_gradient(_MAX_SLOPE) <= 0:
        return float(_MAX_SLOPE / mean_gap)
    return float(scipy.optimize.brentq(compute_gradient, 0.0, _MAX_SLOPE) / mean_gap)
