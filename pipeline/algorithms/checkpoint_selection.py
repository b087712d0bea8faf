"""Stop conditions and checkpoint selection, as pure functions of PPO's validation results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from pipeline.algorithms.kl import KL_TARGET_TOLERANCE
from pipeline.artifacts.records import ValidationResult
from pipeline.config.schema import PpoSettings, StopReason
from pipeline.generation.text_metrics import TextMetrics, detect_collapse

# A reward function is written to change length or style. A classifier's preference for either is reward hacking.
_STYLE_CONDITIONS: tuple[StopReason, ...] = ("long", "short", "sameness")
_STOP_METRICS = ("reply_length", "characters", "finished", "empty", "repetition", "stutter", "sameness", "kl")


@dataclass(frozen=True)
class SelectionCriteria:
    settings: PpoSettings
    results: Sequence[ValidationResult]  # All results so far, from step 0.
    score_std: float  # The unit of the penalties.

    @property
    def start(self) -> ValidationResult:
        return self.results[0]

    def find_stop_reasons(self, result: ValidationResult | TextMetrics) -> dict[StopReason, str]:
        """Return a description of each stop condition that `result` meets."""
        metrics = cast(TextMetrics, result)
        settings = self.settings
        ignored = set(settings.guard.ignore)
        if any(part.function for part in settings.reward):
            ignored.update(_STYLE_CONDITIONS)
        if all(part.function for part in settings.reward) and not settings.guard.max_kl:
            ignored.add("kl")  # The default budget limits how far a reward model is trusted.
        reasons = detect_collapse(metrics, cast(TextMetrics, self.start), settings.max_new_tokens)
        budget = settings.compute_kl_budget(max(metrics["reply_length"], self.start["reply_length"]))
        if metrics["kl"] > budget:
            reasons["kl"] = f"KL per sequence is {metrics['kl']:.1f} nats, over the budget of {budget:.3g}"
        return {condition: text for condition, text in reasons.items() if condition not in ignored}

    def has_collapsed(self, result: ValidationResult | TextMetrics) -> bool:
        """Whether `result` meets a stop condition other than the KL budget."""
        return bool(self.find_stop_reasons(result).keys() - {"kl"})

    def exceeds_target(self, kl: float) -> bool:
        return kl > (1 + KL_TARGET_TOLERANCE) * (self.settings.kl_target or math.inf)

    def is_degenerating(self, result: ValidationResult) -> bool:
        """Whether twice the change since step 0 would meet a stop condition other than the KL budget."""
        start = cast(TextMetrics, self.start)
        doubled = {name: 2 * cast(TextMetrics, result)[name] - start[name] for name in _STOP_METRICS}
        return self.has_collapsed(doubled)

    def compute_kl_penalty(self, result: ValidationResult) -> float:
        """In score units, and at the recipe's `kl_coef`, not the adapted one, so that all steps compare."""
        return self.score_std * self.settings.kl_coef * max(0.0, result["kl"])  # An estimate can be negative.

    def compute_truncation_penalty(self, result: ValidationResult) -> float:
        """In score units."""
        return self.score_std * self.settings.unfinished_penalty * (1 - result["finished"])

    def compute_reward(self, result: ValidationResult) -> float | None:
        """The score minus both penalties. None if no completion was scored."""
        return None if result["score"] is None else result["score"] - self._compute_penalties(result)

    def compute_imputed_score(self, result: ValidationResult) -> float:
        """The mean over all completions, with an unscored one at the lowest score of any validation.

        Means over the scored completions alone do not compare: one high score would outrank many good ones.
        """
        lowest = min((score for other in self.results if (score := other.get("min_score")) is not None), default=0.0)
        if result["score"] is None:
            return lowest
        return result["score"] - result.get("unscored", 0.0) * (result["score"] - lowest)

    def has_improved(self, result: ValidationResult) -> bool:
        """A lower truncation penalty breaks a tie, and never makes up for a lower score."""
        if self.settings.guard.judge:
            return result.get("win_rate", 0.0) > 0.5
        if result["score"] is None:
            return False
        gain = round((self.compute_imputed_score(result) - self.compute_imputed_score(self.start)) / self.score_std, 9)
        return gain > 0 if gain else self._compute_penalties(result) < self._compute_penalties(self.start)

    def find_best_result(self, results: Sequence[ValidationResult]) -> ValidationResult | None:
        """By the score minus both penalties, among those within a standard error of the best with no KL penalty.

        The KL penalty thus decides between scores that validation cannot tell apart, and discards no real gain.
        Under `kl_target` the latest of them wins instead, and a step over the target is only a fallback.
        """
        if results and self.settings.kl_target:
            on_target = [result for result in results if not self.exceeds_target(result["kl"])]
            results = on_target or [min(results, key=lambda result: result["kl"])]
        if not results or self.settings.guard.judge:
            return max(results, key=lambda result: result["win_rate"], default=None)
        best_score = max(map(self._compute_ranking_score, results))
        standard_error = self.score_std / math.sqrt(self.settings.guard.replies)
        if self.settings.kl_target:  # The threshold is that of the peak, even if its weights were dropped.
            eligible = [
                item for item in self.results if not (self.exceeds_target(item["kl"]) or self.has_collapsed(item))
            ]
            peak = max(map(self._compute_ranking_score, [*results, *eligible]))
            threshold = min(best_score, peak - standard_error)
            return next(result for result in reversed(results) if self._compute_ranking_score(result) >= threshold)
        threshold = best_score - standard_error
        close_results = [result for result in results if self._compute_ranking_score(result) >= threshold]
        return max(
            close_results, key=lambda result: self.compute_imputed_score(result) - self._compute_penalties(result)
        )

    def _compute_ranking_score(self, result: ValidationResult) -> float:
        return self.compute_imputed_score(result) - self.compute_truncation_penalty(result)

    def _compute_penalties(self, result: ValidationResult) -> float:
        return self.compute_kl_penalty(result) + self.compute_truncation_penalty(result)


def find_candidates(
    results: Sequence[ValidationResult], criteria: SelectionCriteria
) -> tuple[ValidationResult | None, ValidationResult | None]:
    """The best improved result that meets no stop condition, and the best of those that is not degenerating."""
    healthy = [result for result in results if not criteria.find_stop_reasons(result)]
    improved = list(filter(criteria.has_improved, healthy))
    stable = [result for result in improved if not criteria.is_degenerating(result)]
    return criteria.find_best_result(improved), criteria.find_best_result(stable)


def select_checkpoint(results: Sequence[ValidationResult], criteria: SelectionCriteria) -> ValidationResult:
    """`results` are those whose weights are available, in order, ending with the last step's.

    If the run collapsed, or stopped on its way to collapse, that was reward hacking, and the highest reward is merely
    the nearest to it. A step that exceeds the KL budget is selected only if no step within it improved.
    """
    best, best_stable = find_candidates(results, criteria)
    stopped_degenerating = criteria.find_stop_reasons(results[-1]) and criteria.is_degenerating(results[-1])
    if stopped_degenerating or any(map(criteria.has_collapsed, criteria.results)):
        best = best_stable or best
    improved = filter(criteria.has_improved, results)
    over_budget = [result for result in improved if criteria.find_stop_reasons(result).keys() == {"kl"}]
    return best or min(over_budget, key=lambda result: result["kl"], default=criteria.start)
