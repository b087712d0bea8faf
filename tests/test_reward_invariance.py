"""Every algorithm learns from a reward of any offset and scale, and from one that leaves completions unscored."""

import math

import pytest
import tiny
import torch
from helpers import assert_same_weights, build_trainer, read_metrics, read_weights
from word_task import PROMPTS, build_recipe, measure_rate, sample_completions, starts_with_good_word

import pipeline
from pipeline import UserError
from pipeline.algorithms.advantages import (
    compute_grpo_advantages,
    compute_reinforce_advantages,
    compute_rloo_advantages,
    compute_value_offset,
)
from pipeline.data.batching import build_length_mask

ALGORITHMS = ["ppo", "reinforce", "rloo", "grpo"]


def is_rare_success(text):
    return text.startswith(" great") and len(text.split()) == 2


def score_first_word(text):
    """From 0 to 4."""
    return 4 if starts_with_good_word(text) else int(text[1:5] in tiny.NOUNS)


# For each reward, the score of one completion and the property that it pays for.
REWARDS = {
    "binary": (starts_with_good_word, starts_with_good_word),
    "sparse": (is_rare_success, is_rare_success),
    "1 to 5": (lambda text: 1 + score_first_word(text), starts_with_good_word),
    "0 to 100": (lambda text: 25 * score_first_word(text), starts_with_good_word),
    "negative": (lambda text: score_first_word(text) - 50, starts_with_good_word),
    "tiny": (lambda text: 1e-6 * starts_with_good_word(text), starts_with_good_word),
    "partly None": (lambda text: None if "film" in text else starts_with_good_word(text) - 2, starts_with_good_word),
}


def build_reward(score_text):
    return lambda completions: [score_text(completion) for completion in completions]


@pytest.fixture(scope="module")
def initial_rates(word_model):
    return {predicate: measure_rate(word_model, predicate) for predicate in (starts_with_good_word, is_rare_success)}


@pytest.mark.parametrize("reward_name", REWARDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow
def test_the_saved_model_improves(word_model, initial_rates, tmp_path, algorithm, reward_name):
    score_text, predicate = REWARDS[reward_name]
    results = pipeline.ppo(build_recipe(word_model, tmp_path, algorithm=algorithm, reward=build_reward(score_text)))
    assert measure_rate(results["model"], predicate) > initial_rates[predicate] + 0.2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_affine_change_of_the_reward_changes_only_the_reported_scores(word_model, tmp_path, algorithm):
    runs = {}
    for scale, shift in ((1, 0), (0.01, 100)):
        reward = build_reward(lambda text, scale=scale, shift=shift: scale * score_first_word(text) + shift)
        recipe = build_recipe(word_model, tmp_path / str(shift), algorithm=algorithm, reward=reward, max_steps=3)
        runs[shift] = pipeline.ppo(recipe, {"ppo.max_new_tokens": 4})  # which truncates a quarter of the completions
    assert runs[100]["step"] == runs[0]["step"] > 0
    assert runs[100]["score"] == pytest.approx(0.01 * runs[0]["score"] + 100, abs=1e-9)
    assert_same_weights(read_weights(tmp_path / "0", "ppo"), read_weights(tmp_path / "100", "ppo"))


def test_a_value_model_from_the_reward_model_is_invariant_too(one_recipe, tmp_path):
    reward_model = pipeline.reward(one_recipe)["model"]
    for weight, shift in ((1, 0), (40, 100)):
        reward = [{"model": reward_model, "weight": weight}, build_reward(lambda text, shift=shift: shift)]
        pipeline.ppo(one_recipe, {"ppo.reward": reward, "ppo.guard": False, "output_dir": tmp_path / str(shift)})
    assert_same_weights(read_weights(tmp_path / "0", "ppo"), read_weights(tmp_path / "100", "ppo"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_beside_a_constant_reward_the_truncation_penalty_teaches_stopping(word_model, tmp_path, algorithm):
    recipe = build_recipe(word_model, tmp_path, algorithm=algorithm, reward=build_reward(lambda text: 70.1))
    results = pipeline.ppo(recipe, {"ppo.max_new_tokens": 4, "ppo.max_steps": 5})
    before, after = (
        sum(not finished for _, finished in sample_completions(model, 4)) for model in (word_model, results["model"])
    )
    assert after < before / 3


def test_an_outlier_affects_the_scale_of_its_own_rollout_alone(word_model, tmp_path):
    call_sizes = []

    def score_with_outlier(completions):
        call_sizes.append(len(completions))
        scores = [float(starts_with_good_word(completion)) for completion in completions]
        return [-1e9, *scores[1:]] if call_sizes.count(32) == 1 and len(scores) == 32 else scores

    results = pipeline.ppo(build_recipe(word_model, tmp_path, reward=score_with_outlier, batch_size=32, max_steps=12))
    scales = [line["score_scale"] for line in read_metrics(tmp_path, "ppo")]
    assert scales[0] > 1e8 and max(scales[1:]) <= 0.5
    assert measure_rate(results["model"], starts_with_good_word) > 0.4


def test_the_value_offset_is_the_mean_monte_carlo_error():
    rewards = torch.tensor([[0.0, 4.0], [1.0, 0.0]])
    values = torch.tensor([[1.0, 2.0], [3.0, 99.0]])
    assert compute_value_offset(rewards, values, build_length_mask([2, 1]), 1.0) == pytest.approx((3 + 2 - 2) / 3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (compute_reinforce_advantages, [[-2, 0, 0], [0, 2, 0], [0, 0, 0]]),
        (compute_rloo_advantages, [[-2, 0, 2], [0, 0, 0], [0, 0, 0]]),
        (compute_grpo_advantages, [[-(0.5**0.5), 0, 0.5**0.5], [0, 0, 0], [0, 0, 0]]),
    ],
)
def test_an_unscored_completion_is_in_no_baseline(function, expected):
    totals = torch.tensor([[-5, math.nan, -3], [math.nan, -1, math.nan], [math.nan] * 3])
    torch.testing.assert_close(function(totals), torch.tensor(expected, dtype=torch.float32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_unscored_completions_are_counted_and_not_reinforced(word_model, tmp_path, algorithm):
    """As a 0, None would beat the -1 of every other completion."""
    reward = build_reward(lambda text: None if starts_with_good_word(text) else -1)
    recipe = build_recipe(word_model, tmp_path, algorithm=algorithm, reward=reward, max_steps=1, minibatches=1)
    results = pipeline.ppo(recipe, {"ppo.unfinished_penalty": 0, "ppo.guard": False})
    (line,) = read_metrics(tmp_path, "ppo")
    assert line["score"] == results["score"] == -1
    assert line["grad_norm"] < 1e-6
    assert 0 < results["unscored_count"] == 64 * line["unscored"] < 32


def test_a_reward_that_scores_nothing_saves_the_starting_model(word_model, tmp_path, capsys):
    results = pipeline.ppo(build_recipe(word_model, tmp_path, reward=build_reward(lambda text: None), max_steps=2))
    assert (results["step"], results["score"], results["unscored_count"]) == (0, None, 128)
    assert "returned None for 128 completions" in capsys.readouterr().out


def test_a_sum_is_unscored_only_if_all_its_parts_are(one_recipe):
    parts = [
        {"function": lambda prompts: [None, None, 1, 1][: len(prompts)], "weight": 2},
        lambda prompts: [None, -3, None, 5][: len(prompts)],
    ]
    trainer, prompts = build_trainer(one_recipe, {"ppo.reward": parts})
    scores = trainer.train_step(prompts[:4], 0).scores.raw.tolist()
    assert math.isnan(scores[0]) and scores[1:] == [-3, 2, 7]


@pytest.mark.parametrize("container", [lambda scores: dict(enumerate(scores)), set])
def test_scores_in_a_dict_or_a_set_are_refused(one_recipe, container):
    with pytest.raises(UserError, match="Return a list with one score for each completion"):
        pipeline.ppo(one_recipe, {"ppo.reward": lambda completions: container(tiny.count_good(completions))})


def test_best_of_n_is_invariant_to_the_scale_and_prefers_a_scored_completion(word_model):
    def generate_best(score_text):
        prompts = [{"prompt": prompt} for prompt in PROMPTS[:32]]
        rows = pipeline.generate(word_model, prompts, best_of=8, reward=build_reward(score_text), max_new_tokens=4)
        return [row["completion"] for row in rows]

    expected = generate_best(score_first_word)
    assert generate_best(lambda text: 0.001 * score_first_word(text)) == expected
    assert generate_best(lambda text: 100 * score_first_word(text) - 7) == expected
    assert not any(map(starts_with_good_word, generate_best(lambda text: None if starts_with_good_word(text) else -1)))
