"""The readers for Parquet files and `datasets` objects, which store a `ClassLabel` as an index into its names."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import datasets
import pyarrow.parquet

from pipeline.data.records import InvalidRowError
from pipeline.utils.errors import UserError, get_first_line


class DecodedRow(dict[str, object]):
    """A row with class names. `stored` has their indices, which reward functions receive, as they do in TRL."""

    stored: Mapping[str, object]


def _has_class_label(feature: object) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_class_label, feature.values()))
    return isinstance(feature, datasets.ClassLabel) or (
        hasattr(feature, "feature") and _has_class_label(feature.feature)
    )


def _decode_value(value: object, feature: object) -> object:
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        if value >= len(feature.names):
            return InvalidRowError("a class label has no name")
        return None if value < 0 else feature.names[value]  # -1 marks a missing label.
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _decode_value(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_decode_value(item, feature.feature) for item in value]
    return value


def decode_class_labels(rows: Iterable[dict[str, object]], features: Mapping[str, object] | None) -> Iterator[object]:
    labeled = {name: feature for name, feature in (features or {}).items() if _has_class_label(feature)}
    for row in rows:
        if labeled:
            decoded = DecodedRow({name: _decode_value(value, labeled.get(name)) for name, value in row.items()})
            decoded.stored = row
        yield decoded if labeled else row


def read_parquet_rows(path: Path) -> Iterator[object]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            schema = file.schema_arrow
            has_class_label = b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b"")
            features = datasets.Features.from_arrow_schema(schema) if has_class_label else None
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from decode_class_labels(rows, features)
    except (pyarrow.ArrowException, OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is corrupt or not a Parquet file: {get_first_line(error)}") from error
