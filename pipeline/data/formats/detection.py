"""Detect the schema of a file from a sample of its rows."""

import difflib
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from pipeline.config.schema import Source
from pipeline.data import records
from pipeline.data.formats import content_checks
from pipeline.data.formats.annotation_exports import AnnotationRow
from pipeline.data.formats.prompts import PROMPT_FIELDS, is_open_conversation
from pipeline.data.formats.registry import FIELDS, SCHEMAS, Schema
from pipeline.data.formats.row import (
    ANNOTATOR_FIELDS,
    LIST_FIELDS,
    Columns,
    Row,
    get_canonical_name,
    list_targets,
    normalize_name,
)
from pipeline.data.formats.values import to_boolean
from pipeline.data.reasoning import get_prefill
from pipeline.data.records import AmbiguousFormatError, Demonstration, InvalidRowError, Preference, Record
from pipeline.utils.errors import UserError

Kind = type[Record]

# A row with one of these that matches no preference schema is incomplete, and must not be read as another kind.
_PREFERENCE_FIELDS = {"chosen", "rejected", "responses", "response_a", "response_b", "response_1", "response_2"}
_PREFERENCE_FIELDS |= {"winner", "choice"}
# Nearly every schema reads these, so their mapping selects none.
_SHARED_FIELDS = {*PROMPT_FIELDS, "history"}
# Whether these are read depends on the kind of record and on the row.
_OPTIONAL_FIELDS = {"annotator", "labelled_by", "margin", "all_bad", "images", "turn"}
_MIN_REPEATED_PREFILL_LENGTH = 4  # A shorter prefill can also start its continuation, as "1" does "1 legs".
_IDENTIFIER = re.compile(r"[\w.:/@+-]*", re.ASCII)


class FormatError(Exception):
    """The sample fits no schema. The message completes a sentence that starts with the file's name."""


def check_mappings(source: Source) -> None:
    for key, mapping in (("columns", source.columns), ("values", source.values)):
        for name in mapping.keys() - FIELDS:
            matches = difflib.get_close_matches(get_canonical_name(name), FIELDS, n=1, cutoff=0.7)
            hint = (
                f"Did you mean `{matches[0]}`?" if matches else "The field name goes first, as in prompt: YOUR_COLUMN."
            )
            raise UserError(f"`{key}` cannot set `{name}`. {hint}")
    names = [name for name, target in source.columns.items() if isinstance(target, tuple) and name not in LIST_FIELDS]
    if len(names) > 1 or not set(names) <= set(ANNOTATOR_FIELDS):
        raise UserError(
            f"`columns` maps `{'` and `'.join(names)}` to several columns. That is possible for "
            f"{', '.join(LIST_FIELDS)}, and for one of {', '.join(ANNOTATOR_FIELDS)}."
        )


def is_field(columns: Columns, column: str) -> bool:
    mapped_columns = (normalize_name(name) for target in columns.values() for name in list_targets(target))
    return get_canonical_name(column) in FIELDS or normalize_name(column) in mapped_columns


def _has_prompt_field(row: Row) -> bool:
    return not row.fields.isdisjoint(PROMPT_FIELDS)


@lru_cache(maxsize=256)
def _list_schemas(fields: frozenset[str], mapped_fields: frozenset[str], is_prompt_file: bool) -> list[Schema]:
    """Return the schemas that `fields` satisfy. An explicit mapping wins: only those that read most of it qualify."""
    counts = {schema: schema.count_fields(mapped_fields) for schema in SCHEMAS}
    schemas = [schema for schema in SCHEMAS if is_prompt_file or counts[schema] == max(counts.values())]
    return [schema for schema in schemas if not schema.find_missing_field(fields)]


def _is_incomplete_preference(row: Row, has_mapping: bool) -> bool:
    """A mapping to another kind overrides the preference fields, except for a flag such as `rejected: yes`."""
    cells = map(row.get_cell, _PREFERENCE_FIELDS & row.fields)
    return any(not has_mapping or to_boolean(cell) is not None for cell in cells)


def _match_schema(row: Row, expected_kind: Kind | None) -> Schema | None:
    mapped_fields = row.mapped_fields - _SHARED_FIELDS
    if "messages" in mapped_fields and is_open_conversation(row):
        mapped_fields -= {"messages"}
    for schema in _list_schemas(row.fields, mapped_fields, expected_kind is Record):
        if schema.condition and not schema.condition(row):
            continue
        if expected_kind is Record:
            # In a prompt file, a completion or a label is only a column for the reward function.
            has_own_prompt = schema.name in ("completion", "nectar", "verdict-vector") and _has_prompt_field(row)
            if schema.kind is Record or not (schema.name in ("rated", "text") or has_own_prompt):
                return schema
        elif expected_kind is Demonstration and schema.name == "open-conversation":
            continue
        elif schema.kind is Preference or not _is_incomplete_preference(row, schema.count_fields(mapped_fields) > 0):
            return schema
    return None


@dataclass(frozen=True)
class Layout:
    """The parsing settings of one file. A row may have any schema of the same kind as `main`."""

    main: Schema
    expected_kind: Kind | None
    class_labels: content_checks.ClassLabels
    has_prompts: bool = False

    def parse_row(self, row: Row) -> tuple[str, Sequence[Record]]:
        """Return the name of the format of `row`, and its records."""
        if self.class_labels:
            content_checks.check_class_label(row, self.class_labels)
            row.hide_field("label")
        schema = _match_schema(row, self.expected_kind)
        if schema is None or (schema.kind is not self.main.kind and self.expected_kind is not Record):
            if missing_field := self.main.find_missing_field(row.fields):
                raise InvalidRowError(f"`{missing_field}` is missing")
            if schema is not None and SCHEMAS.index(schema) < SCHEMAS.index(self.main) and schema.kind is not Record:
                raise InvalidRowError(f"the row holds {records.get_kind_name(schema.kind)}, unlike the others")
            schema = self.main
        if "images" in row and row.get("images"):
            raise InvalidRowError("the row has images")
        parsed = schema.parse(row)
        row_records = [parsed] if isinstance(parsed, Record) else parsed
        if schema.kind is not Record:
            _check_prefill(row_records[0])
        if schema.kind is not Record and self.expected_kind is not Record and "prompt" in row:
            _check_unused_prompt_fields(row, row_records[0])
        if self.has_prompts and _is_prompt_missing(row, row_records[0]):
            raise InvalidRowError("`prompt` is missing")
        return row.raw.tool if isinstance(row.raw, AnnotationRow) else schema.name, row_records


def _check_prefill(record: Record) -> None:
    prefill = get_prefill(record.prompt)
    if prefill is None:
        return
    prefill = prefill.strip()
    is_repeat = str.startswith if len(prefill) >= _MIN_REPEATED_PREFILL_LENGTH else operator.eq
    if any(is_repeat(completion.strip(), prefill) for completion in records.get_completions(record)):
        raise InvalidRowError("the completion repeats the assistant turn that ends the prompt, and must continue it")


def _check_unused_prompt_fields(row: Row, record: Record) -> None:
    """Raise if a field that usually belongs to the prompt has text that `record.prompt` lacks."""
    for name in ("context", "input") if row.is_mapped("prompt") else ("instruction", "context", "input"):
        if name in row and (column := row.names[name][0]) not in row.used:
            value = row.raw.get(column)
            if isinstance(value, str) and value.strip() not in records.to_text(record.prompt):
                hint = f"Map `context` to it to add it, or `{name}` to null"
                raise AmbiguousFormatError(f"`{column}` is not part of the prompt. {hint}")


def _is_prompt_missing(row: Row, record: Record) -> bool:
    return record.prompt == "" and not _has_prompt_field(row)


def _is_prompt_like(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and not _IDENTIFIER.fullmatch(value))


def check_mapped_columns(source: Source, rows: Iterable[Row]) -> None:
    """Raise unless each column and field in the mappings occurs. `rows` are read only until all have been found."""
    targets = (column for target in source.columns.values() for column in list_targets(target))
    missing_columns = {normalize_name(column): column for column in targets if column}
    missing_fields = set(source.values)
    for row in rows:
        for column in (*row.raw, *row.cells):
            missing_columns.pop(normalize_name(column), None)
        missing_fields -= row.fields
        if not missing_columns and not missing_fields:
            return
    if missing_columns:
        raise FormatError(f"has no column `{next(iter(missing_columns.values()))}`")
    raise FormatError(f"has no `{min(missing_fields)}` for `values` to apply to")


def _select_schema(sample: Sequence[Row], expected_kind: Kind | None) -> Schema:
    schema_counts = Counter(schema for row in sample if (schema := _match_schema(row, expected_kind)))
    if not schema_counts:
        mapped_fields = sorted({name for row in sample for name in row.mapped_fields} - _SHARED_FIELDS)
        condition = f" that reads the mapped `{'` and `'.join(mapped_fields)}`" if mapped_fields else ""
        raise FormatError(f"is in no known format{condition}")
    kind_counts = Counter(schema.kind for schema in schema_counts.elements())
    # A row with a missing field matches a simpler kind, in which the other rows would lose their labels. So the
    # richest kind with over a tenth of the rows is selected.
    kinds = (Preference, records.RatedCompletion, Demonstration, Record)
    kind = next(kind for kind in kinds if kind_counts[kind] > kind_counts.total() / 10)
    if kind in (Record, Demonstration) and expected_kind not in (None, Record, kind):
        raise FormatError(f"holds {records.get_kind_name(kind)}, not {records.get_kind_name(expected_kind or kind)}")
    return next(schema for schema, _ in schema_counts.most_common() if schema.kind is kind)


def _check_unused_columns(parsed: content_checks.ParsedRows, layout: Layout) -> None:
    """Raise if `layout` ignores a mapped field, the annotations of a task, or a column that could be the prompt."""
    first_row = parsed[0][0]
    if layout.expected_kind is not Record:
        used_fields = {field for row, _ in parsed for field in row.used.values()}
        if ignored := (first_row.mapped_fields & first_row.fields) - used_fields - _OPTIONAL_FIELDS:
            raise FormatError(
                f"is in the format {layout.main.name}, which does not read the mapped field `{min(ignored)}`"
            )
        for row, _ in parsed:
            if isinstance(row.raw, AnnotationRow) and row.raw.questions <= row.get_unused_fields().keys():
                raise FormatError(f"has annotations that no known format uses ({', '.join(sorted(row.raw.questions))})")
    if "prompt" not in first_row.columns and all(_is_prompt_missing(row, record) for row, record in parsed):
        unused = [item for row, _ in parsed for item in row.get_unused_fields().items()]
        if candidates := {str(column) for column, value in unused if _is_prompt_like(value)}:
            raise FormatError(f"has no `prompt`, though `{min(candidates)}` could be one")


def detect_layout(sample: Sequence[Row], expected_kind: Kind | None) -> Layout:
    """Raises `FormatError` or `AmbiguousFormatError` if `sample` has no layout, or more than one."""
    class_labels = {} if expected_kind is Record else content_checks.find_class_labels(sample)
    for row in sample if class_labels else ():
        row.hide_field("label")
    layout = Layout(_select_schema(sample, expected_kind), expected_kind, class_labels)
    parsed = []
    for row in sample:
        with suppress(InvalidRowError, AmbiguousFormatError):
            parsed.append((row, layout.parse_row(row)[1][0]))
    if parsed:
        _check_unused_columns(parsed, layout)
    if parsed and layout.main.name != "ranking":  # The canonical format and label stores are read as written.
        content_checks.check_text_fields(parsed)
    prompt_count = sum(not _is_prompt_missing(row, record) for row, record in parsed)
    return replace(layout, has_prompts=prompt_count >= len(sample) / 2)
