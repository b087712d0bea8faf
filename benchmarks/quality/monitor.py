"""Evaluate a policy periodically during training with any trainer. Evaluation time is not counted."""

import time
from collections.abc import Callable
from statistics import fmean

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from pipeline.config.loader import load_recipe
from pipeline.data.corpus import Corpus
from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import Completion, generate_completions
from pipeline.models.causal_lm import CausalLM, get_sequence_shape
from pipeline.stages.ppo import PpoStage
from pipeline.workflow.setup import build_setup
from reward_model.metrics import compute_win_credit

EVALUATION_TIME_RATIO = 1.2  # Between the training times of consecutive evaluations.
SFT_SAMPLE_COUNT = 2  # Per prompt. The policy's completion is compared with all of them.


class StopTraining(BaseException):
    """Stops a trainer from inside its optimizer step, at the target win rate or the timeout."""


class TrainingMonitor:
    """`curve` holds the training time, the win rate against SFT and the KL of each evaluation."""

    def __init__(self, overrides: list[str], target_win_rate: float, timeout: float, first_seconds: float) -> None:
        self.recipe = load_recipe("quickstart", overrides)
        self.target_win_rate = target_win_rate
        self.timeout = timeout
        self.next_evaluation_seconds = first_seconds
        corpus = Corpus(self.recipe.data)
        self.setup = setup = build_setup(self.recipe, DistributedContext(), corpus, ["ppo"], alone=True)
        self.prompts = list(setup.policy.encode_prompts(corpus.test_prompts, "the test prompts"))
        self.judge = setup.scorers.create_scorer(self.recipe.evaluate.judge or [], corpus.test_prompts)
        self.reference = CausalLM(setup.models.sft, setup.policy.chat, setup.distributed.compute, frozen=True)
        self.policy_copy = CausalLM(setup.models.sft, setup.policy.chat, setup.distributed.compute)
        sft_samples = (self._sample_completions(self.reference, seed) for seed in range(SFT_SAMPLE_COUNT))
        self.sft_scores = np.array(list(map(self.judge, sft_samples)))  # [SFT_SAMPLE_COUNT, prompts]
        self.curve: list[dict[str, float]] = []

    def build_stage(self) -> PpoStage:
        return PpoStage(self.recipe.get_ppo_settings("ppo"), self.setup.corpus, self.setup.policy, self.setup.scorers)

    def start_timer(self, get_weights: Callable[[], dict[str, torch.Tensor]]) -> None:
        """Call this just before training. `get_weights` returns the current state dict of the policy."""
        self.get_weights = get_weights
        self.start_time = time.perf_counter()
        register_optimizer_step_post_hook(self._evaluate_if_due)

    def _sample_completions(self, model: CausalLM, seed: int) -> list[Completion]:
        settings = self.recipe.ppo
        return generate_completions(
            self.setup.distributed, model, self.prompts, (99, seed), settings.max_new_tokens, settings.temperature
        )

    def _evaluate_if_due(self, *_: object) -> None:
        if (seconds := time.perf_counter() - self.start_time) < self.next_evaluation_seconds:
            return
        self.policy_copy.model.load_state_dict(self.get_weights())
        completions = self._sample_completions(self.policy_copy, SFT_SAMPLE_COUNT + len(self.curve))
        win_rate = float(compute_win_credit(np.array(self.judge(completions)) - self.sft_scores).mean())
        reference_logprobs = self.setup.distributed.map_batches(
            lambda batch: self.reference.sum_logprobs(batch, self.recipe.ppo.temperature),
            [completion.sequence for completion in completions],
            get_sequence_shape,
        )
        kl = fmean(sum(completion.logprobs) for completion in completions) - fmean(reference_logprobs)
        self.curve.append({"seconds": seconds, "win_rate": win_rate, "kl": kl})
        if win_rate >= self.target_win_rate or seconds > self.timeout:
            raise StopTraining
        self.start_time = time.perf_counter() - seconds
        self.next_evaluation_seconds = seconds * EVALUATION_TIME_RATIO
