"""Small inputs that expand, nest or hold extreme values cost bounded time and memory."""

import ast
import cProfile
import gzip
import json
import sqlite3
from contextlib import closing, contextmanager

import datasets
import openpyxl
import pytest
from helpers import build_pair, list_records, load_table

import pipeline
from pipeline import UserError
from pipeline.annotation.queue import AnnotationQueue, LabelSubmission
from pipeline.config.loader import load_recipe
from pipeline.config.schema import AnnotateSettings
from pipeline.data import limits
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask


@contextmanager
def limit_function_calls(max_calls):
    """A bound on work that, unlike time, does not depend on the machine."""
    with cProfile.Profile() as profile:
        yield
    assert sum(entry.callcount for entry in profile.getstats()) < max_calls


def build_alias_chain(template, length):
    lines = [f"a{index}: &a{index} {template.replace('*', f'*a{index - 1}')}" for index in range(1, length)]
    return "\n".join(["a0: &a0 {key: value}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_alias_chain("[*, *, *, *, *, *, *, *, *]", 7), "aliases expand to over the limit"),
        (build_alias_chain("{<<: [*, *, *, *, *, *, *, *, *]}", 7), "aliases expand to over the limit"),
        (build_alias_chain("[*]", 100), "limit of 50 levels"),
        ("sft: &loop {lora: *loop}", "line 1.*&loop contains its own alias"),
        ("sft: &loop {<<: *loop}", "&loop contains its own alias"),
        ("sft: " + "[" * 60 + "]" * 60, "limit of 50 levels"),
        ("sft:\n" + "- " * 5000 + "a", "limit of 50 levels"),
        ("? [[a]]\n: b", "not valid YAML"),
        ("sft: !!bool maybe", "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_pathological_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def test_yaml_anchors_and_merge_keys_are_resolved(tmp_path):
    text = "model: m\nsft: &base {batch_size: 3, epochs: 2}\ndpo: *base\nreward: {<<: *base, epochs: 5}\n"
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert (recipe.dpo.epochs, recipe.reward.batch_size, recipe.reward.epochs) == (2, 3, 5)


def test_xlsx_cost_depends_on_stored_cells_and_not_on_sheet_dimensions(tmp_path):
    workbook = openpyxl.Workbook()
    for row, values in {1: ("prompt", "chosen", "rejected"), 2: "abc", 1_048_576: "def"}.items():
        for column, value in zip((1, 2, 16_383), values, strict=True):
            workbook.active.cell(row, column, value)
    for row in range(1, 300):
        workbook.active.cell(row, 16_384).number_format = "0.00"
    workbook.save(tmp_path / "sparse.xlsx")
    with limit_function_calls(500_000):
        table = load_table(tmp_path / "sparse.xlsx")
    assert list(table) == [build_pair(*"abc"), build_pair(*"def")]
    assert table.get_entry(1)[0] == "row 1048576"


@pytest.mark.parametrize(
    ("name", "header", "unit", "message"),
    [
        ("a.json", '{"data": [', "[],", "limit of 1,000 lists and objects"),
        ("a.json", "[", "[],", "1001 of 1001 rows.*rest of the file was not read"),
        ("a.jsonl", '{"prompt": "a"}', "{}\n", "rest of the file was not read"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "score": 1}', "0\n", "rest of the file was not read"),
        ("a.csv", "prompt\na\n", ",\n", "line 3: over the limit of 1,000 consecutive blank lines"),
    ],
)
def test_a_file_of_empty_values_is_rejected_before_its_end(tmp_path, monkeypatch, name, header, unit, message):
    for limit in ("MAX_JSON_CONTAINERS", "MAX_EXCESS_FAULTY_ROWS", "MAX_CONSECUTIVE_BLANK_LINES"):
        monkeypatch.setattr(limits, limit, 1000, raising=False)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((header + unit * 200_000).encode()))
    with pytest.raises(UserError, match=message):
        load_table(tmp_path / f"{name}.gz")


def test_a_cell_of_empty_lists_in_python_syntax_is_not_parsed(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text('prompt,responses,ranks\nq,x,"[' + "[]," * 300_000 + ']"\n')
    with monkeypatch.context() as patch, pytest.raises(UserError, match="`ranks` is not a list"):
        patch.setattr(ast, "literal_eval", lambda text: pytest.fail("the cell was parsed"))
        load_table(tmp_path / "a.csv")


def test_brackets_inside_strings_are_not_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_CONTAINERS", 1000, raising=False)
    prompts = ['a\\"[{' * 1000] * 100
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"prompt": prompt} for prompt in prompts]}))
    assert [record.prompt for record in list_records(tmp_path / "a.json")] == prompts


@pytest.mark.parametrize("unit", [b"\n", b"[]\n"])
def test_millions_of_empty_lines_are_skipped_in_blocks(tmp_path, unit):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(unit * 5_000_000 + b'{"prompt": "a"}', compresslevel=1))
    with limit_function_calls(500_000):
        assert load_table(tmp_path / "a.jsonl.gz").get_entry(0)[0] == "line 5000001"


def test_an_implausible_duration_is_ignored_and_its_label_is_kept(tmp_path):
    path = tmp_path / "labels.db"
    with LabelStore(path, create=True) as store:
        tasks = store.add_tasks(AnnotationTask(f"q{index}", ["a", "b"]) for index in range(4))
        queue = AnnotationQueue(store, AnnotateSettings(), "chat", round=1)
        for index, (task, seconds) in enumerate(zip(tasks, (4, 1, 1.7e308, 1.7e308), strict=True)):
            queue.submit_label(
                LabelSubmission(id=str(index), annotator="ann", task=task.id, ranks=[1, 2], seconds=seconds)
            )
    with closing(sqlite3.connect(path)) as database, database:  # As an earlier release stored it.
        database.execute("""UPDATE labels SET body = replace(body, '"seconds":1.0', '"seconds":1.7e308')""")
    pipeline.import_labels(path, [{"prompt": "q", "chosen": "a", "rejected": "b", "seconds": 1.7e308}])
    statistics = pipeline.label_stats(path)
    assert (statistics["labels"], statistics["median_seconds"]) == (5, 4)


@pytest.mark.parametrize("revision", ["v1.0", "refs/convert/parquet", None])
def test_a_hub_dataset_is_loaded_at_its_revision(tmp_path, monkeypatch, revision):
    load_builder = datasets.load_dataset_builder

    def load_revision(name, config, revision, **options):
        (tmp_path / "set").mkdir(exist_ok=True)
        (tmp_path / "set" / "train.jsonl").write_text(json.dumps({"prompt": f"{name} at {revision}"}))
        return load_builder(str(tmp_path / "set"), config, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", load_revision)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (record,) = list_records(f"owner/name@{revision}" if revision else "owner/name")
    assert record.prompt == f"owner/name at {revision}"
    with pytest.raises(UserError, match="No such file"):
        list_records("missing/prompts@2.jsonl")
