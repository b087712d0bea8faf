"""The scorer for rewards and judges: a weighted sum of sequence classifiers and Python functions."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby, islice
from statistics import fmean

import torch
from transformers import PreTrainedConfig, TrainerState

from pipeline.config.schema import PromptFormat
from pipeline.config.scorers import ScorerSettings
from pipeline.data.batching import SequenceShape, find_shared_prefix, map_batches
from pipeline.data.encoding import ClassifierInput
from pipeline.data.examples import Ranking
from pipeline.data.load_report import TruncationStats
from pipeline.data.reasoning import remove_reasoning
from pipeline.data.records import InvalidRowError, Record, to_text
from pipeline.generation.completions import Completion
from pipeline.models import classifier
from pipeline.models.precision import ComputeSettings
from pipeline.rewards.prompt_groups import score_against_rows
from pipeline.rewards.reward_function import FunctionScorer
from pipeline.utils.errors import UserError
from pipeline.utils.logging import truncate_text
from pipeline.utils.memory import retry_on_oom
from reward_model.head import compute_label_score
from reward_model.normalization import Normalization


def _get_label_index(settings: ScorerSettings, config: PreTrainedConfig) -> int:
    labels = {str(label): index for index, label in config.id2label.items()}
    if len(labels) == 1 and settings.label is None:
        return 0
    if settings.label not in labels:
        problem = "has several labels" if settings.label is None else f"has no label {settings.label}"
        raise UserError(
            f"{settings.model} {problem}. Set `label` to the one to maximize, or to the one to minimize with a "
            f"negative `weight`. Its labels: {', '.join(labels)}."
        )
    return int(labels[settings.label])


class ClassifierScorer:
    """Encodes text with the classifier's own tokenizer and chat template, as its training data was encoded."""

    def __init__(
        self, settings: ScorerSettings, format: PromptFormat, compute: ComputeSettings, token_budget: int
    ) -> None:
        model = classifier.load_trained_classifier(settings.name)
        self.settings = settings
        self.token_budget = token_budget
        self.label_index = _get_label_index(settings, model.config)
        self.has_exclusive_labels = model.config.problem_type not in ("multi_label_classification", "regression")
        self.normalization = Normalization.from_config(model.config)
        self.encoder = classifier.build_scoring_encoder(settings.name, format)
        self.max_length = classifier.get_scoring_length(settings.name, model.config, self.encoder.tokenizer)
        self.truncated_indices: set[int] = set()  # of the last call's completions that exceeded `max_length`
        self.classifier = classifier.SequenceClassifier(lambda: (model, ()), self.encoder, compute, frozen=True)

    def __call__(self, completions: Sequence[Completion]) -> list[float]:
        """Return the normalized score of each completion."""
        truncation_stats = [TruncationStats() for _ in completions]
        inputs = list(map(self._encode_completion, completions, truncation_stats))
        self.truncated_indices = {index for index, stats in enumerate(truncation_stats) if stats.completions}
        shapes: list[SequenceShape] = []
        for _, indices in groupby(range(len(inputs)), key=lambda index: completions[index].prompt.record.prompt):
            rows = [inputs[index]["input_ids"] for index in indices]
            prefix = find_shared_prefix(rows, self.classifier.max_packed_length)
            shapes += [SequenceShape(1, len(row), prefix) for row in rows]

        def score_batch(indices: list[int]) -> list[float]:
            return self._score_inputs([inputs[index] for index in indices])

        score_all = partial(map_batches, score_batch, range(len(inputs)), shapes.__getitem__)
        scores, self.token_budget = retry_on_oom(score_all, self.token_budget)
        return self.normalization(torch.tensor(scores)).tolist()

    def compute_raw_scores(self, rankings: Sequence[Ranking]) -> list[list[float]]:
        """Return each ranking's unnormalized scores. Its responses stay in one batch, for prefix sharing."""

        def score_batch(batch: list[Ranking]) -> list[list[float]]:
            scores = iter(self._score_inputs([encoded for ranking in batch for encoded in ranking.inputs]))
            return [list(islice(scores, len(ranking.inputs))) for ranking in batch]

        get_shape = partial(Ranking.get_shape, max_packed_length=self.classifier.max_packed_length)
        score_all = partial(map_batches, score_batch, rankings, get_shape)
        scores, self.token_budget = retry_on_oom(score_all, self.token_budget)
        return scores

    def _encode_completion(self, completion: Completion, truncation_stats: TruncationStats) -> ClassifierInput:
        prompt, answers = remove_reasoning(completion.prompt.record.prompt, [completion.text])
        prompt = "" if self.settings.reply_only else prompt
        try:
            return self.encoder(prompt, answers, self.max_length, truncation_stats)[0]
        except InvalidRowError as error:
            preview = truncate_text(to_text(completion.prompt.record.prompt), 60)
            raise UserError(f"{self.settings.name} cannot encode the prompt {preview!r}: {error}") from None

    @torch.no_grad()
    def _score_inputs(self, inputs: list[ClassifierInput]) -> list[float]:
        scores = compute_label_score(self.classifier(inputs), self.label_index, self.has_exclusive_labels)
        if not scores.isfinite().all():
            raise UserError(f"{self.settings.name} produced a NaN or infinite score. Its weights may be corrupt.")
        return scores.tolist()


class Scorer:
    """The weighted sum of `parts`. The constructor validates each part against the columns of `records`."""

    def __init__(
        self,
        parts: Sequence[ScorerSettings],
        records: Iterable[Record],
        format: PromptFormat,
        compute: ComputeSettings,
        token_budget: int,
    ) -> None:
        columns = dict.fromkeys(name for record in records for name in record.columns)
        self.weights = [part.weight for part in parts]
        self.parts: list[ClassifierScorer | FunctionScorer] = [
            ClassifierScorer(part, format, compute, token_budget) if part.model else FunctionScorer(part, columns)
            for part in parts
        ]
        self.truncated_count = 0  # completions that exceeded a classifier's `max_length`, so far in this process
        self._functions = [part for part in self.parts if isinstance(part, FunctionScorer)]

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        part_scores: list[Sequence[float | None]] = []
        truncated_indices: set[int] = set()
        for part in self.parts:
            if isinstance(part, FunctionScorer):  # It reads the columns, which differ between the rows of a prompt.
                part_scores.append(score_against_rows(part, completions))
            else:
                part_scores.append(part(completions))
                truncated_indices |= part.truncated_indices
        self.truncated_count += len(truncated_indices)
        return [_sum_weighted_scores(row, self.weights) for row in zip(*part_scores, strict=True)]

    def set_progress(self, step: int, max_steps: int) -> None:
        """Set the `trainer_state` that the functions receive, and discard the metrics that they have logged."""
        for function in self._functions:
            function.trainer_state = TrainerState(global_step=step, max_steps=max_steps)
            function.logged_metrics.clear()

    def get_logged_metrics(self) -> dict[str, float]:
        """Return the mean of the values passed to `log_metric` in this process since `set_progress`, by name."""
        return {name: fmean(values) for part in self._functions for name, values in part.logged_metrics.items()}


def _sum_weighted_scores(scores: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """As in TRL, a part that returned None is skipped, and the total is None if every part did."""
    terms = [weight * score for weight, score in zip(weights, scores, strict=True) if score is not None]
    return sum(terms) if terms else None
