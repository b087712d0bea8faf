"""Flatten Label Studio and Argilla exports. Each annotation becomes one row, which any schema can then parse."""

from collections.abc import Iterator, Sequence

from pipeline.data.formats import argilla
from pipeline.data.formats.preferences import RANKS_BY_VERDICT, is_loser_name
from pipeline.data.formats.row import get_canonical_name
from pipeline.data.formats.side_by_side import RESPONSE_PAIRS
from pipeline.data.formats.values import parse_list, parse_object, parse_objects
from pipeline.data.records import IgnoredRowError, InvalidRowError

Fields = dict[str, object]

ESCAPED_CELLS_FIELD = "apostrophe_added_to"
"""The column of this package's CSV export that lists the cells escaped against formula injection."""

_VERDICT_FIELDS = {"label", "score", "rank", "winner"}


class AnnotationRow(Fields):
    """A task's fields and one annotator's `results`, by question. The results replace any verdict in the task.

    If exactly one result ranks or selects responses, it takes the canonical field names. Any other keeps the name of
    its question, since only that name says whether "yes" is good. `questions` holds the names of the results.
    """

    def __init__(self, tool: str, task: Fields, results: Fields, annotator: object) -> None:
        # This package's own exports store the attribution as results.
        attribution = {name: results.pop(name) for name in ("annotator", "labelled_by") if name in results}
        verdicts = {name: fields for name, value in results.items() if (fields := _to_verdict_fields(value, task))}
        if len(verdicts) == 1 and not any(is_loser_name(name) for name in verdicts if "winner" in verdicts[name]):
            question, fields = verdicts.popitem()
            del results[question]
            results |= fields
        if not attribution and "provenance" not in results:
            attribution = {"annotator": annotator}
        task = {name: value for name, value in task.items() if get_canonical_name(name) not in _VERDICT_FIELDS}
        super().__init__(task | results | attribution)
        self.tool = tool
        self.questions = set(results)


def _to_verdict_fields(value: object, task: Fields) -> Fields | None:
    """Return the canonical fields of a result that ranks or selects responses, or None for any other result."""
    if isinstance(value, str) and (get_canonical_name(value) in RANKS_BY_VERDICT or value in task):
        return {"winner": value}
    return value if isinstance(value, dict) and value.keys() == {"responses", "ranks"} else None


def _get_pairwise_sides(task: Fields, to_name: str) -> dict[str, str]:
    """Return the verdicts for `left` and `right`. The second response is on the left if `to_name` starts with it."""
    columns = {get_canonical_name(name): name for name in task}
    left = get_canonical_name(to_name.split(",")[0])
    for first, second in RESPONSE_PAIRS.items():
        if left == second and (first in columns or second != "response_1"):
            # A column's name, unlike its position, holds under any mapping of `response_a` and `response_b`.
            return {"left": columns.get(second, "b"), "right": columns.get(first, "a")}
    return {"left": "a", "right": "b"}


def _parse_label_studio_result(task: Fields, result: Fields) -> object:
    value = parse_object(result.get("value"), "value")
    if "selected" in value:
        sides = _get_pairwise_sides(task, str(result.get("to_name")))
        return sides.get(str(value["selected"]), value["selected"])
    if "ranker" in value:
        buckets = {name: ids for name, ids in parse_object(value["ranker"], "ranker").items() if ids and name != "_"}
        if len(buckets) != 1 or ("from_name" in result and str(result["from_name"]) not in buckets):
            raise InvalidRowError("the responses are sorted into buckets, whose order the export does not give")
        items = [item for field in task.values() if isinstance(field, list) for item in field if isinstance(item, dict)]
        texts = {str(item.get("id")): item.get("body", item.get("html", item.get("title"))) for item in items}
        ids = parse_list(next(iter(buckets.values())), "ranker")
        return {"responses": [texts.get(str(item_id)) for item_id in ids], "ranks": list(range(1, len(ids) + 1))}
    content = next((value[key] for key in ("choices", "rating", "number", "text") if key in value), None)
    return content[0] if isinstance(content, list) and len(content) == 1 else content


def _flatten_label_studio(task: Fields, annotations: object) -> Iterator[AnnotationRow | InvalidRowError]:
    for annotation in parse_objects(annotations or [], "annotations"):
        raw_results = parse_objects(annotation.get("result") or [], "result")
        if annotation.get("was_cancelled") or not raw_results:
            yield IgnoredRowError("the annotator skipped the task")
            continue
        if annotation.get("last_action") == "rejected":
            yield IgnoredRowError("a reviewer rejected the annotation")
            continue
        results = {str(result.get("from_name")): _parse_label_studio_result(task, result) for result in raw_results}
        user = annotation.get("completed_by")
        yield AnnotationRow("label-studio", task, results, user.get("id") if isinstance(user, dict) else user)


def _flatten_argilla(raw: Fields) -> Iterator[AnnotationRow | InvalidRowError]:
    for annotation in argilla.iter_annotations(raw):
        yield annotation if isinstance(annotation, InvalidRowError) else AnnotationRow("argilla", *annotation)


def flatten_row(raw: object) -> Sequence[Fields | InvalidRowError]:
    """Return one row per annotation if `raw` is an annotation tool's task, and otherwise `raw` as the only row."""
    if isinstance(raw, str):
        return [{"prompt": raw}]
    if isinstance(raw, InvalidRowError):
        return [raw]
    if not isinstance(raw, dict):
        return [InvalidRowError("the row is not an object with named fields")]
    for name in str(raw.get(ESCAPED_CELLS_FIELD, "")).split():
        if isinstance(raw.get(name), str):
            raw[name] = raw[name].removeprefix("'")
    try:
        if isinstance(raw.get("data"), dict) and ("annotations" in raw or "predictions" in raw):
            rows = _flatten_label_studio(raw["data"], raw.get("annotations"))
        elif argilla.is_argilla_record(raw):
            rows = _flatten_argilla(raw)
        else:
            return [raw]
        # A model's predictions and suggestions are not annotations.
        return list(rows) or [IgnoredRowError("the task has no annotations")]
    except InvalidRowError as reason:
        return [reason]
