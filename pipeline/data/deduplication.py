"""De-duplication of a file's records against a label store, for both training and `rlhf labels import`."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import combinations

from pipeline.data.labels import normalize_whitespace
from pipeline.data.records import Demonstration, Preference, Record, to_messages
from pipeline.data.table import Table

_ROW_LOCATION = re.compile(r"((^|, )(line|row|item|label) \d+)+$")  # as in "a.json, line 1, item 2"


def compute_label_keys(record: Record) -> Counter[int]:
    """Return one key for a demonstration, or one for each pair of a ranking, since most export formats hold pairs.

    A pair's key includes the labeler and ignores response order and whitespace. Keys are valid in this process only.
    """
    prompt = tuple((turn["role"], normalize_whitespace(turn["content"])) for turn in to_messages(record.prompt))
    if isinstance(record, Demonstration):
        return Counter([hash((prompt, normalize_whitespace(record.completion)))])
    assert isinstance(record, Preference)
    context = (prompt, record.annotator, record.labelled_by)
    ranked = sorted(zip(record.ranks, map(normalize_whitespace, record.responses), strict=True))
    return Counter(
        hash((context, better, worse, better_rank == worse_rank))
        for (better_rank, better), (worse_rank, worse) in combinations(ranked, 2)
    )


def count_label_keys(records: Iterable[Record]) -> Counter[int]:
    return Counter(key for record in records for key in compute_label_keys(record).elements())


class CopyDetector:
    """Matches the records of one file against `stored_keys`, the `count_label_keys` of a label store."""

    def __init__(self, stored_keys: Counter[int]) -> None:
        self._stored_keys = stored_keys
        self._matched_keys: Counter[int] = Counter()

    def match_record(self, record: Record) -> bool:
        """Whether `record` is a copy. A stored pair matches once: two anonymous annotators can cast the same vote."""
        if not self._stored_keys:
            return False
        keys = compute_label_keys(record)
        if any(self._matched_keys[key] + count > self._stored_keys[key] for key, count in keys.items()):
            return False
        if isinstance(record, Preference):  # A pairwise export repeats one demonstration for each response it beat.
            self._matched_keys.update(keys)
        return True


def get_file_name(table: Table[Preference], index: int) -> str:
    """Return the name of the file that record `index` was read from, or "" if `table` was read from a single file."""
    return _ROW_LOCATION.sub("", table.get_entry(index)[0])
