"""Selection of each step's items, grouping by token budget, and padding."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")

# The largest fraction of a row's cost that prefix sharing saves: attention still covers every row in full.
_MAX_SAVED_FRACTION = 0.75


class SequenceShape(NamedTuple):
    rows: float  # The number of rows that one item adds to a batch.
    length: int  # The token count of its longest row.
    prefix: tuple[int, ...] = ()  # Leading tokens that packing computes once for all the items that have them.


@lru_cache(maxsize=2)
def _get_permutation(item_count: int, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng([seed, epoch]).permutation(item_count).tolist())


def count_epoch_steps(item_count: int, batch_size: int) -> int:
    return math.ceil(item_count / batch_size)


def get_epoch_batch(items: Sequence[Item], batch_size: int, seed: int, step: int) -> list[Item]:
    """Return the items of the zero-based `step`. An epoch has each item once, so its last batch can be smaller.

    The batch depends only on the arguments, so a checkpoint needs no data loader state.
    """
    epoch, batch_index = divmod(step, count_epoch_steps(len(items), batch_size))
    start = batch_index * batch_size
    return [items[index] for index in _get_permutation(len(items), seed, epoch)[start : start + batch_size]]


def get_stream_batch(items: Sequence[Item], batch_size: int, seed: int, step: int) -> list[Item]:
    """Like `get_epoch_batch`, but every batch is full, and can span two epochs."""
    positions = (divmod(offset, len(items)) for offset in range(step * batch_size, (step + 1) * batch_size))
    return [items[_get_permutation(len(items), seed, epoch)[index]] for epoch, index in positions]


def group_by_token_budget(
    items: Sequence[Item], get_shape: Callable[[Item], SequenceShape], budget: int
) -> list[list[int]]:
    """Group the indices of `items` by length, so that a padded batch has at most `budget` tokens, or one item.

    Items with the same `prefix` follow the longest of them, and the prefix counts once in a batch.
    """
    shapes = list(map(get_shape, items))
    indices_by_prefix = defaultdict(list)
    for index in sorted(range(len(items)), key=lambda index: -shapes[index].length):
        indices_by_prefix[shapes[index].prefix or index].append(index)
    batches: list[list[int]] = []
    row_count = saved_tokens = 0.0
    width = 0
    for indices in indices_by_prefix.values():
        for index in indices:
            shape = shapes[index]
            row_count += shape.rows
            width = max(width, shape.length)
            saved_tokens += min(len(shape.prefix), _MAX_SAVED_FRACTION * shape.length) if index != indices[0] else 0
            if not batches or row_count * width - saved_tokens > budget:
                batches.append([])
                row_count = shape.rows
                width = shape.length
                saved_tokens = 0
            batches[-1].append(index)
    return batches


def map_batches(
    function: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    get_shape: Callable[[Item], SequenceShape],
    budget: int,
) -> list[Result]:
    """Call `function` on batches of at most `budget` tokens, and return one result for each item, in order."""
    results: dict[int, Result] = {}
    for batch in group_by_token_budget(items, get_shape, budget):
        results.update(zip(batch, function([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def count_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the common prefix."""
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def find_shared_prefix(rows: Sequence[list[int]], max_packed_length: float) -> tuple[int, ...]:
    """Return the common prefix of `rows`, or () if a row is too long to be packed."""
    is_packable = max(map(len, rows)) <= max_packed_length
    return tuple(rows[0][: count_shared_tokens(min(rows), max(rows))]) if is_packable else ()


def compute_group_shape(rows: Sequence[list[int]], max_packed_length: float) -> SequenceShape:
    """Return the shape of `rows` as one batch element. If they can be packed, their common prefix counts once."""
    longest = max(map(len, rows))
    saved_tokens = (len(rows) - 1) * len(find_shared_prefix(rows, max_packed_length))
    return SequenceShape(len(rows) - saved_tokens / longest, longest)


def pad_right(rows: Sequence[Sequence[float]], value: float, device: torch.device) -> Tensor:
    """Return `rows` padded with `value`. Shape: [rows, longest]."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=device)


def build_length_mask(lengths: Sequence[int], device: torch.device | None = None) -> Tensor:
    """Return True at the non-padding positions of right-padded rows. Shape: [rows, longest]."""
    return torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
