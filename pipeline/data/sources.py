"""Resolve a source (a file, a directory, a glob, a Hub dataset or rows in memory) to parts that yield raw rows."""

import glob
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.config.schema import Source
from pipeline.config.sources import BINARY_EXTENSIONS, JSON_EXTENSIONS, TABLE_EXTENSIONS, get_extension
from pipeline.data.dataset_sources import open_dataset, open_hub_dataset, open_saved_dataset
from pipeline.data.label_store import LabelStore
from pipeline.data.parts import Part, add_row_numbers, parse_split, select_split, slice_parts
from pipeline.data.readers import RawRows
from pipeline.data.readers.arrow_reader import read_parquet_rows
from pipeline.data.readers.csv_reader import read_csv_rows
from pipeline.data.readers.grid import IsField
from pipeline.data.readers.json_reader import read_json_rows
from pipeline.data.readers.label_reader import WRITTEN_SPLIT, read_label_rows
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_file
from pipeline.utils.text_files import detect_encoding

LABEL_STORE = "label store"
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|validation|valid|val|dev|eval|holdout)(?:s|ing|uation|set|data)?(?![a-z])"
)
_DIRECTORY_EXTENSIONS = (*JSON_EXTENSIONS, "csv", "tsv", *BINARY_EXTENSIONS)
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json")


def is_saved_dataset(path: Path) -> bool:
    """Whether `path` is a directory written by `save_to_disk` of `datasets`."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def open_parts(source: Source, is_field: IsField) -> list[Part]:
    split, row_slice = parse_split(source.split)
    if isinstance(rows := source.path, list):
        parts = [Part(source.name, "list", lambda: add_row_numbers(map(_convert_arrays, rows)))]
    elif not isinstance(source.path, str):
        return [open_dataset(source, source.path)]
    elif not (path := Path(source.path)).is_absolute():  # The recipe loader makes every local path absolute.
        return [open_hub_dataset(source)]
    elif source.config or source.data_dir:
        raise UserError(f"`config` and `data_dir` apply only to Hub datasets. Set `path` to a directory in {path}.")
    elif is_saved_dataset(path):
        return [open_saved_dataset(source, path)]
    elif path.suffix == ".db":
        read_rows = partial(read_label_rows, path, select_split(str(path), ["train", WRITTEN_SPLIT], split))
        with LabelStore(path) as store:
            parts = [Part(str(path), LABEL_STORE, read_rows, store.compute_fingerprint())]
    else:
        # In a slice, `train` also names the only split of a file, as in `datasets`.
        files, other_split_files = _list_files(
            path, None if row_slice and split == "train" and path.is_file() else split
        )
        parts = [_open_file(file, source.sheet, is_field) for file in files]
        parts[0] = replace(parts[0], left_out=tuple(other_split_files))
    return slice_parts(parts, row_slice) if row_slice else parts


def _list_files(path: Path, split: str | None) -> tuple[list[Path], list[str]]:
    """Return the files to read, and the relative paths of those that belong to other splits."""
    if path.is_file():
        if split:
            raise UserError(f"`split` applies only to directories and datasets, and {path} is a file.")
        return [path], []
    # A glob starts at its deepest existing directory, whose own name may contain a `[`.
    root = next(directory for directory in (path, *path.parents) if directory.exists())
    if path.is_dir():
        names = [file.relative_to(root) for file in path.rglob("*") if get_extension(file) in _DIRECTORY_EXTENSIONS]
    else:
        names = list(map(Path, glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)))  # noqa: PTH207
    names = [name for name in sorted(set(names)) if (root / name).is_file() and name.name not in _METADATA_FILES]
    names = [name for name in names if not any(part.startswith((".", "~$")) for part in name.parts)]
    if not names:
        raise UserError(f"{path} has no data files." if path.is_dir() else f"{path}: No such file or directory.")
    if not path.is_dir() and not split:
        return [root / name for name in names], []
    # A directory often holds test files next to training files, and the two must not be concatenated.
    splits = {name: _infer_split(name, split) for name in names}
    selected = select_split(str(path), sorted(set(splits.values())), split)
    files = [root / name for name in names if splits[name] == selected]
    return files, [str(name) for name in names if splits[name] != selected]


def _infer_split(relative_path: Path, requested: str | None) -> str:
    # The Hub's layouts are `SPLIT/`, `SPLIT.ext` and `SPLIT-00000.ext`.
    if requested and any(re.match(rf"{re.escape(requested)}($|[.-])", part) for part in relative_path.parts):
        return requested
    return match[1] if (match := _SPLIT_WORD.search(str(relative_path).lower())) else "train"


def _open_file(path: Path, sheet_name: str | None, is_field: IsField) -> Part:
    extension = get_extension(path)
    encoding = detect_encoding(path) if extension in (*JSON_EXTENSIONS, *TABLE_EXTENSIONS) else None
    if encoding and extension in JSON_EXTENSIONS:
        read_rows = partial(read_json_rows, path, encoding, is_field)
    elif encoding:
        read_rows = partial(read_csv_rows, path, encoding, is_field)
    elif extension not in BINARY_EXTENSIONS or path.suffix.lower() == ".gz":
        raise UserError(
            f"{path}: a data file ends in .jsonl, .json, .csv or .tsv, each with or without .gz, or in .xlsx or "
            ".parquet. Save it as one of these."
        )
    elif extension == "parquet":
        read_rows = partial(_read_parquet_rows, path)
    else:
        from pipeline.data.readers.xlsx_reader import read_xlsx_rows  # openpyxl is slow to import.

        read_rows = partial(read_xlsx_rows, path, sheet_name, is_field)
    return Part(str(path), extension, read_rows, hash_file(path), encoding)


def _read_parquet_rows(path: Path) -> RawRows:
    return add_row_numbers(read_parquet_rows(path))


def _convert_arrays(row: object) -> object:
    """Convert the NumPy arrays in `row` to lists. pandas stores a list as an array."""
    if not isinstance(row, dict):
        return row
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
