"""The streaming reader for JSON and JSON Lines: consecutive values, a list of values, or one wrapper object."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from pipeline.data import limits
from pipeline.data.readers import RawRows
from pipeline.data.readers.grid import IsField
from pipeline.data.records import InvalidRowError, WrittenNumber
from pipeline.utils.errors import UserError
from pipeline.utils.logging import truncate_text
from pipeline.utils.text_files import read_blocks

_TOKEN_START = re.compile(r"[^\s,\ufeff]")  # Concatenated files have a BOM in the middle.
_EMPTY_LISTS = re.compile(r"(?:\[\s*+\][\s,]*+)++")
# Matches up to and including the next opening bracket that is outside a string.
_UP_TO_CONTAINER = r'(?:[^"\[{]++|"(?:[^"\\]++|\\.)*+")*+[\[{]'
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "instances", "train")
_JSONL_HINT = "If it holds all the rows, save them as JSON Lines."


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Mark a key that has two different values. `json` would keep the last one, which hides a typo."""
    row = dict(pairs)
    if len(row) < len(pairs):
        row.update({name: InvalidRowError(f"`{name}` is given twice") for name, value in pairs if row[name] != value})
    return row


def _parse_float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else WrittenNumber(number, text=text)


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, parse_float=_parse_float)


class _JsonStream:
    """A buffered cursor over a file. `line_number` is that of `buffer[position]`."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.blocks = read_blocks(path, encoding)
        self.buffer = ""
        self.position = 0
        self.line_number = 1

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"

    def move_to(self, position: int) -> None:
        self.line_number += self.buffer.count("\n", self.position, position)
        self.position = position

    def find_token(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end of the file."""
        while not (match := _TOKEN_START.search(self.buffer, self.position)):
            self.move_to(len(self.buffer))
            if not self._fill_buffer():
                return ""
        self.move_to(match.start())
        return match[0]

    def decode_value(self, max_length: int) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                self.move_to(end)
                return value
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if is_incomplete and len(self.buffer) - self.position > max_length:
                    raise limits.build_length_error(self.location, _JSONL_HINT) from None
                if not (is_incomplete and self._fill_buffer(max_length)):
                    raise self._build_syntax_error(error) from None
                self._check_container_count()
            except RecursionError:
                raise limits.build_depth_error(self.location) from None
            except ValueError:
                raise UserError(f"{self.location}: a number has too many digits.") from None

    def _check_container_count(self) -> None:
        """Runs before the buffer is parsed, which takes 20 times its size if it consists of empty lists."""
        limit = limits.MAX_JSON_CONTAINERS
        bracket_count = self.buffer.count("[") + self.buffer.count("{")  # An upper bound: it includes strings.
        if bracket_count > limit and re.match(f"(?:{_UP_TO_CONTAINER}){{{limit + 1}}}+", self.buffer):
            raise UserError(f"{self.location}: a value is over the limit of {limit:,} lists and objects. {_JSONL_HINT}")

    def _fill_buffer(self, max_length: int = 0) -> bool:
        """Double the buffer, up to just over `max_length`, so that a long value is parsed only a few times."""
        blocks = [self.buffer[self.position :]]
        missing_length = max(1, min(len(blocks[0]), max_length + 1 - len(blocks[0])))
        while missing_length > 0 and (block := next(self.blocks, "")):
            blocks.append(block)
            missing_length -= len(block)
        if len(blocks) > 1:
            self.buffer = "".join(blocks)
            self.position = 0
        return len(blocks) > 1

    def _build_syntax_error(self, error: json.JSONDecodeError) -> UserError:
        # A token missing at the end of a line is detected on the next line, so ignore the whitespace before the error.
        valid_text = self.buffer[self.position : error.pos].rstrip()
        line_start = self.position + valid_text.rfind("\n") + 1
        self.move_to(line_start)
        excerpt = self.buffer[max(line_start, error.pos - 60) : error.pos + 20].strip().split("\n")[0]
        cause = error.msg.removesuffix(" at").replace("Invalid control character", "a line break or tab inside quotes")
        return UserError(f"{self.location}: not valid JSON ({cause}): {truncate_text(excerpt, 80)}")


def _unwrap_rows(document: object) -> Iterable[object] | None:
    """Return the rows of `{"data": [...]}` or of a pandas layout, or None if `document` is itself a row."""
    if not isinstance(document, dict) or not document:
        return None
    columns = list(document.values())
    are_lists = all(isinstance(column, list) for column in columns)
    if are_lists and document.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        names = list(map(str, document["columns"]))
        return (dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"])
    if all(name.isdecimal() for name in document):  # orient="index"
        return columns
    wrapper_keys = [name for name in _WRAPPER_KEYS if isinstance(document.get(name), list)]
    if len(wrapper_keys) == 1 and "prompt" not in document:
        return document[wrapper_keys[0]]
    first = columns[0]
    have_same_keys = all(isinstance(column, dict) and column.keys() == first.keys() for column in columns)
    if have_same_keys and "".join(first).isdigit():
        return ({name: column[index] for name, column in document.items()} for index in first)  # orient="columns"
    is_rectangular = are_lists and all(len(column) == len(first) > 0 for column in columns)
    if is_rectangular and "ranks" not in document and not any(isinstance(column[0], dict) for column in columns):
        return (dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True))
    return None


def _is_message(value: object, is_field: IsField) -> bool:
    """False for a row that also has a known field, or an id that may assign it to one of several conversations."""
    keys = {key.lower() for key, item in value.items() if item is not None} if isinstance(value, dict) else set()
    has_message_keys = keys >= {"role", "content"} or keys >= {"from", "value"}
    return has_message_keys and not any(is_field(key) or key.endswith("_id") for key in keys)


def _read_conversation(stream: _JsonStream, first_message: object) -> list[object]:
    """Return `first_message` and the remaining elements of its list."""
    messages = [first_message]
    length = 0
    while stream.find_token() not in ("]", ""):
        messages.append(stream.decode_value(6 * limits.MAX_CHARACTERS))
        if (length := length + len(str(messages[-1]))) > 2 * limits.MAX_CHARACTERS:
            raise limits.build_length_error(stream.location)
    return messages


def read_json_rows(path: Path, encoding: str, is_field: IsField) -> RawRows:
    stream = _JsonStream(path, encoding)
    value_count = 0
    in_list = is_first_item = False
    while token := stream.find_token():
        if token == "[" and not in_list and (empty_lists := _EMPTY_LISTS.match(stream.buffer, stream.position)):
            stream.move_to(empty_lists.end())
        elif token == ("]" if in_list else "["):
            in_list = is_first_item = not in_list
            stream.move_to(stream.position + 1)
        else:
            value_count += 1
            location = f"line {stream.line_number}, item {value_count}" if in_list else f"line {stream.line_number}"
            may_be_wrapper = value_count == 1 and not in_list
            # A character takes up to 6 in the file, as \uXXXX.
            value = stream.decode_value(limits.MAX_WRAPPED_CHARACTERS if may_be_wrapper else 6 * limits.MAX_CHARACTERS)
            if may_be_wrapper and not stream.find_token() and (rows := _unwrap_rows(value)) is not None:
                yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))
            elif is_first_item and _is_message(value, is_field):  # The list is one row, and not a list of rows.
                yield location.partition(",")[0], _read_conversation(stream, value)
            else:
                yield location, value
            is_first_item = False
    if in_list:
        raise UserError(f"{stream.location}: not valid JSON (the file ends before the `]` of its list).")
