"""The unit of a comparison: a distinct prompt, with all the rows that share it."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pipeline.data import splits
from pipeline.data.records import Demonstration, Record
from pipeline.data.table import Table, hash_item
from pipeline.generation.completions import Completion
from pipeline.rewards.normalization import compute_mean_score

ScoreFunction = Callable[[Sequence[Completion]], Sequence[float | None]]


@dataclass(frozen=True, kw_only=True)
class PromptGroup(Record):
    """`rows` holds the columns of each row that has this prompt. `columns` has the keys of all of them."""

    rows: list[dict[str, object]]


def select_prompt_rows(table: Table[Record], max_prompts: int) -> Table[Record]:
    """Return the distinct rows of the `max_prompts` prompts with the lowest hashes, independent of the file's order.

    If `table` has only one prompt, each row requests a sample of it, and `max_prompts` limits the rows.
    """
    if splits.has_one_prompt(table):
        return table[np.argsort(table.content_hashes)[:max_prompts]]
    table = table[np.unique(table.content_hashes, return_index=True)[1]]
    keys = splits.get_prompt_keys(table)
    selected = table[np.isin(keys, np.unique(keys)[:max_prompts])]
    return selected[np.argsort(splits.get_prompt_keys(selected), kind="stable")]


def select_demonstrations(demonstrations: Iterable[Demonstration], max_count: int) -> list[Demonstration]:
    return heapq.nsmallest(max_count, demonstrations, key=hash_item)


def group_row_indices(records: Sequence[Record], temperature: float) -> list[list[int]]:
    """Return the indices of `records`, grouped by prompt. With only one prompt, each non-greedy sample is a group."""
    groups: dict[bytes, list[int]] = {}
    for index, record in enumerate(records):
        groups.setdefault(splits.hash_prompt(record), []).append(index)
    if len(groups) == 1 and temperature > 0:
        return [[index] for index in range(len(records))]
    return list(groups.values())


def group_by_prompt(records: Sequence[Record], temperature: float) -> list[Record]:
    """Return one record for each group of `group_row_indices`."""
    groups: list[Record] = []
    for indices in group_row_indices(records, temperature):
        rows = [records[index].columns for index in indices]
        columns = {name: rows[0].get(name) for row in rows for name in row}
        groups.append(PromptGroup(prompt=records[indices[0]].prompt, columns=columns, rows=rows))
    return groups


def _expand_rows(completion: Completion) -> list[Completion]:
    group = completion.prompt.record
    if not isinstance(group, PromptGroup):
        return [completion]
    records = [Record(prompt=group.prompt, columns=row) for row in group.rows]
    return [replace(completion, prompt=replace(completion.prompt, record=record)) for record in records]


def score_against_rows(score: ScoreFunction, completions: Sequence[Completion]) -> list[float | None]:
    """Return each completion's mean score over the rows of its prompt, from a single call of `score`."""
    expanded = [_expand_rows(completion) for completion in completions]
    scores = iter(score([completion for rows in expanded for completion in rows]))
    return [compute_mean_score(list(islice(scores, len(rows)))) for rows in expanded]
