"""`rlhf annotate`: fill the task queue, and collect labels from annotators or, for RLAIF, from a judge."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pipeline.annotation import server
from pipeline.annotation.agreement import LabelStatistics, compute_label_statistics
from pipeline.annotation.judge_labeling import label_tasks
from pipeline.annotation.queue import AnnotationQueue
from pipeline.annotation.responses_file import read_tasks
from pipeline.annotation.rounds import get_next_round, list_rounds, warn_if_labels_unused
from pipeline.annotation.task_generator import ActiveLearner, TaskGenerator
from pipeline.artifacts.output_directory import check_run_directory, lock_directory
from pipeline.artifacts.run_directory import LABELS_FILE, RunDirectory
from pipeline.config.schema import Recipe
from pipeline.data.corpus import Corpus, describe_sources
from pipeline.data.examples import EncodedPrompt
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import MODEL_LABELED
from pipeline.data.records import Record
from pipeline.data.splits import mask_validation_candidates
from pipeline.data.table import Table
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.sampling import SamplingConfig
from pipeline.models.classifier import SequenceClassifier, build_training_encoder, load_with_scalar_head
from pipeline.models.loading import suppress_transformers_logging
from pipeline.rewards.judges import format_judge_name
from pipeline.utils.errors import UserError
from pipeline.utils.logging import BOLD, logger
from pipeline.utils.model_identity import hash_model_weights
from pipeline.utils.progress import track_progress
from pipeline.workflow.setup import RunSetup, build_setup

_PREFETCH_TASK_COUNT = 32  # Unleased tasks to keep in the queue.
_JUDGE_BATCH_SIZE = 64


@suppress_transformers_logging()
def run_annotation(recipe: Recipe, host: str, port: int) -> LabelStatistics:
    distributed = DistributedContext(recipe)
    check_run_directory(recipe.output_dir)
    if distributed.process_count > 1:
        raise UserError("`rlhf annotate` runs in one process. Start it without a launcher.")
    warn_if_labels_unused(recipe)
    round = get_next_round(RunDirectory(recipe.output_dir))
    if recipe.annotate.labeller:
        label_with_judge(recipe, distributed, round)
    else:
        _label_in_browser(recipe, distributed, round, host, port)
    with LabelStore(recipe.output_dir / LABELS_FILE) as store:
        statistics = compute_label_statistics(store)
    logger.info(f"{statistics['labels']} labels are in {store.path}. `rlhf run` with the same recipe trains on them.")
    return statistics


def check_labeler(setup: RunSetup) -> None:
    """Run `annotate.labeller` on one completion, so that a faulty one fails before any sampling or training."""
    if not setup.recipe.data.replies:
        setup.scorers.check_scorer(setup.recipe.annotate.labeller or [], _encode_prompts(setup), "annotate.labeller")


def label_with_judge(recipe: Recipe, distributed: DistributedContext, round: int) -> None:
    """Label tasks with `annotate.labeller` until `round` has `annotate.labels` labels, or `data.replies` runs out."""
    setup = _build_annotation_setup(recipe, distributed)
    labeler = recipe.annotate.labeller or []
    target_count = recipe.annotate.labels
    check_labeler(setup)
    with _open_queue(recipe, setup, round) as queue:
        if queue.label_count >= target_count:
            logger.info(f"Round {round} already has {queue.label_count} labels; `annotate.labels` is {target_count}.")
            return
        generator = None if recipe.data.replies else _build_task_generator(setup, queue)
        judge = None
        with track_progress("annotate", target_count, queue.label_count) as advance_progress:
            while queue.label_count < target_count:
                if generator and not queue.unlabeled_task_ids:
                    generator.enqueue_tasks()
                task_ids = queue.unlabeled_task_ids[: min(_JUDGE_BATCH_SIZE, target_count - queue.label_count)]
                tasks = list(filter(None, map(queue.store.get_task, task_ids)))
                if not tasks:
                    break
                records = [Record(prompt="", columns=task.columns) for task in tasks]
                judge = judge or setup.scorers.create_judge(labeler, records)
                labels = label_tasks(judge, format_judge_name(labeler), tasks, setup.policy.chat, round)
                if len(labels) > 4 and not any(label.ranks for label in labels):
                    raise UserError(f"`annotate.labeller` failed on all {len(labels)} tasks of a batch.")
                with queue.store.open_transaction():
                    for label in labels:
                        queue.record_label(label)
                        if label.ranks:
                            advance_progress(MODEL_LABELED)


def _label_in_browser(recipe: Recipe, distributed: DistributedContext, round: int, host: str, port: int) -> None:
    with server.open_listener(host, port) as listener:
        setup = None if recipe.data.replies else _build_annotation_setup(recipe, distributed)
        if setup:
            _encode_prompts(setup)  # Invalid prompts fail here, before any file is written.
        with _open_queue(recipe, setup, round) as queue, server.serve_queue(queue, listener) as url:
            queue.has_task_generator = setup is not None
            with suppress(KeyboardInterrupt):
                logger.info(f"Round {queue.round}. Label at {url} and stop with Ctrl-C.", extra=BOLD)
                _prefetch_tasks(queue, recipe, distributed)


def _prefetch_tasks(queue: AnnotationQueue, recipe: Recipe, distributed: DistributedContext) -> None:
    """Keep `queue` filled until interrupted, and start a new round whenever a concurrent run finishes a policy."""
    run = RunDirectory(recipe.output_dir)
    policy_results = run.read_results("ppo")
    generator = None
    while True:
        latest_results = run.read_results("ppo")
        if latest_results and latest_results != policy_results:
            policy_results = latest_results
            generator = None
            queue.has_task_generator = not recipe.data.replies
            queue.start_round(get_next_round(run))
        if queue.has_task_generator and queue.available_count < _PREFETCH_TASK_COUNT:
            try:
                generator = generator or _build_task_generator(_build_annotation_setup(recipe, distributed), queue)
                generator.enqueue_tasks()
            except (UserError, OSError) as error:  # The server stays up, since annotators may hold leases.
                logger.warning(f"Sampling is stopped until a run finishes a new policy. {error}")
                queue.has_task_generator = False
        else:
            time.sleep(0.2)


def _build_annotation_setup(recipe: Recipe, distributed: DistributedContext) -> RunSetup:
    """Use the SFT model only if it is finished, because a concurrent run may be training it."""
    if not RunDirectory(recipe.output_dir).read_results("sft"):
        recipe = recipe.model_copy(update={"sft": recipe.sft.model_copy(update={"epochs": 0})})
    return build_setup(recipe, distributed, Corpus(recipe.data), [], alone=True)


@contextmanager
def _open_queue(recipe: Recipe, setup: RunSetup | None, round: int) -> Iterator[AnnotationQueue]:
    directory = recipe.output_dir
    tasks = read_tasks(recipe.data.replies, recipe.data.test_prompts) if recipe.data.replies else []
    format = setup.policy.chat.format if setup else recipe.format or "chat"
    with lock_directory(directory, "labelling session"), LabelStore(directory / LABELS_FILE, create=True) as store:
        store.add_tasks(tasks)
        yield AnnotationQueue(store, recipe.annotate, format, round)


def _encode_prompts(setup: RunSetup) -> Table[EncodedPrompt]:
    data = setup.recipe.data
    if not setup.corpus.prompts:
        raise UserError("Annotation needs `data.prompts` to sample responses for, or responses in `data.replies`.")
    return setup.policy.encode_prompts(setup.corpus.prompts, describe_sources(data.prompts, data.preferences))


def _build_task_generator(setup: RunSetup, queue: AnnotationQueue) -> TaskGenerator:
    """Sample from the models that are in `output_dir` now, except the policies of another base model."""
    recipe = setup.recipe
    prompts = _encode_prompts(setup)
    is_validation = mask_validation_candidates(prompts, recipe.data.held_out)
    models = [("base", recipe.model)]
    if setup.models.sft != recipe.model:
        models.append(("sft", setup.models.sft))
    rounds = list_rounds(RunDirectory(recipe.output_dir), setup.policy.chat.format, include_current=True)
    base_hash = hash_model_weights(recipe.model)
    models += [(round.name, round.model) for round in rounds if round.labels["base"] == base_hash]
    sampling = SamplingConfig.from_policy(setup.policy, recipe.seed)
    learner = _build_active_learner(setup, queue.store) if recipe.annotate.random_share < 1 else None
    return TaskGenerator(queue, prompts, is_validation, models, sampling, setup.distributed, learner)


def _build_active_learner(setup: RunSetup, store: LabelStore) -> ActiveLearner:
    """Use the trained reward model or, before there is one, its starting model with an untrained head."""
    recipe = setup.recipe
    is_trained = RunDirectory(recipe.output_dir).read_results("reward")
    path = setup.models.reward if is_trained else recipe.reward.model or setup.models.sft
    encoder = build_training_encoder(path, setup.policy.chat.format, recipe.system_prompt)
    load_model = partial(load_with_scalar_head, path, encoder.tokenizer, None if is_trained else recipe.reward.layers)
    reward_model = SequenceClassifier(load_model, encoder, setup.distributed.compute, frozen=True)
    return ActiveLearner(reward_model, setup.policy.max_length, setup.distributed.token_budget, store)
