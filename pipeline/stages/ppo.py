"""The policy gradient stage: connects the models, the reward and the prompts to `PPOTrainer`."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from pipeline.algorithms.actor_critic import ActorCritic, ValueModel, can_be_value_model, create_value_head
from pipeline.algorithms.early_stopping import ROLLBACK_FACTOR, EarlyStopping, format_score
from pipeline.algorithms.kl import KL_TARGET_TOLERANCE
from pipeline.algorithms.kl_target import KLTargetSchedule
from pipeline.algorithms.ppo import PPOTrainer, StepResult, average_metrics
from pipeline.artifacts.records import StageResults
from pipeline.artifacts.run_directory import VALIDATION_FILE
from pipeline.artifacts.stage_cache import fingerprint_scorer
from pipeline.config.schema import PpoSettings
from pipeline.data.batching import count_epoch_steps, get_stream_batch
from pipeline.data.corpus import Corpus, describe_sources
from pipeline.data.encoding import TokenSequence
from pipeline.data.records import to_messages
from pipeline.data.splits import SplitSalt, split_table
from pipeline.distributed.context import DistributedContext
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import get_saved_format, load_config
from pipeline.models.provenance import Role, collect_scorer_provenance
from pipeline.rewards.reward_samples import RewardSamples
from pipeline.stages.base import PolicySettings, ScorerFactory, build_policy_metadata, resumes_without_token_rows
from pipeline.stages.sft import SftStage, build_lm_loss
from pipeline.training.loop import LoopSettings, TrainingTask, run_training_loop
from pipeline.training.optimization import LossTerm, Metrics
from pipeline.utils.atomic_io import write_jsonl
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value
from pipeline.utils.logging import DIM, logger, truncate_text
from pipeline.utils.model_identity import identify_model
from reward_model.head import ScalarHead

DEFAULT_LEARNING_RATE = 2e-5
_SAMPLE_LOG_COUNT = 5  # Times per run that example completions are logged.
_MIN_VALIDATION_PROMPTS = 8  # With fewer, validation would measure those prompts more than the policy.


def _prepare_step(
    trainer: PPOTrainer, early_stopping: EarlyStopping | None, schedule: KLTargetSchedule | None, step: int
) -> None:
    """Roll back if the policy has collapsed, and scale the learning rate that the training loop has set."""
    scale = schedule.rate_controller.scale if schedule else 1.0
    if early_stopping:
        early_stopping.update_snapshots(step)
        if early_stopping.roll_back_if_collapsed(step) and schedule:
            schedule.record_rollback()
        scale /= ROLLBACK_FACTOR ** len(early_stopping.rollbacks)
    trainer.optimizer.set_learning_rate(scale * trainer.optimizer.get_learning_rate())


class PpoStage:
    def __init__(self, settings: PpoSettings, corpus: Corpus, policy: PolicySettings, scorers: ScorerFactory) -> None:
        self.name = settings.algorithm.upper()
        if not corpus.prompts:
            raise UserError(f"{self.name} needs `data.prompts`, or `data.preferences` to take prompts from.")
        self.settings = settings
        self.corpus = corpus
        self.policy = policy
        self.scorers = scorers
        self.start_model = scorers.models.sft
        self.reward_parts = scorers.models.resolve_scorers(settings.reward)
        self.judge_parts = scorers.models.resolve_scorers(settings.guard.judge)
        self.scorer_parts = {"reward": self.reward_parts, "judge": self.judge_parts}  # By their key in `get_inputs`.
        scorer_models = [part.model for part in self.reward_parts + self.judge_parts if part.model]
        self.input_models = [self.start_model, *scorer_models]
        origin = describe_sources(corpus.data.prompts, corpus.data.preferences)
        self.all_prompts = policy.encode_prompts(corpus.prompts, origin)
        scorers.check_scorer(self.reward_parts, self.all_prompts, "ppo.reward")
        if self.judge_parts and settings.guard.enabled:
            scorers.check_scorer(self.judge_parts, self.all_prompts, "ppo.guard.judge")
        self.prompts_per_step = settings.batch_size // settings.group_size
        self._split_prompts(settings.guard.replies if settings.guard.enabled else 0)
        if settings.algorithm == "ppo" and settings.critic_warmup >= self.steps:
            raise UserError(f"`ppo.critic_warmup` takes all {self.steps} steps, so the policy would never be trained.")
        if settings.kl_target and settings.kl_coef != PpoSettings().kl_coef:
            logger.warning("`ppo.kl_target` sets the KL coefficient. To use `ppo.kl_coef`, set ppo.kl_target=null.")
        if settings.lm_coef and not corpus.demonstrations:
            raise UserError("`ppo.lm_coef` weights a loss on `data.demonstrations`, and there are none.")
        self.demonstrations = (
            SftStage(settings, corpus, policy, self.start_model).examples if settings.lm_coef else None
        )

    def _split_prompts(self, validation_limit: int) -> None:
        split = split_table(self.all_prompts, self.corpus.data.held_out, validation_limit, SplitSalt.PPO_VALIDATION)
        has_validation = len(split.validation) >= _MIN_VALIDATION_PROMPTS
        self.validation_limit = validation_limit
        self.prompts = split.train if has_validation else self.all_prompts
        self.validation = split.validation if has_validation else self.all_prompts[:0]
        self.steps = self.settings.max_steps or count_epoch_steps(len(self.prompts), self.prompts_per_step)

    def copy_with_split(self, validation_limit: int) -> Self:
        """A resumed run keeps the validation prompts that it started with, even if `ppo.guard` has changed."""
        stage = copy.copy(self)
        stage._split_prompts(validation_limit)
        return stage

    def open_reward_samples(self, directory: Path) -> RewardSamples:
        """Only functions named as `file.py:name` are sampled. A function object always counts as changed."""
        parts = [part for part in self.reward_parts if isinstance(part.function, str)]
        records = self.corpus.prompts if parts else []
        return RewardSamples(directory, lambda: self.scorers.create_scorer(parts, records).parts, self.prompts)

    def describe_plan(self) -> str:
        validation = f"{len(self.validation)} more for validation" if self.validation else "no validation split"
        return (
            f"{self.steps} {self.name} steps of {self.settings.batch_size} completions on {len(self.prompts)} prompts, "
            f"with {validation if self.settings.guard.enabled else 'no early stopping'}, from {self.start_model}"
        )

    def get_inputs(self) -> dict[str, object]:
        return {
            "data": (self.prompts.fingerprint, self.validation.fingerprint, self.policy.chat.format),
            "demonstrations": self.demonstrations and self.demonstrations.fingerprint,
            "thinking": self.policy.chat.thinking or None,
            "model": identify_model(self.start_model),
            **{key: list(map(fingerprint_scorer, parts)) for key, parts in self.scorer_parts.items()},
        }

    def _iter_training_ids(self) -> Iterator[list[int]]:
        """A trained embedding row extends the backward pass to every layer. After SFT, the stop token needs none."""
        if not get_saved_format(load_config(self.start_model)):
            yield self.policy.chat.stop_ids
        yield from (prompt.ids for prompt in self.all_prompts)
        yield from (sequence.ids for sequence in self.demonstrations or [])

    def build_trainer(self, distributed: DistributedContext, seed: int, with_token_rows: bool = True) -> PPOTrainer:
        settings = self.settings
        training_ids = self._iter_training_ids() if with_token_rows else ()
        policy = CausalLM(
            self.start_model, self.policy.chat, distributed.compute, settings.lora, training_ids=training_ids
        )
        model = ActorCritic(policy, self._create_value_model(policy), settings.temperature)
        scorer = self.scorers.create_scorer(self.reward_parts, self.corpus.prompts)

        def build_demonstration_loss(update: int) -> LossTerm[TokenSequence]:
            """InstructGPT's term against forgetting, on as many demonstrations as a minibatch has completions."""
            batch_size = settings.batch_size // settings.minibatches
            batch = get_stream_batch(self.demonstrations or [], batch_size, seed, update)
            return build_lm_loss(policy, batch, settings.lm_coef)

        build_extra_loss = build_demonstration_loss if settings.lm_coef else None
        return PPOTrainer(distributed, model, scorer, settings, seed, build_extra_loss)

    def _create_value_model(self, policy: CausalLM) -> ValueModel | ScalarHead | None:
        """A separate value model starts from the first reward model that can be one, or else from the SFT model."""
        if self.settings.algorithm != "ppo":
            return None
        if self.settings.critic == "shared":
            return create_value_head(policy)
        max_length = max(len(prompt.ids) for prompt in self.prompts) + self.settings.max_new_tokens
        candidates = ((part.model, part.weight) for part in self.reward_parts if part.model and part.weight > 0)
        usable = (candidate for candidate in candidates if can_be_value_model(candidate[0], policy, max_length))
        start_model, weight = next(usable, (self.start_model, 1.0))
        logger.info(f"The value model starts from {start_model}.")
        return ValueModel(start_model, policy, weight)

    def _build_early_stopping(self, trainer: PPOTrainer) -> EarlyStopping:
        prompts = get_stream_batch(self.validation or self.prompts, self.settings.guard.replies, trainer.seed, 0)
        if not self.judge_parts:
            return EarlyStopping(trainer, prompts, self.steps)
        judge = self.scorers.create_judge(self.judge_parts, self.corpus.prompts)
        judge_hash = trainer.distributed.run_on_main(
            lambda: hash_value(list(map(fingerprint_scorer, self.judge_parts)))
        )
        return EarlyStopping(trainer, prompts, self.steps, judge, judge_hash)

    def train_model(self, distributed: DistributedContext, loop: LoopSettings) -> StageResults:
        settings = self.settings
        trainer = self.build_trainer(distributed, loop.seed, not resumes_without_token_rows(settings.lora, loop))
        early_stopping = self._build_early_stopping(trainer) if settings.guard.enabled else None
        provenance = collect_scorer_provenance(Role.CHECKPOINT_SELECTOR, self.judge_parts if early_stopping else [])
        provenance |= collect_scorer_provenance(Role.REWARD, self.reward_parts)
        config_updates = self.policy.build_config_updates(self.start_model, provenance)
        reward_samples = self.open_reward_samples(loop.directory)

        schedule = KLTargetSchedule(trainer, settings.kl_target, self.steps) if settings.kl_target else None

        def train_step(step: int) -> Metrics:
            _prepare_step(trainer, early_stopping, schedule, step)
            indices = get_stream_batch(range(len(self.prompts)), self.prompts_per_step, loop.seed, step)
            trainer.scorer.set_progress(step, self.steps)
            result = trainer.train_step([self.prompts[index] for index in indices], step)
            self._log_samples(step, result)
            if schedule:
                schedule.finish_step(step, result.metrics["kl"])
            metrics = average_metrics(distributed.gather_objects(trainer.scorer.get_logged_metrics())) | result.metrics
            if early_stopping:
                metrics |= early_stopping.validate_if_due(step + 1, result.completions, metrics["kl"])
            if step in (0, self.steps - 1) or task.should_stop():
                prompt_indices = [index for index in indices for _ in range(settings.group_size)]
                name = "last" if step else "first"
                distributed.run_on_main(lambda: reward_samples.save_rollout(name, prompt_indices, result.completions))
            return metrics

        task = TrainingTask(
            steps=self.steps,
            train_step=train_step,
            learning_rate=settings.get_learning_rate(DEFAULT_LEARNING_RATE),
            save_every=settings.save_every,
            progress_metrics=["score", "kl", "finished"],
            stateful=[trainer.kl_controller, trainer.normalizer, *([schedule] if schedule else [])],
            policy_metadata=build_policy_metadata(
                self.start_model, trainer.model.policy, "policy.model.", config_updates
            ),
        )
        if early_stopping:
            task = replace(task, on_start=early_stopping.prepare_baseline, should_stop=early_stopping.should_stop)
            task = replace(task, stateful=[*task.stateful, early_stopping, early_stopping.snapshots])
        last_metrics = run_training_loop(trainer.optimizer, task, loop)
        results = early_stopping.summarize_selection() if early_stopping else self._summarize_last_step(last_metrics)
        results["unscored_count"] = trainer.normalizer.unscored_count
        results["scorer_truncated_count"] = trainer.normalizer.scorer_truncated_count
        if not math.isfinite(results["kl"]):
            raise trainer.optimizer.build_divergence_error("The policy's KL is not finite.")

        def save_outputs() -> None:
            weights = None
            if early_stopping:
                write_jsonl(loop.directory / VALIDATION_FILE, early_stopping.build_log())
                weights = early_stopping.snapshots.get_weights(results["step"])
            else:  # An earlier run of this stage may have validated.
                (loop.directory / VALIDATION_FILE).unlink(missing_ok=True)
            trainer.model.policy.save_model(loop.directory / "model", config_updates, weights)

        distributed.run_on_main(save_outputs)
        return results

    def _summarize_last_step(self, metrics: Metrics) -> StageResults:
        note = " Its metrics are those of the last rollout, before weight averaging." if self.settings.kl_target else ""
        return {
            "step": self.steps,
            "score": None if math.isnan(metrics["score"]) else metrics["score"],
            "kl": metrics["kl"],
            "finished": metrics["finished"],
            "reply_length": metrics["reply_length"],
            "alarms": [],
            "reason": f"Early stopping (`ppo.guard`) is off, so the last step was saved.{note}",
        }

    def _log_samples(self, step: int, result: StepResult) -> None:
        scores = [format_score(None if math.isnan(score) else score) for score in result.scores.raw.tolist()]
        if step == 0 and len(scores) > 1 and len(result.scores.raw.nan_to_num(math.inf).unique()) == 1:
            logger.warning(
                f"All {len(scores)} completions scored {scores[0]}, which gives no gradient. Check `ppo.reward`."
            )
        if step % max(1, self.steps // _SAMPLE_LOG_COUNT) == 0:
            for completion, score in zip(result.completions[:2], scores, strict=False):
                prompt = truncate_text(to_messages(completion.prompt.record.prompt)[-1]["content"], 80)
                text = truncate_text(completion.text)
                logger.info(f"  step {step + 1}, score {score}: {prompt} >>> {text}", extra=DIM)

    def log_results(self, results: StageResults) -> None:
        log_message = logger.warning if results["alarms"] or not results["step"] else logger.info
        log_message(results["reason"])
        target = self.settings.kl_target
        if results["alarms"]:
            advice = "Lower `ppo.kl_target` or" if target else "Set `ppo.kl_target`, raise `ppo.kl_coef`, lower"
            logger.info(
                f"{advice} `ppo.learning_rate`, or fix the reward. If that change is intended, resume "
                f"with 'ppo.guard.ignore=[{', '.join([*self.settings.guard.ignore, *results['alarms']])}]'."
            )
        elif target and results["step"] and abs(results["kl"] / target - 1) > KL_TARGET_TOLERANCE:
            advice = "Lower `ppo.learning_rate`" if results["kl"] > target else "Raise `ppo.learning_rate`"
            logger.warning(
                f"The saved model's KL per sequence is {results['kl']:z.2g} nats, and `ppo.kl_target` is {target:g}. "
                f"{advice}, or raise `ppo.max_steps`."
            )
        if count := results.get("unscored_count"):
            logger.info(f"The reward returned None for {count} completions, which were excluded from training.")
        if count := results.get("scorer_truncated_count"):
            logger.warning(
                f"{count} completions exceeded the length that the reward model reads, and were scored without their "
                "end. Lower `ppo.max_new_tokens`, or use a reward model with a higher `max_length`."
            )
        logger.info(
            f"Saved model: score {format_score(results['score'])}, KL per sequence {results['kl']:z.1f} nats from the "
            f"reference model, {results['finished']:.0%} of completions finished."
        )
