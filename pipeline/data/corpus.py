"""All the records of a run, with the test prompts excluded from the training data."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from pipeline.config.schema import DataSettings, Source
from pipeline.data import splits
from pipeline.data.leakage import remove_leaks
from pipeline.data.loading import load_records
from pipeline.data.mapping import map_table
from pipeline.data.records import Demonstration, Preference, Record, RecordT
from pipeline.data.table import Table
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

LeakFilter = Callable[[Table, Table[Record]], Table]
"""Takes training records of any kind and the test prompts, and returns the records to keep."""


def describe_sources(*choices: Sequence[Source] | None) -> str:
    """Return the names in the first non-empty element of `choices`."""
    return " + ".join(source.name for source in next(filter(None, choices), ()))


def read_and_report(sources: Sequence[Source] | None, kind: type[RecordT]) -> Table[RecordT]:
    table = load_records(sources, kind) if sources else Table.from_entries(kind, [], [])
    for report in table.reports:
        report.log_summary()
    return table


class Corpus:
    """If the recipe names no demonstrations or no prompts, they are derived from the preferences."""

    def __init__(self, data: DataSettings, leak_filter: LeakFilter = remove_leaks) -> None:
        self.data = data
        self._leak_filter = leak_filter
        demonstrations = read_and_report(data.demonstrations, Demonstration)
        preferences = read_and_report(data.preferences, Preference)
        prompts = read_and_report(data.prompts, Record) or splits.deduplicate_prompts(preferences).cast_items(Record)
        test_prompts = read_and_report(data.test_prompts, Record)
        if not test_prompts:
            candidates = splits.drop_dominant_prompts(prompts, [demonstrations, preferences, prompts])
            split = splits.split_table(candidates, data.held_out, data.max_held_out, splits.SplitSalt.TEST)
            test_prompts = split.validation
        self.test_prompts = splits.deduplicate_by_key(test_prompts, test_prompts.content_hashes)
        self._demonstrations = self._exclude_test_prompts(demonstrations, "demonstrations")
        self.preferences = self._exclude_test_prompts(preferences, "preferences")
        self._prompts = prompts

    @cached_property
    def prompts(self) -> Table[Record]:
        """Lazy, so that the prompts are scanned for test prompts only if a stage uses them."""
        prompts = self._exclude_test_prompts(self._prompts, "prompts")
        if len(prompts) > 1 and splits.has_one_prompt(prompts) and splits.has_one_prompt(self.test_prompts):
            logger.warning("All the prompts are the same, so the comparison does not measure generalization.")
        return prompts

    @cached_property
    def demonstrations(self) -> Table[Demonstration]:
        if self.data.demonstrations:
            return self._demonstrations
        origin = describe_sources(self.data.preferences)
        return map_table(self.preferences, Demonstration, lambda record, _: [record.get_winner()], origin, lambda: None)

    @cached_property
    def labeler_counts(self) -> Counter[str | None]:
        return Counter(record.labelled_by for record in self.preferences)

    def _exclude_test_prompts(self, records: Table[RecordT], name: str) -> Table[RecordT]:
        kept = self._leak_filter(records, self.test_prompts)
        if records and not kept:
            raise UserError(f"All the {name} contain a test prompt. Set `data.test_prompts` to different prompts.")
        if len(kept) < len(records) and (self.data.test_prompts or name != "prompts"):
            logger.info(f"Left out {len(records) - len(kept)} of {len(records)} {name} that contain a test prompt.")
        return kept
