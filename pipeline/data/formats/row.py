"""Access to a row by canonical field names, through synonyms and a source's `columns` and `values` mappings."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pipeline.data.readers.grid import is_blank
from pipeline.data.records import AmbiguousFormatError, InvalidRowError

Target = str | tuple[str, ...] | None
Columns = Mapping[str, Target]
"""The user's mapping from canonical field names to the file's column names. None hides a field."""
ValueMap = Mapping[float | str, str | None]
"""The user's replacements for the values of one field, keyed by `normalize_value`."""

LIST_FIELDS = ("responses", "ranks", "scores")
"""Mapped to several columns, these hold one element per column."""
ANNOTATOR_FIELDS = ("winner", "label", "score", "rank")
"""Mapped to several columns, these yield one row per column, whose name is the annotator."""

_RESPONSE_STEMS = ("response", "answer", "output", "completion", "reply", "generation", "option", "text")
_SYNONYMS = {
    "instruction": ("question", "query"),
    "system": ("system_prompt",),
    "messages": ("conversations", "conversation"),
    "completion": ("response", "output", "answer", "reply"),
    "chosen": ("chosen_response", "response_chosen", "chosen_messages", "preferred"),
    "rejected": ("rejected_response", "response_rejected", "rejected_messages", "non_preferred"),
    "label": ("kto_tag", "thumbs", "thumb", "thumbs_up", "feedback", "vote", "liked"),
    "score": ("rating", "reward", "helpfulness", "quality"),
    "winner": ("preference", "better", "overall_preference", "better_response_id"),
    "response_a": ("left",),
    "response_b": ("right",),
}
_CANONICAL_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
_CANONICAL_NAMES |= {f"{stem}_{side}": f"response_{side}" for stem in _RESPONSE_STEMS for side in "ab012"}
_MAPPED_ONLY_FIELDS = ("group",)  # A column of this name can mean anything.
_CATEGORICAL_FIELDS = ("winner", "label")


def normalize_name(name: object) -> str:
    """`Response-1`, ` response 1` and `response1` all become `response_1`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=\d$)", "_", str(name).strip().strip('"\ufeff\u200b').lower())


def get_canonical_name(name: object) -> str:
    return _CANONICAL_NAMES.get(normalize_name(name), normalize_name(name))


def normalize_value(value: object) -> float | str:
    """`1`, `"1"` and `"1.0"` all become 1.0. Any other value becomes lowercase text."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return text


def list_targets(target: Target) -> tuple[str, ...]:
    return (target,) if isinstance(target, str) else target or ()


class _Header(NamedTuple):
    """What rows with the same non-null columns have in common."""

    names: dict[str, list[str]]
    overridden: dict[str, list[str]]  # The synonyms of each field that lose to a column with its exact name.
    fields: frozenset[str]
    mapped_fields: frozenset[str]


@lru_cache(maxsize=256)
def _resolve_header(columns: tuple[str, ...], mapping: tuple[tuple[str, Target], ...]) -> _Header:
    """Find the candidate `columns` for each field. `mapping` takes precedence, then the exact name, then synonyms."""
    candidates = defaultdict(list)
    mapped_columns = {normalize_name(name) for _, target in mapping for name in list_targets(target)}
    overridden = {}
    for column in columns:
        if normalize_name(column) not in (*mapped_columns, *_MAPPED_ONLY_FIELDS):
            candidates[get_canonical_name(column)].append(column)
    for field, matches in candidates.items():
        candidates[field] = [column for column in matches if normalize_name(column) == field] or matches
        overridden[field] = [column for column in matches if column not in candidates[field]]
    for field, target in mapping:
        targets = map(normalize_name, filter(None, list_targets(target)))
        candidates[field] = [column for name in targets for column in columns if normalize_name(column) == name]
        overridden[field] = []
    names = {field: matches for field, matches in candidates.items() if matches}
    return _Header(names, overridden, frozenset(names), frozenset(field for field, target in mapping if target))


def get_nested_value(value: object, dotted_path: str) -> object:
    for key in dotted_path.split("."):
        if isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _replace_value(value: object, value_map: ValueMap, field: str) -> object:
    """A number that `value_map` does not list matches its key `negative` or `positive`."""
    if isinstance(value, list):
        return [_replace_value(item, value_map, field) for item in value]
    key = normalize_value(value)
    if key not in value_map and isinstance(key, float):
        key = "negative" if key < 0 else "positive" if key > 0 else key
        # The default meaning of a number does not hold in a file whose other numbers need a mapping.
        if key not in value_map and field in _CATEGORICAL_FIELDS:
            raise AmbiguousFormatError(f"`{field}` is {value}, which `values` does not list")
    return value_map.get(key, value)


class Row:
    """A raw row, indexed by canonical field name. A null value counts as a missing field.

    `names` maps each field to its candidate columns, and `used` maps each column that was read to its field.
    """

    def __init__(
        self,
        raw: Mapping[str, object],
        columns: Columns,
        value_maps: Mapping[str, ValueMap] | None = None,
        annotator: str | None = None,
    ) -> None:
        self.raw = raw
        self.columns = columns
        self.value_maps = value_maps or {}
        self.annotator = annotator
        targets = columns.values()
        nested = {
            path: get_nested_value(raw, path) for target in targets for path in list_targets(target) if "." in path
        }
        # pandas writes a missing value as NaN, the only float that differs from itself.
        self.cells = {
            column: value
            for column, value in {**nested, **raw}.items()
            if value is not None and not (type(value) is float and value != value)
        }
        self.names, self._overridden, self.fields, self.mapped_fields = _resolve_header(
            tuple(self.cells), tuple(columns.items())
        )
        self.used: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> object:
        if name not in self.names:
            raise InvalidRowError(f"`{name}` is missing")
        if name in LIST_FIELDS and isinstance(targets := self.columns.get(name), tuple):
            cells = {normalize_name(column): self.read_column(column, name) for column in self.names[name]}
            return [cells.get(normalize_name(target)) for target in targets]  # None keeps parallel lists aligned.
        column, *others = self.names[name]
        if others:
            raise InvalidRowError(f"both `{column}` and `{others[0]}` could be the {name}: set `columns.{name}`")
        return self.read_column(column, name)

    def read_column(self, column: str, name: str) -> object:
        """Return the value in `column` as that of the field `name`, and mark the column as used."""
        self.used[column] = name
        if isinstance(value := self.cells[column], InvalidRowError):
            raise type(value)(*value.args)
        return self.map_value(value, name)

    def map_value(self, value: object, name: str) -> object:
        return _replace_value(value, self.value_maps[name], name) if name in self.value_maps else value

    def get(self, name: str, default: object = None) -> object:
        """Return an optional field. A blank string counts as missing."""
        if name not in self.names:
            return default
        value = self[name]
        return default if value is None or (isinstance(value, str) and not value.strip()) else value

    def get_cell(self, name: str) -> object:
        """Return the raw value of a field, or None, without marking its column as used."""
        return self.cells[self.names[name][0]] if name in self.names else None

    def is_mapped(self, name: str) -> bool:
        return name in self.mapped_fields

    def select_fields(self, *names: str) -> Sequence[str]:
        """Return those of the alternatives `names` that are mapped, or else all: an explicit mapping always wins."""
        return names if self.mapped_fields.isdisjoint(names) else list(filter(self.is_mapped, names))

    def find_field(self, *names: str) -> str:
        """Return the first of `select_fields` that the row has, or else the first."""
        selected = self.select_fields(*names)
        return next(filter(self.fields.__contains__, selected), selected[0])

    def list_columns(self, name: str) -> list[str]:
        """Return every column that could hold the field `name`, including overridden synonyms."""
        return self.names[name] + self._overridden[name] if name in self.names else []

    def hide_field(self, name: str) -> None:
        self.names = {field: columns for field, columns in self.names.items() if field != name}
        self.fields -= {name}

    def get_unused_fields(self) -> dict[str, object]:
        parents = {path.split(".")[0] for path in self.used if isinstance(path, str)}
        return {name: value for name, value in self.cells.items() if name not in self.used and name not in parents}


def build_rows(raw: Mapping[str, object], columns: Columns, value_maps: Mapping[str, ValueMap]) -> list[Row]:
    """Return `raw` as one row, or as one for each non-blank column of a field in `ANNOTATOR_FIELDS`."""
    for field, target in columns.items():
        if isinstance(target, tuple) and field in ANNOTATOR_FIELDS:
            rows = [Row(raw, {**columns, field: column}, value_maps, column) for column in target]
            filled = [row for row in rows if not is_blank(row.get_cell(field))]
            return filled or rows[:1]
    return [Row(raw, columns, value_maps)]
