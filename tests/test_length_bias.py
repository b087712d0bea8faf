"""The reward model does not learn that longer is better, unless the preference is too strong to be a bias."""

import json
import math
import random
from statistics import fmean

import pytest
import tiny
import torch
from helpers import FP32
from word_task import PROMPTS

import pipeline
from pipeline.config.scorers import ScorerSettings
from pipeline.data.examples import Ranking
from pipeline.rewards.pairwise_metrics import ScoredPairs
from pipeline.rewards.scorers import ClassifierScorer
from reward_model.length_bias import fit_length_slope


def measure_mean_gap(directory, rows):
    """The mean raw score of `chosen` minus that of `rejected`."""
    scorer = ClassifierScorer(ScorerSettings(model=directory), "chat", FP32, 1024)
    inputs = [scorer.encoder(row["prompt"], [row["chosen"], row["rejected"]], 128) for row in rows]
    scores = scorer.compute_raw_scores([Ranking(pair, [1, 2], 0, [0, 0]) for pair in inputs])
    return fmean(chosen - rejected for chosen, rejected in scores)


@pytest.mark.parametrize(("longer_wins", "expected_logit"), [(0.6, math.log(1.5)), (0.5, 0), (0.2, 0), (0.99, 1)])
def test_the_slope_is_the_logit_of_the_longer_responses_win_rate_from_0_to_1(longer_wins, expected_logit):
    win_count = round(10_000 * longer_wins)
    rankings = [([39, 9], [1, 2])] * win_count + [([9, 39], [1, 2])] * (10_000 - win_count)
    assert fit_length_slope(rankings) * math.log(4) == pytest.approx(expected_logit, abs=0.005)


def test_ties_equal_lengths_and_a_few_pairs_give_little_or_no_slope():
    assert fit_length_slope([([39, 9, 0], [1, 1, 1])] * 100) == pytest.approx(0)
    assert fit_length_slope([([9, 9], [1, 2])] * 100) == 0
    assert 0 < fit_length_slope([([39, 9], [1, 2])] * 2) * math.log(4) < 0.1


def test_length_controlled_accuracy_gives_equal_weight_to_longer_and_shorter_winners():
    lengths = [[9, 1], [9, 1], [9, 1], [1, 9], [1, 9], [5, 5]]
    rankings = [Ranking([], ranks=[1, 2], margin=0, response_characters=pair) for pair in lengths]
    scores = [[1.0, 0]] * 4 + [[0.0, 1]] * 2
    assert (
        ScoredPairs.from_rankings(rankings, range(6), scores).compute_accuracy()["length_controlled_accuracy"] == 0.75
    )


def test_a_stage_from_before_debiasing_is_reused_and_resumes_without_it(one_recipe, tmp_path, capsys):
    one_recipe["data"] = {
        "preferences": [{"prompt": p, "chosen": "good film", "rejected": "bad"} for p in PROMPTS[:40]]
    }
    assert pipeline.reward(one_recipe)["length_slope"] > 0
    record_path = tmp_path / "run/reward/stage.json"
    record = json.loads(record_path.read_text())
    del record["settings"]["debias_length"]
    record_path.write_text(json.dumps(record))
    checkpoint_path = tmp_path / "run/reward/checkpoints/step-00000003.pt"
    checkpoint = torch.load(checkpoint_path)
    del checkpoint["task"]["length_slope"]
    torch.save(checkpoint, checkpoint_path)
    pipeline.reward(one_recipe, {"reward.debias_length": False})
    assert "Finished before" in capsys.readouterr().out
    assert pipeline.reward(one_recipe, {"reward.max_steps": 4})["length_slope"] == 0


@pytest.mark.slow
def test_the_default_reward_model_scores_content_and_not_length(one_recipe, tmp_path):
    """The labels have a logit of 1 for a good word, and 0.7 for padding."""
    rng = random.Random(0)

    def sample_response():
        is_good, is_long = rng.random() < 0.5, rng.random() < 0.5
        words = [*rng.choices(tiny.NOUNS, k=8 if is_long else 1), rng.choice(tiny.GOOD if is_good else tiny.BAD)]
        return " ".join(words), is_good + 0.7 * is_long

    rows = []
    for prompt in PROMPTS * (4000 // len(PROMPTS)):
        (first, first_logit), (second, second_logit) = sample_response(), sample_response()
        first_wins = rng.random() < 1 / (1 + math.exp(second_logit - first_logit))
        rows.append({"prompt": prompt, "responses": [first, second], "ranks": [1, 2] if first_wins else [2, 1]})
    one_recipe["data"] = {"preferences": rows, "held_out": 0}
    one_recipe["reward"] = {"batch_size": 64, "learning_rate": 3e-3}
    padded = [
        {"prompt": prompt, "chosen": " ".join([*rng.choices(tiny.NOUNS, k=8), word]), "rejected": f"film {word}"}
        for prompt in PROMPTS[:20]
        for word in (*tiny.GOOD, *tiny.BAD)
    ]
    better = [{"prompt": prompt, "chosen": "film good", "rejected": "film bad"} for prompt in PROMPTS[:20]]
    debiased = pipeline.reward(one_recipe)["model"]
    biased = pipeline.reward(one_recipe, {"reward.debias_length": False, "output_dir": tmp_path / "biased"})["model"]
    assert abs(measure_mean_gap(debiased, padded)) < 0.2 < 0.45 < measure_mean_gap(biased, padded)
    assert measure_mean_gap(debiased, better) > 0.5
