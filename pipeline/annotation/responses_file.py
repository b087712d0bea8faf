"""Build tasks from `data.replies`: responses that were generated elsewhere."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from pipeline.config.schema import Source
from pipeline.data.corpus import describe_sources, read_and_report
from pipeline.data.formats import values
from pipeline.data.formats.row import Row, normalize_name
from pipeline.data.labels import MAX_TASK_RESPONSES, AnnotationTask, normalize_whitespace
from pipeline.data.records import InvalidRowError, Record, to_messages
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

_RESPONSE_COLUMN = re.compile(r"(response|answer|output|completion|reply|generation|option)_[a-z0-9]")


def _parse_responses(row: Row) -> dict[str, str]:
    """Return the row's non-empty responses, keyed by their whitespace-normalized text."""
    list_column = row.find_field("responses", "replies")
    if list_column in row:
        cells = values.parse_list(row[list_column], list_column)
    else:
        fields = {normalize_name(column): field for field, column in row.columns.items() if column}
        names = {column: fields.get(normalize_name(column), normalize_name(column)) for column in row.raw}
        cells = [row.raw[column] for column, name in names.items() if _RESPONSE_COLUMN.fullmatch(name)]
        cells = cells or [row.get("completion")]
    texts = [values.parse_text(cell, "a response") for cell in cells if cell is not None]
    return {normalize_whitespace(text): text for text in texts if text.strip()}


def read_tasks(sources: Sequence[Source], test_prompts: Sequence[Source] | None = None) -> list[AnnotationTask]:
    """Group rows by prompt. A prompt with more than `MAX_TASK_RESPONSES` responses is split into several tasks."""
    groups: dict[str, tuple[Record, dict[str, str]]] = {}
    skip_counts = Counter[str]()
    for source in sources:
        for record in read_and_report([source], Record):
            try:
                responses = _parse_responses(Row(record.columns, source.columns))
                groups.setdefault(repr(to_messages(record.prompt)), (record, {}))[1].update(responses)
            except InvalidRowError as error:
                skip_counts[str(error)] += 1

    test_count = sum(repr(to_messages(record.prompt)) in groups for record in read_and_report(test_prompts, Record))
    if test_count:
        logger.warning(f"{test_count} of these prompts are test prompts. Their labels are stored, but not trained on.")
    tasks = []
    for record, responses in groups.values():
        if len(responses) < 2:
            skip_counts["a prompt has fewer than two distinct responses"] += 1
            continue
        task_count = math.ceil(len(responses) / MAX_TASK_RESPONSES)
        for offset in range(task_count):
            texts = list(responses.values())[offset::task_count]
            tasks.append(AnnotationTask.from_responses(record.prompt, dict.fromkeys(texts, "file"), record.columns))
    if not tasks:
        raise UserError(
            f"{describe_sources(sources)} has no prompt with two distinct responses. Provide a list in `responses`, "
            "columns such as `response_a` and `response_b`, or several rows of `prompt` and `completion`."
        )
    for reason, count in skip_counts.items():
        logger.warning(f"Skipped {count} from {describe_sources(sources)}: {reason}.")
    return tasks
