"""Human evaluation: annotators judge a comparison on the annotation page, one blind pair at a time."""

import random
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.annotation import server
from pipeline.annotation.agreement import compute_pair_outcomes
from pipeline.annotation.queue import AnnotationQueue
from pipeline.artifacts.run_directory import VOTES_FILE
from pipeline.config.schema import AnnotateSettings, PromptFormat
from pipeline.config.scorers import JudgeSettings
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask, normalize_whitespace
from pipeline.data.reasoning import remove_prompt_reasoning
from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import Completion
from pipeline.rewards.judges import Judge
from pipeline.utils.logging import BOLD, logger
from reward_model.metrics import compute_win_credit

_UNDO_GRACE_SECONDS = 3  # How long the server stays up after the last vote.


@dataclass
class HumanJudge(Judge):
    """Votes go to `VOTES_FILE`, not the label store: they are on test prompts, and must never be trained on."""

    settings: JudgeSettings
    format: PromptFormat
    distributed: DistributedContext
    directory: Path | None

    def check_completion(self, completion: Completion) -> None:
        self.distributed.run_on_main(lambda: self._open_listener().close())

    def compute_credits(self, completions: Sequence[Completion], baselines: Sequence[Completion]) -> np.ndarray:
        tasks = {}
        for index, (candidate, baseline) in enumerate(zip(completions, baselines, strict=True)):
            if normalize_whitespace(candidate.answer) != normalize_whitespace(baseline.answer):
                sources = {candidate.answer: "", baseline.answer: ""}
                prompt = remove_prompt_reasoning(candidate.prompt.record.prompt)
                tasks[index] = AnnotationTask.from_responses(prompt, sources)
        margins = self.distributed.run_on_main(lambda: self._collect_vote_margins(list(tasks.values())))
        credits = np.full(len(completions), 0.5)
        for (index, task), margin in zip(tasks.items(), margins, strict=True):
            credits[index] = compute_win_credit(margin if task.responses[0] == completions[index].answer else -margin)
        if np.isnan(margins).any():
            # Identical pairs tie without a vote. If only a sample of the others has votes, subsample them at the same
            # rate, or they would bias the win rate toward 0.5.
            identical = np.setdiff1d(np.arange(len(completions)), list(tasks))
            credits[identical[np.random.default_rng(0).random(len(identical)) < np.isnan(margins).mean()]] = np.nan
        return credits

    def _collect_vote_margins(self, tasks: list[AnnotationTask]) -> list[float]:
        """Return for each task the votes for its first response minus those for its second, or NaN if it has none."""
        assert self.directory
        with LabelStore(self.directory / VOTES_FILE, create=True) as store:
            store.add_tasks(random.Random(0).sample(tasks, len(tasks)))  # Stopping early then leaves a random sample.
            for _, label in store.iter_labels(include_skips=True):
                if not label.ranks:
                    store.withdraw_label(label)  # Requeues a task that an earlier session skipped.
            settings = AnnotateSettings(overlap=0, guidelines=self.settings.rubric)
            queue = AnnotationQueue(store, settings, self.format, 0, comparison_task_ids={task.id for task in tasks})
            if queue.unlabeled_task_ids:
                self._serve_until_done(queue)
            rankings = [[label.ranks for label in store.list_task_labels(task.id) if label.ranks] for task in tasks]
        return [sum(compute_pair_outcomes(ranks)[0] for ranks in votes) if votes else np.nan for votes in rankings]

    def _open_listener(self) -> socket.socket:
        port = server.DEFAULT_PORT if self.settings.port is None else self.settings.port
        return server.open_listener(self.settings.host or "127.0.0.1", port)

    def _serve_until_done(self, queue: AnnotationQueue) -> None:
        with self._open_listener() as listener, server.serve_queue(queue, listener) as url, suppress(KeyboardInterrupt):
            logger.info(f"Judge {len(queue.unlabeled_task_ids)} pairs at {url} or stop early with Ctrl-C.", extra=BOLD)
            while queue.unlabeled_task_ids:
                time.sleep(0.2)
                if not queue.unlabeled_task_ids:
                    time.sleep(_UNDO_GRACE_SECONDS)
