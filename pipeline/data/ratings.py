"""Convert individually rated completions to rankings or demonstrations. Repeated ratings are averaged."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean

import numpy as np

from pipeline.data import records
from pipeline.data.formats.completions import build_demonstration
from pipeline.data.formats.preferences import rank_scores, validate_preference
from pipeline.data.records import Demonstration, IgnoredRowError, InvalidRowError, Preference, RatedCompletion, Record
from pipeline.data.table import Table, serialize_item
from pipeline.utils.hashing import hash_bytes

Ratings = Table[RatedCompletion]

MAX_RANKING_SIZE = 16  # A ranking is one batch element, so a prompt with more completions yields several rankings.
_SINGLE_COMPLETION = "no other completion of its prompt is rated"


@dataclass(frozen=True)
class _MeanRating:
    """The aggregate of all ratings of one completion. `is_good` is the majority of its binary labels, if any."""

    row_indices: list[int]
    score: float
    is_good: bool | None


def group_by_prompt(table: Ratings) -> Iterator[np.ndarray]:
    """Yield the row indices of each prompt, in file order. The keys of `table` come from `hash_exact_prompt`."""
    _, first_indices, group_ids = np.unique(table.keys[:, 0], return_index=True, return_inverse=True)
    order = np.argsort(first_indices[group_ids], kind="stable")
    bounds = [0, *(np.flatnonzero(np.diff(group_ids[order])) + 1).tolist(), len(order)]
    return (order[start:end] for start, end in pairwise(bounds) if end > start)


def hash_exact_prompt(record: RatedCompletion) -> bytes:
    """Hash the prompt and the group. Whitespace around a turn is accidental, but inside it can be indentation."""
    turns = records.to_messages(record.prompt)
    return hash_bytes(serialize_item([record.group, *((turn["role"], turn["content"].strip()) for turn in turns)]))


def infer_record_kind(rows: Iterable[RatedCompletion]) -> type[Record]:
    """Return `Demonstration` if all rows have a binary label and no group, and most have a unique prompt."""
    row_counts: Counter[bytes] = Counter()
    for row in rows:
        if row.good is None or row.group is not None:
            return Preference
        row_counts[hash_exact_prompt(row)] += 1
    return Demonstration if list(row_counts.values()).count(1) > row_counts.total() / 2 else Preference


def _average_ratings(group: Ratings) -> Iterator[_MeanRating]:
    votes_by_completion = defaultdict(list)
    for index, row in enumerate(group):
        votes_by_completion[hash(row.completion)].append((index, row.score, row.good))
    for votes in votes_by_completion.values():
        row_indices, scores, optional_labels = zip(*votes, strict=True)
        labels = [label for label in optional_labels if label is not None]
        yield _MeanRating(list(row_indices), fmean(scores), fmean(labels) > 0.5 if labels else None)


def _build_ranking(group: Ratings, ratings: list[_MeanRating]) -> Preference:
    rows = [group[rating.row_indices[0]] for rating in ratings]
    if not any(row.completion.strip() for row in rows):
        raise InvalidRowError("the completion is empty")
    if len(rows) < 2:
        raise IgnoredRowError(_SINGLE_COMPLETION)
    ranks = rank_scores([rating.score for rating in ratings])
    all_bad = ratings[ranks.index(1)].is_good is False
    responses = [row.completion for row in rows]
    labeler = rows[0].labelled_by
    ranking = Preference(prompt=rows[0].prompt, responses=responses, ranks=ranks, all_bad=all_bad, labelled_by=labeler)
    return validate_preference(ranking)


def _select_demonstration(group: Ratings, rating: _MeanRating, top_scores: list[float]) -> Demonstration:
    """`top_scores` are the two highest scores in `group`, or one score if it has one completion."""
    if rating.is_good is False:
        raise IgnoredRowError("the completion is labeled bad")
    if rating.is_good is None and len(top_scores) < 2:
        hint = "to train on all, map `score` to null"
        raise InvalidRowError(f"{_SINGLE_COMPLETION}, and a score alone is neither good nor bad ({hint})")
    if rating.is_good is None and rating.score <= top_scores[1]:
        raise IgnoredRowError("the completion does not outscore all others of its prompt")
    row = group[rating.row_indices[0]]
    return build_demonstration(row.prompt, row.completion)


def build_records(group: Ratings, kind: type[Record]) -> Iterator[tuple[list[int], Callable[[], Record]]]:
    """For the rows of one prompt, yield each record's row indices and a function that builds it or raises the reason.

    Completions are split into rankings of at most `MAX_RANKING_SIZE`, round-robin by descending score, so that every
    ranking has both high and low scores.
    """
    ratings = list(_average_ratings(group))
    if kind is not Preference:
        top_scores = heapq.nlargest(2, (rating.score for rating in ratings))
        for rating in ratings:
            yield rating.row_indices, partial(_select_demonstration, group, rating, top_scores)
        return
    ranking_count = math.ceil(len(ratings) / MAX_RANKING_SIZE)
    if ranking_count > 1:
        ratings.sort(key=lambda rating: -rating.score)
    for start in range(ranking_count):
        members = ratings[start::ranking_count]
        yield [index for rating in members for index in rating.row_indices], partial(_build_ranking, group, members)
