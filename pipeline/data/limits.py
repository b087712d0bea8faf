"""Size limits on input data. They are far above real use, so a file that exceeds one is corrupt or not a dataset."""

from pipeline.utils.errors import UserError

MAX_CHARACTERS = 4_000_000  # Per row.
MAX_DEPTH = 200
MAX_RESPONSES = 1000  # Per ranking. The number of pairs is quadratic in it.
MAX_WRAPPED_CHARACTERS = 50_000_000  # For JSON whose rows are inside one object, which cannot be streamed.
MAX_JSON_CONTAINERS = 2_000_000  # Lists and objects in one JSON value. `[]` is 2 characters, and 64 bytes once parsed.
MAX_EXCESS_FAULTY_ROWS = 100_000  # Invalid rows minus valid rows, counted from the start of a file.
MAX_CONSECUTIVE_BLANK_LINES = 2**20  # In a CSV file. Excel can export a whole sheet of empty rows.
MAX_LITERAL_DELIMITERS = 100_000  # Commas and opening brackets in a cell in Python syntax. Each costs 1 kB of AST.
MAX_WORKBOOK_BYTES = 2**30  # Uncompressed.


def build_length_error(location: str, hint: str = "") -> UserError:
    return UserError(f"{location}: the row is over the limit of {MAX_CHARACTERS:,} characters. {hint}".strip())


def build_depth_error(location: str) -> UserError:
    return UserError(f"{location}: the row is nested over the limit of {MAX_DEPTH} levels.")


def check_row(row: object, location: str) -> None:
    """Raise if `row` exceeds `MAX_CHARACTERS` or `MAX_DEPTH`. The traversal is breadth-first, to avoid recursion."""
    level = [row]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        children: list[object] = []
        for value in level:
            if isinstance(value, (str, bytes)):
                size += len(value)
            elif isinstance(value, (dict, list, tuple)):
                size += len(value)
                children.extend(value.values() if isinstance(value, dict) else value)
            if size > MAX_CHARACTERS:
                raise build_length_error(location)
        if not children:
            return
        level = children
    raise build_depth_error(location)
