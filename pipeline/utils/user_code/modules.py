"""Import the user's own modules, isolated by project directory and read from disk once per command."""

import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from pipeline.utils.command_cache import get_command_cache

_NEVER_USER_PACKAGES = {*sys.stdlib_module_names, "pipeline", "reward_model"}


def read_source(path: Path) -> bytes:
    """Read `path` once per command, so that execution and hashing see the same code."""
    sources: dict[Path, bytes] = get_command_cache("sources")
    if path not in sources:
        sources[path] = path.read_bytes()
    return sources[path]


@cache
def _is_install_directory(directory: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(directory.parts)) or any(directory.glob("*.dist-info"))


def is_user_module(spec: ModuleSpec | None) -> bool:
    """Whether `spec` is a Python source file or package outside the standard library and installed distributions."""
    if spec is None or spec.name.partition(".")[0] in _NEVER_USER_PACKAGES:
        return False
    if spec.origin and not spec.origin.endswith(".py"):
        return False
    locations = [Path(path).absolute() for path in spec.submodule_search_locations or filter(None, [spec.origin])]
    roots = [root for location in locations for root in location.parents[spec.name.count(".") :][:1]]
    return bool(roots) and not any(map(_is_install_directory, roots))


class SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Bypass cached bytecode, whose check of size and modification time misses some edits within one second."""
        return self.source_to_code(read_source(Path(self.path)), self.path)


class Project:
    """A directory with reward or judge functions, and the user modules that they import. Also a meta path finder."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.search_path = [*sys.path, str(directory)]
        self.modules: dict[str, ModuleType] = {}
        self.owned_names: set[str] = set()  # The `sys.modules` keys that refer to `modules` during `enable_imports`.
        for module in pkgutil.iter_modules([str(directory)]):
            loaded = getattr(sys.modules.get(module.name), "__spec__", None)
            if loaded and is_user_module(loaded) and loaded.origin != self._find_origin(module.name):
                self.owned_names |= {name for name in sys.modules if name.partition(".")[0] == module.name}

    def _find_origin(self, name: str) -> str | None:
        return getattr(PathFinder.find_spec(name, [str(self.directory)]), "origin", None)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """A module in `directory` takes precedence over the user's other directories, but not over an installed one."""
        spec = PathFinder.find_spec(name, path)
        if path is None and is_user_module(spec) and self._find_origin(name):
            spec = PathFinder.find_spec(name, [str(self.directory)])
        if spec is None or not is_user_module(spec):
            return None
        if spec.origin:
            spec.loader = SourceLoader(name, spec.origin)
        self.owned_names.add(name)
        return spec

    def execute_file(self, path: Path) -> ModuleType:
        """Execute `path` once per command. A second copy would reload its models and break pickling of functions."""
        name = f"rlhf_function_{path.stem}"
        if name in self.modules:
            return self.modules[name]
        loader = SourceLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        self.owned_names.add(name)
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        return module

    @contextmanager
    def enable_imports(self) -> Iterator[None]:
        """Install the project's modules and search path within the block, and restore the caller's on exit."""
        outer_modules = _pop_modules(self.owned_names)
        outer_path = sys.path[:]
        sys.modules.update(self.modules)
        sys.path[:] = self.search_path
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.search_path = sys.path[:]
            sys.path[:] = outer_path
            self.modules = _pop_modules(self.owned_names)
            sys.modules.update(outer_modules)


def _pop_modules(names: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}


def get_project(directory: Path) -> Project:
    projects: dict[Path, Project] = get_command_cache("projects")
    if directory not in projects:
        importlib.invalidate_caches()  # Files may have been added since the last command.
        projects[directory] = Project(directory)
    return projects[directory]
