"""Distinguish the name of a Hub dataset from a local path."""

import re
from pathlib import Path

JSON_EXTENSIONS = ("jsonl", "json", "ndjson")
TABLE_EXTENSIONS = ("csv", "tsv", "txt")
BINARY_EXTENSIONS = ("xlsx", "xlsm", "parquet")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(@[\w./-]+)?")


def get_extension(path: Path) -> str:
    """Return the lowercase extension without its dot, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def is_hub_name(text: str, base_directory: Path) -> bool:
    """Whether `text` is `owner/name[@revision]` and not a plausible path: a mistyped path must not download data."""
    extensions = (*JSON_EXTENSIONS, *TABLE_EXTENSIONS, *BINARY_EXTENSIONS, "xls")
    is_file_name = any(get_extension(Path(name)) in extensions for name in text.split("@"))
    return bool(_HUB_NAME.fullmatch(text)) and not is_file_name and not (base_directory / text.split("/")[0]).exists()
