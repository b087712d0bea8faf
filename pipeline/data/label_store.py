"""The label store: one SQLite file. No row is ever deleted; an undone label is marked as withdrawn."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from pipeline.data.labels import AnnotationTask, Label
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"RLHF")
_TIMEOUT_SECONDS = 60  # How long to wait for another connection's lock.

_SCHEMA = [
    "CREATE TABLE tasks (id TEXT NOT NULL UNIQUE, queued INTEGER NOT NULL, round INTEGER, batch INTEGER, body TEXT)",
    """CREATE TABLE labels (
        id TEXT NOT NULL UNIQUE, task TEXT NOT NULL, labeller TEXT NOT NULL, via TEXT NOT NULL, round INTEGER,
        skipped INTEGER NOT NULL, body TEXT NOT NULL, created TEXT DEFAULT CURRENT_TIMESTAMP, withdrawn TEXT
    )""",
    "CREATE INDEX by_task ON labels (task)",
    "CREATE INDEX by_labeller ON labels (labeller, via)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
]
# A rollback journal instead of WAL keeps every committed label in the main file, even if it is copied after a crash.
_DURABILITY_PRAGMAS = "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA fullfsync = 1"


def _encode_body(value: AnnotationTask | Label) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


class LabelStore:
    """Thread-safe, and safe to open from several processes. Only `has_label` sees withdrawn labels."""

    def __init__(self, path: Path, create: bool = False) -> None:
        if not create and not path.is_file():
            raise UserError(f"There are no labels in {path} yet. Run `rlhf annotate` or `rlhf labels import`.")
        self.path = path
        self._lock = threading.RLock()
        is_empty = not path.is_file() or not path.stat().st_size
        if not is_empty:
            self._check_header()
        elif create:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # SQLite would create it with mode 0644 at most, whatever the umask.
                path.touch(exist_ok=False)
        location = ":memory:" if is_empty and not create else path  # Reading an empty file must not initialize it.
        with self._translate_errors():
            self._database = sqlite3.connect(location, _TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
            self._database.executescript(_DURABILITY_PRAGMAS)
        if not self._has_schema():
            with self.open_transaction():
                if not self._has_schema():  # Another process may have created it before this one got the write lock.
                    for statement in _SCHEMA:
                        self._execute_sql(statement)

    def _check_header(self) -> None:
        """Reject another program's database, or a newer schema, without modifying it.

        An immutable connection takes no lock, replays no journal and creates no -wal file. A plain `open` would be
        unsafe, because closing it releases the POSIX locks of this process's other connections.
        """
        uri = f"{self.path.absolute().as_uri()}?immutable=1"
        with self._translate_errors(), closing(sqlite3.connect(uri, uri=True)) as database:
            # Tolerates a page count in the header that exceeds the file's size, as it does during a commit.
            database.execute("PRAGMA writable_schema = ON")
            (application_id,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
        if application_id != _APPLICATION_ID:
            raise UserError(f"{self.path} is a database, but not a label store.")
        if version > SCHEMA_VERSION:
            raise UserError(f"{self.path} has version {version} of the label schema. Upgrade rlhf-pipeline to open it.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Transactions nest. The outermost one commits atomically, and is on disk when it exits."""
        with self._lock, self._translate_errors():
            if self._database.in_transaction:
                yield
                return
            self._database.execute("BEGIN IMMEDIATE")
            with self._database:
                yield

    def add_tasks(self, tasks: Iterable[AnnotationTask], queued: bool = True) -> list[AnnotationTask]:
        """Insert `tasks`, and return those that were new. The queue serves only tasks added with `queued`."""
        statement = "INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?) RETURNING 1"
        new_tasks = []
        with self.open_transaction():
            for task in tasks:
                if self._execute_sql(statement, task.id, queued, task.round, task.batch, _encode_body(task)):
                    new_tasks.append(task)
        return new_tasks

    def add_label(self, label: Label) -> None:
        statement = "INSERT INTO labels (id, task, labeller, via, round, skipped, body) VALUES (?, ?, ?, ?, ?, ?, ?)"
        values = (label.id, label.task, label.labeler, label.via, label.round, label.ranks is None)
        self._execute_sql(statement, *values, _encode_body(label))

    def withdraw_label(self, label: Label) -> None:
        self._execute_sql("UPDATE labels SET withdrawn = CURRENT_TIMESTAMP WHERE id = ?", label.id)

    def has_label(self, label_id: str) -> bool:
        return bool(self._execute_sql("SELECT 1 FROM labels WHERE id = ?", label_id))

    def get_task(self, task_id: str) -> AnnotationTask | None:
        rows = self._execute_sql("SELECT body FROM tasks WHERE id = ?", task_id)
        return msgspec.json.decode(rows[0][0], type=AnnotationTask) if rows else None

    def list_task_labels(self, task_id: str) -> list[Label]:
        return list(self._select_labels("task = ?", task_id))

    def get_label(self, label_id: str) -> Label | None:
        return next(self._select_labels("id = ?", label_id), None)

    def get_last_label(self, annotator: str) -> Label | None:
        return next(self._select_labels("labeller = ? AND via = 'page' ORDER BY rowid DESC LIMIT 1", annotator), None)

    def get_next_batch_index(self) -> int:
        return self._execute_sql("SELECT coalesce(max(batch) + 1, 0) FROM tasks")[0][0]

    def list_queued_tasks(self, round: int) -> list[tuple[str, bool]]:
        """Return (task ID, whether it was sampled before `round`) for each queued task, oldest first."""
        statement = "SELECT id, batch IS NOT NULL AND round < ? FROM tasks WHERE queued ORDER BY rowid"
        return self._execute_sql(statement, round)

    def list_votes(self) -> list[tuple[str, str, bool, int]]:
        """Return (task ID, labeler, whether it is a skip, round) for each label, without decoding any JSON."""
        return self._execute_sql("SELECT task, labeller, skipped, round FROM labels WHERE withdrawn IS NULL")

    def compute_fingerprint(self) -> str:
        statement = "SELECT id FROM labels WHERE withdrawn IS NULL AND NOT skipped ORDER BY rowid"
        return hash_value(self._execute_sql(statement))

    def iter_labels(
        self, include_skips: bool = False, newest_first: bool = False
    ) -> Iterator[tuple[AnnotationTask, Label]]:
        """Yield each label with its task. Reads are paginated, so that a slow consumer never blocks a writer."""
        keyset = "< ? ORDER BY labels.rowid DESC" if newest_first else "> ? ORDER BY labels.rowid"
        statement = f"""SELECT labels.rowid, tasks.body, labels.body FROM labels JOIN tasks ON tasks.id = task
            WHERE withdrawn IS NULL AND skipped <= ? AND labels.rowid {keyset} LIMIT 256"""
        last_row_id = 2**62 if newest_first else 0
        while rows := self._execute_sql(statement, include_skips, last_row_id):
            last_row_id = rows[-1][0]
            for _, task_body, label_body in rows:
                yield msgspec.json.decode(task_body, type=AnnotationTask), msgspec.json.decode(label_body, type=Label)

    def _select_labels(self, condition: str, value: str) -> Iterator[Label]:
        rows = self._execute_sql(f"SELECT body FROM labels WHERE withdrawn IS NULL AND {condition}", value)
        return (msgspec.json.decode(body, type=Label) for (body,) in rows)

    def _has_schema(self) -> bool:
        return bool(self._execute_sql("SELECT 1 FROM sqlite_master LIMIT 1"))

    def _execute_sql(self, statement: str, *parameters: str | int | None) -> list[Any]:
        with self._lock, self._translate_errors():
            return self._database.execute(statement, parameters).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UserError(f"{self.path}: {error}.") from error
