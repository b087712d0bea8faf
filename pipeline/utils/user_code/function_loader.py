"""Import a reward or judge function from the user's code."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.hashing import compute_sha256
from pipeline.utils.user_code.event_loop import resolve_coroutine
from pipeline.utils.user_code.import_graph import collect_user_modules, find_user_modules
from pipeline.utils.user_code.modules import Project, get_project, is_user_module, read_source


class SourceHashes(NamedTuple):
    defining: list[str]  # The named file, or else the named module and the one that defines the function.
    imported: list[str]  # The other user modules that those import.


def import_function(reference: str) -> Callable[..., object]:
    """Import `file.py:name` or `package.module:name`. Imports during a call also resolve in the function's project."""
    project, function = _load_function(reference)

    @wraps(function, updated=())
    def call_in_project(*args: object, **kwargs: object) -> object:
        with project.enable_imports():
            result = resolve_coroutine(function(*args, **kwargs))
            return list(result) if isinstance(result, Iterator) else result

    return call_in_project


def hash_function_sources(reference: str) -> SourceHashes:
    source = reference.rpartition(":")[0]
    project, function = _load_function(reference)
    with project.enable_imports():
        roots = _find_root_modules(source)
        defining = [Path(source)]
        if not source.endswith(".py"):  # The named module may configure a function that another module defines.
            modules = (sys.modules[source], inspect.getmodule(function))
            defining = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        imported = collect_user_modules(roots)
    dependencies = [path for _, path in sorted(imported.items()) if path not in defining]
    return SourceHashes(_hash_files(defining), _hash_files(dependencies))


def _hash_files(paths: list[Path]) -> list[str]:
    return [compute_sha256(read_source(path)).hex() for path in paths]


def _find_root_modules(source: str) -> list[ModuleSpec]:
    file = getattr(sys.modules[source], "__file__", None) if source == "__main__" else source
    return [ModuleSpec("", None, origin=file)] if file and file.endswith(".py") else find_user_modules(source)


def _load_function(reference: str) -> tuple[Project, Callable[..., object]]:
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    project = get_project(Path(source).absolute().parent if is_file else Path.cwd())
    try:
        _isolate_edited_modules(project, source)
        with project.enable_imports():
            function = getattr(project.execute_file(Path(source)) if is_file else importlib.import_module(source), name)
    except Exception as error:
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise UserError(f"Cannot load the function {reference}: {cause}") from error
    if not callable(function):
        raise UserError(f"{reference} is not a function.")
    return project, function


def _isolate_edited_modules(project: Project, source: str) -> None:
    """Make `project` import its own copies of the caller's modules, if one was edited after the process started."""
    with project.enable_imports():
        files = collect_user_modules(_find_root_modules(source))
    start_time = psutil.Process().create_time()
    if any(name in sys.modules and path.stat().st_mtime > start_time for name, path in files.items()):
        packages = {name.partition(".")[0] for name in files}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and is_user_module(getattr(module, "__spec__", None)):
                project.owned_names.add(name)
