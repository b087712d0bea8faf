"""Open a `datasets` object, a directory written by `save_to_disk`, or one split of a Hub dataset."""

from functools import partial
from pathlib import Path
from urllib.parse import quote

import datasets
from datasets.data_files import DataFilesDict

from pipeline.config.schema import Source
from pipeline.data.parts import Part, add_row_numbers, parse_split, resolve_slice, select_split, slice_parts
from pipeline.data.readers import RawRows
from pipeline.data.readers.arrow_reader import decode_class_labels
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.hashing import hash_file


def _read_rows(dataset: datasets.Dataset, start: int) -> RawRows:
    return add_row_numbers(decode_class_labels(dataset, dataset.features), start)


def open_dataset(source: Source, dataset: datasets.Dataset, identity: str | None = None) -> Part:
    """`dataset` may also be a `DatasetDict` or an `IterableDataset`."""
    name = source.name
    requested_split, row_slice = parse_split(source.split)
    if isinstance(dataset, dict):
        split = select_split(name, list(dataset), requested_split)
        name += f", split {split}"
        dataset = dataset[split]
    if getattr(dataset, "format", {}).get("type") != "custom":  # A `with_transform` function is kept.
        dataset = dataset.with_format(None)
    if row_slice and isinstance(dataset, datasets.Dataset):
        indices = resolve_slice(name, row_slice, len(dataset))
        return Part(name, "datasets", partial(_read_rows, dataset.select(indices), indices.start), identity)
    part = Part(name, "datasets", partial(_read_rows, dataset, 0), identity)
    return slice_parts([part], row_slice)[0] if row_slice else part


def open_saved_dataset(source: Source, path: Path) -> Part:
    try:
        dataset = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot open the dataset in {path}: {get_first_line(error)}") from error
    files = sorted([*path.rglob("*.arrow"), *path.rglob("dataset_info.json")])  # The latter holds the class names.
    return open_dataset(source, dataset, repr(list(map(hash_file, files))))


def _load_hub_split(source: Source) -> datasets.DatasetDict:
    """`load_dataset` downloads every split, whichever is requested, so this removes the others from its builder.

    The result gets its own cache directory, since `datasets` would take it for the whole dataset.
    """
    repository, _, revision = source.name.partition("@")
    requested_split, _ = parse_split(source.split)
    directory = Path(datasets.config.HF_DATASETS_CACHE) / f"rlhf-split-{quote(requested_split or 'train', safe='')}"
    load_builder = partial(
        datasets.load_dataset_builder, repository, source.config, data_dir=source.data_dir, revision=revision or None
    )
    try:
        builder = load_builder(cache_dir=str(directory))
    except ConnectionError:  # Offline, a copy that `load_dataset` cached also serves.
        builder = load_builder()
    files = builder.config.data_files  # None for a cached copy.
    split = select_split(source.name, list(map(str, files or builder.info.splits)), requested_split)
    if files:
        builder.config.data_files = DataFilesDict({split: files[split]})
    builder.download_and_prepare(verification_mode="no_checks")  # The checks expect every split.
    return datasets.DatasetDict({split: builder.as_dataset(split)})


def open_hub_dataset(source: Source) -> Part:
    try:
        splits = _load_hub_split(source)
    except UserError:
        raise
    except Exception as error:  # The Hub client, the network and each file format raise their own exception types.
        hint = " Set `config` (--config)." if "Config name is missing" in str(error) else ""
        cause = " ".join(str(error).split("Example of usage")[0].split())[:300]
        raise UserError(f"{source.name} is not a local path, and did not load from the Hub: {cause}{hint}") from error
    # The path of a cache file contains a hash of the revision and the data files.
    return open_dataset(source, splits, repr(splits.cache_files))
