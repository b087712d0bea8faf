"""A judge decides which of two completions is better, by scoring each or by prompting an LLM with both."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from pipeline.config.schema import PromptFormat
from pipeline.config.scorers import JudgeSettings, ScorerSettings
from pipeline.data.records import Record
from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import Completion
from pipeline.models import loading
from pipeline.rewards.endpoint import EndpointBackend
from pipeline.rewards.llm_judge import JudgeCounts, LLMJudge, LocalBackend
from pipeline.rewards.scorers import Scorer
from pipeline.utils.errors import UserError
from reward_model.metrics import compute_win_credit


class Judge(Protocol):
    def check_completion(self, completion: Completion, /) -> None:
        """Judge a probe completion, so that a misconfigured judge raises before any training or sampling."""

    def compute_credits(self, completions: Sequence[Completion], baselines: Sequence[Completion], /) -> np.ndarray:
        """Return each completion's credit against its baseline: 1 for a win, 0.5 for a tie, 0 for a loss, or NaN."""

    def score_completions(self, completions: Sequence[Completion], /) -> list[float | None] | None:
        """Return None if the judge only compares pairs. An element is None if it could not score that completion."""
        return None

    def get_counts(self) -> JudgeCounts:
        """Return the counters accumulated over all calls."""
        return {}


class ScoringJudge:
    def __init__(self, scorer: Scorer, distributed: DistributedContext) -> None:
        self.scorer = scorer
        self.distributed = distributed
        self._scores: dict[tuple[str, str, bool], float | None] = {}

    def check_completion(self, completion: Completion) -> None:
        self.scorer([completion])

    def score_completions(self, completions: Sequence[Completion]) -> list[float | None]:
        """Scores are cached, so that identical completions tie even if rounding differs between batches."""
        keys = [(repr(completion.prompt.record), completion.text, completion.finished) for completion in completions]
        uncached = {key: item for key, item in zip(keys, completions, strict=True) if key not in self._scores}
        scores = self.distributed.map_sharded(self.scorer, list(uncached.values()))
        self._scores.update(zip(uncached, scores, strict=True))
        return [self._scores[key] for key in keys]

    def compute_credits(self, completions: Sequence[Completion], baselines: Sequence[Completion]) -> np.ndarray:
        scores = np.array(self.score_completions(completions), dtype=float)  # None becomes NaN.
        return compute_win_credit(scores - np.array(self.score_completions(baselines), dtype=float))

    def get_counts(self) -> JudgeCounts:
        return {"truncated": sum(self.distributed.gather_objects(self.scorer.truncated_count))}


def format_judge_name(parts: Sequence[ScorerSettings]) -> str:
    """Return the judge's name for display and for `labelled_by`, such as "org/helpful + -2 x org/toxic"."""
    return " + ".join(part.name if part.weight == 1 else f"{part.weight:g} x {part.name}" for part in parts)


def parse_labeler_names(labelled_by: str) -> list[str]:
    """Return the model and function names in a stored `labelled_by` value. Elsewhere, pass the `ScorerSettings`."""
    return [re.sub(r"^\S+ x ", "", part) for part in labelled_by.split(" + ")]


def _is_llm_judge(part: ScorerSettings) -> bool:
    if not isinstance(part, JudgeSettings) or not part.model:
        return False
    if part.endpoint or part.rubric:
        return True
    config = loading.load_config(part.model)
    return not loading.is_classifier(config) and loading.is_decoder(config)


def open_judge(
    parts: Sequence[ScorerSettings],
    records: Iterable[Record],
    format: PromptFormat,
    distributed: DistributedContext,
    directory: Path | None,
) -> Judge:
    """Return the judge for the prompts in `records`. An LLM judge caches its verdicts in `directory`."""
    if not any(map(_is_llm_judge, parts)):
        # In fp32, because a confident classifier's scores differ by less than the precision of bf16.
        compute = replace(distributed.compute, precision="fp32")
        return ScoringJudge(Scorer(parts, records, format, compute, distributed.token_budget), distributed)
    part = parts[0]
    if len(parts) > 1 or part.weight != 1 or part.label or part.reply_only or not isinstance(part, JudgeSettings):
        raise UserError("An LLM judge cannot be part of a sum, and takes no `weight`, `label` or `reply_only`.")
    backend = EndpointBackend(part) if part.endpoint else LocalBackend(part.name, distributed)
    return LLMJudge(backend, part.rubric, distributed, directory)
