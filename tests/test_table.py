"""Table storage, mapping in worker processes, and the cache."""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import datasets
import multiprocess
import numpy as np
import psutil
import pytest
import tiny
from helpers import load_table

from pipeline import UserError
from pipeline.data import cache, examples, loading, mapping
from pipeline.data.records import Demonstration, InvalidRowError
from pipeline.data.table import serialize_item
from pipeline.models.loading import load_chat

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="Workers are used only on Linux.")


def build_prompts(count, prefix="question"):
    return [{"prompt": f"{prefix} {index}"} for index in range(count)]


def map_to_process_ids(table):
    return list(mapping.map_table(table, int, lambda *_: [os.getpid()], "ids", lambda: None))


@pytest.fixture
def cache_directory(monkeypatch, tmp_path):
    """An empty cache, with tables of 10 rows or more cached and mapped by 2 workers."""
    monkeypatch.setattr(cache, "MIN_ROWS", 10)
    monkeypatch.setattr(mapping, "_count_workers", lambda: 2 if sys.platform == "linux" else 1)
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def temporary_directory(monkeypatch):
    """Replaces TMPDIR. `tmp_path` is too long to hold a Unix socket."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield Path(directory)


def test_set_operations_accept_the_hashes_of_a_single_row():
    table = load_table(build_prompts(10))
    for row in range(10):
        assert np.flatnonzero(np.isin(table.content_hashes, table[row : row + 1].content_hashes)).tolist() == [row]


def test_the_fingerprint_hashes_the_digests_in_their_stored_byte_order():
    table = load_table(build_prompts(3))
    digests = b"".join(hashlib.blake2b(serialize_item(record), digest_size=8).digest() for record in table)
    assert table.fingerprint == hashlib.blake2b(digests, digest_size=8).hexdigest()


def test_a_table_larger_than_the_write_buffer_is_readable_without_a_named_file(temporary_directory):
    rows = build_prompts(600, prefix="x" * 4000)
    table = load_table(rows)
    assert [record.prompt for record in table[::-7]] == [row["prompt"] for row in rows[::-7]]
    assert not list(temporary_directory.iterdir())


def test_only_a_large_table_needs_a_writable_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert len(load_table(build_prompts(600))) == 600
    with pytest.raises(UserError, match="TMPDIR"):
        load_table(build_prompts(600, prefix="x" * 4000))


def test_workers_and_the_cache_preserve_results_and_changed_inputs_invalidate(models, tmp_path, monkeypatch, request):
    rows = [{"prompt": f"how was {index}", "completion": "good " * (index % 40) + "and"} for index in range(80)]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)

    def encode_file(max_length=48, system_prompt=None):
        chat = load_chat(models["llama"], "chat", system_prompt)
        table = examples.encode_demonstrations(load_table(path, Demonstration), chat, max_length, "a")
        return list(table), table.reports, table.fingerprint

    expected = encode_file()
    variants = [encode_file(max_length=40), encode_file(system_prompt="be great")]
    assert expected[1][0].truncation.rows > 0 and expected not in variants
    directory = request.getfixturevalue("cache_directory")
    assert encode_file() == expected
    assert [entry.stat().st_mode & 0o077 for entry in directory.iterdir()] == [0, 0]
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.data.encoding.encode_demonstration", None)
        patch.setattr(loading, "_RecordReader", None)
        assert encode_file() == expected
    assert [encode_file(max_length=40), encode_file(system_prompt="be great")] == variants
    for file in directory.glob("*/*.arrow"):
        file.write_bytes(file.read_bytes()[:2000])
    assert encode_file() == expected
    tiny.write_rows(Path(path), rows[::-1])
    assert encode_file()[0] == expected[0][::-1]


def test_worker_reports_are_merged_in_row_order(cache_directory):
    def convert_record(record, truncation):
        index = int(record.prompt.split()[1])
        if index % 100 == 0:
            raise InvalidRowError("a multiple of 100")
        truncation.prompts += index % 2
        return [index] * (index % 3)

    mapped = mapping.map_table(load_table(build_prompts(600)), int, convert_record, "numbers", lambda: None)
    (report,) = mapped.reports
    assert list(mapped) == [index for index in range(600) if index % 100 for _ in range(index % 3)]
    assert report.skips == {"a multiple of 100": [f"row {index + 1}" for index in range(0, 600, 100)]}
    assert (report.rows, report.faulty, report.truncation.rows) == (600, 6, 300)


def test_a_corrupt_cache_entry_is_replaced(cache_directory, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", build_prompts(20))
    expected = list(load_table(path))
    (file,) = cache_directory.glob("*/*.arrow")
    content = file.read_bytes()
    file.write_bytes(content.replace(b"question", b"QUESTION"))
    assert list(load_table(path)) == expected
    assert file.read_bytes() == content


def test_the_cache_evicts_its_oldest_entries_and_those_in_the_sqlite_format(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    cache_directory.mkdir()
    (cache_directory / "0123.table").write_bytes(b"SQLite format 3")
    tables = [load_table(tiny.write_rows(tmp_path / f"{name}.jsonl", build_prompts(20, name))) for name in "abc"]
    assert [table[19].prompt for table in tables] == ["a 19", "b 19", "c 19"]
    assert len(list(cache_directory.iterdir())) == 1


def test_a_small_table_is_not_cached_and_an_unwritable_cache_only_warns(cache_directory, tmp_path, capsys):
    map_to_process_ids(load_table(tiny.write_rows(tmp_path / "small.jsonl", build_prompts(9))))
    assert not cache_directory.exists()
    cache_directory.touch()
    assert len(load_table(tiny.write_rows(tmp_path / "large.jsonl", build_prompts(10)))) == 10
    assert "Cannot cache the data" in capsys.readouterr().out


def test_concurrent_writers_publish_one_cache_entry(cache_directory, tmp_path, capsys):
    path = tiny.write_rows(tmp_path / "a.jsonl", build_prompts(300))
    with cache.hide_progress_bars(), ThreadPoolExecutor(4) as pool:
        fingerprints = {table.fingerprint for table in pool.map(load_table, [path] * 4)}
    assert len(fingerprints) == len(list(cache_directory.iterdir())) == 1
    assert "Warning" not in capsys.readouterr().out


@requires_fork
def test_workers_leave_no_files_output_or_global_state(cache_directory, temporary_directory, capfd):
    def get_global_state():
        start_method = multiprocess.get_start_method(allow_none=True)
        return id(os.environ), dict(os.environ), start_method, datasets.are_progress_bars_disabled()

    expected = get_global_state()
    assert os.getpid() not in map_to_process_ids(load_table(build_prompts(20)))
    assert get_global_state() == expected
    assert not list(temporary_directory.iterdir())
    assert capfd.readouterr() == ("", "")


@requires_fork
def test_mapping_falls_back_to_one_process_if_workers_cannot_start(cache_directory, temporary_directory, monkeypatch):
    long_directory = temporary_directory / ("x" * 120)
    long_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    assert len(map_to_process_ids(load_table(build_prompts(20)))) == 20
    assert not list(long_directory.iterdir())


BLOCKING_MAP = """
import os, signal
from pipeline.data import mapping

def block_worker(indices):
    os.write(1, b"started\\n")
    signal.pause()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    mapping._map_in_workers(block_worker, 2, 2)
except KeyboardInterrupt:
    print("interrupted")
"""


@requires_fork
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_workers_exit_with_their_parent_and_delete_their_files(temporary_directory, signal_name):
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    process = psutil.Popen([sys.executable, "-c", BLOCKING_MAP], env=environment, stdout=subprocess.PIPE)
    assert [process.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
    children = process.children()
    process.send_signal(getattr(signal, signal_name))
    try:
        output, _ = process.communicate(timeout=60)  # Returns once every child has closed the pipe.
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    assert output == (b"interrupted\n" if signal_name == "SIGINT" else b"")
    assert not list(temporary_directory.iterdir())
