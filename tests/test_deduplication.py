"""A label counts once, however many copies of it a recipe names beside the label store."""

import shutil

import pytest
import tiny
from helpers import build_assistant_turn, build_user_turn

import pipeline
from pipeline.annotation.rounds import add_label_sources
from pipeline.config.loader import load_recipe
from pipeline.data.corpus import Corpus
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask, Label

EXPORTS = {"canonical": "jsonl", "trl": "jsonl", "csv": "csv", "label-studio": "json", "argilla": "json"}
LABELS = [
    ("ranking", ["a", "b", "c", "d"], [3, 1, 2, 2], {"annotator": "ann"}),
    ("agreed", ["a", "b"], [2, 1], {"annotator": "ann"}),
    ("agreed", ["a", "b"], [2, 1], {"annotator": "bob"}),
    (
        [build_user_turn("q"), build_assistant_turn("r"), build_user_turn("s")],
        ["=a", "b"],
        [1, 2],
        {"annotator": "ann", "written": "z"},
    ),
    ("judged", ["a", "b"], [2, 1], {"labelled_by": "org/judge", "via": "judge"}),
    *[("anonymous", ["a", "b"], [2, 1], {"via": "import"})] * 2,
]


@pytest.fixture
def store_path(tmp_path):
    with LabelStore(tmp_path / "run" / "labels.db", create=True) as store:
        for index, (prompt, responses, ranks, fields) in enumerate(LABELS):
            task = AnnotationTask(prompt, responses)
            store.add_tasks([task])
            store.add_label(Label(**{"id": str(index), "task": task.id, "via": "page", "ranks": ranks} | fields))
    return store.path


def load_corpus(store_path, **data):
    data = {"test_prompts": [{"prompt": "unrelated"}], **data}
    recipe = load_recipe({"model": "unused", "output_dir": store_path.parent, "data": data})
    return Corpus(add_label_sources(recipe)[0].data)


def export_labels(store_path, export_format):
    path = store_path.parent.parent / "exports" / f"{export_format}.{EXPORTS.get(export_format, 'jsonl')}"
    pipeline.export_labels(store_path, path, format=export_format)
    return path


@pytest.mark.parametrize("export_format", EXPORTS)
def test_an_export_in_the_preferences_adds_nothing(store_path, export_format):
    expected = list(load_corpus(store_path).preferences)
    assert len(expected) == len(LABELS)
    assert list(load_corpus(store_path, preferences=export_labels(store_path, export_format)).preferences) == expected


def test_a_directory_of_exports_and_a_backup_add_nothing(store_path, tmp_path):
    row_count = sum(pipeline.check_data(export_labels(store_path, name))["kept"] for name in EXPORTS)
    backup_path = shutil.copy(store_path, tmp_path / "backup.db")
    assert len(load_corpus(store_path, preferences=[backup_path, tmp_path / "exports"]).preferences) == len(LABELS)
    assert pipeline.import_labels(store_path, tmp_path / "exports") == {"added": 0, "known": row_count}


def test_an_imported_file_counts_once_and_its_new_rows_are_kept(tmp_path):
    store_path = tmp_path / "run" / "labels.db"
    rows = [{"prompt": f"q{index}", "chosen": "z", "rejected": "a"} for index in range(5)]
    rows.append({"prompt": "named", "chosen": "z", "rejected": "a", "annotator": "ann"})
    path = tiny.write_rows(tmp_path / "preferences.jsonl", rows)
    pipeline.import_labels(store_path, path)
    assert len(load_corpus(store_path, preferences=path).preferences) == 6
    new_rows = [rows[0], rows[1] | {"chosen": "a", "rejected": "z"}, rows[5] | {"annotator": "bob"}]
    tiny.write_rows(tmp_path / "preferences.jsonl", rows + new_rows)
    assert len(load_corpus(store_path, preferences=path).preferences) == 9
    assert pipeline.import_labels(store_path, path) == {"added": 3, "known": 6}


@pytest.mark.parametrize("export_format", ["demonstrations", "canonical", "trl"])
def test_a_written_completion_is_one_demonstration(store_path, export_format):
    corpus = load_corpus(store_path, demonstrations=export_labels(store_path, export_format))
    assert [record.completion for record in corpus.demonstrations].count("z") == 1
