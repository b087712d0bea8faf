"""Early stopping (`ppo.guard`): validate the policy, roll back or stop on reward hacking, keep the best weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import cast

import numpy as np

from pipeline.algorithms.checkpoint_selection import SelectionCriteria, find_candidates, select_checkpoint
from pipeline.algorithms.ppo import PPOTrainer
from pipeline.artifacts.records import Rollback, StageResults, ValidationResult
from pipeline.data.examples import EncodedPrompt
from pipeline.generation.completions import Completion
from pipeline.generation.text_metrics import compute_text_metrics
from pipeline.models.causal_lm import CausalLM
from pipeline.rewards.judges import Judge
from pipeline.rewards.normalization import compute_mean_score
from pipeline.training.loop import StateDict
from pipeline.training.optimization import Metrics
from pipeline.training.snapshots import WeightSnapshots
from pipeline.utils.logging import DIM, logger
from pipeline.utils.seeds import SeedStream

_LOGGED_TEXT_METRICS = ("reply_length", "finished", "repetition", "stutter", "sameness")
_LOGGED_METRICS = ("score", "reward", "kl", *_LOGGED_TEXT_METRICS, "win_rate", "unscored")
_VALIDATIONS_PER_KL_BUDGET = 4
ROLLBACK_FACTOR = 2  # Divides the learning rate, and multiplies a fixed KL coefficient.


def format_score(score: float | None, score_std: float = 0.0) -> str:
    """Use four significant digits, and more where an offset would hide a difference of the size of `score_std`."""
    if score is None:
        return "None"
    offset_digits = max(0, int(math.log10(abs(score) / score_std))) if score and score_std else 0
    return f"{score:z.{4 + offset_digits}g}"


@dataclass
class EarlyStopping:
    """Stop conditions are evaluated under the current settings, so a stopped run resumes once they no longer apply."""

    trainer: PPOTrainer
    prompts: Sequence[EncodedPrompt]
    steps: int
    judge: Judge | None = None
    judge_hash: str | None = None

    def __post_init__(self) -> None:
        self.results: list[ValidationResult] = []
        self.rollbacks: list[Rollback] = []
        self.snapshots = WeightSnapshots(self.trainer.model.policy.model, self.trainer.distributed.is_main)

    @property
    def criteria(self) -> SelectionCriteria:
        return SelectionCriteria(self.trainer.settings, self.results, self.trainer.normalizer.initial_std or 1.0)

    def state_dict(self) -> StateDict:
        return {"checks": self.results, "rollbacks": self.rollbacks}

    def load_state_dict(self, state: StateDict) -> None:
        self.results = state["checks"]
        self.rollbacks = state["rollbacks"]

    def should_stop(self) -> bool:
        return self._has_stop_reasons() and not self._can_roll_back()

    def _has_stop_reasons(self) -> bool:
        """Whether the last validation met a stop condition that no rollback has handled."""
        last = self.results[-1]
        is_handled = any(rollback["step"] == last["step"] for rollback in self.rollbacks)
        return bool(self.criteria.find_stop_reasons(last)) and not is_handled

    def _can_roll_back(self) -> bool:
        """The KL budget is a limit and not a failure, so reaching it ends the run."""
        has_attempts = len(self.rollbacks) < self.trainer.settings.guard.max_rollbacks
        return has_attempts and self.criteria.has_collapsed(self.results[-1])

    def roll_back_if_collapsed(self, current_step: int) -> bool:
        """Reset the policy to the best checkpoint that is not degenerating. Call it after `update_snapshots`.

        The step count continues, so the run gets new prompts and random numbers, and takes no longer.
        """
        if not self._has_stop_reasons():
            return False
        trainer = self.trainer
        _, best_stable = find_candidates(self._list_available_results(), self.criteria)
        restored_step = best_stable["step"] if best_stable else 0
        policy = trainer.model.policy
        trainer.load_policy_weights(lambda: self.snapshots.get_weights(restored_step) or policy.load_initial_weights())
        trainer.optimizer.reset_adam_states()
        trainer.kl_controller.reset_coefficient(ROLLBACK_FACTOR)
        reasons = self.criteria.find_stop_reasons(self.results[-1])
        self.rollbacks.append({"step": self.results[-1]["step"], "restored_step": restored_step, "alarms": [*reasons]})
        logger.warning(
            f"Rolled back from step {current_step} to step {restored_step}, and divided the learning rate by "
            f"{ROLLBACK_FACTOR} ({len(self.rollbacks)} of {trainer.settings.guard.max_rollbacks} rollbacks): "
            f"{'; '.join(reasons.values())}."
        )
        return True

    def prepare_baseline(self, current_step: int) -> None:
        """Validate step 0. On resuming with other prompts or another judge, validate every candidate again."""
        start = self.results[0] if self.results else None
        if not start or len(start["replies"]) != len(self.prompts) or start.get("judge") != self.judge_hash:
            self.results.clear()
            for step in sorted({0, *self.snapshots.by_step, current_step}):
                self._validate_step(step, None if step == current_step else self._load_snapshot(step))
        elif self.results[-1]["step"] < current_step and (current_step == self.steps or self._has_stop_reasons()):
            self._validate_step(current_step)

    def update_snapshots(self, current_step: int) -> None:
        """Call it before each step: validated weights are copied only when they are about to change."""
        if self.results[-1]["step"] == current_step:
            candidates = find_candidates(self._list_available_results(), self.criteria)
            self.snapshots.keep_steps([result["step"] for result in candidates if result], current_step)

    def validate_if_due(self, step: int, completions: Sequence[Completion], kl: float) -> Metrics:
        """`step` is the number of completed steps. `completions` and `kl` are those of the last rollout."""
        settings = self.trainer.settings
        last = self.results[-1]
        if self.rollbacks and self.rollbacks[-1]["step"] == last["step"]:
            restored_step = self.rollbacks[-1]["restored_step"]
            last = next((result for result in self.results if result["step"] == restored_step), self.results[0])
        validation_count = 2 if settings.kl_target else 6
        interval = settings.guard.every or settings.eval_every or min(max(round(self.steps / validation_count), 2), 20)
        is_scheduled = step % interval == 0 or step == self.steps
        is_early = step < interval and step.bit_count() == 1  # So that an early stop has a checkpoint to select.
        max_kl_increase = settings.compute_kl_budget(last["reply_length"]) / _VALIDATIONS_PER_KL_BUDGET
        has_drifted = kl > min(last["kl"] + max_kl_increase, 2 * max(last["kl"], 1.0))
        is_unbounded = not settings.kl_target  # A target limits how far the policy moves between validations.
        stop_reasons = self.criteria.find_stop_reasons({**compute_text_metrics(completions), "kl": kl})
        is_due = is_scheduled or stop_reasons or (is_unbounded and (is_early or has_drifted))
        return self._validate_step(step) if is_due else {}

    def _list_available_results(self) -> list[ValidationResult]:
        return [result for result in self.results[:-1] if result["step"] in self.snapshots.by_step] + self.results[-1:]

    def _load_snapshot(self, step: int) -> CausalLM:
        policy = self.trainer.model.policy
        load_model = partial(policy.build_merged_model, self.snapshots.get_weights(step))
        return CausalLM(load_model, policy.chat, self.trainer.distributed.compute, frozen=True)

    def _measure_kl(self, completions: list[Completion]) -> float:
        reference_logprobs = self.trainer.run_forward(self.trainer.reference_model, completions).sum(1).tolist()
        kl = fmean(sum(completion.logprobs) for completion in completions) - fmean(reference_logprobs)
        if not math.isfinite(kl):
            raise self.trainer.optimizer.build_divergence_error("The policy's KL is not finite.")
        return kl

    def _validate_step(self, step: int, policy: CausalLM | None = None) -> Metrics:
        """Every validation uses the same random numbers, so that only the policy differs."""
        trainer = self.trainer
        seed = (trainer.seed, SeedStream.VALIDATION)
        completions = trainer.sample_completions(policy or trainer.model.policy, self.prompts, seed)
        scores = trainer.distributed.map_sharded(trainer.scorer, completions)
        values = {
            "step": step,
            **compute_text_metrics(completions),
            "score": compute_mean_score(scores),
            "min_score": min((score for score in scores if score is not None), default=None),
            "unscored": scores.count(None) / len(scores),
            "kl": self._measure_kl(completions) if step else 0.0,
            "judge": self.judge_hash,
            "replies": [{"text": item.text, "ids": item.ids, "finished": item.finished} for item in completions],
        }
        if self.judge:
            values |= self._judge_completions(self.judge, completions) if step else {"win_rate": 0.5}
        result = cast(ValidationResult, values)
        self.results.append(result)

        status = "; ".join(self.criteria.find_stop_reasons(result).values()) or "healthy"
        summary = f"{self._describe_score(result)}, KL {result['kl']:z.1f}, {result['finished']:.0%} finished"
        logger.info(f"  validation at step {step}: {summary}; {status}", extra=DIM)
        metrics = values | {"reward": self.criteria.compute_reward(result)}
        logged = {f"validation_{name}": metrics.get(name) for name in _LOGGED_METRICS}
        return {name: value for name, value in logged.items() if isinstance(value, float)}

    def _judge_completions(self, judge: Judge, completions: Sequence[Completion]) -> dict[str, float]:
        stored = zip(completions, self.results[0]["replies"], strict=True)
        credits = judge.compute_credits(completions, [replace(item, **fields) for item, fields in stored])
        failures = int(np.isnan(credits).sum())
        if failures > len(credits) / 2:
            logger.warning(
                f"`ppo.guard.judge` failed on {failures} of {len(credits)} pairs, so this step cannot be selected."
            )
            return {"failures": failures}
        return {"win_rate": float(np.nanmean(credits)), "failures": failures}

    def build_log(self) -> list[ValidationResult]:
        """Return the lines of validation.jsonl."""
        lines = [result.copy() for result in self.results]
        for line in lines:
            line["reward"] = self.criteria.compute_reward(line)
            line["alarms"] = self.criteria.find_stop_reasons(line)
        lines[0]["prompts"] = [asdict(prompt.record) for prompt in self.prompts]
        return lines

    def summarize_selection(self) -> StageResults:
        """Return the selected step with its validation metrics, and the reason for selecting it."""
        criteria = self.criteria
        selected = select_checkpoint(self._list_available_results(), criteria)
        stop_reasons = criteria.find_stop_reasons(self.results[-1])
        reason = self._describe_selection(selected)
        if stop_reasons:
            last_step = self.results[-1]["step"]
            reason = f"Stopped at step {last_step} of {self.steps}: {'; '.join(stop_reasons.values())}. {reason}"
        return {
            "step": selected["step"],
            "score": selected["score"],
            "kl": selected["kl"],
            "finished": selected["finished"],
            "reply_length": selected["reply_length"],
            "score_before": criteria.start["score"],
            "kl_penalty": criteria.compute_kl_penalty(selected),
            "truncation_penalty": criteria.compute_truncation_penalty(selected),
            "truncation_penalty_before": criteria.compute_truncation_penalty(criteria.start),
            "rollbacks": self.rollbacks,
            "alarms": list(stop_reasons),
            "reason": reason,
        }

    def _describe_score(self, result: ValidationResult) -> str:
        unscored = f" with {result['unscored']:.0%} unscored" if result.get("unscored") else ""
        return f"score {format_score(result['score'], self.criteria.score_std)}{unscored}"

    def _describe_selection(self, selected: ValidationResult) -> str:
        criteria = self.criteria

        def describe_result(result: ValidationResult) -> str:
            win_rate = f"win rate {result['win_rate']:.0%} under `ppo.guard.judge`, " if "win_rate" in result else ""
            return (
                f"{win_rate}{self._describe_score(result)}, "
                f"KL penalty {format_score(criteria.compute_kl_penalty(result))}, "
                f"truncation penalty {format_score(criteria.compute_truncation_penalty(result))}"
            )

        start = describe_result(criteria.start)
        if not selected["step"]:
            last = self.results[-1]
            return (
                f"No healthy checkpoint improved on step 0 ({start}); step {last['step']} has "
                f"{describe_result(last)}. Saved the starting model."
            )
        note = " No validated step within the KL budget improved." if criteria.find_stop_reasons(selected) else ""
        return f"Selected step {selected['step']} ({describe_result(selected)}) over step 0 ({start}).{note}"
