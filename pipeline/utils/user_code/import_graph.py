"""Find the user modules that a source file imports, directly or transitively, without executing them."""

import ast
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from pipeline.utils.user_code.modules import is_user_module, read_source


def _iter_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield the absolute names in imports at any depth and in `import_module("literal")`. Some may be attributes."""
    with suppress(SyntaxError, OSError):  # The import itself reports these, if it is executed.
        for node in ast.walk(ast.parse(read_source(path))):
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level) if package or not level:
                    with suppress(ImportError):  # A relative import beyond the top-level package.
                        parent = importlib.util.resolve_name("." * level + (module or ""), package)
                        yield from (f"{parent}.{alias.name}" for alias in aliases)
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name))],
                ):
                    yield name


def _find_submodule(parent: ModuleSpec, part: str) -> ModuleSpec | None:
    """Find the submodule `part`. Unlike `importlib.util.find_spec`, this does not execute `parent`."""
    name = f"{parent.name}.{part}"
    for location in parent.submodule_search_locations or ():
        for path in (Path(location, part, "__init__.py"), Path(location, f"{part}.py")):
            if path.is_file():
                return importlib.util.spec_from_file_location(name, path)
        if Path(location, part).is_dir():
            namespace = ModuleSpec(name, None, is_package=True)
            namespace.submodule_search_locations = [str(Path(location, part))]
            return namespace
    return None


def find_user_modules(name: str) -> list[ModuleSpec]:
    """Return the user modules that `import name` executes first: the packages of `name`, then `name`."""
    top_level, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # An empty name, or a module with no `__spec__`, such as `__main__`.
        return []
    specs = [spec] if spec and is_user_module(spec) else []
    while specs and parts and (submodule := _find_submodule(specs[-1], parts.pop(0))):
        specs.append(submodule)
    return specs


def collect_user_modules(roots: list[ModuleSpec]) -> dict[str, Path]:
    """Return the source files of `roots` and of all the user modules that they import, by module name."""
    files: dict[str, Path] = {}
    pending = list(roots)
    while pending:
        spec = pending.pop()
        if spec.origin and spec.name not in files:
            files[spec.name] = Path(spec.origin)
            for name in set(_iter_imported_names(Path(spec.origin), spec.parent or "")):
                pending += find_user_modules(name)
    return files
