"""One reader per container format. Each yields raw rows, with an `InvalidRowError` for an unreadable row or value."""

from collections.abc import Iterator

RawRows = Iterator[tuple[str, object]]
"""The location of each row in its file, such as "line 3", and the row."""
