"""Loading of sources into a table of one record kind, with a report on every row."""

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial, reduce
from itertools import chain, islice
from pathlib import Path

from pipeline.config.schema import Source
from pipeline.data import cache, limits, ratings
from pipeline.data.deduplication import CopyDetector, count_label_keys
from pipeline.data.formats.annotation_exports import flatten_row
from pipeline.data.formats.argilla import check_inferred_ranks
from pipeline.data.formats.detection import (
    FormatError,
    Kind,
    Layout,
    check_mapped_columns,
    check_mappings,
    detect_layout,
    is_field,
)
from pipeline.data.formats.hints import build_mapping_hint
from pipeline.data.formats.row import Row, build_rows, normalize_name, normalize_value
from pipeline.data.load_report import LoadReport, escape_surrogates
from pipeline.data.parts import Part
from pipeline.data.readers.arrow_reader import DecodedRow
from pipeline.data.records import (
    AmbiguousFormatError,
    Demonstration,
    IgnoredRowError,
    InvalidRowError,
    Preference,
    RatedCompletion,
    Record,
    RecordT,
    get_kind_name,
)
from pipeline.data.sources import LABEL_STORE, open_parts
from pipeline.data.splits import compute_split_keys
from pipeline.data.table import DatasetWriter, Entry, Table, serialize_item
from pipeline.utils.errors import UserError

Rows = Iterator[tuple[str, Row | InvalidRowError]]
"""Each row's location in its file, and the row or the reason that it cannot be parsed."""

_SCHEMA_SAMPLE_ROWS = 200


def load_records(sources: Sequence[Source], kind: type[RecordT]) -> Table[RecordT]:
    """Read `sources` as `kind`. A preference's winner converts to a demonstration, and any record to a prompt.

    If `sources` include a label store, copies of its labels in the other sources are skipped.
    """
    opened = [(source, _open_source(source)) for source in sources]
    all_parts = [part for _, parts in opened for part in parts]

    def build_table() -> Table[RecordT]:
        reader = _RecordReader(kind, len(all_parts) > 1, _count_store_keys(opened, kind))
        entries = chain.from_iterable(reader.read_source(parts, source) for source, parts in opened)
        table = Table.from_entries(kind, entries, reader.reports)
        if not table:
            raise reader.reports[0].build_error()
        return table

    if not all(part.identity for part in all_parts):
        return build_table()
    inputs = [
        (source.model_dump(), [(part.name, part.identity, part.left_out) for part in parts]) for source, parts in opened
    ]
    return cache.load_or_build(kind, inputs, build_table)


def detect_kind(sources: Sequence[Source]) -> Kind:
    """Return the record kind that all `sources` hold."""
    names_by_kind: dict[Kind, str] = {}
    rated_streams = []
    for source in sources:
        for part in _open_source(source):
            layout, _, _ = _detect_part_layout(part, source, None, LoadReport(part.name))
            # A file with no layout gets any kind, since `load_records` then reports its errors.
            names_by_kind.setdefault(layout.main.kind if layout else Preference, part.name)
            if layout and layout.main.kind is RatedCompletion:
                rated_streams.append(_iter_rated_completions(part, source, layout))
    if name := names_by_kind.pop(RatedCompletion, None):
        names_by_kind.setdefault(ratings.infer_record_kind(chain.from_iterable(rated_streams)), name)
    if len(names_by_kind) > 1:
        description = ", and ".join(f"{name} holds {get_kind_name(kind)}" for kind, name in names_by_kind.items())
        raise UserError(f"{description}. Pass files of one kind, or select a kind with --kind.")
    return next(iter(names_by_kind))


def _count_store_keys(opened: Sequence[tuple[Source, list[Part]]], kind: Kind) -> list[Counter[int]]:
    """Return the label keys of each label store in `opened`, in order."""
    if kind is Record or len(opened) < 2:
        return []
    return [
        count_label_keys(Table.from_entries(kind, _RecordReader(kind).read_source(parts, source), []))
        for source, parts in opened
        if parts[0].container == LABEL_STORE
    ]


def _open_source(source: Source) -> list[Part]:
    check_mappings(source)
    return open_parts(source, partial(is_field, source.columns))


def _iter_rows(part: Part, source: Source, expected_kind: Kind | None) -> Rows:
    value_maps = {
        field: {normalize_value(value): replacement for value, replacement in value_map.items()}
        for field, value_map in source.values.items()
    }
    max_annotators = 1 if expected_kind is Record else None  # The rows of several annotators have the same prompt.
    for location, raw_row in part.rows():
        limits.check_row(raw_row, f"{part.name}, {location}")
        is_conversation = isinstance(raw_row, list) and any(isinstance(item, dict) for item in raw_row)
        rows: list[Row | InvalidRowError] = []
        for fields in flatten_row({"messages": raw_row} if is_conversation else raw_row):
            if isinstance(fields, InvalidRowError):
                rows.append(fields)
            else:
                rows += build_rows(fields, source.columns, value_maps)[:max_annotators]
        for number, row in enumerate(rows, 1):
            yield f"{location}, label {number}" if len(rows) > 1 else location, row


def _skip_row(report: LoadReport, reason: InvalidRowError, location: str) -> None:
    """Count a skipped row. Past `MAX_EXCESS_FAULTY_ROWS`, reject the file without reading the rest of it."""
    report.skip_row(reason, location)
    if report.faulty - (report.rows - report.faulty) > limits.MAX_EXCESS_FAULTY_ROWS:
        raise report.build_error("The rest of the file was not read.")


def _skip_unparsed_rows(rows: Rows, report: LoadReport) -> Iterator[tuple[str, Row]]:
    """Count every row in `report`, and yield those that were parsed."""
    for location, row in rows:
        report.rows += 1
        if isinstance(row, InvalidRowError):
            _skip_row(report, row, location)
        else:
            yield location, row


def _iter_rated_completions(part: Part, source: Source, layout: Layout) -> Iterator[RatedCompletion]:
    report = LoadReport(part.name)
    for location, row in _skip_unparsed_rows(_iter_rows(part, source, None), report):
        try:
            with suppress(AmbiguousFormatError):
                yield from (record for record in layout.parse_row(row)[1] if isinstance(record, RatedCompletion))
        except InvalidRowError as reason:
            _skip_row(report, reason, location)


def _iter_sample_then_file(sample: Sequence[Row], part: Part, source: Source) -> Iterator[Row]:
    """In JSON, a column such as a second annotator's can first occur after the sample."""
    yield from sample
    yield from (row for _, row in _skip_unparsed_rows(_iter_rows(part, source, None), LoadReport(part.name)))


def _detect_part_layout(
    part: Part, source: Source, expected_kind: Kind | None, report: LoadReport
) -> tuple[Layout | None, list[Row], Iterator[tuple[str, Row]]]:
    """Return the layout of `part`, or None if no row can be parsed, the sample it is based on, and all parsed rows."""
    rows = _iter_rows(part, source, expected_kind)
    first = next(_skip_unparsed_rows(rows, report), None)
    if not report.rows:
        raise UserError(f"{part.name} has no rows.")
    if first is None:
        return None, [], iter(())
    top_rows = list(islice(rows, _SCHEMA_SAMPLE_ROWS))
    sample = [row for _, row in (first, *top_rows) if isinstance(row, Row)]
    try:
        check_mapped_columns(source, _iter_sample_then_file(sample, part, source))
        layout = detect_layout(sample, expected_kind)
    except FormatError as error:
        raise UserError(f"{part.name} {error}. {build_mapping_hint(sample, expected_kind)}") from None
    except AmbiguousFormatError as error:
        hint = build_mapping_hint(sample, expected_kind, error.suspect_fields)
        raise UserError(f"{part.name}: {error}. {hint}") from None
    report.used = {escape_surrogates(field): name for row in sample for field, name in row.used.items()}
    if expected_kind is not Record:  # A prompt's other fields are passed to reward functions.
        check_inferred_ranks(part.name, sample)
        fields = dict.fromkeys(escape_surrogates(field) for row in sample for field in row.get_unused_fields())
        report.unused = [field for field in fields if field not in report.used]
    return layout, sample, chain([first], _skip_unparsed_rows(chain(top_rows, rows), report))


class _RecordReader:
    """Converts the rows of successive sources to entries of `kind`. `reports` has one element for each file."""

    def __init__(self, kind: Kind, has_multiple_files: bool = False, store_keys: Sequence[Counter[int]] = ()) -> None:
        self.reports: list[LoadReport] = []
        self._kind = kind
        self._has_multiple_files = has_multiple_files
        self._unread_store_keys = store_keys
        self._all_store_keys = reduce(operator.or_, store_keys, Counter[int]())
        self._detectors: list[CopyDetector] = []  # Parallel to `reports`.

    def read_source(self, parts: Sequence[Part], source: Source) -> Iterator[Entry]:
        """Rated completions are grouped by prompt across all of `parts`, so they are buffered in their own table."""
        first_file_index = len(self.reports)
        with closing(DatasetWriter()) as rated_writer:
            for part in parts:
                yield from self._read_part(part, source, rated_writer)
            yield from self._group_ratings(Table.from_dataset(RatedCompletion, rated_writer.finalize_dataset()))
        for report in self.reports[first_file_index:]:
            if report.is_mostly_unusable():
                needs_mapping = any("`" in reason for reason in report.skips)  # The reason names a field.
                raise report.build_error(report.mapping_hint if needs_mapping else "")

    def _create_detector(self, part: Part) -> CopyDetector:
        """A file is matched against every store. A store, which may be a backup, is matched against later stores."""
        if part.container != LABEL_STORE:
            return CopyDetector(self._all_store_keys)
        self._unread_store_keys = self._unread_store_keys[1:]
        return CopyDetector(reduce(operator.or_, self._unread_store_keys, Counter[int]()))

    def _read_part(self, part: Part, source: Source, rated_writer: DatasetWriter) -> Iterator[Entry]:
        file_index = len(self.reports)
        report = LoadReport(escape_surrogates(part.name), container=part.container, encoding=part.encoding)
        report.left_out = list(map(escape_surrogates, part.left_out))
        self.reports.append(report)
        self._detectors.append(self._create_detector(part))
        layout, sample, rows = _detect_part_layout(part, source, self._kind, report)
        for location, row in rows:
            assert layout
            try:
                format_name, records = layout.parse_row(row)
                report.formats[format_name] = report.formats.get(format_name, 0) + 1
                if isinstance(records[0], RatedCompletion) and self._kind is not Record:
                    keys = 3 * ratings.hash_exact_prompt(records[0])
                    rated_writer.add_entry((f"{file_index} {location}", serialize_item(records[0]), keys))
                else:
                    yield from self._build_entries(records, row.raw, file_index, location)
            except InvalidRowError as reason:
                _skip_row(report, reason, location)
            except AmbiguousFormatError as error:
                hint = build_mapping_hint([*sample, row], self._kind)
                raise UserError(f"{part.name}, {location}: {error}. {hint}") from None
        if layout and (report.faulty or self._kind is Record or layout.main.kind is RatedCompletion):
            # A file that is read as prompts may hold completions under unknown names.
            report.mapping_hint = escape_surrogates(
                build_mapping_hint(sample, None if self._kind is Record else self._kind)
            )

    def _group_ratings(self, table: Table[RatedCompletion]) -> Iterator[Entry]:
        for indices in ratings.group_by_prompt(table):
            group = table[indices]
            for members, build_record in ratings.build_records(group, self._kind):
                origins = [group.get_entry(member)[0].split(" ", 1) for member in members]
                file_index, location = origins[0]
                try:
                    yield from self._build_entries([build_record()], {}, int(file_index), location)
                except InvalidRowError as reason:
                    for file_index, location in origins:
                        self.reports[int(file_index)].skip_row(reason, location)

    def _build_entries(
        self, records: Sequence[Record], raw_row: Mapping[str, object], file_index: int, location: str
    ) -> list[Entry]:
        if self._has_multiple_files:
            location = f"{Path(self.reports[file_index].origin).name}, {location}"
        converted = []
        last_reason = IgnoredRowError()
        for record in records:
            try:
                converted.append(_convert_record(record, raw_row, self._kind))
            except IgnoredRowError as reason:
                last_reason = reason
        if not converted:
            raise last_reason
        converted = [record for record in converted if not self._detectors[file_index].match_record(record)]
        if not converted:
            raise IgnoredRowError("the label store has the same label")
        try:
            return [(location, serialize_item(record), compute_split_keys(record)) for record in converted]
        except (UnicodeError, OverflowError):
            raise InvalidRowError("a field holds half of a Unicode surrogate pair, or a number over 64 bits") from None


def _convert_record(record: Record, raw_row: Mapping[str, object], kind: Kind) -> Record:
    if kind is Record:
        raw_row = raw_row.stored if isinstance(raw_row, DecodedRow) else raw_row
        columns = {str(name): value for name, value in raw_row.items() if normalize_name(name) != "prompt"}
        if error := next((value for value in columns.values() if isinstance(value, InvalidRowError)), None):
            raise InvalidRowError(*error.args)
        return Record(prompt=record.prompt, columns=columns)
    return record.get_winner() if kind is Demonstration and isinstance(record, Preference) else record
