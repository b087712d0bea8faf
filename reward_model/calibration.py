"""Calibration: how well the probabilities implied by a reward model's score gaps match its accuracy."""

from itertools import pairwise
from typing import TypedDict

import torch
from torch import Tensor

from reward_model.metrics import compute_win_credit

_BIN_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class CalibrationBin(TypedDict):
    """The count, mean confidence and accuracy of the pairs whose confidence is in [`low`, `high`)."""

    low: float
    high: float
    pairs: int
    confidence: float
    accuracy: float


def compute_calibration_bins(gaps: Tensor) -> list[CalibrationBin]:
    """Return the non-empty bins. A pair's confidence is the Bradley-Terry probability `sigmoid(|gap|)`.

    gaps: [pairs], the winner's raw score minus the loser's
    """
    bin_indices = torch.bucketize(gaps.abs().sigmoid(), gaps.new_tensor(_BIN_EDGES[1:-1]), right=True)
    bins: list[CalibrationBin] = []
    for index, (low, high) in enumerate(pairwise(_BIN_EDGES)):
        selected = gaps[bin_indices == index]
        if count := len(selected):
            confidence = selected.abs().sigmoid().mean().item()
            accuracy = compute_win_credit(selected).mean().item()
            bins.append({"low": low, "high": high, "pairs": count, "confidence": confidence, "accuracy": accuracy})
    return bins


def compute_calibration_error(bins: list[CalibrationBin]) -> float:
    """Return the expected calibration error: the mean of `|confidence - accuracy|`, weighted by pair count."""
    total_error = sum(row["pairs"] * abs(row["confidence"] - row["accuracy"]) for row in bins)
    return total_error / sum(row["pairs"] for row in bins)
