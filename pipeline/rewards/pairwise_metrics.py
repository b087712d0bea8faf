"""Accuracy and diagnostics of a reward model over the untied pairs of scored rankings."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from statistics import fmean
from typing import TypedDict

import torch
from torch import Tensor

from pipeline.artifacts.records import StageResults
from pipeline.data.examples import Ranking
from reward_model.calibration import CalibrationBin, compute_calibration_bins, compute_calibration_error
from reward_model.metrics import compute_win_credit, estimate_clustered_rate, format_rate


class AccuracyMetrics(TypedDict, total=False):
    """All keys are absent if there are no pairs."""

    accuracy: float
    accuracy_low: float
    accuracy_high: float
    longer_wins: float  # the accuracy of always choosing the longer response
    length_controlled_accuracy: float  # absent unless the longer and the shorter response each won a pair


class CountedAccuracy(AccuracyMetrics):
    pairs: int


class Diagnostics(TypedDict):
    shorter_won: CountedAccuracy
    length_correlation: float | None
    calibration_error: float
    calibration: list[CalibrationBin]


@dataclass(frozen=True)
class ScoredPairs:
    """A gap is the winner's value minus the loser's."""

    score_gaps: Tensor  # [pairs]
    length_gaps: Tensor  # [pairs], in characters
    prompt_indices: Tensor  # [pairs]
    source_indices: Tensor  # [pairs, 3]: of the ranking, and of the winner and the loser within it

    @classmethod
    def from_rankings(
        cls, rankings: Iterable[Ranking], groups: Iterable[int], scores: Iterable[list[float]]
    ) -> "ScoredPairs":
        """Rankings with the same value in `groups` have the same prompt."""
        rows = []
        prompt_indices: dict[int, int] = {}
        for index, (ranking, group, ranking_scores) in enumerate(zip(rankings, groups, scores, strict=True)):
            prompt_index = prompt_indices.setdefault(group, len(prompt_indices))
            for winner, loser in permutations(range(len(ranking.ranks)), 2):
                if ranking.ranks[winner] < ranking.ranks[loser]:
                    score_gap = ranking_scores[winner] - ranking_scores[loser]
                    length_gap = ranking.response_characters[winner] - ranking.response_characters[loser]
                    rows.append((score_gap, length_gap, prompt_index, index, winner, loser))
        columns = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
        return cls(columns[:, 0], columns[:, 1], columns[:, 2].long(), columns[:, 3:].long())

    def __len__(self) -> int:
        return len(self.score_gaps)

    def select_pairs(self, mask: Tensor) -> "ScoredPairs":
        return ScoredPairs(**{name: column[mask] for name, column in vars(self).items()})

    def compute_accuracy(self) -> AccuracyMetrics:
        """Equal scores count as half correct. The 95% confidence interval is clustered by prompt."""
        if not len(self):
            return {}
        trials = self.prompt_indices.bincount()
        wins = self.prompt_indices.bincount(compute_win_credit(self.score_gaps))
        accuracy, low, high = estimate_clustered_rate(wins[trials > 0], trials[trials > 0])
        longer_wins = compute_win_credit(self.length_gaps).mean().item()
        metrics = AccuracyMetrics(accuracy=accuracy, accuracy_low=low, accuracy_high=high, longer_wins=longer_wins)
        groups = [self.score_gaps[self.length_gaps > 0], self.score_gaps[self.length_gaps < 0]]
        if all(map(len, groups)):
            metrics["length_controlled_accuracy"] = fmean(compute_win_credit(gaps).mean().item() for gaps in groups)
        return metrics

    def compute_diagnostics(self) -> Diagnostics:
        shorter_won = self.select_pairs(self.length_gaps < 0)
        bins = compute_calibration_bins(self.score_gaps)
        # The correlation is within prompts, where it enables reward hacking. It is uncentered, because the order of
        # the responses in a pair is arbitrary.
        norms = (self.score_gaps.norm() * self.length_gaps.norm()).item()
        return {
            "shorter_won": {"pairs": len(shorter_won), **shorter_won.compute_accuracy()},
            "length_correlation": (self.score_gaps @ self.length_gaps).item() / norms if norms else None,
            "calibration_error": compute_calibration_error(bins),
            "calibration": bins,
        }


def describe_accuracy(metrics: AccuracyMetrics, pair_count: int) -> str:
    rate = format_rate(metrics["accuracy"], metrics["accuracy_low"], metrics["accuracy_high"])
    return f"{rate} on {pair_count} pairs"


def describe_validation(results: StageResults) -> str:
    """`results` are those of a reward model that had validation pairs."""
    controlled = results.get("length_controlled_accuracy")
    return (
        f"Validation accuracy {describe_accuracy(results, results['held_out_pairs'])}"
        f"{'' if controlled is None else f'; length-controlled {controlled:.1%}'}. "
        f"Picking the longer response scores {results['longer_wins']:.1%}."
    )
