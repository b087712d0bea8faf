"""Check that a command may write to its output directory, and lock that directory."""

import io
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from pipeline.artifacts.run_directory import COMPARISON_FILES, FORMAT_VERSION, RECIPE_FILE, SUMMARY_FILE
from pipeline.artifacts.run_writer import relocate_adapter_bases
from pipeline.config.loader import WRITTEN_BY_KEY
from pipeline.config.schema import ALTERNATIVES, Recipe
from pipeline.config.yaml_loader import parse_yaml
from pipeline.utils.atomic_io import read_json_object, write_text
from pipeline.utils.errors import UserError

_RECIPE_HEADER = "# The recipe as last run, with every default. Each run overwrites it: edit your own copy.\n"
_LOCK_FILES = {"run": ".lock", "labelling session": ".labelling.lock"}
_LIBRARIES = ("rlhf-pipeline", "torch", "transformers", "peft", "accelerate")


def check_run_directory(path: Path) -> None:
    """Raise if a run in `path` would overwrite or move a file that no run wrote, or one of a later format."""
    saved_recipe = _read_saved_recipe(path)
    output_names = (RECIPE_FILE, *COMPARISON_FILES, "sft", "reward", "ppo", *ALTERNATIVES)
    _check_writable(path, () if saved_recipe else output_names, "a run", "`output_dir`")
    saved_version = re.search(r"\n  format_version: (\d+)", saved_recipe)
    if saved_version and int(saved_version[1]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a later release of rlhf-pipeline. Upgrade to use it.")


def check_comparison_directory(path: Path) -> None:
    if _read_saved_recipe(path):
        raise UserError(f"{path} holds a run's own results. Choose another --out, such as a directory inside it.")
    is_comparison = "comparisons" in read_json_object(path / SUMMARY_FILE)
    _check_writable(path, () if is_comparison else COMPARISON_FILES, "a comparison", "--out")


def check_shared_directory(path: Path) -> None:
    """Run on every rank after `open_run`. Listing `path` also refreshes a network file system's cache."""
    if not any(path.glob("recipe.y*")):
        raise UserError(f"{path} does not exist on {platform.node()}. All machines must share `output_dir`.")


@contextmanager
def lock_directory(path: Path, holder: Literal["run", "labelling session"]) -> Iterator[None]:
    """Exclude other commands of the same kind. Labelling can continue while a run trains."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK_FILES[holder], timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another {holder} is using {path}.") from None
    with lock:
        yield


@contextmanager
def open_run(recipe: Recipe) -> Iterator[None]:
    """Lock `recipe.output_dir`, update its adapters if it has moved, and save `recipe` in it."""
    path = recipe.output_dir
    with lock_directory(path, "run"):
        saved_recipe = parse_yaml(_read_saved_recipe(path), str(path / RECIPE_FILE))
        if isinstance(saved_recipe, dict) and saved_recipe.get("output_dir", str(path)) != str(path):
            relocate_adapter_bases(path, Path(saved_recipe["output_dir"]), path)
        versions = {"format_version": FORMAT_VERSION} | {name: version(name) for name in _LIBRARIES}
        text = io.StringIO()
        YAML().dump(recipe.model_dump(mode="json") | {WRITTEN_BY_KEY: versions}, text)
        write_text(path / RECIPE_FILE, _RECIPE_HEADER + text.getvalue())
        yield


def _read_saved_recipe(path: Path) -> str:
    """Return the text of the recipe.yaml that a run wrote to `path`, or "" if there is none."""
    file = path / RECIPE_FILE
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    return text if f"\n{WRITTEN_BY_KEY}:" in text else ""


def _check_writable(path: Path, absent_names: tuple[str, ...], writer: str, option: str) -> None:
    existing_parent = next(parent for parent in (path, *path.parents) if parent.exists())
    if not existing_parent.is_dir() or not os.access(existing_parent, os.W_OK):
        raise UserError(f"{option} needs {existing_parent} to be a writable directory.")
    for name in absent_names:
        if (path / name).exists():
            raise UserError(f"{path / name} was not written by {writer}. Choose another {option}.")
