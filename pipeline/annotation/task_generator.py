"""Generate tasks: sample responses from the run's models, and select among them by active learning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from pipeline.annotation.active_learning import HeadPosterior, ResponseFeatures, Subset, select_most_informative
from pipeline.annotation.queue import AnnotationQueue
from pipeline.data.batching import SequenceShape, get_stream_batch, map_batches
from pipeline.data.examples import EncodedPrompt
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask, normalize_whitespace
from pipeline.data.reasoning import remove_reasoning
from pipeline.data.records import Prompt, Record
from pipeline.data.table import Table
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.evaluation.sampling import ModelSampler, MultiModelEncoder, SamplingConfig
from pipeline.models.classifier import SequenceClassifier
from pipeline.models.loading import get_context_length
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from pipeline.utils.seeds import SeedStream

_PROMPT_BATCH_SIZE = 16
_OVERSAMPLING = 2  # Active learning samples this many prompts per selected one, and responses per displayed one.
_MAX_REPLAYED_LABELS = 300  # The newest labels initialize the posterior. Each costs a forward pass.
_BATCHES_PER_OLDER_MODEL = 4  # Consecutive batches use the same older model, because switching loads another.
_MAX_EMPTY_BATCHES = 8  # After this many consecutive batches without a new task, generation fails.


class ResponsePool(NamedTuple):
    """The distinct responses to one prompt."""

    record: Record
    sources: dict[str, str]  # response -> model name
    subsets: list[Subset]  # The subsets of the responses that may form a task.


def _sample_responses(
    sampler: ModelSampler, records: list[Record], counts: np.ndarray, stream: tuple[int, ...]
) -> list[list[str]]:
    """Return `counts[i]` responses to each `records[i]`."""
    prompts = []
    for record, count in zip(records, counts.tolist(), strict=True):
        prompts += [sampler.encoder.encode_prompt(sampler.spec.name, record)] * count
    texts = (completion.text for completion in sampler.sample_completions(prompts, stream))
    return [list(islice(texts, count)) for count in counts]


@dataclass
class ActiveLearner:
    """Selects tasks by their information gain for the head of `reward_model`, given the labels in `store`."""

    reward_model: SequenceClassifier
    max_length: int
    token_budget: int
    store: LabelStore
    _posterior: HeadPosterior | None = field(default=None, init=False)

    def select_subsets(self, pools: list[ResponsePool], random_pools: list[ResponsePool]) -> list[tuple[int, Subset]]:
        """Return (index in `pools`, subset) for 1 in `_OVERSAMPLING` of `pools`. `random_pools` count as labeled."""
        features = self._compute_features([(pool.record.prompt, list(pool.sources)) for pool in pools + random_pools])
        covered = features[len(pools) :]
        if self._posterior is None:
            self._posterior = HeadPosterior(features)
            labels = islice(self.store.iter_labels(newest_first=True), _MAX_REPLAYED_LABELS)
            groups = [(task.prompt, task.responses) for task, _ in labels]
            covered = self._compute_features(groups) + covered if groups else covered
        for responses in covered:
            self._posterior.add_pairs(responses)
        candidates = [(features[index], pool.subsets) for index, pool in enumerate(pools)]
        return select_most_informative(self._posterior, candidates, math.ceil(len(pools) / _OVERSAMPLING))

    def _compute_features(self, groups: Sequence[tuple[Prompt, list[str]]]) -> list[ResponseFeatures]:
        model = self.reward_model
        max_length = min(self.max_length, get_context_length(model.model.config, model.encoder.tokenizer))
        inputs = [encoded for group in groups for encoded in model.encoder(*remove_reasoning(*group), max_length)]
        rows = map_batches(
            model.compute_features, inputs, lambda row: SequenceShape(1, len(row["input_ids"])), self.token_budget
        )
        outputs = torch.stack(rows).split([len(responses) for _, responses in groups])
        return [ResponseFeatures(scores=output[:, 0], features=output[:, 1:]) for output in outputs]


@dataclass
class TaskGenerator:
    """Adds sampled tasks to `queue`, by its settings."""

    queue: AnnotationQueue
    prompts: Table[EncodedPrompt]
    is_validation: np.ndarray  # [prompts], True for a prompt of the reward model's validation split.
    models: list[tuple[str, str]]  # (name, path), from the base model to the newest.
    sampling: SamplingConfig
    distributed: DistributedContext
    learner: ActiveLearner | None  # None if `random_share` is 1.

    def __post_init__(self) -> None:
        self._newest_sampler = self._load_sampler(*self.models[-1])
        self._older_sampler: ModelSampler | None = None
        self._older_fraction = self.queue.settings.older_share if len(self.models) > 1 else 0
        self._batch_index = self.queue.store.get_next_batch_index()
        older_text = f", and {self._older_fraction:.0%} from {', '.join(name for name, _ in self.models[:-1])}"
        logger.info(f"Sampling responses from {self.models[-1][0]}{older_text if self._older_fraction else ''}.")

    def enqueue_tasks(self) -> None:
        """Generate batches until one has a new task."""
        for _ in range(_MAX_EMPTY_BATCHES):
            tasks = self._generate_batch()
            self._batch_index += 1
            if self.queue.add_tasks(tasks):
                return
        raise UserError("Sampling yields no new task with distinct responses. Add prompts, or raise `ppo.temperature`.")

    def _generate_batch(self) -> list[AnnotationTask]:
        rng = np.random.default_rng((self.sampling.seed, SeedStream.ANNOTATION, self._batch_index))
        order_seed = self.sampling.seed + SeedStream.ANNOTATION
        indices = get_stream_batch(range(len(self.prompts)), _PROMPT_BATCH_SIZE, order_seed, self._batch_index)
        # `random_share` is a fraction of the tasks, and only 1 in `_OVERSAMPLING` of the other prompts becomes a task.
        random_fraction = self.queue.settings.random_share
        random_probability = random_fraction / (_OVERSAMPLING - random_fraction * (_OVERSAMPLING - 1))
        # Validation prompts get random pairs, because hard pairs would understate the reward model's accuracy.
        is_random = (rng.random(len(indices)) < random_probability) | self.is_validation[indices]
        pools = self._sample_pools([self.prompts[index].record for index in indices], is_random, rng)

        random_pools = [pool for index, pool in enumerate(pools) if is_random[index] and pool.subsets]
        candidate_pools = [pool for index, pool in enumerate(pools) if not is_random[index] and pool.subsets]
        tasks = [self._build_task(pool, pool.subsets[0]) for pool in random_pools]
        if self.learner and candidate_pools:
            for index, subset in self.learner.select_subsets(candidate_pools, random_pools):
                tasks.append(self._build_task(candidate_pools[index], subset))
        return [tasks[index] for index in rng.permutation(len(tasks))]

    def _build_task(self, pool: ResponsePool, subset: Subset) -> AnnotationTask:
        sources = dict(item for index, item in enumerate(pool.sources.items()) if index in subset)
        task = AnnotationTask.from_responses(pool.record.prompt, sources, pool.record.columns)
        return msgspec.structs.replace(task, round=self.queue.round, batch=self._batch_index)

    def _sample_pools(
        self, records: list[Record], is_random: np.ndarray, rng: np.random.Generator
    ) -> list[ResponsePool]:
        task_size = self.queue.settings.replies
        older_counts = rng.binomial(task_size, self._older_fraction, len(records))
        oversampling = np.where(is_random, 1, _OVERSAMPLING)
        requests = [(self._newest_sampler, task_size - older_counts)]
        if older_counts.any():
            requests.append((self._load_older_sampler(), older_counts))
        samples = {}
        for index, (sampler, counts) in enumerate(requests):
            stream = (SeedStream.ANNOTATION, self._batch_index, index)
            samples[sampler.spec.name] = _sample_responses(sampler, records, counts * oversampling, stream)

        pools = []
        for index, record in enumerate(records):
            responses = [(text, name) for name in samples for text in samples[name][index] if text.strip()]
            sources = dict({normalize_whitespace(text): (text, name) for text, name in responses}.values())
            is_older = [name != self._newest_sampler.spec.name for name in sources.values()]
            subsets = list(combinations(range(len(sources)), min(task_size, len(sources)))) if len(sources) > 1 else []
            # An older model's responses are more novel, so without a quota active learning would favor them.
            in_quota = [subset for subset in subsets if sum(is_older[i] for i in subset) == older_counts[index]]
            pools.append(ResponsePool(record, sources, in_quota or subsets))
        return pools

    def _load_sampler(self, name: str, path: str) -> ModelSampler:
        spec = resolve_model_spec(name, path)
        return ModelSampler(spec, MultiModelEncoder([spec], self.sampling), self.distributed)

    def _load_older_sampler(self) -> ModelSampler:
        name, path = self.models[self._batch_index // _BATCHES_PER_OLDER_MODEL % (len(self.models) - 1)]
        if self._older_sampler is None or self._older_sampler.spec.name != name:
            self._older_sampler = None  # Frees one model before the next is loaded.
            # A concurrent run may have archived `path`. The base model, which can be a Hub name, is always available.
            self._older_sampler = self._load_sampler(*((name, path) if Path(path).is_dir() else self.models[0]))
        return self._older_sampler
