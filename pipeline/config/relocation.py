"""Update the absolute paths saved by a run whose directory was copied or moved, alone or with its project."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path


def relocate_path(path: str, old_directory: Path, new_directory: Path) -> str:
    """Return the path that is relative to `new_directory` as `path` is to `old_directory`.

    A path outside `old_directory` is unchanged unless the new one exists. `path` can be a glob or `file.py:name`.
    """
    if not Path(path).is_absolute():
        return path
    relocated = os.path.normpath(new_directory / os.path.relpath(path, old_directory))
    file = Path(relocated.rpartition(":")[0] if ".py:" in Path(path).name else relocated)
    exists = file.exists() or any(glob.iglob(relocated, recursive=True))  # noqa: PTH207 - the pattern is absolute
    return relocated if exists or Path(path).is_relative_to(old_directory) else path


def relocate_recipe(tree: Mapping[str, object], old_directory: Path, new_directory: Path) -> dict[str, object]:
    """Return the saved recipe `tree` with `relocate_path` applied to all its paths."""

    def relocate_value(key: str, value: object) -> object:
        if isinstance(value, Mapping) and not value.get("endpoint"):  # The server interprets an endpoint's `model`.
            return relocate_recipe(value, old_directory, new_directory)
        if isinstance(value, list):
            return [relocate_value(key, item) for item in value]
        is_path = key in ("output_dir", "path", "model", "function")
        return relocate_path(value, old_directory, new_directory) if is_path and isinstance(value, str) else value

    return {key: relocate_value(key, value) for key, value in tree.items()}
