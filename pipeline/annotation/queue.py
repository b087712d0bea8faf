"""The task queue: leases, overlap between annotators, and the blind display order of responses.

Leases are held in memory, and labels in the store.
"""

import math
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import Annotated, NamedTuple, TypedDict

from pydantic import BaseModel, Field, StringConstraints

from pipeline.config.schema import AnnotateSettings, PromptFormat
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import MAX_TASK_RESPONSES, AnnotationTask, Label, normalize_whitespace
from pipeline.data.records import Message, to_messages

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80, pattern=r"^\P{Cc}*$")]
Id = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern=r"^[\w-]*$")]
Rank = Annotated[int, Field(ge=1, le=MAX_TASK_RESPONSES)]

_MAX_SKIPS = 2  # A task leaves the queue once this many labelers have skipped it.


class LabelSubmission(BaseModel):
    id: Id  # An idempotency key, which the page generates.
    annotator: Name
    task: Id
    ranks: Annotated[list[Rank], Field(max_length=MAX_TASK_RESPONSES)] | None  # In display order. None for a skip.
    all_bad: bool = False
    written: Annotated[str, StringConstraints(max_length=20_000)] = ""
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class InvalidSubmissionError(Exception):
    """A submission is inconsistent with its task."""


class TaskView(TypedDict):
    """A task without the sources of its responses, so that annotation is blind."""

    id: str
    turns: list[Message]
    responses: list[str]  # In display order.


class PageView(TypedDict):
    """The state of one annotator's page."""

    task: TaskView | None
    last_label_id: str | None  # The label that Undo withdraws.
    has_task_generator: bool
    round: int
    label_count: int  # In this round, by all labelers.
    target_label_count: int
    annotator_label_count: int  # In all rounds.


class _OpenTask(NamedTuple):
    seen_by: set[str]  # The labelers who have labeled or skipped it.
    missing_label_count: int


class AnnotationQueue:
    def __init__(
        self,
        store: LabelStore,
        settings: AnnotateSettings,
        format: PromptFormat,
        round: int,
        comparison_task_ids: Container[str] | None = None,
    ) -> None:
        """With `comparison_task_ids`, serve exactly those tasks, for a model comparison with no written responses."""
        self.store = store
        self.settings = settings
        self.format = format
        self.is_comparison = comparison_task_ids is not None
        self.has_task_generator = False  # Whether more tasks are being sampled.
        self._lock = threading.RLock()
        self._leases: dict[str, tuple[str, float]] = {}  # annotator -> (task ID, expiry on the monotonic clock)
        self.start_round(round, comparison_task_ids)

    def start_round(self, round: int, task_ids: Container[str] | None = None) -> None:
        """Rebuild the queue from the store, without the unlabeled tasks that an earlier round's policy generated."""
        with self._lock:
            self.round = round
            self.label_count = 0
            self._labeler_counts = Counter[str]()
            self._open_tasks: dict[str, _OpenTask] = {}
            votes = defaultdict(list)
            for task_id, labeler, is_skip, label_round in self.store.list_votes():
                votes[task_id].append((labeler, is_skip))
                self._update_counts(labeler, label_round, is_skip, 1)
            for task_id, is_stale in self.store.list_queued_tasks(round):
                if (task_id in votes or not is_stale) and (task_ids is None or task_id in task_ids):
                    self._update_task(task_id, votes.get(task_id, []))

    @property
    def unlabeled_task_ids(self) -> list[str]:
        """The tasks that nobody has labeled or skipped."""
        with self._lock:
            return [task_id for task_id, task in self._open_tasks.items() if not task.seen_by]

    @property
    def available_count(self) -> int:
        """The number of unlabeled tasks, less one for each lease."""
        return len(self.unlabeled_task_ids) - len(self._leases)

    def add_tasks(self, tasks: Iterable[AnnotationTask]) -> int:
        """Store and enqueue the `tasks` that are new, and return their count."""
        new_tasks = self.store.add_tasks(tasks)
        with self._lock:
            for task in new_tasks:
                self._update_task(task.id, [])
        return len(new_tasks)

    def record_label(self, label: Label) -> None:
        """Commit `label`. It replaces the same labeler's earlier label on the task, such as one from another tab."""
        with self._lock:
            with self.store.open_transaction():
                existing = self.store.list_task_labels(label.task)
                replaced = [old for old in existing if (old.labeler, old.via) == (label.labeler, label.via)]
                # A skip never replaces a ranking: the annotator skipped a task that they had already labeled.
                if self.store.has_label(label.id) or (label.ranks is None and any(old.ranks for old in replaced)):
                    return
                for old in replaced:
                    self.store.withdraw_label(old)
                self.store.add_label(label)
            for old in replaced:
                self._update_counts(old.labeler, old.round, old.ranks is None, -1)
            self._update_counts(label.labeler, label.round, label.ranks is None, 1)
            self._reload_task(label.task)

    def submit_label(self, submission: LabelSubmission) -> None:
        """Record a label from the page, even if its lease has expired."""
        task = self.store.get_task(submission.task)
        if task is None or (submission.ranks is not None and len(submission.ranks) != len(task.responses)):
            raise InvalidSubmissionError("The submission does not match any task in the queue. Reload the page.")
        display_order = _get_display_order(task, submission.annotator)
        ranks = None
        if submission.ranks is not None:  # Convert to dense ranks, in the order of the task's responses.
            distinct_ranks = sorted(set(submission.ranks))
            ranks_by_index = dict(zip(display_order, submission.ranks, strict=True))
            ranks = [distinct_ranks.index(ranks_by_index[index]) + 1 for index in range(len(task.responses))]
        label = Label(
            id=submission.id,
            task=submission.task,
            via="page",
            annotator=submission.annotator,
            ranks=ranks,
            all_bad=submission.all_bad and ranks is not None,
            written=self._parse_written_response(task, submission.written.strip()) if ranks else None,
            display_order=display_order,
            seconds=submission.seconds,
            round=self.round,
        )
        self.record_label(label)

    def undo_label(self, annotator: str, label_id: str) -> str | None:
        """Withdraw the label, lease its task to `annotator` again, and return its written response. Idempotent."""
        with self._lock:
            label = self.store.get_label(label_id)
            if label is None or (label.annotator, label.via) != (annotator, "page"):
                return None
            self.store.withdraw_label(label)
            self._update_counts(annotator, label.round, label.ranks is None, -1)
            self._reload_task(label.task, keep_open=True)
            self._leases[annotator] = (label.task, math.inf)
            return label.written

    def get_view(self, annotator: str) -> PageView:
        """Lease a task to `annotator`, and return the state of their page."""
        with self._lock:
            task_id = self._lease_task(annotator)
            task = self.store.get_task(task_id) if task_id else None
            last_label = self.store.get_last_label(annotator)
            target = self.label_count + len(self.unlabeled_task_ids) if self.is_comparison else self.settings.labels
            return PageView(
                task=_build_task_view(task, annotator) if task else None,
                last_label_id=last_label.id if last_label else None,
                has_task_generator=self.has_task_generator,
                round=self.round,
                label_count=self.label_count,
                target_label_count=target,
                annotator_label_count=self._labeler_counts[annotator],
            )

    def _lease_task(self, annotator: str) -> str | None:
        """Renew the annotator's lease if they can still label its task, or else lease the oldest available task."""
        now = time.monotonic()
        task_id = self._leases.pop(annotator)[0] if annotator in self._leases else None
        self._leases = {name: lease for name, lease in self._leases.items() if lease[1] > now}
        if task_id not in self._open_tasks or annotator in self._open_tasks[task_id].seen_by:
            lease_counts = Counter(leased_id for leased_id, _ in self._leases.values())
            unseen = ((key, task) for key, task in self._open_tasks.items() if annotator not in task.seen_by)
            task_id = next((key for key, task in unseen if lease_counts[key] < task.missing_label_count), None)
        if task_id:
            self._leases[annotator] = (task_id, now + 60 * self.settings.lease_minutes)
        return task_id

    def _reload_task(self, task_id: str, keep_open: bool = False) -> None:
        votes = [(label.labeler, label.ranks is None) for label in self.store.list_task_labels(task_id)]
        self._update_task(task_id, votes, keep_open)

    def _update_task(self, task_id: str, votes: list[tuple[str, bool]], keep_open: bool = False) -> None:
        """Open or close a task, given (labeler, is_skip) for each of its labels. `keep_open` prevents closing it."""
        labelers = {labeler for labeler, is_skip in votes if not is_skip}
        skippers = {labeler for labeler, is_skip in votes if is_skip}
        # The ID is a hash, so it selects a stable random fraction `overlap` of the tasks for a second label.
        required_count = 2 if int(task_id, 16) / 16 ** len(task_id) < self.settings.overlap else 1
        if keep_open or (len(labelers) < required_count and len(skippers) < _MAX_SKIPS):
            self._open_tasks[task_id] = _OpenTask(labelers | skippers, required_count - len(labelers))
        else:
            self._open_tasks.pop(task_id, None)

    def _update_counts(self, labeler: str, round: int, is_skip: bool, increment: int) -> None:
        if not is_skip:
            self._labeler_counts[labeler] += increment
            self.label_count += increment if round == self.round else 0

    def _parse_written_response(self, task: AnnotationTask, text: str) -> str | None:
        if not text or self.is_comparison:
            return None
        if normalize_whitespace(text) in map(normalize_whitespace, task.responses):
            raise InvalidSubmissionError("The written response is one of the responses shown. Rank that one first.")
        # Annotators omit the space between a text prompt and its continuation. Add it if a sampled response has one.
        needs_space = self.format == "text" and any(response.startswith(" ") for response in task.responses)
        return f" {text}" if needs_space and text[0] not in ".,;:!?'" else text


def _get_display_order(task: AnnotationTask, annotator: str) -> list[int]:
    """Shuffle against position bias. The seed is fixed, so a submission stays valid across a server restart."""
    return random.Random(f"{task.id} {annotator}").sample(range(len(task.responses)), len(task.responses))


def _build_task_view(task: AnnotationTask, annotator: str) -> TaskView:
    responses = [task.responses[index] for index in _get_display_order(task, annotator)]
    return TaskView(id=task.id, turns=to_messages(task.prompt), responses=responses)
