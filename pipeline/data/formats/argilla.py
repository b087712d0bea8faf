"""Argilla 2 records: nested or flat from its SDK, flat from "Export to Hub", or from the server's API."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.data.formats.row import Row
from pipeline.data.formats.values import parse_list, parse_object, parse_objects
from pipeline.data.records import IgnoredRowError, InvalidRowError
from pipeline.utils.errors import UserError

Fields = dict[str, object]

ATTRIBUTION_QUESTIONS = ("annotator", "labelled_by", "provenance")
AGENT_PREFIX = "rlhf-pipeline/"
"""This package exports a label as suggestions, each with the agent `AGENT_PREFIX` + question name.

Argilla accepts a response only from one of its own users. The server's API omits a suggestion's question name.
"""


class Annotation(NamedTuple):
    task: Fields
    results: Fields  # by question
    user_id: object


class _Response(NamedTuple):
    question: str
    value: object
    user_id: object
    status: object


class _InferredRanks(list[int]):
    """The ranks of a list of `options` that has none, on the assumption that it is sorted from best to worst."""

    def __init__(self, options: Sequence[object], is_from_server: bool) -> None:
        super().__init__(range(1, len(options) + 1))
        self.is_from_server = is_from_server
        self.is_alphabetical = list(options) == sorted(options, key=str)


def check_inferred_ranks(file_name: str, parsed_rows: Sequence[Row]) -> None:
    """Raise if the rankings are in the order of the question's options, whatever the annotators chose.

    The server stores a ranking in that order with a `rank` for each option, and the SDK drops `rank` without sorting.
    """
    all_ranks = (row["ranks"] for row in parsed_rows if "ranks" in row.used.values())
    inferred = [ranks for ranks in all_ranks if isinstance(ranks, _InferredRanks)]
    if inferred and (any(item.is_from_server for item in inferred) or all(item.is_alphabetical for item in inferred)):
        raise UserError(
            f"{file_name} has Argilla rankings with no `rank`. Argilla's SDK drops it, and lists the options in the "
            "question's order, so the first would always win. Use \"Export to Hub\" on the dataset's page, or save the "
            "result of GET /api/v1/datasets/ID/records?include=responses from the server."
        )


def is_argilla_record(raw: Fields) -> bool:
    responses = raw.get("responses")
    first = responses[0] if isinstance(responses, list) and responses else None
    is_from_api = {"dataset_id", "inserted_at"} <= raw.keys() or (isinstance(first, dict) and "values" in first)
    if isinstance(raw.get("fields"), dict) and (isinstance(responses, dict) or is_from_api):
        return True
    return "_server_id" in raw or any(str(name).endswith((".responses", ".suggestion")) for name in raw)


def iter_annotations(raw: Fields) -> Iterator[Annotation | InvalidRowError]:
    """Yield the label that this package exported with the record, if any, and then one annotation for each user."""
    is_flat = not isinstance(fields := raw.get("fields"), dict)
    task = (
        {name: value for name, value in raw.items() if "." not in name} if is_flat else parse_object(fields, "fields")
    )
    if exported := _parse_exported_label(raw, is_flat):
        yield Annotation(task, exported, None)
    responses_by_user = defaultdict(list)
    for response in _iter_flat_responses(raw) if is_flat else _iter_nested_responses(raw):
        responses_by_user[str(response.user_id)].append(response)
    is_from_server = bool(raw.get("_server_id"))
    for responses in responses_by_user.values():
        statuses = {str(response.status or "") for response in responses}
        results = {
            question: _parse_result(task, question, value, is_from_server)
            for question, value, _, _ in responses
            # The page fills in suggestions, so a reviewer would submit the exported label's attribution.
            if value is not None and not (exported and question in ATTRIBUTION_QUESTIONS)
        }
        if statuses - {"submitted", "draft", "discarded", ""}:  # A CSV cell can hold a NumPy array, with no commas.
            yield InvalidRowError("a status is not submitted, draft or discarded; save the export as Parquet or JSON")
        elif statuses - {"submitted", ""}:
            yield IgnoredRowError("the annotation is a draft, or was discarded")
        elif statuses == {""} and raw.get("status") == "pending" and is_from_server:
            yield IgnoredRowError("the record is pending, and only a flat export says which annotations are drafts")
        else:
            yield Annotation(task, results, responses[0].user_id)


def _parse_exported_label(raw: Fields, is_flat: bool) -> Fields:
    if is_flat:
        columns = (name for name in raw if name.endswith(".suggestion"))
        suggestions = [{"value": raw[name], "agent": raw.get(f"{name}.agent")} for name in columns]
    else:
        nested = raw.get("suggestions") or []
        suggestions = parse_objects(list(nested.values()) if isinstance(nested, dict) else nested, "suggestions")
    return {
        agent.removeprefix(AGENT_PREFIX): suggestion["value"]
        for suggestion in suggestions
        if (agent := str(suggestion.get("agent"))).startswith(AGENT_PREFIX) and suggestion.get("value")
    }


def _iter_flat_responses(raw: Fields) -> Iterator[_Response]:
    for name in (name for name in raw if name.endswith(".responses") and raw[name]):
        values = parse_list(raw[name], name)
        users = parse_list(raw.get(f"{name}.users") or list(range(len(values))), f"{name}.users")
        statuses = parse_list(raw.get(f"{name}.status") or [None] * len(values), f"{name}.status")
        if not len(values) == len(users) == len(statuses):
            raise InvalidRowError(f"`{name}`, its `.users` and its `.status` differ in length")
        for value, user_id, status in zip(values, users, statuses, strict=True):
            yield _Response(name.removesuffix(".responses"), value, user_id, status)


def _iter_nested_responses(raw: Fields) -> Iterator[_Response]:
    """The SDK groups responses by question, and the server's API by user."""
    responses = raw.get("responses") or []
    if isinstance(responses, dict):
        for question, entries in responses.items():
            for entry in parse_objects(entries or [], question):
                yield _Response(question, entry.get("value"), entry.get("user_id"), entry.get("status"))
        return
    for entry in parse_objects(responses, "responses"):
        for question, result in parse_object(entry.get("values") or {"": None}, "values").items():
            value = parse_object(result or {}, question).get("value")
            yield _Response(question, value, entry.get("user_id"), entry.get("status"))


def _strip_punctuation(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _parse_result(task: Fields, question: str, value: object, is_from_server: bool) -> object:
    """A ranking lists field names: with a parallel list of ranks, each with its rank, or in order."""
    ranks: Sequence[object]
    if isinstance(value, dict) and {"value", "rank"} <= value.keys():
        options = parse_list(value["value"], question)
        ranks = parse_list(value["rank"], question)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        options = [item.get("value") for item in value]
        ranks = [item.get("rank") for item in value]
    elif isinstance(value, list) and len(value) > 1:
        options = value
        ranks = _InferredRanks(value, is_from_server)
    else:
        return value
    texts = {_strip_punctuation(name): text for name, text in task.items()}
    # An option such as `A` or `2` refers to the only field whose name ends with it.
    keys = map(_strip_punctuation, options)
    matches = [[key] if key in texts else [name for name in texts if name.endswith(key)] for key in keys]
    if any(len(names) != 1 for names in matches):
        return value
    return {"responses": [texts[name] for (name,) in matches], "ranks": ranks}
