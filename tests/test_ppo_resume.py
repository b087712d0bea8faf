"""A PPO stage resumes under other `ppo.guard` settings, and restarts when its reward scores differently."""

import json

import pytest
import torch
from helpers import read_metrics, read_weights
from word_task import build_recipe

import pipeline

FILE_REWARD = """
from pathlib import Path

def reward(completions):
    word = Path(__file__).with_name("word.txt").read_text()
    return [float(word in completion) for completion in completions]
"""


@pytest.fixture
def word_recipe(word_model, tmp_path):
    return build_recipe(word_model, tmp_path / "run", reward="word_task:reward_good_start", max_steps=4, batch_size=32)


def read_validation_log(directory):
    return [json.loads(line) for line in (directory / "ppo" / "validation.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("change", [{"max_kl": 50}, {"max_kl": 1e-3, "ignore": "kl"}])
def test_a_stopped_run_resumes_under_looser_early_stopping_and_equals_a_direct_run(
    word_recipe, tmp_path, capsys, change
):
    assert pipeline.ppo(word_recipe, {"ppo.guard.max_kl": 1e-3})["alarms"] == ["kl"]
    resumed = pipeline.ppo(word_recipe, {"ppo.guard": change})
    output = capsys.readouterr().out
    assert "Resuming from step 1" in output and "raw scores" not in output
    direct = pipeline.ppo(word_recipe, {"ppo.guard": change, "output_dir": tmp_path / "direct"})
    assert resumed["alarms"] == [] and resumed["step"] == direct["step"] > 1
    torch.testing.assert_close(
        read_weights(tmp_path / "run", "ppo"), read_weights(tmp_path / "direct", "ppo"), rtol=0, atol=0
    )


@pytest.mark.parametrize("lora", [None, True])
def test_another_validation_size_or_judge_validates_the_kept_weights_again(word_recipe, tmp_path, capsys, lora):
    word_recipe["ppo"] |= {"lora": lora, "learning_rate": 2e-2 if lora else 3e-3, "guard": {"replies": 16}}
    pipeline.ppo(word_recipe)
    first_log = read_validation_log(tmp_path / "run")
    training_metrics = read_metrics(tmp_path / "run", "ppo")

    pipeline.ppo(word_recipe, {"ppo.guard.replies": 32})
    start, *_, last = read_validation_log(tmp_path / "run")
    assert len(start["replies"]) == len(last["replies"]) == 32 and last["step"] == 4
    assert start["replies"][:16] == first_log[0]["replies"] != last["replies"][:16]
    assert {row["prompt"] for row in start["prompts"]} == {row["prompt"] for row in first_log[0]["prompts"]}

    results = pipeline.ppo(word_recipe, {"ppo.guard.judge": "word_task:penalize_good_start"})
    assert results["step"] == 0 and read_validation_log(tmp_path / "run")[-1]["win_rate"] < 0.5
    assert capsys.readouterr().out.count("Resuming from step 4") == 2
    assert read_metrics(tmp_path / "run", "ppo") == training_metrics


def test_early_stopping_can_be_turned_on_and_off_without_retraining(word_recipe, tmp_path, capsys):
    pipeline.ppo(word_recipe, {"ppo.guard": False})
    results = pipeline.ppo(word_recipe)
    assert results["step"] == 4 and results["score"] > results["score_before"]
    assert "is off" in pipeline.ppo(word_recipe, {"ppo.guard": False})["reason"]
    assert capsys.readouterr().out.count("Resuming from step 4") == 2


def test_a_restart_takes_its_split_from_the_current_settings(word_recipe, tmp_path):
    pipeline.ppo(word_recipe, {"ppo.guard.replies": 16, "ppo.max_steps": 1})
    pipeline.ppo(word_recipe, {"ppo.guard.replies": 32, "ppo.max_steps": 1, "ppo.kl_coef": 1})
    assert len({row["prompt"] for row in read_validation_log(tmp_path / "run")[0]["prompts"]}) == 32


def test_a_change_in_a_file_that_the_reward_reads_retrains(word_recipe, tmp_path, capsys):
    (tmp_path / "rewards.py").write_text(FILE_REWARD)
    word_recipe["ppo"] |= {"reward": f"{tmp_path}/rewards.py:reward", "algorithm": "grpo", "max_steps": 2}
    outputs = []
    for word in ("good", "good", "film"):
        (tmp_path / "word.txt").write_text(word)
        pipeline.ppo(word_recipe)
        outputs.append(capsys.readouterr().out)
    assert "Finished before" in outputs[1]
    assert "the reward's scores of stored completions. Retraining" in outputs[2]


UNSTABLE_SCORES = {
    "random": "score = lambda text: random.SystemRandom().random()",
    "cached": "score = functools.cache(lambda text: random.SystemRandom().random())",
    "stateful": "calls = itertools.count()\nscore = lambda text: len(text) + next(calls)",
    "timeouts": "score = lambda text: None if random.SystemRandom().random() < 0.02 else len(text)",
}


@pytest.mark.parametrize("name", UNSTABLE_SCORES)
def test_a_reward_that_is_not_reproducible_does_not_count_as_changed(word_recipe, tmp_path, capsys, name):
    lines = [
        "import functools, itertools, random",
        UNSTABLE_SCORES[name],
        "f = lambda completions: map(score, completions)",
    ]
    (tmp_path / "rewards.py").write_text("\n".join(lines))
    for _ in range(2):
        pipeline.ppo(word_recipe, {"ppo.reward": f"{tmp_path}/rewards.py:f", "ppo.max_steps": 1})
    assert "Finished before" in capsys.readouterr().out


def test_a_stop_condition_of_an_earlier_step_is_checked_on_the_current_weights(word_recipe):
    assert "Stopped at step 1" in pipeline.ppo(word_recipe, {"ppo.guard.max_kl": 1e-3})["reason"]
    pipeline.ppo(word_recipe, {"ppo.guard": False})
    results = pipeline.ppo(word_recipe, {"ppo.guard.max_kl": 1e-3, "ppo.max_steps": 8})
    assert results["step"] == 4 and "Stopped at step 4 of 8" in results["reason"]
