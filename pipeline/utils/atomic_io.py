"""Atomic writes of files and directories, and JSON and JSON Lines I/O."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import JsonValue
from safetensors import SafetensorError

from pipeline.utils.errors import UserError, get_first_line


def check_output_is_not_input(output_path: Path, input_paths: Iterable[str | Path]) -> None:
    """Raise if `output_path` is one of `input_paths`, under any link. Inputs that are not local files are ignored."""
    for input_path in input_paths:
        # `Path.is_file` raises on a long name.
        if os.path.isfile(input_path) and output_path.is_file() and output_path.samefile(input_path):  # noqa: PTH113
            raise UserError(
                f"{output_path} is a file being read ({input_path}), and --force does not replace an input. "
                "Choose another output file."
            )


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` if the block raises no exception.

    Every file gets the mode that the umask allows, whichever library wrote it: safetensors uses 0600.
    """
    staging_directory = target.with_name(f".{target.name}.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    # `os.umask` cannot be read without changing it for every thread.
    file_mode = staging_directory.stat().st_mode & 0o666
    try:
        yield staging_directory / target.name
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # Otherwise a power failure after the rename could leave an empty file.
            with suppress(OSError):  # FAT and some network file systems have no per-file mode.
                path.chmod(file_mode)
        (staging_directory / target.name).replace(target)
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch and safetensors raise their own exception types for a full disk.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if type(cause) is RuntimeError:
            raise
        raise UserError(f"Cannot write {target}: {get_first_line(cause)}. Files saved earlier are intact.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with write_atomically(target) as path:
        path.write_text(text, encoding="utf-8")


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")


def read_json_object(path: Path) -> dict[str, JsonValue]:
    """Return the JSON object in `path`, or an empty dict if the file is missing, corrupt or holds another type."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _encode_row(row: object) -> bytes:
    """Values with no JSON type, such as the dates in a reward function's columns, become strings."""
    return json.dumps(row, ensure_ascii=False, default=str).encode()


def dump_jsonl(file: BinaryIO, rows: Iterable[object], encode_row: Callable[[object], bytes] = _encode_row) -> int:
    """Stream `rows` to the open `file` as JSON Lines, and return the row count."""
    row_count = 0
    for row in rows:
        file.write(encode_row(row) + b"\n")
        row_count += 1
    return row_count


def write_jsonl(target: Path, rows: Iterable[object]) -> int:
    """Stream `rows` to `target` atomically as JSON Lines, and return the row count."""
    with write_atomically(target) as path, path.open("wb") as file:
        return dump_jsonl(file, rows)
