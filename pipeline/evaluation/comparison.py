"""Judge the completions of each pair of models, and compute win rates and ratings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import cast

import numpy as np

from pipeline.config.scorers import HUMAN_JUDGE, ScorerSettings
from pipeline.data.splits import hash_prompt
from pipeline.evaluation.evaluator import ModelOutputs
from pipeline.evaluation.sampling import SamplingConfig
from pipeline.evaluation.statistics import estimate_length_controlled_rate, fit_bradley_terry
from pipeline.evaluation.summary import Comparison, CompletionRow, ModelMetrics, Outcomes, Rating, Summary, WinRate
from pipeline.generation.text_metrics import compute_text_metrics
from pipeline.models.provenance import Role
from pipeline.rewards.judges import Judge, format_judge_name
from pipeline.rewards.normalization import compute_mean_score
from pipeline.utils.errors import UserError
from reward_model.metrics import Estimate, estimate_rate

Credits = dict[tuple[str, str], np.ndarray]
"""For each (model, baseline), the model's credit per prompt: 1, 0.5, 0, or NaN if the judge failed. [prompts]"""


@dataclass(frozen=True)
class JudgeSpec:
    """A judge that is loaded on demand, so that it is never in memory together with a sampled model."""

    scorers: Sequence[ScorerSettings]  # As the user wrote them.
    role: Role | None  # Its role in training the compared models. None if it is independent.
    load: Callable[[], Judge]


@dataclass(frozen=True)
class ComparisonResult:
    summary: Summary
    rows: dict[str, list[CompletionRow]]  # By model, in prompt order.
    judge: JudgeSpec
    display_names: Mapping[str, str]  # The name of each model in text. JSON uses the keys.

    def format_pair(self, comparison: Comparison) -> str:
        return f"{self.display_names[comparison['model']]} against {self.display_names[comparison['baseline']]}"


def _serialize_rate(estimate: Estimate | None) -> WinRate:
    win_rate, low, high = estimate or (None, None, None)
    return {"win_rate": win_rate, "low": low, "high": high}


def compute_outcomes(credits: np.ndarray) -> Outcomes:
    """Return the win rate and the counts of `credits`, which is NaN where the judge failed. [prompts]"""
    wins, ties, losses = (int((credits == credit).sum()) for credit in (1, 0.5, 0))
    count = wins + ties + losses
    rate = _serialize_rate(estimate_rate(wins, losses, ties) if count else None)
    return {**rate, "wins": wins, "ties": ties, "losses": losses, "prompts": count, "failures": len(credits) - count}


def has_verdict(comparison: Comparison) -> bool:
    """Whether the judged pairs are representative.

    Annotators who stop early leave a random sample. Other judges fail systematically, for example on long pairs.
    """
    is_representative = comparison["judge"] == HUMAN_JUDGE or comparison["failures"] <= comparison["prompts"]
    return comparison["prompts"] > 0 and is_representative


def _compute_length_controlled_rate(credits: np.ndarray, model: ModelOutputs, baseline: ModelOutputs) -> WinRate:
    pairs = zip(model.completions, baseline.completions, strict=True)
    length_gaps = np.array([len(first.answer) - len(second.answer) for first, second in pairs])
    mask = ~np.isnan(credits)
    return _serialize_rate(estimate_length_controlled_rate(credits[mask], length_gaps[mask]) if mask.any() else None)


def _fit_ratings(names: list[str], credits: Credits, reference: str) -> list[tuple[str, Estimate]]:
    """Rate the models that `credits` connects to `reference`, best first. Any other would get only the prior."""
    connected = {reference}
    for _ in names:
        connected |= {name for pair in credits if not connected.isdisjoint(pair) for name in pair}
    if len(names) < 3 or len(connected) < 2:
        return []
    names = [name for name in names if name in connected]
    credits = {pair: values for pair, values in credits.items() if connected.issuperset(pair)}
    index_pairs = [(names.index(model), names.index(baseline)) for model, baseline in credits]
    ratings = fit_bradley_terry(index_pairs, np.stack(list(credits.values())), names.index(reference))
    return sorted(zip(names, ratings, strict=True), key=lambda item: -item[1].value)


def _compute_credits(judge: Judge, outputs: dict[str, ModelOutputs], reference: str) -> Credits:
    """Judge each model against each earlier one. The pairs whose baseline is `reference` come first."""
    names = list(outputs)
    pairs = list(combinations(reversed(names), 2))
    pairs.sort(key=lambda pair: names.index(pair[0]) if pair[1] == reference else len(names))
    completions = [completion for model, _ in pairs for completion in outputs[model].completions]
    baselines = [completion for _, baseline in pairs for completion in outputs[baseline].completions]
    return dict(zip(pairs, judge.compute_credits(completions, baselines).reshape(len(pairs), -1), strict=True))


def _compute_model_metrics(output: ModelOutputs, scores: list[float | None] | None) -> ModelMetrics:
    metrics = {"path": output.path, **compute_text_metrics(output.completions), "bits_per_byte": output.bits_per_byte}
    return cast(ModelMetrics, metrics | {"kl": output.kl, "judge_score": compute_mean_score(scores or ())})


def _build_rows(
    name: str, output: ModelOutputs, scores: list[float | None] | None, credits: Credits
) -> list[CompletionRow]:
    against = {baseline: values.tolist() for (model, baseline), values in credits.items() if model == name}
    return [
        {
            "model": name,
            "prompt": completion.prompt.record.prompt,
            **completion.get_text_fields(),
            "finished": completion.finished,
            "score": scores[index] if scores else None,
            "against": {other: None if np.isnan(values[index]) else values[index] for other, values in against.items()},
        }
        for index, completion in enumerate(output.completions)
    ]


def judge_outputs(
    outputs: dict[str, ModelOutputs], reference: str, sampling: SamplingConfig, spec: JudgeSpec
) -> tuple[Summary, dict[str, list[CompletionRow]]]:
    """Return the summary, with `verdict` and `caveats` still empty, and each model's rows of replies.jsonl."""
    judge = spec.load()
    scores = {name: judge.score_completions(output.completions) for name, output in outputs.items()}
    credits = _compute_credits(judge, outputs, reference)
    # An LLM or human judge can be retried. A score of None is final, and is reported as a failure.
    if scores[reference] is None and np.isnan(list(credits.values())).all():
        pair_count = sum(map(len, credits.values()))
        failure_counts = judge.get_counts().get("failure_causes", {})
        causes = "".join(f" On {count}, {cause}." for cause, count in failure_counts.items())
        raise UserError(
            f"The judge gave no verdict on any of {pair_count} pairs.{causes} Run the command again to retry."
        )

    judge_name = format_judge_name(spec.scorers)
    is_independent = spec.role is None
    comparisons: dict[tuple[str, str], Comparison] = {}
    for (model, baseline), values in credits.items():
        comparisons[model, baseline] = {
            "model": model,
            "baseline": baseline,
            "judge": judge_name,
            "independent": is_independent,
            **compute_outcomes(values),
            "length_controlled": _compute_length_controlled_rate(values, outputs[model], outputs[baseline]),
        }
    rated_credits = {pair: credits[pair] for pair in credits if has_verdict(comparisons[pair])}
    summary: Summary = {
        "verdict": "",
        "caveats": [],
        "comparisons": list(comparisons.values()),
        "ratings": [
            Rating(model=name, rating=rating, low=low, high=high, judge=judge_name, independent=is_independent)
            for name, (rating, low, high) in _fit_ratings(list(outputs), rated_credits, reference)
        ],
        "models": {name: _compute_model_metrics(output, scores[name]) for name, output in outputs.items()},
        "reference": reference,
        "distinct_prompts": len({hash_prompt(sample.prompt.record) for sample in outputs[reference].completions}),
        "judge": {
            "name": judge_name,
            "independent": is_independent,
            "part_played": spec.role.value if spec.role else None,
            "rubric": getattr(judge, "rubric", None),
            **judge.get_counts(),
        },
        "sampling": asdict(sampling),
    }
    return summary, {name: _build_rows(name, output, scores[name], credits) for name, output in outputs.items()}
