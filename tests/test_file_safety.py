"""Commands leave their inputs and other programs' files intact, and write files with the umask's mode."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing

import datasets
import pytest
import tiny
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.cli import app
from pipeline.utils.atomic_io import read_json_object, write_jsonl

PREFERENCES = [{"prompt": "how", "chosen": "good", "rejected": "bad"}]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("data/a.jsonl", "data/a.jsonl"),
        ("data", "data/a.jsonl"),
        ("data/*.jsonl", "data/../data/a.jsonl"),
        ("symlink.jsonl", "data/a.jsonl"),
        ("data/a.jsonl", "linked/a.jsonl"),
        ("data/a.jsonl", "hardlink.jsonl"),
    ],
)
def test_force_does_not_overwrite_an_input_file(models, tmp_path, source, output):
    (tmp_path / "data").mkdir()
    path = tiny.write_rows(tmp_path / "data" / "a.jsonl", PREFERENCES)
    (tmp_path / "symlink.jsonl").symlink_to(path)
    (tmp_path / "hardlink.jsonl").hardlink_to(path)
    (tmp_path / "linked").symlink_to(tmp_path / "data")
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match="being read"):
        pipeline.generate(models["gpt2"], tmp_path / source, out=tmp_path / output, force=True, max_new_tokens=2)
    with pytest.raises(UserError, match="being read"):
        pipeline.convert_data(tmp_path / source, tmp_path / output, force=True)
    assert read_files(tmp_path) == expected


def test_generate_overwrites_its_output_but_not_its_inputs(models, tmp_path):
    model = shutil.copytree(models["gpt2"], tmp_path / "model")
    datasets.Dataset.from_list(PREFERENCES).save_to_disk(tmp_path / "saved")
    (tmp_path / "reward.py").write_text("def score(completions):\n    return [0] * len(completions)\n")
    options = {"force": True, "max_new_tokens": 2, "best_of": 2, "reward": f"{tmp_path}/reward.py:score"}
    for output in ("model/config.json", "reward.py", "saved/state.json"):
        with pytest.raises(UserError, match="being read"):
            pipeline.generate(model, tmp_path / "saved", out=tmp_path / output, **options)
    (model / "samples.jsonl").write_text("earlier")
    pipeline.generate(model, tmp_path / "saved", out=model / "samples.jsonl", **options)
    assert json.loads((model / "samples.jsonl").read_text())["prompt"] == "how"


def test_export_does_not_overwrite_the_label_store_or_recipe(tmp_path):
    store_path = tmp_path / "run" / "labels.db"
    pipeline.import_labels(store_path, PREFERENCES)
    store_path.rename(tmp_path / "store.jsonl")
    store_path.symlink_to(tmp_path / "store.jsonl")
    recipe_path = tmp_path / "recipe.json"
    recipe_path.write_text(json.dumps({"model": "unused", "output_dir": "run"}))
    for output, export_format in ((tmp_path / "store.jsonl", "trl"), (recipe_path, "argilla")):
        expected = output.read_bytes()
        arguments = ["labels", "export", str(recipe_path), str(output), "--force", "--format", export_format]
        assert "being read" in CliRunner().invoke(app, arguments).stderr
        assert output.read_bytes() == expected


def test_generate_renames_input_columns_that_collide_with_output_fields(models):
    row = {"prompt": "how", "completion": "reference", "finished": "in May", "input_completion": "older"}
    (result,) = pipeline.generate(models["gpt2"], [row], max_new_tokens=2)
    assert result.pop("completion") != "reference" and isinstance(result.pop("finished"), bool)
    assert result == {
        "prompt": "how",
        "input_input_completion": "reference",
        "input_finished": "in May",
        "input_completion": "older",
    }


def test_foreign_database_is_not_modified(tmp_path):
    with closing(sqlite3.connect(tmp_path / "closed.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text); INSERT INTO notes VALUES ('a')")
        for suffix in ("", "-wal"):  # Simulate a crash: the table is still in the write-ahead log.
            shutil.copy(tmp_path / f"closed.db{suffix}", tmp_path / f"crashed.db{suffix}")
    (tmp_path / "empty.db").touch()
    expected = read_files(tmp_path)
    for name in ("closed.db", "crashed.db"):
        for command in (
            pipeline.check_data,
            pipeline.label_stats,
            lambda path: pipeline.import_labels(path, PREFERENCES),
        ):
            with pytest.raises(UserError, match="not a label store"):
                command(tmp_path / name)
    with pytest.raises(UserError, match="no rows"):
        pipeline.check_data(tmp_path / "empty.db")
    assert read_files(tmp_path) == expected


def test_label_store_recovers_from_an_interrupted_commit(tmp_path):
    path = tmp_path / "labels.db"
    pipeline.import_labels(path, PREFERENCES)
    size = path.stat().st_size
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("PRAGMA synchronous = OFF; BEGIN; CREATE TABLE padding AS SELECT zeroblob(100000)")
        shutil.copy(tmp_path / "labels.db-journal", tmp_path / "crashed.db-journal")
        database.execute("COMMIT")
    (tmp_path / "crashed.db").write_bytes(path.read_bytes()[:size])  # The header counts pages that were not written.
    assert pipeline.label_stats(tmp_path / "crashed.db")["labels"] == 1


def test_file_modes_follow_the_umask(one_recipe, tmp_path):
    previous_umask = os.umask(0o007)
    try:
        pipeline.sft(one_recipe, {"sft.lora": True, "sft.max_steps": 1})
        pipeline.import_labels(one_recipe, PREFERENCES)
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in read_files(tmp_path / "run")}
    assert {"model.safetensors", "adapter_model.safetensors", "labels.db"} <= modes.keys()
    assert {name: mode for name, mode in modes.items() if mode != 0o660 and not name.endswith(".lock")} == {}


def test_jsonl_write_is_atomic(tmp_path):
    path = tmp_path / "rows.jsonl"
    assert write_jsonl(path, iter([{"text": "é"}, [1]])) == 2
    with pytest.raises(ZeroDivisionError):
        write_jsonl(path, (1 / divisor for divisor in (1, 0)))
    assert read_files(tmp_path) == {path: b'{"text": "\xc3\xa9"}\n[1]\n'}


def test_read_json_object_returns_empty_for_a_missing_or_corrupt_file(tmp_path):
    path = tmp_path / "stage.json"
    assert read_json_object(path) == {}
    for content, expected in ((b'{"a": 1}', {"a": 1}), (b'{"a":', {}), (b"[1]", {}), (b"\xff", {})):
        path.write_bytes(content)
        assert read_json_object(path) == expected
