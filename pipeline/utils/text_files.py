"""Read plain or gzipped text files, with encoding detection and universal newlines."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import chardet

from pipeline.utils.errors import UserError, get_first_line

WINDOWS_ENCODING = "cp1252"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", WINDOWS_ENCODING]
_BLOCK_SIZE = 2**16

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# An undecoded byte, or a UTF-8 accent, quotation mark or emoji that was decoded as Windows-1252.
_MOJIBAKE = re.compile("[\udc80-\udcff]|[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac|\xf0\u0178")


@contextmanager
def _open_binary(path: Path) -> Iterator[BinaryIO | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or get_first_line(error)}") from error


def detect_encoding(path: Path) -> str:
    with _open_binary(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_SIZE), b"")
        # ASCII is the same in UTF-8 and Windows-1252, so the sample starts at the first block with other bytes.
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"") + next(blocks, b"")
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"


def _read_chunks(path: Path, encoding: str, read_chunk: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    invalid_text = _MOJIBAKE if encoding == WINDOWS_ENCODING else _UNDECODED_BYTE
    line_number = 1
    with _open_binary(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        while chunk := read_chunk(text):
            if not chunk.isascii() and (match := invalid_text.search(chunk)):
                line_number += chunk.count("\n", 0, match.start())
                raise UserError(
                    f"{path}, line {line_number}: the file mixes encodings, or is in none of UTF-8, UTF-16 and "
                    "Windows-1252. Save it as UTF-8."
                )
            yield chunk
            line_number += chunk.count("\n")


def read_lines(path: Path, encoding: str, max_length: int = -1) -> Iterator[str]:
    """Yield lines with their newlines. A line of over `max_length` characters is split into chunks."""
    return _read_chunks(path, encoding, lambda text: text.readline(max_length))


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """Yield blocks of bounded size that end at a newline where possible. The cost does not depend on the line count."""
    return _read_chunks(path, encoding, lambda text: text.read(_BLOCK_SIZE) + text.readline(_BLOCK_SIZE))


def read_text(path: Path) -> str:
    return "".join(read_blocks(path, detect_encoding(path)))
