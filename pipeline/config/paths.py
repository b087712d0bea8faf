"""Resolve the relative paths in recipe values against a base directory."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from pipeline.config.schema import DATA_KEYS, DatasetLike, Source
from pipeline.config.scorers import HUMAN_JUDGE, TRAINED
from pipeline.config.sources import is_hub_name
from pipeline.utils.text_files import read_text

_MODEL_OR_FUNCTION_KEYS = ("model", "function", "reward", "judge", "labeller")


def resolve_setting(keys: list[str], value: object, base_directory: Path) -> object:
    """Return `value`, which a recipe has at the key path `keys`, with absolute paths."""
    match keys:
        case ["data", name, *source_keys] if name in DATA_KEYS:
            if not source_keys:
                return None if value is None else resolve_sources(value, base_directory)
            is_index = len(source_keys) == 1 and source_keys[0].isdecimal()
            if not is_index and keys[-1] != "path":
                return value
            source = next(iter(resolve_sources(value, base_directory)), {"path": value})
            return source if is_index else source.get("path")
    return resolve_paths(value, base_directory, keys[-1])


def resolve_paths(value: object, base_directory: Path, key: str) -> object:
    """Return the `value` of `key` with absolute paths, and with a rubric or guidelines file replaced by its text.

    A model or function that is not a local path is a Hub or module name, and is unchanged.
    """
    if isinstance(value, Mapping):
        remote_keys = ("model", "request") if value.get("endpoint") else ()  # The server interprets these.
        resolved = {name: resolve_paths(value[name], base_directory, name) for name in value if name not in remote_keys}
        return {**value, **resolved}
    if isinstance(value, list | tuple):
        return [resolve_paths(item, base_directory, key) for item in value]
    if not isinstance(value, str | Path) or not str(value):
        return value
    path = base_directory / os.path.expanduser(value)  # noqa: PTH111 - `Path` raises on text that starts with "~"
    if key in ("rubric", "guidelines"):
        # One word with an extension is more likely a mistyped file name than literal text.
        is_file_name = isinstance(value, Path) or re.fullmatch(r"\S+\.[A-Za-z]{2,4}", value)
        return read_text(path) if is_file_name or os.path.isfile(path) else value  # noqa: PTH113 - raises on long text
    can_be_local = key in _MODEL_OR_FUNCTION_KEYS and value not in (TRAINED, HUMAN_JUDGE)
    if key == "output_dir" or (can_be_local and (path.is_dir() or ".py:" in path.name or path.suffix == ".pt")):
        return str(path.resolve())
    return str(value)


def resolve_sources(value: object, base_directory: Path) -> list[dict[str, object]]:
    """Expand any shorthand for data sources into a list of `{"path": ...}` mappings with absolute paths."""
    if isinstance(value, list | tuple):
        if value and _is_data_row(value[0]):
            return [{"path": list(value)}]
        return [source for item in value for source in resolve_sources(item, base_directory)]
    source = dict(value) if isinstance(value, Mapping) and not isinstance(value, DatasetLike) else {"path": value}
    path = source.get("path")
    if isinstance(path, Path) or (isinstance(path, str) and path and not is_hub_name(path, base_directory)):
        source["path"] = os.path.normpath(base_directory.resolve() / Path(path).expanduser())
    return [source]


def _is_data_row(item: object) -> bool:
    """Whether `item` is a row and not a source. A row may have a `path` column, and a source a misspelled key."""
    if isinstance(item, list | tuple):  # A conversation, as opposed to a nested list of sources.
        return any(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in item[:1])
    return isinstance(item, Mapping) and not (
        "path" in item and all(difflib.get_close_matches(str(key), Source.model_fields) for key in item)
    )
