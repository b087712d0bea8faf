"""The results of `rlhf data check` and `rlhf data convert`. This module does not import torch."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NotRequired, TypedDict

import msgspec
import numpy as np

from pipeline.data.canonical import to_canonical
from pipeline.data.load_report import SkipSummary, list_skips
from pipeline.data.records import Demonstration, Message, Preference, Prompt, Record, get_kind_name, to_messages
from pipeline.data.table import Table, serialize_item
from reward_model.metrics import compute_win_credit

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


class FileSummary(TypedDict):
    name: str
    container: str | None
    encoding: str | None
    rows: int
    fields: dict[str, str]  # The canonical field name of each column that was read.
    unused_fields: list[str]
    mapping_hint: str


class DataCounts(TypedDict):
    """The result of `convert_data`.

    `rows` and `skipped` count rows, and `kept` counts records: a message tree yields several records, and several
    rated rows yield one.
    """

    kind: str
    format: str
    rows: int
    kept: int
    skipped: int
    skips: list[SkipSummary]
    other_splits: list[str]
    files: list[FileSummary]


class PairStatistics(TypedDict, total=False):
    """Present only for preferences. `pairs` counts strict pairs, and `longer_wins` is a fraction of those."""

    pairs: int
    ties: int
    contradictions: int
    longer_wins: float | None


class CanonicalRecord(TypedDict, total=False):
    """The keys depend on the record kind. A prompt record also has its other columns."""

    prompt: Prompt
    messages: list[Message]
    completion: str
    responses: list[str]
    ranks: list[int]


class TextSegment(TypedDict):
    text: str
    trained: bool


class TokenizationSummary(TypedDict):
    """The `cut` fields count truncated rows. `example` holds the segments of each sequence of the first record."""

    name: str
    max_length: int
    cut: int
    cut_prompts: int
    cut_replies: int
    skipped: int
    skips: list[SkipSummary]
    tokens: dict[str, int]
    example: list[list[TextSegment]]


class DataSummary(DataCounts, PairStatistics):
    """The result of `check_data`."""

    duplicates: int
    characters: dict[str, dict[str, int]]  # Length percentiles, under "prompt" and "reply".
    example: CanonicalRecord
    model: NotRequired[TokenizationSummary]


def compute_percentiles(values: Sequence[int]) -> dict[str, int]:
    results = np.percentile(values, list(_PERCENTILES.values()), method="nearest")
    return dict(zip(_PERCENTILES, results.tolist(), strict=True))


def count_records(table: Table[Record]) -> DataCounts:
    reports = table.reports
    format_counts = sum((Counter(report.formats) for report in reports), Counter[str]())
    return DataCounts(
        kind=get_kind_name(table.kind),
        format=" + ".join(name for name, _ in format_counts.most_common()),
        rows=sum(report.rows for report in reports),
        kept=len(table),
        skipped=sum(report.skipped for report in reports),
        skips=list_skips(reports),
        other_splits=[name for report in reports for name in report.left_out],
        files=[
            FileSummary(
                name=report.origin,
                container=report.container,
                encoding=report.encoding,
                rows=report.rows,
                fields=report.used,
                unused_fields=report.unused,
                mapping_hint=report.mapping_hint,
            )
            for report in reports
        ],
    )


class _PairCounter:
    """Accumulates statistics over every pair of responses in a ranking."""

    def __init__(self) -> None:
        self.tie_count = 0
        # One element per strict pair.
        self.length_differences = array("q")
        self.hashes = array("q")
        self.reversed_hashes = array("q")

    def add_ranking(self, record: Preference) -> None:
        prompt_hash = hash(serialize_item(to_messages(record.prompt)))
        ranked = sorted(zip(record.ranks, record.responses, strict=True))
        for (chosen_rank, chosen), (rejected_rank, rejected) in combinations(ranked, 2):
            if chosen_rank == rejected_rank:
                self.tie_count += 1
                continue
            self.length_differences.append(len(chosen) - len(rejected))
            self.hashes.append(hash((prompt_hash, chosen, rejected)))
            self.reversed_hashes.append(hash((prompt_hash, rejected, chosen)))

    def compute_statistics(self) -> PairStatistics:
        credits = compute_win_credit(np.asarray(self.length_differences))
        return PairStatistics(
            pairs=len(credits),
            ties=self.tie_count,
            contradictions=(len(np.intersect1d(self.hashes, self.reversed_hashes)) + 1) // 2,
            longer_wins=float(credits.mean()) if len(credits) else None,
        )


def summarize_table(table: Table[Record]) -> DataSummary:
    lengths = {"prompt": array("q"), "reply": array("q")}
    pair_counter = _PairCounter()
    for record in table:
        lengths["prompt"].append(sum(len(message["content"]) for message in to_messages(record.prompt)))
        if isinstance(record, Preference):
            lengths["reply"].extend(map(len, record.responses))
            pair_counter.add_ranking(record)
        elif isinstance(record, Demonstration):
            lengths["reply"].append(len(record.completion))
    return {
        **count_records(table),
        "duplicates": len(table) - len(np.unique(table.content_hashes)),
        **(pair_counter.compute_statistics() if table.kind is Preference else PairStatistics()),
        "characters": {name: compute_percentiles(values) for name, values in lengths.items() if values},
        # The round trip converts dates and bytes in a prompt's columns to strings.
        "example": msgspec.json.decode(msgspec.json.encode(to_canonical(table[0]))),
    }
