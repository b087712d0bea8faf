"""`rlhf score`: a reward model's accuracy, calibration and mistakes on preference data."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from accelerate import PartialState

from pipeline.artifacts.run_directory import read_stage_record
from pipeline.config.schema import PromptFormat, Source
from pipeline.config.scorers import ScorerSettings
from pipeline.data.corpus import describe_sources
from pipeline.data.examples import Ranking, encode_rankings
from pipeline.data.load_report import list_skips
from pipeline.data.loading import load_records
from pipeline.data.records import Preference, to_text
from pipeline.data.splits import get_group_keys
from pipeline.data.table import Table
from pipeline.distributed.context import get_default_token_budget
from pipeline.models.loading import suppress_transformers_logging
from pipeline.models.precision import ComputeSettings
from pipeline.rewards.pairwise_metrics import CountedAccuracy, Diagnostics, ScoredPairs
from pipeline.rewards.scorers import ClassifierScorer
from pipeline.utils.errors import UserError
from pipeline.utils.progress import track_progress

_MAX_MISTAKES = 5
_RANKINGS_PER_CHUNK = 64


class Mistake(TypedDict):
    place: str  # the row's location in its file
    confidence: float
    prompt: str
    preferred: str
    scored_higher: str


class ScoreResult(CountedAccuracy, Diagnostics):
    model: str
    trained_on: list[str]
    mistakes: list[Mistake]
    skipped: int
    skips: Sequence[Mapping[str, object]]


@suppress_transformers_logging()
def score_preferences(settings: ScorerSettings, sources: Sequence[Source], format: PromptFormat) -> ScoreResult:
    records = load_records(sources, Preference)
    device = PartialState().device
    # In fp32, because bf16 would reorder close scores, differently on different machines.
    scorer = ClassifierScorer(settings, format, ComputeSettings(device, "fp32"), get_default_token_budget(device))
    rankings = encode_rankings(records, scorer.encoder, scorer.max_length, describe_sources(sources))
    reports = [*records.reports, *rankings.reports]
    for report in reports:
        report.log_summary(scorer.max_length)
    if all(len(set(ranking.ranks)) == 1 for ranking in rankings):
        raise UserError(f"{describe_sources(sources)} has only ties, so accuracy is undefined.")

    scores = []
    starts = range(0, len(rankings), _RANKINGS_PER_CHUNK)
    with track_progress("scoring", len(starts)) as advance_progress:
        for start in starts:
            scores += scorer.compute_raw_scores(list(rankings[start : start + _RANKINGS_PER_CHUNK]))
            advance_progress("")
    pairs = ScoredPairs.from_rankings(rankings, get_group_keys(rankings).tolist(), scores)
    return {
        "model": settings.name,
        "pairs": len(pairs),
        **pairs.compute_accuracy(),
        "trained_on": _find_training_sources(settings.name, sources),
        **pairs.compute_diagnostics(),
        "mistakes": list(_iter_mistakes(pairs, rankings, records)),
        "skipped": sum(report.skipped for report in reports),
        "skips": list_skips(reports),
    }


def _iter_mistakes(pairs: ScoredPairs, rankings: Table[Ranking], records: Table[Preference]) -> Iterator[Mistake]:
    """Yield up to `_MAX_MISTAKES` misordered pairs, the most confident first."""
    misordered = pairs.select_pairs(pairs.score_gaps < 0)
    for index in misordered.score_gaps.argsort(stable=True)[:_MAX_MISTAKES].tolist():
        ranking_index, winner, loser = misordered.source_indices[index].tolist()
        record = records.find_source_item(rankings, ranking_index)
        yield {
            "place": rankings.get_entry(ranking_index)[0],
            "confidence": (-misordered.score_gaps[index]).sigmoid().item(),
            "prompt": to_text(record.prompt),
            "preferred": record.responses[winner],
            "scored_higher": record.responses[loser],
        }


def _find_training_sources(model: str, sources: Sequence[Source]) -> list[str]:
    """Return the names of the `sources` that `model` was trained on, if it is still in its run directory."""
    recipe = read_stage_record(Path(model).resolve().parent).get("recipe", {}) if Path(model).is_dir() else {}
    trained = [(item["path"], item["split"], item["sheet"]) for item in recipe.get("data", {}).get("preferences") or ()]
    return [source.name for source in sources if (source.path, source.split, source.sheet) in trained]
