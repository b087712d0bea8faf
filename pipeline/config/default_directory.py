"""The run directory of a recipe file with no `output_dir`: `runs/NAME`, or `runs/NAME-2` if another file owns that."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from pipeline.config.bundled import list_bundled_recipes
from pipeline.config.relocation import relocate_path
from pipeline.config.schema import DATA_KEYS
from pipeline.config.yaml_loader import parse_yaml
from pipeline.utils.atomic_io import read_json_object, write_json
from pipeline.utils.hashing import hash_file

OWNER_FILE = ".owner.json"


def find_default_directory(recipe_file: Path, tree: Mapping[str, object]) -> Path:
    """Return the directory that `recipe_file` owns, or else the first unused one. `tree` is its resolved content."""
    preferred = Path.cwd() / "runs" / recipe_file.stem
    # Chosen before the search by owner, so that every rank gets the same directory while rank 0 claims it.
    unclaimed = preferred
    if _read_owner(preferred) or not _is_likely_owner(recipe_file, tree, preferred):
        numbered = (preferred.with_name(f"{preferred.name}-{number}") for number in count(2))
        unclaimed = next(path for path in numbered if not (path / OWNER_FILE).exists() and not any(path.glob("[!.]*")))
    candidates = (path for path in sorted(preferred.parent.glob("*")) if path.name.startswith(preferred.name))
    return next((directory for directory in candidates if _is_owner(recipe_file, directory)), unclaimed)


@contextmanager
def claim_directory(directory: Path, recipe_file: Path) -> Iterator[None]:
    """Record `recipe_file` as the owner of `directory`. Undo that on exit if the command wrote nothing else there."""
    created = [path for path in (directory, directory.parent) if not path.exists()]
    write_json(directory / OWNER_FILE, _describe_owner(recipe_file, directory))
    try:
        yield
    finally:
        with suppress(OSError):  # `rmdir` fails if `runs` has other entries.
            if [path.name for path in directory.iterdir()] == [OWNER_FILE]:
                (directory / OWNER_FILE).unlink()
                for path in created:
                    path.rmdir()


def _is_bundled(recipe_file: Path) -> bool:
    return recipe_file.resolve() in list_bundled_recipes().values()


def _describe_owner(recipe_file: Path, directory: Path) -> dict[str, str]:
    """Return the contents of `OWNER_FILE`. The path is relative, so that a project can be moved with its `runs`."""
    if _is_bundled(recipe_file):
        return {"directory": directory.name, "shipped": recipe_file.stem}
    path = os.path.relpath(recipe_file.parent.resolve() / recipe_file.name, directory.resolve())
    return {"directory": directory.name, "path": path, "sha256": hash_file(recipe_file)}


def _read_owner(directory: Path) -> dict[str, str]:
    """Return an empty dict if `OWNER_FILE` is missing or corrupt, or was written when `directory` had another name."""
    owner = {key: str(value) for key, value in read_json_object(directory / OWNER_FILE).items()}
    return owner if owner.get("directory") == directory.name else {}


def _is_owner(recipe_file: Path, directory: Path) -> bool:
    owner = _read_owner(directory)
    candidate = _describe_owner(recipe_file, directory)
    if "path" not in owner or "path" not in candidate:
        return owner == candidate
    has_moved = not (directory / owner["path"]).exists() and Path(owner["path"]).name == recipe_file.name
    return owner["path"] == candidate["path"] or (has_moved and owner.get("sha256") == candidate["sha256"])


def _list_data_paths(tree: object) -> set[Path]:
    data = tree.get("data") if isinstance(tree, Mapping) else None
    source_lists = [data[key] for key in DATA_KEYS if isinstance(data, Mapping) and isinstance(data.get(key), list)]
    paths = (source.get("path") for sources in source_lists for source in sources if isinstance(source, Mapping))
    return {Path(path) for path in paths if isinstance(path, str) and Path(path).is_absolute()}


def _find_project_directory(data_path: Path, recipe_name: str) -> Path | None:
    return next((parent for parent in data_path.parents if (parent / recipe_name).is_file()), None)


def _is_likely_owner(recipe_file: Path, tree: Mapping[str, object], directory: Path) -> bool:
    """Infer the owner of a `directory` that records none, as in format 1, from the data paths in its saved recipe."""
    saved_file = directory / "recipe.yaml"
    if not saved_file.is_file():
        return True
    saved = parse_yaml(saved_file.read_text(encoding="utf-8", errors="replace"), str(saved_file))
    saved_paths = _list_data_paths(saved)
    if not isinstance(saved, dict) or not saved_paths:
        return True
    old_directory = Path(saved.get("output_dir", directory))
    saved_paths = {Path(relocate_path(str(path), old_directory, directory)) for path in saved_paths}
    paths = _list_data_paths(tree)
    project = recipe_file.parent.resolve()
    if saved_paths == paths:
        return True
    if saved_projects := {_find_project_directory(path, recipe_file.name) for path in saved_paths} - {None}:
        return project in saved_projects
    has_same_data_directory = bool({path.parent for path in saved_paths} & {path.parent for path in paths})
    return has_same_data_directory or project == Path.cwd() or _is_bundled(recipe_file)
