"""A typed view of a memory-mapped `datasets.Dataset`, so that anonymous memory does not grow with the data."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self, TypeVar, overload

import msgspec
import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Value

from pipeline.data.load_report import LoadReport
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_bytes

Item = TypeVar("Item")
Item_co = TypeVar("Item_co", covariant=True)

Entry = tuple[str, bytes, bytes]
"""An item's location in its file, the serialized item, and the three keys of `splits.compute_split_keys`."""

# Items are stored as MessagePack: fingerprints hash those bytes, and a reward function's columns have no fixed type.
# A row whose `hashes` is null holds a `LoadReport` instead, which is how workers and the cache return reports.
FEATURES = Features(location=Value("string"), item=Value("large_binary"), hashes=Value("binary"))
BATCH_SIZE = 256
_SCHEMA = FEATURES.arrow_schema
_MAX_IN_MEMORY_BYTES = 2**20
# The byte order of stored hashes. In memory they are native: some NumPy set operations reject any other order.
_HASH_DTYPE = np.dtype(">u8")

# A reward function's columns can hold any value that a file can. NumPy values become numbers, and the rest strings.
serialize_item = msgspec.msgpack.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
).encode


def hash_item(item: object) -> np.uint64:
    """Return the value that `Table.content_hashes` holds for `item`."""
    return np.uint64(int.from_bytes(hash_bytes(serialize_item(item))))


def build_batch(entries: Sequence[Entry], reports: Sequence[LoadReport] = ()) -> pa.Table:
    """Return one row of `FEATURES` for each entry, then one for each report."""
    rows = [
        {"location": location, "item": item, "hashes": keys + hash_bytes(item) + hash_bytes(location.encode())}
        for location, item, keys in entries
    ]
    return pa.Table.from_pylist(rows + [{"item": serialize_item(report)} for report in reports], _SCHEMA)


@dataclass(frozen=True, eq=False)
class Table(Sequence[Item_co], Generic[Item_co]):
    """A sequence of `kind`, deserialized on access. Selecting items copies no row of `dataset`."""

    kind: type[Item_co]
    dataset: Dataset
    row_indices: np.ndarray  # [items], the rows of `dataset` in this view
    hashes: np.ndarray  # [items, 5]: the three split keys, then the hashes of the item and of its location
    reports: list[LoadReport]

    @classmethod
    def from_entries(cls, kind: type[Item], entries: Iterable[Entry], reports: list[LoadReport]) -> "Table[Item]":
        """`reports` is read after `entries` is exhausted, so a generator of entries may fill it."""
        with closing(DatasetWriter()) as writer:
            for entry in entries:
                writer.add_entry(entry)
            return Table.from_dataset(kind, writer.finalize_dataset(reports))

    @classmethod
    def from_dataset(cls, kind: type[Item], dataset: Dataset) -> "Table[Item]":
        column = dataset.data.column("hashes")
        hashes = np.frombuffer(b"".join(column.drop_null().to_pylist()), _HASH_DTYPE).astype(np.uint64).reshape(-1, 5)
        serialized_reports = dataset.data.column("item").filter(column.is_null()).to_pylist()
        reports = [msgspec.msgpack.decode(report, type=LoadReport) for report in serialized_reports]
        return Table(kind, dataset, np.flatnonzero(column.is_valid().to_numpy()), hashes, reports)

    def __len__(self) -> int:
        return len(self.row_indices)

    @overload
    def __getitem__(self, index: int | np.integer) -> Item_co: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Self: ...
    def __getitem__(self, index: slice | np.ndarray | int | np.integer) -> Self | Item_co:
        """Return one item, or a table for a slice, a boolean mask or an array of indices."""
        if isinstance(index, slice | np.ndarray):
            return replace(self, row_indices=self.row_indices[index], hashes=self.hashes[index])
        # Reading the Arrow column bypasses the formatter of `dataset[row]`, which costs more than the read.
        serialized = self._columns["item"][self.row_indices[index]].as_py()
        return msgspec.msgpack.decode(serialized, type=self.kind)

    def __iter__(self) -> Iterator[Item_co]:
        return (self[index] for index in range(len(self)))

    def get_entry(self, index: int) -> Entry:
        location, item = (self._columns[name][self.row_indices[index]] for name in ("location", "item"))
        return location.as_py(), item.as_py(), self.keys[index].astype(_HASH_DTYPE).tobytes()

    def find_source_item(self, derived: "Table[object]", index: int) -> Item_co:
        """Return the item that `derived[index]` was mapped from: the one with the same record key and location."""
        is_source = (self.hashes[:, [2, 4]] == derived.hashes[index, [2, 4]]).all(axis=1)
        return self[int(is_source.argmax())]

    def cast_items(self, kind: type[Item]) -> "Table[Item]":
        """Return the same items, with only the fields of `kind`."""
        return Table(kind, self.dataset, self.row_indices, self.hashes, self.reports)

    @cached_property
    def _columns(self) -> dict[str, pa.ChunkedArray]:
        """Cached, because looking up a column takes time proportional to its number of chunks."""
        return {name: self.dataset.data.column(name) for name in ("location", "item")}

    @property
    def keys(self) -> np.ndarray:
        return self.hashes[:, :3]

    @property
    def content_hashes(self) -> np.ndarray:
        return self.hashes[:, 3]

    @property
    def fingerprint(self) -> str:
        """A hash of the items and their order, independent of their locations. It is stored in stage.json."""
        return hash_bytes(self.content_hashes.astype(_HASH_DTYPE).tobytes()).hex()


class DatasetWriter:
    """Streams entries to an unnamed temporary file, which stays in memory while it is small.

    `Dataset.from_generator` would leave a named copy of the user's data in the cache of `datasets`.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._file.write(_SCHEMA.serialize())  # An Arrow IPC stream is a schema, then record batches.
        self._entries: list[Entry] = []

    def add_entry(self, entry: Entry) -> None:
        self._entries.append(entry)
        if len(self._entries) == BATCH_SIZE:
            self.write_batch(build_batch(self._entries))
            self._entries.clear()

    def write_batch(self, batch: pa.Table) -> None:
        try:
            for record_batch in batch.to_batches():
                self._file.write(record_batch.serialize())
            self._file.flush()
        except OSError as error:
            raise UserError(f"Cannot write the data to a temporary file in TMPDIR: {error}.") from error

    def finalize_dataset(self, reports: Sequence[LoadReport] = ()) -> Dataset:
        """Return the rows written and `reports`. The result stays valid after `close`."""
        self.write_batch(build_batch(self._entries, reports))
        is_on_disk = self._file.tell() > _MAX_IN_MEMORY_BYTES
        self._file.seek(0)
        content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if is_on_disk else self._file.read()
        # Without a fingerprint, `datasets` would hash every row. This one is never used as a cache key.
        return Dataset(pa.ipc.open_stream(pa.py_buffer(content)).read_all(), fingerprint="entries")

    def close(self) -> None:
        with suppress(OSError):  # Closing repeats a failed write, which `write_batch` has reported.
            self._file.close()
