"""Active learning: select the responses whose ranking gives the most information about the reward model's head.

The head is a logistic regression on the feature difference d of a pair. Under a Laplace approximation, a pair with
predicted win probability p adds p(1 - p) d d^T to the precision of the head's weights. The information gain is highest
where p is near 0.5 and d points in a direction that earlier labels do not cover.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# For features of unit norm. One pair with p near 0.5 then roughly halves the variance along its direction.
_PRIOR_PRECISION = 0.5

Subset = tuple[int, ...]
"""Indices into the responses to one prompt."""


@dataclass(frozen=True)
class ResponseFeatures:
    """The reward model's outputs for the responses to one prompt."""

    scores: Tensor  # [responses], before normalization
    features: Tensor  # [responses, hidden], the head's input

    @property
    def pair_variances(self) -> Tensor:
        """p(1 - p) of each pair. [responses, responses]"""
        probabilities = (self.scores[:, None] - self.scores).sigmoid()
        return probabilities * (1 - probabilities)


class HeadPosterior:
    """The posterior covariance of the head's weights, given the pairs added so far."""

    def __init__(self, sample: Sequence[ResponseFeatures]) -> None:
        """`sample` provides the mean and standard deviation of each feature."""
        features = torch.cat([responses.features for responses in sample]).double()
        self.mean = features.mean(0)
        self.std = features.std(0).clamp(min=1e-6)
        self.covariance = torch.eye(features.shape[1], dtype=torch.float64) / _PRIOR_PRECISION

    def normalize_features(self, responses: ResponseFeatures) -> Tensor:
        """Standardize the features, and scale each row to unit norm. [responses, hidden]

        Otherwise a few high-magnitude dimensions would dominate, and outliers would have the highest gains.
        """
        return torch.nn.functional.normalize((responses.features - self.mean) / self.std)

    def compute_information_gains(self, responses: ResponseFeatures) -> Tensor:
        """Return the information gain of a label on each pair, in nats. [responses, responses]"""
        features = self.normalize_features(responses)
        gram = features @ self.covariance @ features.T
        margin_variances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
        return (responses.pair_variances * margin_variances).log1p() / 2

    def add_pairs(self, responses: ResponseFeatures) -> None:
        """Update the covariance with every pair of `responses`, by the Woodbury identity.

        The update does not depend on the label, so a task can be added as soon as it is selected.
        """
        first, second = torch.triu_indices(len(responses.scores), len(responses.scores), 1)
        features = self.normalize_features(responses)
        rows = (features[first] - features[second]) * responses.pair_variances[first, second, None].sqrt()
        projected = rows @ self.covariance
        self.covariance -= projected.T @ torch.linalg.solve(torch.eye(len(rows)) + projected @ rows.T, projected)


def select_most_informative(
    posterior: HeadPosterior, candidates: Sequence[tuple[ResponseFeatures, Sequence[Subset]]], count: int
) -> list[tuple[int, Subset]]:
    """Greedily select `count` candidates, updating `posterior` after every selection.

    A candidate is one prompt's responses, and the subsets of them that may form a task. Returns (candidate index, best
    subset) for each selection.
    """

    def find_best_subset(index: int) -> tuple[float, int, Subset]:
        responses, subsets = candidates[index]
        members = torch.tensor(subsets)
        gains = posterior.compute_information_gains(responses)[members[:, :, None], members[:, None, :]].sum((1, 2))
        return gains.max().item(), index, subsets[int(gains.argmax())]

    selected: dict[int, Subset] = {}
    while len(selected) < min(count, len(candidates)):
        _, index, subset = max(find_best_subset(index) for index in range(len(candidates)) if index not in selected)
        responses = candidates[index][0]
        posterior.add_pairs(ResponseFeatures(responses.scores[list(subset)], responses.features[list(subset)]))
        selected[index] = subset
    return list(selected.items())
