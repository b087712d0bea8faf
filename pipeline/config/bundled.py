"""The recipes and sample data that are bundled with the package."""

import shutil
from pathlib import Path

from pipeline.utils.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# `configs/` and `data/` are inside the package in a wheel, and beside it in a checkout.
_BUNDLE_ROOT = next(filter(Path.is_dir, [_PACKAGE_DIRECTORY / "bundled", _PACKAGE_DIRECTORY.parent]))


def list_bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLE_ROOT.glob("configs/*.yaml"))}


def init(directory: str | Path) -> Path:
    """Write a commented recipe and sample data into `directory`, and return the recipe's path."""
    recipe_path = Path(directory).expanduser() / "recipe.yaml"
    data_directory = recipe_path.with_name("data")
    originals = {recipe_path: _BUNDLE_ROOT / "configs/starter/recipe.yaml"}
    originals |= {data_directory / path.name: path for path in _BUNDLE_ROOT.glob("data/starter/*.jsonl")}
    for target in originals:
        if target.exists():
            raise UserError(f"{target} already exists, so nothing was written. Choose another directory.")
    data_directory.mkdir(parents=True, exist_ok=True)
    for target, original in originals.items():
        shutil.copyfile(original, target)
    return recipe_path
