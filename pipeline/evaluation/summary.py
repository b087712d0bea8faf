"""The schemas of summary.json and replies.jsonl. docs/comparing.md defines each field."""

from typing import Any, NotRequired, TypedDict

from pipeline.artifacts.records import StageResults
from pipeline.data.records import Prompt
from pipeline.generation.completions import CompletionText
from pipeline.rewards.llm_judge import JudgeCounts


class WinRate(TypedDict):
    """A win rate and its 95% confidence interval. All are None if the judge failed on every pair."""

    win_rate: float | None
    low: float | None
    high: float | None


class Outcomes(WinRate):
    wins: int
    ties: int
    losses: int
    prompts: int
    failures: int


class Comparison(Outcomes):
    model: str
    baseline: str
    judge: str
    independent: bool
    length_controlled: WinRate


class Rating(TypedDict):
    model: str
    rating: float
    low: float
    high: float
    judge: str
    independent: bool


class MethodComparison(Comparison):
    kl: float | None
    seconds: float


class RoundComparison(Comparison):
    round: int
    labels: str
    rating: float


class CheckpointOutcomes(Outcomes):
    step: int
    kl: float


class ModelMetrics(TypedDict):
    path: str
    reply_length: float
    characters: float
    finished: float
    empty: float
    repetition: float
    stutter: float
    sameness: float
    bits_per_byte: float | None
    kl: float | None
    judge_score: float | None
    trained_prompts: NotRequired[int | None]


class JudgeSummary(JudgeCounts):
    name: str
    independent: bool
    part_played: str | None
    rubric: str | None


class Summary(TypedDict):
    """The optional fields are present after `rlhf run`."""

    verdict: str
    caveats: list[str]
    comparisons: list[Comparison]
    ratings: list[Rating]
    models: dict[str, ModelMetrics]
    reference: str
    distinct_prompts: int
    judge: JudgeSummary
    sampling: dict[str, Any]  # The fields of `SamplingConfig`.
    stages: NotRequired[dict[str, StageResults]]
    methods: NotRequired[list[MethodComparison]]
    rounds: NotRequired[list[RoundComparison]]
    checkpoints: NotRequired[list[CheckpointOutcomes]]


class CompletionRow(CompletionText):
    model: str
    prompt: Prompt
    finished: bool
    score: float | None
    against: dict[str, float | None]
