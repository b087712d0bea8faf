"""Argilla's export forms, as version 2.8 of its server and SDK write them, and this package's export to it."""

import json

import pytest
from helpers import build_assistant_turn, build_user_turn, list_records, load_table

import pipeline
from pipeline import UserError
from pipeline.data.records import Record

FIELDS = {"prompt": "Which?", "response_1": "one", "response_2": "two"}
SERVER_ID = "00000000-0000-4000-8000-000000000001"
USER_ID = "00000000-0000-4000-8000-000000000002"


def build_ranking(*ranks):
    return [{"value": f"response_{number}", "rank": rank} for number, rank in enumerate(ranks, 1)]


def build_api_record(responses, fields=FIELDS, suggestions=None):
    """`responses` has a (user ID, status, values by question) for each user."""
    entries = [
        {"user_id": user_id, "status": status, "values": {name: {"value": value} for name, value in values.items()}}
        for user_id, status, values in responses
    ]
    suggested = [{"question_id": SERVER_ID, **suggestion} for suggestion in (suggestions or {}).values()]
    entries = [entry | {"values": entry["values"] or None} for entry in entries]
    record = {"id": SERVER_ID, "dataset_id": SERVER_ID, "inserted_at": "2025-01-01T00:00:00", "fields": fields}
    return record | {"responses": entries, "suggestions": suggested}


def build_flat_record(responses, fields=FIELDS, suggestions=None):
    record = {"id": "1", "status": "completed", "_server_id": SERVER_ID, **fields}
    for question in {"annotator", *(question for _, _, values in responses for question in values)}:
        record[f"{question}.responses"] = [values.get(question) for _, _, values in responses] or None
        record[f"{question}.responses.users"] = [user_id for user_id, _, _ in responses] or None
        record[f"{question}.responses.status"] = [status for _, status, _ in responses] or None
    for question, suggestion in (suggestions or {}).items():
        record |= {f"{question}.suggestion": suggestion["value"], f"{question}.suggestion.agent": suggestion["agent"]}
    return record


def build_nested_record(responses, fields=FIELDS, suggestions=None):
    by_question = {}
    for user_id, _, values in responses:
        for question, value in values.items():
            by_question.setdefault(question, []).append({"value": value, "user_id": user_id})
    record = {"id": "1", "status": "completed", "_server_id": SERVER_ID, "fields": fields}
    return record | {"responses": by_question, "suggestions": suggestions or {}}


@pytest.mark.parametrize("build_record", [build_api_record, build_flat_record])
def test_ranks_are_read_from_submitted_responses_only(build_record, tmp_path):
    suggestions = {"order": {"value": build_ranking(1, 2), "agent": "a-model"}}
    responses = [
        ("ann", "submitted", {"order": build_ranking(2, 1)}),
        ("bob", "draft", {"order": build_ranking(1, 2)}),
        ("cy", "discarded", {}),
        ("di", "submitted", {"order": build_ranking(1, 1)}),
    ]
    records = [build_record(responses, suggestions=suggestions), build_record([], suggestions=suggestions)]
    path = tmp_path / "records.json"
    path.write_text(json.dumps({"items": records, "total": 2}))
    table = load_table(path)
    assert [(record.annotator, record.responses, record.ranks) for record in table] == [
        ("ann", ["one", "two"], [2, 1]),
        ("di", ["one", "two"], [1, 1]),
    ]
    assert table.reports[0].skipped == 3


@pytest.mark.parametrize("build_record", [build_nested_record, build_flat_record])
@pytest.mark.parametrize(
    ("options", "server_id"),
    [(["response_1", "response_2"], SERVER_ID), (["response_2", "response_1"], SERVER_ID), (["1", "2"], None)],
)
def test_a_ranking_that_lost_its_ranks_is_rejected(build_record, options, server_id):
    records = [build_record([("ann", "submitted", {"order": options})]) | {"_server_id": server_id}] * 3
    with pytest.raises(UserError, match=r'no `rank`.*"Export to Hub"'):
        load_table(records)
    assert [record.prompt for record in list_records(records, Record)] == ["Which?"] * 3


def test_a_mapping_selects_another_question_beside_a_ranking_that_lost_its_ranks():
    values = {"order": ["response_1", "response_2"], "best": "response_2"}
    records = [build_nested_record([("ann", "submitted", values)])]
    assert [record.ranks for record in list_records(records, columns={"winner": "best"})] == [[2, 1]]
    with pytest.raises(UserError, match="no `rank`"):
        load_table(records, columns={"responses": "order.responses", "ranks": "order.ranks"})


def test_a_handwritten_list_runs_from_best_to_worst():
    orders = (["response_1", "response_2"], ["response_2", "response_1"])
    records = [{"fields": FIELDS, "responses": {"order": [{"value": order}]}} for order in orders]
    assert [record.get_winner().completion for record in list_records(records)] == ["one", "two"]


def test_columns_that_share_a_name_with_argilla_keys_are_ordinary_columns():
    flat = build_flat_record([("ann", "submitted", {"best": "response_2"})], FIELDS | {"suggestions": "Be brief."})
    assert [record.ranks for record in list_records([flat])] == [[2, 1]]
    unrelated = {"prompt": "Fill in the form.", "fields": {"name": "Ann"}, "dataset_id": 3}
    assert [record.prompt for record in list_records([unrelated])] == ["Fill in the form."]


def test_numpy_arrays_in_csv_cells_are_rejected_and_not_counted_as_drafts():
    cells = {"best.responses": "['A' 'B']", "best.responses.status": "['submitted' 'submitted']"}
    with pytest.raises(UserError, match="Parquet or JSON"):
        load_table([FIELDS | cells])


def test_a_pending_record_with_unmarked_drafts_is_skipped():
    pending = build_nested_record([("ann", "draft", {"best": "response_1"})]) | {"status": "pending"}
    completed = build_nested_record([("bob", "submitted", {"best": "response_2"})])
    assert [record.annotator for record in list_records([pending, completed])] == ["bob"]


def test_a_label_studio_annotation_that_a_reviewer_rejected_is_skipped():
    annotations = [
        {"last_action": action, "result": [{"from_name": "pick", "value": {"selected": side}}]}
        for action, side in (("rejected", "left"), ("accepted", "right"))
    ]
    assert [record.ranks for record in list_records([{"data": FIELDS, "annotations": annotations}])] == [[2, 1]]


@pytest.fixture
def store_path(tmp_path):
    conversation = [build_user_turn("q"), build_assistant_turn("r"), build_user_turn("s")]
    rows = [
        {"prompt": "Which?", "responses": ["a", "b", "c"], "ranks": [1, 2, 3], "annotator": "Zoë", "margin": 0.5},
        {"prompt": conversation, "responses": ["a", "b"], "ranks": [2, 1], "labelled_by": "org/judge", "all_bad": True},
    ]
    pipeline.import_labels(tmp_path / "labels.db", rows)
    return tmp_path / "labels.db"


def export_records(store_path):
    pipeline.export_labels(store_path, store_path.with_name("out.json"), format="argilla", force=True)
    return json.loads(store_path.with_name("out.json").read_text(encoding="utf-8"))


def test_an_export_meets_the_constraints_of_the_server(store_path, capsys):
    records = export_records(store_path)
    assert "`margin`" in "".join(capsys.readouterr())
    assert len({record["id"] for record in records}) == 4
    assert export_records(store_path) == records
    for record in records:
        assert not record["responses"]  # A response needs the ID of one of the server's users.
        assert isinstance(record["fields"]["prompt"], list)  # A chat field rejects a string.
        assert record["suggestions"].keys() == {"winner", "all_bad", "annotator", "labelled_by", "provenance"}
    assert [record["suggestions"]["winner"]["type"] for record in records] == ["human"] * 3 + ["model"]


@pytest.mark.parametrize("build_record", [build_api_record, build_flat_record, build_nested_record])
def test_a_review_of_an_exported_label_is_a_second_label_by_the_reviewer(store_path, build_record):
    exported = export_records(store_path)[-1]
    prefilled = {name: suggestion["value"] for name, suggestion in exported["suggestions"].items()}
    review = (USER_ID, "submitted", prefilled | {"winner": "A", "all_bad": "no"})
    records = [build_record([review], exported["fields"], exported["suggestions"])]
    assert [
        (record.annotator, record.labelled_by, record.ranks, record.all_bad) for record in list_records(records)
    ] == [
        (None, "org/judge", [2, 1], True),
        (USER_ID, None, [1, 2], False),
    ]
    assert pipeline.import_labels(store_path, records) == {"added": 1, "known": 1}
