"""Serialize records in the canonical format, which loads back as the same records."""

import filecmp
from pathlib import Path

import msgspec

from pipeline.data.formats.row import get_canonical_name
from pipeline.data.records import Demonstration, Preference, Record, to_messages
from pipeline.data.table import Table
from pipeline.utils.atomic_io import check_output_is_not_input, dump_jsonl, write_atomically
from pipeline.utils.errors import UserError

_OPTIONAL_FIELDS = ("all_bad", "margin", "annotator", "labelled_by")
# These fields are already part of `prompt`, and would be added to it again on loading.
_MERGED_FIELDS = ("instruction", "system", "history", "messages")


def to_canonical(record: Record) -> dict[str, object]:
    if isinstance(record, Preference):
        optional_fields = {name: value for name in _OPTIONAL_FIELDS if (value := getattr(record, name))}
        return {"prompt": record.prompt, "responses": record.responses, "ranks": record.ranks, **optional_fields}
    if not isinstance(record, Demonstration):
        names = [name for name in record.columns if get_canonical_name(name) not in _MERGED_FIELDS]
        return {"prompt": record.prompt} | {name: record.columns[name] for name in names}
    if not record.trained_turns:
        return {"prompt": record.prompt, "completion": record.completion}
    turns = [
        {**turn, "weight": 0} if turn["role"] == "assistant" and index not in record.trained_turns else turn
        for index, turn in enumerate(to_messages(record.prompt))
    ]
    return {"messages": [*turns, {"role": "assistant", "content": record.completion}]}


def write_canonical(table: Table[Record], out: Path, force: bool) -> None:
    if out.suffix.lower() != ".jsonl" or out.is_dir():
        raise UserError(f"{out}: the output is JSON Lines, so its name must end in .jsonl.")
    check_output_is_not_input(out, [report.origin for report in table.reports])
    with write_atomically(out) as path:
        with path.open("wb") as file:
            dump_jsonl(file, map(to_canonical, table), msgspec.json.encode)
        if out.exists() and out.stat().st_size and not force and not filecmp.cmp(path, out, shallow=False):
            raise UserError(f"{out} already exists. Replace it with --force, or choose another name.")
