"""Create the judge of a comparison, which can be a human judge."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.config.schema import PromptFormat
from pipeline.config.scorers import HUMAN_JUDGE, JudgeSettings, ScorerSettings
from pipeline.data.records import Record
from pipeline.distributed.context import DistributedContext
from pipeline.rewards.judges import Judge, open_judge


def open_comparison_judge(
    parts: Sequence[ScorerSettings],
    records: Iterable[Record],
    format: PromptFormat,
    distributed: DistributedContext,
    directory: Path | None,
) -> Judge:
    """Return a `HumanJudge` for the judge `people`, and otherwise the result of `open_judge`."""
    if [part.model for part in parts] == [HUMAN_JUDGE] and isinstance(parts[0], JudgeSettings):
        from pipeline.annotation.human_judge import HumanJudge  # The web server is slow to import.

        return HumanJudge(parts[0], format, distributed, directory)
    return open_judge(parts, records, format, distributed, directory)
