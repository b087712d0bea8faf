"""Score standardization, which makes training invariant to a positive affine change of the reward.

Score tensors are float64, with NaN for a completion that the reward did not score.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median_low

import torch
from torch import Tensor

CALIBRATION_ROLLOUTS = 5
_ROUNDING_ERROR = 1e-12  # relative to the largest absolute score


def build_score_tensor(scores: Sequence[float | None]) -> Tensor:
    """Return `scores` as a tensor, with NaN for None. [completions]"""
    return torch.tensor([math.nan if score is None else score for score in scores], dtype=torch.float64)


def compute_mean_score(scores: Sequence[float | None]) -> float | None:
    """Return the mean of the `scores` that are not None, or None if there are none."""
    scored = [score for score in scores if score is not None]
    return fmean(scored) if scored else None


def compute_score_std(scores: Tensor) -> float:
    """Return the population standard deviation of the non-NaN scores; exactly 0 if they are equal. [completions]"""
    scored = scores[~scores.isnan()]
    if not len(scored):
        return 0.0
    std = scored.std(correction=0).item()
    return std if std > _ROUNDING_ERROR * scored.abs().max().item() else 0.0


def standardize_scores(scores: Tensor, scale: float) -> Tensor:
    """Return `(scores - mean) / scale`. A `scale` of 0 means equal scores, which become 0. [completions]"""
    return (scores - scores.nanmean()) / (scale or math.inf)


def compute_penalties(finished: Sequence[bool], unfinished_penalty: float) -> Tensor:
    """Return the truncation penalty of each completion, in standard deviations of the score. [completions]"""
    return unfinished_penalty * (~torch.tensor(finished)).double()


def compute_initial_std(calibration_stds: Sequence[float]) -> float:
    """Return the score's standard deviation at the start of training, or 0 while all scores have been equal.

    `calibration_stds` are those of the first `CALIBRATION_ROLLOUTS` rollouts whose scores differed. The median ignores
    a rollout with an outlier. As the lower bound of every later scale, it keeps the penalties from vanishing when the
    scores converge.
    """
    return median_low(calibration_stds) if calibration_stds else 0.0
