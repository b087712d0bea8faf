"""The identity of a model: the contents of a directory, or the commit of a Hub repository."""

import os
import re
from pathlib import Path

from transformers.utils import resolve_revision

from pipeline.utils.command_cache import get_command_cache
from pipeline.utils.hashing import hash_file, hash_value

_MODEL_FILE_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}
_WEIGHT_FILE_NAME = re.compile(r".*\.safetensors|.*model.*\.bin")

ModelIdentity = list[tuple[str, str]] | str
"""(file name, SHA-256) pairs for a directory; a commit hash for a Hub model."""


def is_local(name: str) -> bool:
    return Path(name).is_absolute() or os.path.exists(name)  # noqa: PTH110 - `Path` raises on a long name


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `owner/name@revision` into (repository, revision). A local path has no revision."""
    if is_local(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def get_resolved_commits() -> dict[str, str | None]:
    """Return the commit of every Hub model that this command has resolved, keyed by the name as given."""
    return get_command_cache("commits")


def resolve_commit(name: str) -> str | None:
    """Return the commit that `name` refers to throughout this command, from the Hub or, offline, its local cache.

    Return None for a local path, and for a name that cannot be resolved: loading that model reports the cause.
    """
    if is_local(name):
        return None
    commits = get_resolved_commits()
    if name not in commits:
        commits[name] = getattr(resolve_revision(*split_revision(name)), "resolved", None)
    return commits[name]


def resolve_model(name: str) -> tuple[str, str | None]:
    """Return the path or repository, and the `revision`, to pass to `from_pretrained`."""
    repository, revision = split_revision(name)
    return repository, resolve_commit(name) or revision


def pin_revision(name: str) -> str:
    """Return `repository@commit` for a Hub model. A local path is unchanged."""
    return "@".join(filter(None, resolve_model(name)))


def _hash_file_once(path: Path) -> str:
    """Every later stage identifies a model again, and hashing its weights takes seconds."""
    status = path.stat()
    key = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    hashes = get_command_cache("file_hashes")
    if key not in hashes:
        hashes[key] = hash_file(path)
    return hashes[key]


def identify_model(name: str) -> ModelIdentity:
    """Return a value that is equal for copies of a directory, and for aliases such as `gpt2`, `openai-community/gpt2`.

    A commit hash covers a repository's files and history, so it distinguishes repositories as well as revisions.
    """
    if not os.path.isdir(name):  # noqa: PTH112 - `Path` raises on a long name
        return resolve_commit(name) or name
    paths = sorted(Path(name).iterdir())
    return [(path.name, _hash_file_once(path)) for path in paths if path.suffix in _MODEL_FILE_SUFFIXES]


def hash_model_weights(name: str) -> str:
    """Return the hash of `identify_model(name)`. For a directory, only the weight files count, if it has any."""
    identity = identify_model(name)
    if isinstance(identity, str):
        return hash_value(identity)
    return hash_value([sha256 for file_name, sha256 in identity if _WEIGHT_FILE_NAME.fullmatch(file_name)] or identity)
