"""Reward functions are called as TRL's `GRPOTrainer` calls them."""

import asyncio

import pytest
from helpers import FP32
from trl.rewards import get_repetition_penalty_reward

from pipeline import UserError
from pipeline.config.scorers import ScorerSettings
from pipeline.data.examples import EncodedPrompt
from pipeline.data.records import Record
from pipeline.generation.completions import Completion
from pipeline.rewards.prompt_groups import group_by_prompt
from pipeline.rewards.scorers import Scorer

RECORD = Record(prompt="how", columns={"solution": "good"})
COMPLETIONS = [
    Completion(EncodedPrompt(RECORD, []), "<think>so</think>good", [1, 2, 3, 4], True),
    Completion(EncodedPrompt(RECORD, []), "good", [1, 1, 1, 1], True),
]


def build_scorer(*functions):
    return Scorer([ScorerSettings(function=function) for function in functions], [RECORD], "chat", FP32, 1024)


def test_trl_rewards_work_by_name_and_as_callables():
    scorer = build_scorer("trl.rewards:think_format_reward", get_repetition_penalty_reward(ngram_size=2))
    assert scorer(COMPLETIONS) == pytest.approx([1, -2 / 3])


def test_an_async_function_always_runs_on_one_loop_even_inside_a_running_loop():
    loops = set()

    async def match_solution(completions, solution, **kwargs):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [float(text == expected) for text, expected in zip(completions, solution, strict=True)]

    async def run_notebook_cell():
        return scorer(COMPLETIONS)

    scorer = build_scorer(match_solution)
    assert scorer(COMPLETIONS) == asyncio.run(run_notebook_cell()) == [0, 1]
    assert len(loops) == 1


def test_an_async_function_in_a_file_can_import_a_sibling_module_when_it_runs(tmp_path):
    (tmp_path / "sibling.py").write_text("SCORE = 7")
    source = "async def score(completions):\n    import sibling\n    return [sibling.SCORE] * len(completions)"
    (tmp_path / "rewards.py").write_text(source)
    assert build_scorer(f"{tmp_path}/rewards.py:score")(COMPLETIONS) == [7, 7]


def test_an_async_function_error_names_its_source_line():
    async def divide_by_zero(completions):
        return 1 / 0

    with pytest.raises(UserError, match=r"ZeroDivisionError.*test_reward_function.py, line"):
        build_scorer(divide_by_zero)(COMPLETIONS)


def test_trainer_state_and_the_logging_callbacks_are_passed():
    def score_progress(completions, trainer_state, log_metric, log_extra):
        log_metric("length", len(completions[0]))
        log_extra("text", completions)
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    scorer = build_scorer(score_progress)
    assert scorer(COMPLETIONS[1:]) == [0]
    scorer.set_progress(3, 4)
    assert scorer(COMPLETIONS[:1]) == scorer(COMPLETIONS[1:]) == [0.75]
    assert scorer.get_logged_metrics() == {"length": (21 + 4) / 2}


def test_a_function_is_averaged_over_the_rows_of_a_prompt():
    (group,) = group_by_prompt([Record(prompt="how", columns={"solution": value}) for value in (1, None, 4)], 0)
    scorer = build_scorer(lambda solution: solution)
    assert scorer([Completion(EncodedPrompt(group, []), "good", [], True)]) == [2.5]
