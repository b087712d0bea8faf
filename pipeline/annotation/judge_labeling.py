"""RLAIF: label tasks with an LLM-as-a-judge, a classifier or a reward function."""

import uuid
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from pipeline.data.chat import ChatTokenizer
from pipeline.data.examples import EncodedPrompt
from pipeline.data.formats.preferences import rank_scores
from pipeline.data.labels import AnnotationTask, Label
from pipeline.data.records import Record
from pipeline.generation.completions import Completion
from pipeline.rewards.judges import Judge


def label_tasks(
    judge: Judge, name: str, tasks: Sequence[AnnotationTask], chat: ChatTokenizer, round: int
) -> list[Label]:
    """Rank each task's responses by their pairwise wins. A task is skipped if `judge` fails on any of its pairs."""
    pairs = [pair for task in tasks for pair in combinations(_build_completions(task, chat), 2)]
    credits = iter(judge.compute_credits([first for first, _ in pairs], [second for _, second in pairs]))
    labels = []
    for task in tasks:
        wins = np.zeros(len(task.responses))
        for first, second in combinations(range(len(wins)), 2):
            credit = next(credits)
            wins[first] += credit
            wins[second] += 1 - credit
        ranks = None if np.isnan(wins).any() else rank_scores(wins.tolist())
        labels.append(Label(id=uuid.uuid4().hex, task=task.id, via="judge", labelled_by=name, ranks=ranks, round=round))
    return labels


def _build_completions(task: AnnotationTask, chat: ChatTokenizer) -> list[Completion]:
    prompt = EncodedPrompt(Record(prompt=task.prompt, columns=task.columns), [])
    encode = chat.tokenizer.encode
    return [
        Completion(prompt, text, encode(text, add_special_tokens=False), finished=True, thinking=bool(chat.thinking))
        for text in task.responses
    ]
