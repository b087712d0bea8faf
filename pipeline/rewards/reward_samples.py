"""Completions stored with their reward function's scores, to detect a change that its source code does not show."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from pipeline.data.examples import EncodedPrompt
from pipeline.generation.completions import Completion
from pipeline.rewards.normalization import build_score_tensor, compute_score_std
from pipeline.rewards.prompt_groups import ScoreFunction
from pipeline.utils.atomic_io import read_json_object, write_json
from pipeline.utils.command_cache import open_command_scope

FILE_NAME = "reward_samples.json"
_MAX_COMPLETIONS = 64  # per rollout
_RELATIVE_TOLERANCE = 1e-4  # a function may run a model, whose rounding depends on the device


class _StoredCompletion(TypedDict):
    prompt_index: int
    text: str
    ids: list[int]
    finished: bool


class _StoredRollout(TypedDict):
    completions: list[_StoredCompletion]
    thinking: NotRequired[bool]
    scores: list[list[float | None]]  # [functions, completions]


class RewardSamples:
    """Samples of a stage's first rollout (the most diverse) and its last (where a sparse reward is least sparse)."""

    def __init__(
        self, directory: Path, load_functions: Callable[[], Sequence[ScoreFunction]], prompts: Sequence[EncodedPrompt]
    ) -> None:
        self.path = directory / FILE_NAME
        self.load_functions = load_functions
        self.prompts = prompts

    def save_rollout(self, name: str, prompt_indices: Sequence[int], completions: Sequence[Completion]) -> None:
        """`prompt_indices` gives the index in `prompts` of each completion's prompt."""
        completions = completions[:_MAX_COMPLETIONS]
        rollout = {
            "completions": [
                {"prompt_index": index, "text": item.text, "ids": item.ids, "finished": item.finished}
                for index, item in zip(prompt_indices, completions, strict=False)
            ],
            "thinking": any(item.thinking for item in completions),
            "scores": [function(completions) for function in self.load_functions()],
        }
        if rollout["scores"]:
            write_json(self.path, read_json_object(self.path) | {name: rollout})

    def has_reward_changed(self) -> bool:
        for rollout in cast(dict[str, _StoredRollout], read_json_object(self.path)).values():
            thinking = rollout.get("thinking", False)
            completions = [
                Completion(
                    self.prompts[item["prompt_index"]], item["text"], item["ids"], item["finished"], [], thinking
                )
                for item in rollout["completions"]
            ]
            for index, function in enumerate(self.load_functions()):
                scores = function(completions)
                is_same = is_close_to_expected(scores, rollout["scores"][index])
                if not is_same and self._is_reproducible(index, completions, scores):
                    return True
        return False

    def _is_reproducible(self, index: int, completions: Sequence[Completion], scores: Sequence[float | None]) -> bool:
        """A second call detects a stateful function, and a second import detects a random function behind a cache."""
        if not is_close_to_expected(self.load_functions()[index](completions), scores):
            return False
        with open_command_scope():
            return is_close_to_expected(self.load_functions()[index](completions), scores)


def is_close_to_expected(scores: Sequence[float | None], expected: Sequence[float | None]) -> bool:
    """The tolerance is relative to the standard deviation of `expected`. None, as after a timeout, matches anything."""
    expected_scores = build_score_tensor(expected)
    differences = (build_score_tensor(scores) - expected_scores).abs()
    tolerance = _RELATIVE_TOLERANCE * compute_score_std(expected_scores) + 1e-12 * expected_scores.abs()
    return not (differences > tolerance).any()
