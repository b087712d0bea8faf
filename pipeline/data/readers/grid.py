"""Header detection and row assembly, common to CSV files and workbooks."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from pipeline.data import limits
from pipeline.data.readers import RawRows
from pipeline.data.records import InvalidRowError

HEADER_SEARCH_ROWS = 50

Cells = Sequence[object]
IsField = Callable[[str], bool]
"""Returns whether a column name occurs in a schema or in the `columns` mapping."""

_EXTRA_CELLS = "the row has more cells than the header: put quotes around text with a separator"
_MESSAGE_LIST = re.compile(
    r"""\s*\[\s*\{\s*(["'](role|from)["']\s*:|["'](content|value)["']\s*:.*?["'](role|from)["']\s*:)""", re.S
)


class SheetRow(dict[str, object]):
    """A row in which an empty cell can mean either an empty string or a missing value."""


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def parse_cell(cell: str, name: str) -> object:
    """Parse a list or an object written as JSON, or as the Python literal that pandas writes."""
    is_small = sum(map(cell.count, ",[{(")) <= limits.MAX_LITERAL_DELIMITERS
    for parse in (json.loads, ast.literal_eval) if is_small else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return InvalidRowError(f"`{name}` is not a list in valid JSON")


def count_known_fields(cells: Cells, is_field: IsField) -> int:
    return sum(isinstance(cell, str) and is_field(cell) for cell in cells)


def find_header_index(top_rows: Sequence[Cells], is_field: IsField) -> int:
    """Return the index of the first row with two known field names, or else one, or else the most non-blank cells."""

    def score_row(index: int) -> tuple[int, int]:
        field_count = count_known_fields(top_rows[index], is_field)
        return min(field_count, 2), 0 if field_count else sum(not is_blank(cell) for cell in top_rows[index])

    return max(range(len(top_rows)), key=score_row, default=0)


def read_grid_rows(header: Cells, body: Iterator[tuple[str, Cells]], is_delimited: bool) -> RawRows:
    """Key `body` by `header`. If `is_delimited`, a wrong cell count indicates an unquoted delimiter or newline."""
    indices = [index for index, cell in enumerate(header) if not is_blank(cell)]
    names = [str(header[index]).strip() for index in indices]
    duplicate_errors = {
        name: InvalidRowError(f"two columns are named `{name}`") for name, count in Counter(names).items() if count > 1
    }
    missing_value = None if is_delimited else ""
    sample = list(islice(body, HEADER_SEARCH_ROWS))
    # The rows may all end in a trailing delimiter that the header lacks.
    width = max(len(header), min((len(cells) for _, cells in sample if cells), default=0))
    for location, cells in chain(sample, body):
        values = [cells[index] if index < len(cells) else missing_value for index in indices]
        if is_delimited and any(cells) and (len(cells) > width or not all(map(is_blank, cells[indices[-1] + 1 :]))):
            yield location, InvalidRowError(_EXTRA_CELLS)
        elif [str(value).strip(" \ufeff") for value in values] == names:
            yield location, InvalidRowError("the row repeats the header")
        elif not all(map(is_blank, values)):
            row = SheetRow(zip(names, values, strict=True))
            for name, value in row.items():
                if isinstance(value, str) and _MESSAGE_LIST.match(value):
                    row[name] = parse_cell(value, name)
            row.update(duplicate_errors)
            yield location, row
