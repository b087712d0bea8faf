"""The reader for a label store that is used as a data source."""

from pathlib import Path

from pipeline.data.canonical import to_canonical
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import build_preference
from pipeline.data.readers import RawRows

WRITTEN_SPLIT = "written"
"""The split that holds the completions that annotators wrote, as demonstrations."""


def read_label_rows(path: Path, split: str) -> RawRows:
    with LabelStore(path) as store:
        for number, (task, label) in enumerate(store.iter_labels(), 1):
            if split != WRITTEN_SPLIT:
                yield f"label {number}", to_canonical(build_preference(task, label))
            elif label.written:
                yield f"label {number}", {"prompt": task.prompt, "completion": label.written}
