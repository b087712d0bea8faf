"""The cache of large tables: one saved `Dataset` for each key. Entries are safe to delete at any time.

This adds what `datasets` lacks: private permissions, atomic publication, a checksum and a size limit.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import datasets
from huggingface_hub import constants

from pipeline.data.table import Item, Table
from pipeline.utils.hashing import hash_file, hash_value
from pipeline.utils.logging import logger

MIN_ROWS = 2000  # Fewer rows are read and tokenized in a second or two, which does not justify a copy of user data.
MAX_BYTES = 20 * 10**9
_CHECKSUM_FILE = "checksum"


def load_or_build(kind: type[Item], inputs: object, build_table: Callable[[], Table[Item]]) -> Table[Item]:
    """Return the cached result of `build_table`. The `repr` of `inputs` must cover everything that it depends on."""
    directory = Path(os.environ.get("RLHF_CACHE") or Path(constants.HF_ASSETS_CACHE) / "rlhf-pipeline").expanduser()
    path = directory.absolute() / f"{hash_value([_hash_source_code(), kind.__name__, inputs])}.table"
    with suppress(OSError):  # The entry is missing, or another process is evicting it.
        if (path / _CHECKSUM_FILE).read_bytes() == _compute_checksum(path):
            with suppress(OSError):
                os.utime(path)
            return Table.from_dataset(kind, datasets.Dataset.load_from_disk(path, keep_in_memory=False))
    shutil.rmtree(path, ignore_errors=True)
    table = build_table()
    if len(table) >= MIN_ROWS:
        try:
            _save_dataset(table.dataset, path)
            _evict_least_recently_used(path)
        except OSError as error:
            if not path.exists():  # Otherwise another process saved the same entry first, or is also evicting.
                logger.warning(f"Cannot cache the data in {directory}: {error}. RLHF_CACHE sets that directory.")
    return table


@contextmanager
def hide_progress_bars(is_hidden: bool = True) -> Iterator[None]:
    """Disable the progress bars of `datasets` if `is_hidden`, and restore the caller's setting afterwards."""
    should_disable = is_hidden and not datasets.are_progress_bars_disabled()
    if should_disable:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if should_disable:
            datasets.enable_progress_bars()


@cache
def _hash_source_code() -> list[str]:
    """A change to the code that reads or tokenizes records invalidates every entry."""
    package = Path(__file__).parent
    return [hash_file(path) for path in (*sorted(package.rglob("*.py")), package.parent / "utils" / "text_files.py")]


def _compute_checksum(path: Path) -> bytes:
    """Arrow does not validate a memory-mapped file, and reads one that is truncated between batches as complete."""
    return hash_value([hash_file(file) for file in sorted(path.iterdir()) if file.name != _CHECKSUM_FILE]).encode()


def _save_dataset(dataset: datasets.Dataset, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Mode 0700, and a unique name, since several ranks may write the same entry.
    with tempfile.TemporaryDirectory(".table", "partial-", path.parent) as staging_directory, hide_progress_bars():
        staging_path = Path(staging_directory)
        dataset.save_to_disk(staging_path, num_shards=1)
        (staging_path / _CHECKSUM_FILE).write_bytes(_compute_checksum(staging_path))
        staging_path.rename(path)


def _evict_least_recently_used(newest_path: Path) -> None:
    total_bytes = 0
    for path in sorted(newest_path.parent.glob("*.table"), key=os.path.getmtime, reverse=True):
        if path.is_file():  # An entry in the former SQLite format, which can never be read again.
            path.unlink()
        total_bytes += sum(file.stat().st_size for file in path.glob("*"))
        if total_bytes > MAX_BYTES and path != newest_path:
            shutil.rmtree(path, ignore_errors=True)
