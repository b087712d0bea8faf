"""Load a recipe, or a command's settings, from a YAML file, a mapping and `key=value` overrides."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pipeline.config.bundled import list_bundled_recipes
from pipeline.config.default_directory import claim_directory, find_default_directory
from pipeline.config.overrides import flatten_settings, parse_override, parse_value, set_value
from pipeline.config.paths import resolve_paths, resolve_setting, resolve_sources
from pipeline.config.relocation import relocate_recipe
from pipeline.config.schema import Recipe, Source
from pipeline.config.validation import Settings, validate_settings
from pipeline.config.yaml_loader import parse_yaml
from pipeline.utils.errors import UserError
from pipeline.utils.logging import is_main_process
from pipeline.utils.text_files import read_text

RecipeSource = str | Path | Mapping[str, object]
Overrides = Sequence[str] | Mapping[str, object]

WRITTEN_BY_KEY = "written_by"
"""The key of the version metadata in a run's saved recipe. It is dropped on loading, so that the file can be run."""


def load_recipe(source: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """Load `source`: a YAML file, a run directory, the name of a bundled recipe, or a mapping of recipe keys.

    Paths in a file are relative to that file. Paths in a mapping or an override are relative to the working directory.
    """
    return _build_recipe(source, overrides)[0]


@contextmanager
def open_recipe(source: RecipeSource, overrides: Overrides = (), claim: bool = True) -> Iterator[Recipe]:
    """Load a recipe for the duration of a command. `claim` reserves a default `output_dir` for the recipe's file."""
    recipe, owner = _build_recipe(source, overrides)
    with claim_directory(recipe.output_dir, owner) if claim and owner and is_main_process() else nullcontext():
        yield recipe


def load_sources(data: object, options: Mapping[str, object]) -> list[Source]:
    """Load `data`, in any form that `data.preferences` accepts, and set the non-empty `options` on every source."""
    options = {key: value for key, value in options.items() if value}
    return [validate_settings(Source, source | options) for source in resolve_sources(data, Path.cwd())]


def load_settings(settings_class: type[Settings], models: Sequence[object], **options: object) -> Settings:
    """Load a command's settings. `judge` and `reward` are written as in a recipe. None selects an option's default."""
    tree = {key: value for key, value in options.items() if value is not None}
    for key, value in tree.items():
        if key in ("prompts", "demonstrations"):
            tree[key] = resolve_sources(value, Path.cwd())
        elif key in ("judge", "reward"):
            tree[key] = resolve_paths(parse_value(value, key), Path.cwd(), key)
        elif key == "out":
            tree[key] = resolve_paths(value, Path.cwd(), "output_dir")
    tree["models"] = resolve_paths(models, Path.cwd(), "model")
    return validate_settings(settings_class, tree)


def apply_judge_options(judge: object, **options: object) -> object:
    """Return `judge` with the `options` that are not None set on it."""
    judge = str(judge) if isinstance(judge, Path) else parse_value(judge, "judge")
    for key, value in options.items():
        if value is not None:
            judge = set_value({"function": judge} if callable(judge) else judge, [key], value)
    return judge


def _build_recipe(source: RecipeSource, overrides: Overrides) -> tuple[Recipe, Path | None]:
    """Return the recipe, and its file if that determined `output_dir`."""
    file = None
    if not isinstance(source, Mapping):
        file = _find_recipe_file(source).absolute()
        source = _read_recipe_file(file)
    # YAML parses an empty section as None.
    recipe_items = [(key, value) for key, value in source.items() if value is not None and key != WRITTEN_BY_KEY]
    override_items = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)

    tree: dict[str, object] = {}
    for items, base_directory in ((recipe_items, file.parent if file else Path.cwd()), (override_items, Path.cwd())):
        for keys, value in flatten_settings(items):
            tree[keys[0]] = set_value(tree.get(keys[0]), keys[1:], resolve_setting(keys, value, base_directory))
    owner = None if "output_dir" in tree else file
    tree.setdefault("output_dir", find_default_directory(owner, tree) if owner else Path.cwd() / "runs" / "run")
    return validate_settings(Recipe, tree), owner


def _find_recipe_file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    bundled_recipes = list_bundled_recipes()
    for candidate in (path, path / "recipe.yaml", bundled_recipes.get(str(source))):
        if candidate and candidate.is_file():
            return candidate
    raise UserError(f"There is no recipe file {source}. The bundled recipes are: {', '.join(bundled_recipes)}.")


def _read_recipe_file(path: Path) -> Mapping[str, object]:
    # Text pasted from a web page has no-break spaces, which YAML does not count as indentation or as a separator.
    text = re.sub(r"(?m)(?:^|:)[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), read_text(path))
    tree = parse_yaml(text, str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a recipe: expected lines of `key: value`. `rlhf init DIR` writes an example.")
    # A run's saved recipe refers to the directory that holds it. A copy of the file alone is an ordinary recipe.
    directory = path.parent.resolve()
    is_in_run = path.name == "recipe.yaml" and ((directory / ".lock").exists() or any(directory.glob("*/stage.json")))
    if is_in_run and WRITTEN_BY_KEY in tree:
        return relocate_recipe(tree, directory / str(tree.get("output_dir")), directory) | {"output_dir": directory}
    return tree
