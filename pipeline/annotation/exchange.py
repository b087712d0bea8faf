"""Export labels in other tools' formats, and import preferences. The data readers accept every export format."""

import csv
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, groupby
from pathlib import Path
from typing import NamedTuple

from pipeline.data.canonical import to_canonical
from pipeline.data.deduplication import CopyDetector, count_label_keys, get_file_name
from pipeline.data.formats.annotation_exports import ESCAPED_CELLS_FIELD
from pipeline.data.formats.argilla import AGENT_PREFIX
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import MODEL_LABELED, AnnotationTask, Label, build_preference
from pipeline.data.records import Preference, Prompt, to_messages, to_text
from pipeline.data.table import Table
from pipeline.utils.atomic_io import check_output_is_not_input, write_atomically, write_jsonl
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

Row = dict[str, object]

_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_TASK_FIELDS = ("prompt", "response_a", "response_b")
_CHOICE_FIELDS = ("winner", "all_bad")
_LABELER_FIELDS = ("annotator", "labelled_by", "provenance")
_CSV_COLUMNS = (*_TASK_FIELDS, *_CHOICE_FIELDS, *_LABELER_FIELDS, "round", "messages", ESCAPED_CELLS_FIELD)


class _Pair(NamedTuple):
    id: str
    prompt: Prompt
    responses: tuple[str, str]
    winner: str  # "A", "B" or "tie"
    metadata: Row  # "all_bad", `_LABELER_FIELDS` and "round"

    def get_task_fields(self) -> Row:
        return dict(zip(_TASK_FIELDS, (self.prompt, *self.responses), strict=True))

    def get_annotation_fields(self) -> Row:
        """The labeler belongs to the annotation: as a field of the task, a later annotation would inherit it."""
        fields = self.metadata | {"winner": self.winner, "all_bad": "yes" if self.metadata["all_bad"] else ""}
        return {name: fields[name] for name in (*_CHOICE_FIELDS, *_LABELER_FIELDS) if fields[name]}


def _get_labeler_fields(label: Label) -> Row:
    return {name: getattr(label, name) or "" for name in _LABELER_FIELDS}


def _iter_pairs(store: LabelStore) -> Iterator[_Pair]:
    for task, label in store.iter_labels():
        record = build_preference(task, label)
        metadata = {"all_bad": record.all_bad, **_get_labeler_fields(label), "round": label.round}
        pairs = zip(combinations(record.responses, 2), combinations(record.ranks, 2), strict=True)
        for index, (responses, ranks) in enumerate(pairs):
            winner = "A" if ranks[0] < ranks[1] else "B" if ranks[1] < ranks[0] else "tie"
            yield _Pair(f"{label.id}-{index}", record.prompt, responses, winner, metadata)


def _iter_uniform_pairs(store: LabelStore) -> Iterator[_Pair]:
    """An Arrow column or a project's field has one type, so if any prompt is a conversation, all become one."""
    is_conversational = any(isinstance(task.prompt, list) for task, _ in store.iter_labels())
    for pair in _iter_pairs(store):
        yield pair._replace(prompt=to_messages(pair.prompt)) if is_conversational else pair


def _iter_canonical_rows(store: LabelStore) -> Iterator[Row]:
    for task, label in store.iter_labels():
        yield {**to_canonical(build_preference(task, label)), "provenance": label.provenance, "round": label.round}


def _iter_demonstration_rows(store: LabelStore) -> Iterator[Row]:
    for task, label in store.iter_labels():
        if label.written:
            yield {"prompt": task.prompt, "completion": label.written, **_get_labeler_fields(label)}


def _iter_trl_rows(store: LabelStore) -> Iterator[Row]:
    for _, prompt, responses, winner, metadata in _iter_uniform_pairs(store):
        if winner != "tie":
            is_conversational = isinstance(prompt, list)
            values = [[{"role": "assistant", "content": text}] if is_conversational else text for text in responses]
            chosen, rejected = values if winner == "A" else reversed(values)
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected, **metadata}


def _iter_csv_rows(store: LabelStore) -> Iterator[Row]:
    """A cell that a spreadsheet would evaluate is escaped with an apostrophe, and listed in another column."""
    for pair in _iter_pairs(store):
        row = {**pair.get_task_fields(), "winner": pair.winner, **pair.metadata}
        if isinstance(pair.prompt, list):
            row |= {"messages": json.dumps(pair.prompt, ensure_ascii=False), "prompt": to_text(pair.prompt)}
        escaped = [name for name, value in row.items() if isinstance(value, str) and _SPREADSHEET_FORMULA.match(value)]
        yield row | {name: f"'{row[name]}" for name in escaped} | {ESCAPED_CELLS_FIELD: " ".join(escaped)}


def _iter_label_studio_rows(store: LabelStore) -> Iterator[Row]:
    for pair in _iter_uniform_pairs(store):
        results = []
        for name, value in pair.get_annotation_fields().items():
            control, key = ("choices", "choices") if name in _CHOICE_FIELDS else ("textarea", "text")
            results.append({"from_name": name, "to_name": "prompt", "type": control, "value": {key: [value]}})
        yield {"data": pair.get_task_fields(), "annotations": [{"result": results}]}


def _iter_argilla_rows(store: LabelStore) -> Iterator[Row]:
    """A record's `id` is stable, so uploading a later export updates the records instead of duplicating them."""
    for pair in _iter_uniform_pairs(store):
        source = "model" if pair.metadata["provenance"] == MODEL_LABELED else "human"
        # "Export to Hub" takes its columns from the first record, so every record needs every suggestion.
        values = {"all_bad": "no", **dict.fromkeys(_LABELER_FIELDS, ""), **pair.get_annotation_fields()}
        suggestions = {
            name: {"value": value, "type": source, "agent": f"{AGENT_PREFIX}{name}"} for name, value in values.items()
        }
        yield {"id": pair.id, "fields": pair.get_task_fields(), "suggestions": suggestions, "responses": {}}


def _write_json_array(target: Path, rows: Iterable[Row]) -> int:
    row_count = 0
    with write_atomically(target) as path, path.open("w", encoding="utf-8", newline="") as file:
        file.write("[")
        for row_count, row in enumerate(rows, 1):
            file.write(("\n" if row_count == 1 else ",\n") + json.dumps(row, ensure_ascii=False))
        file.write("\n]\n")
    return row_count


def _write_csv(target: Path, rows: Iterable[Row]) -> int:
    row_count = 0
    # Excel needs the byte order mark to detect UTF-8.
    with write_atomically(target) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, _CSV_COLUMNS, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        for row in rows:
            writer.writerow(row)
            row_count += 1
    return row_count


_FORMATS: dict[str, tuple[str, Callable[[LabelStore], Iterator[Row]], Callable[[Path, Iterable[Row]], int]]] = {
    "canonical": (".jsonl", _iter_canonical_rows, write_jsonl),
    "trl": (".jsonl", _iter_trl_rows, write_jsonl),
    "demonstrations": (".jsonl", _iter_demonstration_rows, write_jsonl),
    "csv": (".csv", _iter_csv_rows, _write_csv),
    "label-studio": (".json", _iter_label_studio_rows, _write_json_array),
    "argilla": (".json", _iter_argilla_rows, _write_json_array),
}


def export_store(store: LabelStore, output_path: Path, format: str | None, force: bool) -> int:
    """Write the labels to `output_path`, and return the row count."""
    format = format or ("csv" if output_path.suffix.lower() == ".csv" else "canonical")
    if format not in _FORMATS:
        raise UserError(f"`format` must be one of {', '.join(_FORMATS)}, not {format}.")
    suffix, iter_rows, write_rows = _FORMATS[format]
    if output_path.suffix.lower() != suffix or output_path.is_dir():
        raise UserError(f"{output_path}: the {format} format needs a {suffix} file. Rename it, or change --format.")
    check_output_is_not_input(output_path, [store.path])
    if output_path.exists() and not force:
        raise UserError(f"{output_path} already exists. Replace it with --force, or choose another name.")
    if format not in ("canonical", "demonstrations") and any(label.margin for _, label in store.iter_labels()):
        logger.warning(f"Some labels have a `margin`, which the {format} format omits. The canonical format keeps it.")
    return write_rows(output_path, iter_rows(store))


def _add_imported_label(store: LabelStore, record: Preference, round: int) -> None:
    responses, ranks = zip(*sorted(zip(record.responses, record.ranks, strict=True)), strict=True)
    task = AnnotationTask(record.prompt, list(responses), round=round)
    store.add_tasks([task], queued=False)
    fields = {name: getattr(record, name) for name in ("annotator", "labelled_by", "all_bad", "margin")}
    store.add_label(Label(id=uuid.uuid4().hex, task=task.id, via="import", ranks=list(ranks), round=round, **fields))


def import_records(store: LabelStore, records: Table[Preference], round: int) -> dict[str, int]:
    """Add the `records` that are not copies of stored labels. Each file is matched against the store separately."""
    added_count = 0
    with store.open_transaction():
        stored_keys = count_label_keys(build_preference(task, label) for task, label in store.iter_labels())
        for _, indices in groupby(range(len(records)), lambda index: get_file_name(records, index)):
            detector = CopyDetector(stored_keys)
            for record in (records[index] for index in indices):
                if not detector.match_record(record):
                    _add_imported_label(store, record, round)
                    added_count += 1
    return {"added": added_count, "known": len(records) - added_count}
