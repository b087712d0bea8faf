"""Parsers for field values. None alters text. Each raises `InvalidRowError`, naming the field `name`."""

import math
import re

from pipeline.data.formats.row import Row
from pipeline.data.readers.grid import parse_cell
from pipeline.data.records import InvalidRowError, WrittenNumber

_TRUE = ("true", "1", "1.0", "+1", "yes", "y", "up", "thumbs_up", "good", "like", "positive", "👍")
_FALSE = ("false", "0", "0.0", "-1", "-1.0", "no", "n", "down", "thumbs_down", "bad", "dislike", "negative", "👎")
_BOOLEANS = dict.fromkeys((*_TRUE, "pos"), True) | dict.fromkeys((*_FALSE, "neg"), False)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"^(\s*-?\d+),(\d\d?\s*)$")  # Matches 4,5 but not 1,000, which is ambiguous.


def parse_text(value: object, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InvalidRowError(f"`{name}` holds half of a Unicode surrogate pair")
        return value
    if isinstance(value, WrittenNumber) and value.text:
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    if isinstance(value, InvalidRowError):
        raise InvalidRowError(*value.args)
    if value is None:
        raise InvalidRowError(f"`{name}` is missing")
    if isinstance(value, list | dict):
        raise InvalidRowError(f"`{name}` is a list or an object, not text")
    raise InvalidRowError(f"`{name}` is not text: in JSON put it in quotes, and in Excel format the cell as text")


def parse_number(value: object, name: str) -> float:
    try:
        number = float(_DECIMAL_COMMA.sub(r"\1.\2", value) if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidRowError(f"`{name}` is not a number")
    return number


def to_boolean(value: object) -> bool | None:
    """Return None if `value` is not a known spelling of true or false."""
    return _BOOLEANS.get(re.sub(r"(?<=[a-z])[ -]", "_", str(value).strip().lower()))


def parse_boolean(value: object, name: str) -> bool:
    if (result := to_boolean(value)) is None:
        raise InvalidRowError(f"`{name}` is not true or false, 1 or 0, up or down, good or bad")
    return result


def parse_list(value: object, name: str) -> list[object]:
    value = parse_cell(value, name) if isinstance(value, str) else value
    if not isinstance(value, list | tuple):
        raise InvalidRowError(f"`{name}` is not a list")
    return list(value)


def parse_object(value: object, name: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise InvalidRowError(f"`{name}` holds a value that is not an object")
    return value


def parse_objects(value: object, name: str) -> list[dict[str, object]]:
    return [parse_object(item, name) for item in parse_list(value, name)]


def parse_identifier(row: Row, name: str) -> str | None:
    """Return an optional field that names an annotator or a model. It may be a numeric id."""
    return None if (value := row.get(name)) is None else parse_text(str(value), name)
