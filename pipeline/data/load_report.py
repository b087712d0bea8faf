"""Statistics on the rows of a source: how they were parsed, and which were skipped or truncated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypedDict

from pipeline.data.records import IgnoredRowError, InvalidRowError
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger, truncate_text
from pipeline.utils.text_files import WINDOWS_ENCODING


class SkipSummary(TypedDict):
    """An element of `skips` in the JSON output of `rlhf data check` and `rlhf score`."""

    file: str
    reason: str
    count: int
    places: list[str]


@dataclass
class TruncationStats:
    """The number of truncated rows, and of those with a truncated prompt or a truncated completion."""

    rows: int = 0
    prompts: int = 0
    completions: int = 0

    def add_stats(self, other: "TruncationStats") -> None:
        """`other` is either a total, or the statistics of one row, in which encoders leave `rows` at 0."""
        self.rows += other.rows or bool(other.prompts or other.completions)
        self.prompts += other.prompts
        self.completions += other.completions


@dataclass
class LoadReport:
    """The outcome of reading one file, or of mapping one table."""

    origin: str
    rows: int = 0
    skips: dict[str, list[str]] = field(default_factory=dict)  # The locations of the skipped rows, by reason.
    faulty: int = 0  # The number of skipped rows whose reason is not an `IgnoredRowError`.
    truncation: TruncationStats = field(default_factory=TruncationStats)
    container: str | None = None
    encoding: str | None = None
    left_out: list[str] = field(default_factory=list)  # Files in the same directory that belong to other splits.
    formats: dict[str, int] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)  # The canonical name of each field that was read.
    unused: list[str] = field(default_factory=list)
    mapping_hint: str = ""  # The file's columns and a mapping that fits them, if it may need one.

    @classmethod
    def from_batches(cls, origin: str, batch_reports: Iterable["LoadReport"]) -> Self:
        total = cls(origin)
        for report in batch_reports:
            total.rows += report.rows
            total.faulty += report.faulty
            total.truncation.add_stats(report.truncation)
            for reason, locations in report.skips.items():
                total.skips.setdefault(reason, []).extend(locations)
        return total

    @property
    def skipped(self) -> int:
        return sum(map(len, self.skips.values()))

    def skip_row(self, reason: InvalidRowError, location: str) -> None:
        self.skips.setdefault(escape_surrogates(reason), []).append(location)
        self.faulty += not isinstance(reason, IgnoredRowError)

    def describe_reasons(self) -> str:
        return "; ".join(describe_skips(reason, locations) for reason, locations in self.skips.items())

    def is_mostly_unusable(self) -> bool:
        return self.faulty > self.rows - self.faulty

    def build_error(self, hint: str = "") -> UserError:
        reasons = truncate_text(self.describe_reasons(), 600)
        return UserError(f"{self.origin}: {self.skipped} of {self.rows} rows cannot be used: {reasons}. {hint}".strip())

    def log_summary(self, max_length: int | None = None) -> None:
        if self.formats:
            unused = f"; not used: {truncate_text(', '.join(self.unused))}" if self.unused else ""
            encoding = " in Windows-1252" if self.encoding == WINDOWS_ENCODING else ""
            logger.info(f"{self.origin}: {self.rows} rows{encoding}, read as {' and '.join(self.formats)}{unused}.")
        if self.left_out:
            logger.info(f"Skipped files named after another split: {truncate_text(', '.join(self.left_out))}")
        if self.skips:
            log = logger.warning if self.faulty else logger.info
            log(f"{self.origin}: skipped {self.skipped} of {self.rows} rows: {self.describe_reasons()}")
        if self.truncation.rows:
            rows = f"{self.truncation.rows} of {self.rows} rows"
            counts = f"prompts: {self.truncation.prompts}, completions: {self.truncation.completions}"
            logger.info(f"{self.origin}: truncated {rows} to {max_length} tokens ({counts}).")


def escape_surrogates(value: object) -> str:
    """Return `str(value)` in a form that can be encoded as UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()


def describe_skips(reason: str, locations: list[str], max_locations: int = 3) -> str:
    separator = "; " if "," in locations[0] else ", "
    listed = locations if len(locations) <= max_locations else [*locations[:max_locations], "..."]
    return f"{len(locations)} because {reason} ({separator.join(listed)})"


def list_skips(reports: Sequence[LoadReport]) -> list[SkipSummary]:
    return [
        SkipSummary(file=report.origin, reason=reason, count=len(locations), places=locations)
        for report in reports
        for reason, locations in report.skips.items()
    ]
