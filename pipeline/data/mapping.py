"""Mapping of a function over a table. A large table is mapped by `Dataset.map` on every core, and cached."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

import multiprocess
import numpy as np
import pyarrow as pa
from datasets import Dataset

from pipeline.data import cache
from pipeline.data.load_report import LoadReport, TruncationStats
from pipeline.data.records import InvalidRowError
from pipeline.data.table import BATCH_SIZE, FEATURES, DatasetWriter, Item, Table, build_batch, serialize_item
from pipeline.utils.hashing import hash_bytes
from pipeline.utils.logging import can_show_progress_bar, logger

Output = TypeVar("Output")
BatchFunction = Callable[[Sequence[int]], pa.Table]

_MAX_WORKERS = 16
_MIN_PROGRESS_ROWS = 20_000
# By temporary directory. Forked workers inherit these, so neither the tokenizer nor the table is pickled.
_batch_functions: dict[str, BatchFunction] = {}


def map_table(
    table: Table[Item],
    kind: type[Output],
    convert_item: Callable[[Item, TruncationStats], Iterable[Output]],
    origin: str,
    get_settings: Callable[[], object],
) -> Table[Output]:
    """Apply `convert_item` to every item. Its outputs keep the item's location and split keys.

    An item for which it raises `InvalidRowError` is skipped, and counted in the result's report, named `origin`.
    `get_settings` returns everything else that `convert_item` depends on, for the cache key.
    """

    def convert_batch(indices: Sequence[int]) -> pa.Table:
        report = LoadReport(origin, rows=len(indices))
        entries = []
        for index in indices:
            location, _, keys = table.get_entry(index)
            truncation = TruncationStats()
            try:
                entries += [(location, serialize_item(item), keys) for item in convert_item(table[index], truncation)]
                report.truncation.add_stats(truncation)
            except InvalidRowError as reason:
                report.skip_row(reason, location)
        return build_batch(entries, [report])

    def build_table() -> Table[Output]:
        return Table.from_dataset(kind, _map_batches(convert_batch, len(table)))

    if len(table) < cache.MIN_ROWS:
        mapped = build_table()
    else:
        mapped = cache.load_or_build(kind, [hash_bytes(table.hashes.tobytes()), origin, get_settings()], build_table)
    report = LoadReport.from_batches(origin, mapped.reports)
    if report.is_mostly_unusable():
        raise report.build_error()
    return replace(mapped, reports=[report])


def _map_batches(convert_batch: BatchFunction, row_count: int) -> Dataset:
    if row_count >= _MIN_PROGRESS_ROWS:
        logger.info(f"Preparing {row_count} rows.")
    worker_count = _count_workers() if row_count >= cache.MIN_ROWS else 1
    if worker_count > 1:
        # The pool needs a Unix socket under TMPDIR and POSIX semaphores. Without them, this process does the work.
        try:
            return _map_in_workers(convert_batch, row_count, worker_count)
        except (OSError, EOFError) as error:
            logger.warning(f"The worker processes failed with {error!r}. Preparing the data in one process.")
    # `Dataset.map` has a fixed cost that exceeds the work on a small table.
    with closing(DatasetWriter()) as writer:
        for start in range(0, row_count, BATCH_SIZE):
            writer.write_batch(convert_batch(range(row_count)[start : start + BATCH_SIZE]))
        return writer.finalize_dataset()


def _count_workers() -> int:
    """Workers are forked, which is safe only on Linux. The ranks on one machine divide its cores."""
    if sys.platform != "linux" or multiprocess.current_process().daemon:
        return 1
    return min(_MAX_WORKERS, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _map_in_workers(convert_batch: BatchFunction, row_count: int, worker_count: int) -> Dataset:
    """The shard files are deleted on return. The result stays valid, since it has memory-mapped them."""
    has_bar = row_count >= _MIN_PROGRESS_ROWS and can_show_progress_bar()
    with _prepare_workers(convert_batch) as directory, cache.hide_progress_bars(not has_bar):
        return Dataset(pa.table({"index": np.arange(row_count)}), fingerprint="indices").map(
            lambda indices: _run_batch_function(directory, indices),
            input_columns="index",
            batched=True,
            batch_size=BATCH_SIZE,
            features=FEATURES,
            num_proc=worker_count,
            cache_file_name=f"{directory}/shard.arrow",
            new_fingerprint="mapped",
        )


def _run_batch_function(directory: str, indices: Sequence[int]) -> pa.Table:
    return _batch_functions[directory](indices)


@contextmanager
def _prepare_workers(convert_batch: BatchFunction) -> Iterator[str]:
    """Yield a temporary directory for one call of `Dataset.map`, and undo that call's changes to this process."""
    environment = os.environ
    parallelism = environment.get("TOKENIZERS_PARALLELISM")
    start_method = multiprocess.get_start_method(allow_none=True)
    temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    _batch_functions[temporary_directory.name] = convert_batch
    multiprocess.set_start_method("fork", force=True)
    multiprocess.util.register_after_fork(temporary_directory, lambda owner: _configure_worker(owner.name))
    try:
        # Python warns about forking a process that has threads.
        with temporary_directory as directory, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield directory
    except multiprocess.TimeoutError as error:  # `Dataset.map` raises this while it handles a KeyboardInterrupt.
        raise error.__context__ or error from None
    finally:
        del _batch_functions[temporary_directory.name]
        multiprocess.set_start_method(start_method, force=True)
        # `Dataset.map` rebinds `os.environ` to a copy, and leaves the tokenizers' threads disabled.
        os.environ = environment  # noqa: B003
        environment.pop("TOKENIZERS_PARALLELISM", None)
        if parallelism is not None:
            environment["TOKENIZERS_PARALLELISM"] = parallelism


def _configure_worker(directory: str) -> None:
    """Make a child of `Dataset.map` delete `directory` and exit when it is terminated or its parent is killed."""

    def exit_worker(*_: object) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)

    def wait_for_parent() -> None:
        multiprocess.parent_process().join()
        exit_worker()

    if directory in _batch_functions:  # A stored traceback can keep this hook registered after the call.
        tempfile.tempdir = directory  # For the socket of the pool's manager process.
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C.
        signal.signal(signal.SIGTERM, exit_worker)
        signal.signal(signal.SIGHUP, exit_worker)
        threading.Thread(target=wait_for_parent, daemon=True).start()
