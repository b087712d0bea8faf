"""Label statistics: counts, inter-annotator agreement and position bias. Rankings are compared pair by pair."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations, permutations
from statistics import fmean, median
from typing import TypedDict

from pipeline.data.label_store import LabelStore
from pipeline.data.labels import MODEL_LABELED, Label
from reward_model.metrics import estimate_rate

_POSITION_BIAS_ALPHA = 0.01  # Stricter than 0.05, because every annotator is tested.


class LabelCounts(TypedDict):
    labels: int
    model_labelled: int
    skipped: int
    all_bad: int
    written: int
    median_seconds: float | None


class LabelerStatistics(LabelCounts):
    name: str
    provenance: str
    agreement: float | None  # The fraction of `shared_pairs` on which the other labeler agreed.
    shared_pairs: int
    prefers_first: float | None  # The win rate of the response displayed earlier, over untied pairs.
    side_bias: bool  # Whether that position bias is significant.


class LabelStatistics(LabelCounts):
    """The output of `rlhf labels stats --json`."""

    rounds: dict[str, int]  # The label count of each round.
    shared_tasks: int  # Tasks with two or more labelers.
    alpha: float | None
    labellers: list[LabelerStatistics]


def compute_krippendorff_alpha(units: Iterable[Sequence[Hashable]]) -> float | None:
    """Return nominal alpha, or None if the expected disagreement is 0. Each unit lists the values assigned to it."""
    totals = Counter[Hashable]()
    observed = 0.0
    for unit in units:
        if len(unit) > 1:
            totals.update(unit)
            observed += (len(unit) ** 2 - sum(count**2 for count in Counter(unit).values())) / (len(unit) - 1)
    expected = totals.total() ** 2 - sum(count**2 for count in totals.values())
    return 1 - (totals.total() - 1) * observed / expected if expected else None


def compute_pair_outcomes(ranks: Sequence[int]) -> list[int]:
    """Return for each pair, in `combinations` order, 1 if its first response wins, -1 if it loses, and 0 for a tie."""
    return [(second > first) - (second < first) for first, second in combinations(ranks, 2)]


def compute_label_statistics(store: LabelStore) -> LabelStatistics:
    labels = [label for _, label in store.iter_labels(include_skips=True)]
    outcomes_by_task: dict[str, dict[str, list[int]]] = defaultdict(dict)
    by_labeler: dict[str, list[Label]] = defaultdict(list)
    for label in labels:
        by_labeler[label.labeler].append(label)
        if label.ranks:
            outcomes_by_task[label.task][label.labeler] = compute_pair_outcomes(label.ranks)
    shared_tasks = [outcomes for outcomes in outcomes_by_task.values() if len(outcomes) > 1]
    units = [unit for outcomes in shared_tasks for unit in zip(*outcomes.values(), strict=True)]

    agreements: dict[str, list[bool]] = defaultdict(list)
    for outcomes in shared_tasks:
        for labeler, other_labeler in permutations(outcomes, 2):
            agreements[labeler] += map(operator.eq, outcomes[labeler], outcomes[other_labeler])
    round_counts = Counter(label.round for label in labels if label.ranks)
    return {
        **_count_labels(labels),
        "rounds": {str(round): round_counts[round] for round in sorted(round_counts)},
        "shared_tasks": len(shared_tasks),
        # The order within a pair is arbitrary, so each pair is counted in both orders.
        "alpha": compute_krippendorff_alpha([*units, *([-outcome for outcome in unit] for unit in units)]),
        "labellers": [_summarize_labeler(name, by_labeler[name], agreements[name]) for name in sorted(by_labeler)],
    }


def _count_labels(labels: list[Label]) -> LabelCounts:
    rankings = [label for label in labels if label.ranks]
    durations = [label.seconds for label in rankings if label.seconds is not None]
    return {
        "labels": len(rankings),
        "model_labelled": sum(label.provenance == MODEL_LABELED for label in rankings),
        "skipped": len(labels) - len(rankings),
        "all_bad": sum(label.all_bad for label in rankings),
        "written": sum(bool(label.written) for label in rankings),
        "median_seconds": median(durations) if durations else None,
    }


def _summarize_labeler(name: str, labels: list[Label], agreements: list[bool]) -> LabelerStatistics:
    # The pairs of one label are correlated, so each label is one trial, with a fractional win for the earlier position.
    credits = []
    for label in labels:
        if label.ranks and label.display_order and len(set(label.ranks)) > 1:
            outcomes = compute_pair_outcomes([label.ranks[index] for index in label.display_order])
            credits.append(fmean(outcome > 0 for outcome in outcomes if outcome))
    rate = estimate_rate(sum(credits), len(credits) - sum(credits), alpha=_POSITION_BIAS_ALPHA) if credits else None
    return {
        "name": name or "unnamed",
        "provenance": ", ".join(sorted({label.provenance for label in labels})),
        **_count_labels(labels),
        "agreement": fmean(agreements) if agreements else None,
        "shared_pairs": len(agreements),
        "prefers_first": rate.value if rate else None,
        "side_bias": rate is not None and not rate.low <= 0.5 <= rate.high,
    }
