"""Hashes of values, files and bytes. Stored fingerprints and data splits depend on these exact algorithms."""

import hashlib
from pathlib import Path


def compute_sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def hash_value(value: object) -> str:
    """Return 16 hex digits of the SHA-256 of `repr(value)`, for containers, dataclasses, strings and numbers."""
    return compute_sha256(repr(value).encode(errors="backslashreplace")).hex()[:16]


def hash_file(path: Path) -> str:
    """Return the hex SHA-256 of the file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_bytes(content: bytes) -> bytes:
    """Return an 8-byte BLAKE2b digest, for use as a row key."""
    return hashlib.blake2b(content, digest_size=8).digest()
