"""The parts of a source, and the selection of a split or of a slice of one."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from datasets import ReadInstruction

from pipeline.data.readers import RawRows
from pipeline.utils.errors import UserError

_SLICED_SPLIT = re.compile(r"(.*?)(\[[^\[\]]*:[^\[\]]*\])?", re.DOTALL)
_FIRST_ROWS = re.compile(r"\[\d*:(\d+)\]")


@dataclass(frozen=True)
class Part:
    """One file, or one split of a dataset. `identity` is a cache key for the contents, or None if there is none."""

    name: str
    container: str
    rows: Callable[[], RawRows]
    identity: str | None = None
    encoding: str | None = None
    left_out: tuple[str, ...] = ()  # The source's files that belong to other splits.


def add_row_numbers(rows: Iterable[object], start: int = 0) -> RawRows:
    return ((f"row {number}", row) for number, row in enumerate(rows, start + 1))


def parse_split(split: str | None) -> tuple[str | None, str | None]:
    """`train[:100]` yields the name `train` and the slice `[:100]`. Either may be absent."""
    match = _SLICED_SPLIT.fullmatch((split or "").strip())
    assert match
    return match[1] or None, match[2] and match[2].replace(" ", "")


def select_split(source_name: str, splits: Sequence[str], requested: str | None) -> str:
    split = requested or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{source_name} has no split {split}. Set `split` (--split) to one of: {', '.join(splits)}.")
    return split


def resolve_slice(source_name: str, row_slice: str, row_count: int) -> range:
    """Return the indices that `row_slice` selects from `row_count` rows, by the rules of `datasets`."""
    try:
        (bounds,) = ReadInstruction.from_spec(f"split{row_slice}").to_absolute({"split": row_count})
    except ValueError:
        raise UserError(
            f"`split` has the invalid slice {row_slice}. Write it as in train[:100] or train[90%:]."
        ) from None
    if not (indices := range(row_count)[bounds.from_ : bounds.to]):
        raise UserError(f"The slice {row_slice} selects none of the rows of {source_name}.")
    return indices


def _read_slice(part: Part, start: int, stop: int) -> RawRows:
    return islice(part.rows(), start, stop)


def slice_parts(parts: Sequence[Part], row_slice: str) -> list[Part]:
    """Apply `row_slice` to the concatenated rows of `parts`. Rows past an absolute upper bound are not read."""
    match = _FIRST_ROWS.fullmatch(row_slice)
    row_counts: list[int] = []
    for part in parts:
        limit = min(int(match[1]), 2**62) - sum(row_counts) if match else None
        row_counts.append(sum(1 for _ in islice(part.rows(), limit)))
    indices = resolve_slice(parts[0].name, row_slice, sum(row_counts))
    selected = []
    offset = 0
    for part, row_count in zip(parts, row_counts, strict=True):
        start = max(indices.start - offset, 0)
        stop = min(indices.stop - offset, row_count)
        if start < stop:
            selected.append(replace(part, rows=partial(_read_slice, part, start, stop)))
        offset += row_count
    return selected
