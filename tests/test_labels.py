"""The label store, the task queue, label statistics, and export and import."""

import csv
import json
import sqlite3
from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import pytest
import tiny
from helpers import build_assistant_turn, build_user_turn, list_records
from scipy.stats import binomtest
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.annotation import queue as queue_module
from pipeline.annotation.agreement import compute_krippendorff_alpha, compute_label_statistics
from pipeline.annotation.queue import AnnotationQueue, InvalidSubmissionError, LabelSubmission
from pipeline.annotation.responses_file import read_tasks
from pipeline.cli import app
from pipeline.config.loader import load_sources
from pipeline.config.schema import AnnotateSettings
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask, Label
from pipeline.data.records import to_messages


@pytest.fixture
def store(tmp_path):
    with LabelStore(tmp_path / "labels.db", create=True) as store:
        yield store


def build_queue(store, task_count, responses=("a", "bb", "ccc"), format="chat", **settings):
    sources = dict.fromkeys(responses, "secret")
    store.add_tasks(AnnotationTask.from_responses(f"q{index}", sources) for index in range(task_count))
    return AnnotationQueue(store, AnnotateSettings(**{"overlap": 0} | settings), format, round=1)


def rank_by_length(responses):
    return [4 - len(response) for response in responses]


def label_next_task(queue, annotator, rank_responses=rank_by_length, **fields):
    task = queue.get_view(annotator)["task"]
    ranks = rank_responses(task["responses"])
    submission = LabelSubmission(id=annotator + task["id"], annotator=annotator, task=task["id"], ranks=ranks, **fields)
    queue.submit_label(submission)
    return submission


def test_stored_json_and_task_id_match_schema_version_1(store):
    task = AnnotationTask.from_responses("q", {"b": "sft", "a": "base"}, {"level": [1, None]})
    label = Label(id="1", task=task.id, via="page", ranks=[2, 1], annotator="ann", display_order=[1, 0], seconds=2.5)
    store.add_tasks([task])
    store.add_label(label)
    assert sqlite3.connect(store.path).execute("SELECT tasks.body, labels.body FROM tasks, labels").fetchone() == (
        '{"prompt":"q","replies":["a","b"],"sources":["base","sft"],"columns":{"level":[1,null]},"round":0,"batch":null}',
        '{"id":"1","task":"13c027d1ff85ac41","via":"page","ranks":[2,1],"annotator":"ann","labelled_by":null,'
        '"all_bad":false,"written":null,"margin":0.0,"shown":[1,0],"seconds":2.5,"round":0}',
    )
    assert list(store.iter_labels()) == [(task, label)]


def test_responses_are_blind_and_shuffled_and_ranks_are_unshuffled(store):
    queue = build_queue(store, 120)
    order_counts = Counter()
    for _ in range(120):
        view = queue.get_view("ann")
        assert "secret" not in json.dumps(view)
        order_counts[tuple(view["task"]["responses"])] += 1
        label_next_task(queue, "ann")
    assert len(order_counts) == 6 and min(order_counts.values()) > 8
    assert queue.get_view("ann")["task"] is None
    rankings = {(tuple(record.responses), tuple(record.ranks)) for record in list_records(store.path)}
    assert rankings == {(("a", "bb", "ccc"), (3, 2, 1))}


def test_submission_is_idempotent_across_undo_and_restart(store):
    queue = build_queue(store, 3)
    first = label_next_task(queue, "ann")
    queue.submit_label(first)
    build_queue(store, 3).submit_label(first)
    second = first.model_copy(update={"id": "another-tab", "ranks": [1, 1, 1]})
    queue.submit_label(second)
    assert [record.ranks for record in list_records(store.path)] == [[1, 1, 1]]
    assert queue.get_view("ann")["label_count"] == 1
    queue.submit_label(first.model_copy(update={"id": "a-third-tab-skips", "ranks": None}))
    queue.undo_label("bob", second.id)
    assert queue.get_view("ann")["last_label_id"] == second.id
    for _ in range(2):
        queue.undo_label("ann", second.id)
    queue.submit_label(second)
    assert queue.get_view("ann")["task"]["id"] == first.task
    assert queue.get_view("ann")["annotator_label_count"] == 0
    assert sqlite3.connect(store.path).execute("SELECT count(*) FROM labels").fetchone() == (2,)


def test_lease_reserves_task_until_expiry_and_late_label_is_stored(store, monkeypatch):
    queue = build_queue(store, 2, lease_minutes=1)
    tasks = {annotator: queue.get_view(annotator)["task"] for annotator in ("ann", "bob", "cy")}
    assert tasks["ann"]["id"] != tasks["bob"]["id"] and tasks["cy"] is None
    assert queue.get_view("ann")["task"] == tasks["ann"]
    after_expiry = queue_module.time.monotonic() + 61
    monkeypatch.setattr(queue_module, "time", SimpleNamespace(monotonic=lambda: after_expiry))
    assert label_next_task(queue, "cy").task == tasks["ann"]["id"]
    queue.submit_label(LabelSubmission(id="late", annotator="ann", task=tasks["ann"]["id"], ranks=[1, 2, 3]))
    assert len(list_records(store.path)) == 2


def test_overlap_tasks_get_two_labels_and_skipped_task_is_reassigned(store):
    queue = build_queue(store, 200, overlap=0.25)
    skipped_task_id = label_next_task(queue, "ann", lambda _: None).task
    for annotator in ("ann", "bob", "cy"):
        while queue.get_view(annotator)["task"]:
            label_next_task(queue, annotator)
    statistics = compute_label_statistics(store)
    assert 35 <= statistics["shared_tasks"] <= 65
    assert statistics["labels"] == 200 + statistics["shared_tasks"]
    assert statistics["alpha"] == 1
    assert "bob" in [label.annotator for label in store.list_task_labels(skipped_task_id) if label.ranks]


def test_written_response_ranks_first_and_becomes_demonstration(store):
    queue = build_queue(store, 2, responses=[" a", " b"], format="text")
    with pytest.raises(InvalidSubmissionError, match="one of the responses"):
        label_next_task(queue, "ann", lambda _: [1, 1], written="b")
    label_next_task(queue, "ann", lambda _: [1, 1], written="is great\n", all_bad=True)
    label_next_task(queue, "ann", lambda _: [1, 1], all_bad=True)
    assert [(record.responses[0], record.ranks, record.all_bad) for record in list_records(store.path)] == [
        (" is great", [1, 2, 2], False),
        (" a", [1, 1], True),
    ]
    assert [record.completion for record in list_records(store.path, split="written")] == [" is great"]


def test_unlabeled_tasks_sampled_in_earlier_round_are_not_queued(store):
    store.add_tasks(
        [AnnotationTask("sampled", ["a", "b"], round=1, batch=0), AnnotationTask("from a file", ["a", "b"])]
    )
    queues = [AnnotationQueue(store, AnnotateSettings(), "chat", round) for round in (1, 2)]
    assert [len(queue.unlabeled_task_ids) for queue in queues] == [2, 1]


def test_only_label_store_with_known_schema_version_opens(store, tmp_path):
    sqlite3.connect(store.path).execute("PRAGMA user_version = 2")
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE notes (a)")
    (tmp_path / "text.db").write_text("not a database, but long enough to look into")
    messages = {"labels": "version 2", "other": "not a label store", "text": "not a database", "absent": "no labels"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            pipeline.label_stats(tmp_path / f"{name}.db")


def test_alpha_matches_krippendorffs_worked_example():
    coders = ["12332141 2   ", "12332241 25 3", " 3332342 251 ", "12332441 251 "]
    units = [[value for value in unit if value != " "] for unit in zip(*coders, strict=True)]
    assert compute_krippendorff_alpha(units) == pytest.approx(0.743, abs=5e-4)
    assert compute_krippendorff_alpha([[1, 1], [1]]) is None


def test_statistics_flag_annotator_with_position_bias(store):
    queue = build_queue(store, 60, responses=["a", "bb"], overlap=1)
    for _ in range(60):
        label_next_task(queue, "unbiased", seconds=8)
        label_next_task(queue, "biased", lambda _: [1, 2], seconds=1)
    statistics = pipeline.label_stats(store.path.parent)
    biased, unbiased = statistics["labellers"]
    assert (biased["prefers_first"], biased["side_bias"]) == (1, True)
    assert (unbiased["side_bias"], unbiased["median_seconds"]) == (False, 8)
    agreement = sum(label.ranks == [2, 1] for _, label in store.iter_labels() if label.annotator == "biased") / 60
    assert biased["agreement"] == agreement
    assert statistics["alpha"] == pytest.approx(2 * agreement - 1, abs=0.01)
    assert "significant position bias" in CliRunner().invoke(app, ["labels", "stats", str(store.path)]).output


@pytest.mark.parametrize(("win_count", "loss_count"), [(7, 0), (8, 0), (0, 8), (16, 4), (17, 3)])
def test_position_bias_flag_matches_exact_binomial_test(store, win_count, loss_count):
    queue = build_queue(store, win_count + loss_count + 1, responses=["a", "bb"])
    for ranks in [[1, 2]] * win_count + [[2, 1]] * loss_count + [[1, 1]]:
        label_next_task(queue, "ann", lambda _, ranks=ranks: ranks)
    (annotator,) = compute_label_statistics(store)["labellers"]
    expected = binomtest(win_count, win_count + loss_count)
    assert (annotator["prefers_first"], annotator["side_bias"]) == (expected.statistic, expected.pvalue < 0.01)


@pytest.fixture
def populated_store_path(store):
    conversation = [build_user_turn("é"), build_assistant_turn('a,"b"'), build_user_turn("c\nd")]
    cases = [
        ("=1+1", ["+SUM(A1)", " @cmd", "'=kept", "-007"], [1, 2, 2, 3], {"annotator": "=A"}),
        (conversation, ["x", "y"], [2, 1], {"annotator": "A", "written": "z"}),
        ("both bad", ["x", "y"], [1, 2], {"annotator": "bob", "all_bad": True}),
        ("by a model", ["x", "y"], [1, 2], {"labelled_by": "org/judge", "via": "judge"}),
        *[("twice", ["x", "y"], [1, 2], {"via": "import"})] * 2,
    ]
    for index, (prompt, responses, ranks, fields) in enumerate(cases):
        task = AnnotationTask(prompt, responses)
        store.add_tasks([task])
        store.add_label(Label(**{"id": str(index), "task": task.id, "via": "page", "ranks": ranks} | fields))
    return store.path


def count_pairs(path, include_ties):
    counts = Counter()
    for record in list_records(path):
        context = (repr(to_messages(record.prompt)), record.annotator, record.labelled_by, record.all_bad)
        ranked = sorted(zip(record.ranks, record.responses, strict=True))
        for (better_rank, better), (worse_rank, worse) in combinations(ranked, 2):
            if include_ties or better_rank != worse_rank:
                counts[context, better, worse, better_rank == worse_rank] += 1
    return counts


@pytest.mark.parametrize(
    ("format", "name"),
    [(None, "a.jsonl"), ("trl", "a.jsonl"), (None, "a.csv"), ("label-studio", "a.json"), ("argilla", "a.json")],
)
def test_export_round_trips_and_import_is_idempotent(populated_store_path, tmp_path, format, name):
    export_path = tmp_path / name
    new_store_path = tmp_path / "other" / "labels.db"
    row_count = pipeline.export_labels(populated_store_path, export_path, format=format)
    assert export_path.read_text(encoding="utf-8").count("model-labelled") == 1
    assert pipeline.import_labels(new_store_path, export_path) == {"added": row_count, "known": 0}
    for store_path in (new_store_path, populated_store_path):
        assert pipeline.import_labels(store_path, export_path) == {"added": 0, "known": row_count}
    expected = count_pairs(populated_store_path, include_ties=format != "trl")
    assert count_pairs(new_store_path, include_ties=True) == expected
    with pytest.raises(UserError, match="--force"):
        pipeline.export_labels(populated_store_path, export_path, format=format)


def test_csv_export_escapes_formulas(populated_store_path, tmp_path):
    result = CliRunner().invoke(app, ["labels", "export", str(populated_store_path), str(tmp_path / "a.csv")])
    assert result.exit_code == 0
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=1+1" in cells
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "q", "responses": ["b", "a", "a ", ""]}],
        [{"Prompt": "q", "Response A": "a", "Response B": "b"}],
        [
            {"prompt": "q", "completion": "a"},
            {"prompt": "q", "completion": "b"},
            {"prompt": "alone", "completion": "c"},
        ],
    ],
)
def test_read_tasks_accepts_every_responses_layout(tmp_path, rows):
    (task,) = read_tasks(load_sources(tiny.write_rows(tmp_path / "responses.jsonl", rows), {}))
    assert (task.prompt, [response.strip() for response in task.responses]) == ("q", ["a", "b"])


def test_read_tasks_splits_large_groups_and_rejects_file_without_responses():
    tasks = read_tasks(load_sources([{"prompt": "q", "responses": list("abcdefg")}], {}))
    assert [len(task.responses) for task in tasks] == [4, 3]
    with pytest.raises(UserError, match="no prompt with two"):
        read_tasks(load_sources([{"prompt": "q"}], {}))


def test_the_import_command_maps_values(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response_a,response_b,winner\nWhich?,one,two,1\n")
    arguments = ["labels", "import", str(tmp_path / "labels.db"), str(tmp_path / "a.csv"), "--value", "winner.1=b"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert [record.get_winner().completion for record in list_records(tmp_path / "labels.db")] == ["two"]
