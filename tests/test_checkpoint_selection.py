"""Early stopping keeps a run that is learning, and every stage saves its best validated step."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import read_metrics, read_weights
from word_task import PROMPTS, WORDS, build_recipe, measure_rate, reward_good_start

import pipeline
from pipeline.algorithms.checkpoint_selection import SelectionCriteria, select_checkpoint
from pipeline.algorithms.early_stopping import format_score
from pipeline.config.schema import PpoSettings
from pipeline.data.examples import EncodedPrompt
from pipeline.data.records import Record
from pipeline.generation.completions import Completion
from pipeline.generation.text_metrics import compute_repetition, compute_text_metrics, compute_word_repetition
from reward_model.selection import select_out_of_fold

START = {
    **dict.fromkeys(["kl", "empty", "repetition", "stutter", "sameness", "score"], 0.0),
    "step": 0,
    "reply_length": 20.0,
    "characters": 90.0,
    "finished": 1.0,
}


def select_step(changes, start=START, **settings):
    results = [start | {"step": step, "score": float(step)} | change for step, change in enumerate(changes, 1)]
    return select_checkpoint(results, SelectionCriteria(PpoSettings(**settings), [start, *results], 0.3))["step"]


@pytest.mark.parametrize(
    ("last", "expected_step"), [({"repetition": 0.3}, 1), ({"kl": 31.0, "repetition": 0.15}, 1), ({"kl": 31.0}, 2)]
)
def test_after_a_collapse_the_steps_on_the_way_to_it_do_not_count(last, expected_step):
    assert select_step([{"kl": 5.0, "repetition": 0.05}, {"kl": 20.0, "repetition": 0.12}, last]) == expected_step


def test_a_lower_truncation_penalty_does_not_make_up_for_a_lower_score():
    start = START | {"score": 0.125, "finished": 0.06}
    assert select_step([{"score": 0.063, "finished": 0.4}], start) == 0
    assert select_step([{"score": 0.125, "finished": 0.4}], start) == 1


def test_the_kl_penalty_decides_between_close_scores_and_does_not_discard_a_higher_one():
    assert select_step([{"score": 1 / 64, "kl": 0.05}, {"score": 0.2, "kl": 25.0}]) == 2
    assert select_step([{"score": 0.19, "kl": 5.0}, {"score": 0.2, "kl": 25.0}]) == 1


def test_a_few_scored_completions_do_not_beat_many():
    few = {"score": 1.0, "min_score": 1.0, "unscored": 63 / 64}
    many = {"score": 0.9, "min_score": 0.0, "unscored": 0.0}
    assert select_step([many, few]) == 1
    assert select_step([many], START | few) == 1


def test_under_a_kl_target_the_latest_close_step_within_the_target_is_selected():
    assert select_step([{"kl": 4.0}, {"kl": 4.9}, {"kl": 5.1}], kl_target=4) == 2
    assert select_step([{"kl": 2.0, "score": 1.0}, {"kl": 4.0, "score": 0.99}], kl_target=4) == 2
    assert select_step([{"kl": 2.0, "score": 1.0}, {"kl": 4.0, "score": 0.5}], kl_target=4) == 1
    assert select_step([{"kl": 7.0}, {"kl": 6.0}, {"kl": 8.0}], kl_target=4) == 2


def test_under_a_kl_target_slowly_falling_scores_do_not_lower_the_threshold():
    results = [START | {"step": step, "score": score} for step, score in enumerate([0.0, 1.0, 0.9, 0.8])]
    criteria = SelectionCriteria(PpoSettings(kl_target=4), results, 1.0)  # The standard error is 0.125.
    assert select_checkpoint(results[2:], criteria)["step"] == 2


def test_after_a_rollback_a_step_on_the_way_to_another_collapse_is_not_selected():
    assert select_step([{}, {"repetition": 0.3}, {"repetition": 0.12}]) == 1


def test_a_function_has_no_default_kl_budget():
    changes = [{}, {"kl": 31.0}]
    assert select_step(changes) == 1
    assert select_step(changes, reward="rewards.py:f") == 2
    assert select_step(changes, reward="rewards.py:f", guard={"max_kl": 30}) == 1
    assert select_step(changes, reward=["trained", "rewards.py:f"]) == 1


def test_an_offset_does_not_hide_the_printed_difference():
    assert [format_score(score, 0.01) for score in (100.00325, 0.03251)] == ["100.00325", "0.03251"]


@pytest.mark.parametrize(
    "change", [{"reply_length": 2.0, "characters": 4.0}, {"reply_length": 70.0}, {"sameness": 0.9}]
)
def test_length_and_style_stop_a_reward_model_but_not_a_function(change):
    assert select_step([change]) == 0
    assert select_step([change], reward="rewards.py:f") == 1
    assert select_step([change], reward=["trained", "rewards.py:f"]) == 1


def test_the_kl_budget_grows_with_completion_length():
    for length, expected_step in ((20.0, 1), (400.0, 2)):
        start = START | {"reply_length": length}
        assert select_step([{}, {"kl": 100.0}], start, max_new_tokens=1000) == expected_step


def test_json_with_fixed_keys_is_not_repetition_but_a_loop_in_json_is():
    records = [{"item_name": noun, "is_available": True, "is_on_sale": True} for noun in tiny.NOUNS[:2]]
    assert compute_word_repetition([json.dumps(records)] * 64) == 0
    assert compute_repetition([json.dumps([{"item_name": word} for word in WORDS])]) < 0.1
    tagged = ["<reasoning>7</reasoning><answer>7</answer>"] * 64
    assert compute_word_repetition(tagged) == compute_repetition(tagged) == 0
    assert compute_word_repetition(['{"flags": [true, false, true]}', "x = 3, y = 2, x + y = 5"] * 64) == 0
    assert compute_word_repetition(["great, great and great."] * 64) == 0.5
    assert compute_repetition([json.dumps([{"item_name": "film"}] * 8)]) > 0.5


@pytest.mark.parametrize(("text", "is_empty"), [("", 1), (" .", 1), ('..."', 1), ("7", 0), ("-", 0), (" no.", 0)])
def test_a_completion_of_sentence_punctuation_is_empty(text, is_empty):
    completion = Completion(EncodedPrompt(Record(prompt="how"), [1]), text, [2], finished=True)
    assert compute_text_metrics([completion])["empty"] == is_empty


def test_an_exact_match_reward_for_one_word_completions_is_learned_to_the_end(models, tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": prompt, "completion": " good" if rng.random() < 0.3 else " " + " ".join(rng.sample(WORDS, 5))}
        for prompt in PROMPTS
    ]
    recipe = build_recipe(models["gpt2"], tmp_path, max_new_tokens=8, max_steps=12)
    recipe["data"]["demonstrations"] = rows
    recipe["sft"] = {"max_steps": 100, "learning_rate": 1e-2}
    pipeline.sft(recipe, {"format": "text"})
    results = pipeline.ppo(recipe, {"ppo.reward": lambda completions: [text == " good" for text in completions]})
    assert results["alarms"] == [] and results["score_before"] < 0.5
    assert measure_rate(results["model"], lambda text: text == " good") > 0.9
    assert f"score {results['score']:.4g}, KL penalty" in results["reason"]
    assert f"step 0 (score {results['score_before']:.4g}, KL penalty 0, truncation penalty" in results["reason"]


@pytest.mark.parametrize("budget", [0.5, 1e-3])
def test_a_kl_budget_spent_before_the_first_scheduled_validation_keeps_the_progress(word_model, tmp_path, budget):
    guard = {"max_kl": budget, "every": 20}
    results = pipeline.ppo(build_recipe(word_model, tmp_path, reward=reward_good_start, max_steps=20, guard=guard))
    assert results["alarms"] == ["kl"] and results["step"] > 0 and results["score"] > results["score_before"]
    assert (results["kl"] <= budget) == (budget == 0.5) != ("within the KL budget" in results["reason"])


def test_sft_saves_the_step_with_the_lowest_validation_loss(one_recipe, tmp_path):
    overrides = {"sft.max_steps": 150, "sft.learning_rate": 1e-2, "data.held_out": 0.5, "format": "text"}
    results = pipeline.sft(one_recipe, overrides)
    losses = {
        line["step"]: line["held_out_loss"] for line in read_metrics(tmp_path / "run", "sft") if "held_out_loss" in line
    }
    assert losses[150] > min(losses.values()) + 0.3
    assert (results["step"], results["held_out_loss"]) == min(losses.items(), key=lambda item: item[1])

    # Started from the saved model, a new run measures its validation loss before training.
    again = {**overrides, "model": results["model"], "output_dir": tmp_path / "again", "sft.max_steps": 1}
    assert pipeline.sft(one_recipe, again)["held_out_loss_before"] == pytest.approx(results["held_out_loss"], abs=1e-4)


def test_eval_every_sets_the_interval_and_0_saves_the_last_step(one_recipe, tmp_path):
    overrides = {"sft.max_steps": 7, "sft.learning_rate": 3.0}
    assert pipeline.sft(one_recipe, {**overrides, "sft.eval_every": 3})["step"] == 0
    assert [line["step"] for line in read_metrics(tmp_path / "run", "sft") if "held_out_loss" in line] == [3, 6, 7]
    assert pipeline.sft(one_recipe, {**overrides, "sft.eval_every": 0})["step"] == 7


@pytest.mark.parametrize("name", ["reward", "dpo"])
def test_a_stage_on_noisy_preferences_saves_its_best_step(one_recipe, tmp_path, name):
    rng = random.Random(0)
    rows = []
    for prompt in PROMPTS[::4]:
        good, bad = (f"{rng.choice(words)} {rng.choice(tiny.NOUNS)}" for words in (tiny.GOOD, tiny.BAD))
        rows.append({"prompt": prompt, "responses": [good, bad], "ranks": [1, 2] if rng.random() < 0.8 else [2, 1]})
    one_recipe["data"] = {"preferences": rows, "held_out": 0.5}
    one_recipe[name] = {"max_steps": 60, "learning_rate": 5e-3, "eval_every": 6, "save_every": 6}
    results = getattr(pipeline, name)(one_recipe, {"keep_checkpoints": 99})
    losses = {
        line["step"]: line["held_out_loss"] for line in read_metrics(tmp_path / "run", name) if "held_out_loss" in line
    }
    assert (results["step"], results["held_out_loss"]) == min(losses.items(), key=lambda item: item[1])
    assert results["step"] < 60

    checkpoint = torch.load(tmp_path / "run" / name / "checkpoints" / f"step-{results['step']:08d}.pt")
    key = "transformer.h.0.mlp.c_fc.weight"
    assert torch.equal(read_weights(tmp_path / "run", name)[key], checkpoint["learner"]["weights"][f"model.{key}"])


def test_out_of_fold_selection_removes_the_optimism_of_picking_the_best():
    """Of twenty checkpoints that guess, the best looks better than 50%, and must not be reported so."""
    generator = torch.Generator().manual_seed(0)
    naive, cross_validated = [], []
    for _ in range(2000):
        gaps = torch.randn(20, 100, generator=generator)
        losses = torch.nn.functional.softplus(-gaps)
        naive.append(int((gaps[losses.sum(1).argmin()] > 0).sum()))
        cross_validated.append(int((gaps[select_out_of_fold(losses, torch.arange(100)), range(100)] > 0).sum()))
    assert np.mean(naive) > 56 and np.mean(cross_validated) == pytest.approx(50, abs=0.5)
    # From 60 right of 100, the 95% confidence interval is above 50%.
    assert np.mean(np.array(cross_validated) >= 60) < 0.05 < 0.25 < np.mean(np.array(naive) >= 60)


def test_rankings_of_one_prompt_share_a_fold():
    losses = torch.tensor([[0.0, 0.0, 2.0], [3.0, 3.0, 1.0]])
    assert select_out_of_fold(losses, torch.tensor([0, 0, 1])).tolist() == [1, 1, 0]


def test_a_reward_model_scores_at_its_training_length_and_counts_truncation(one_recipe, tmp_path, capsys):
    reward_model = pipeline.reward(one_recipe, {"max_length": 16, "format": "text"})["model"]
    copied_model = shutil.copytree(reward_model, tmp_path / "copy")
    shared_start = " good" * 30
    rows = [
        {"prompt": "how", "chosen": shared_start + " great", "rejected": shared_start + " bad"},
        *({"prompt": noun, "chosen": " good", "rejected": " bad"} for noun in tiny.NOUNS),
    ]
    assert pipeline.score(copied_model, rows)["pairs"] == len(tiny.NOUNS)

    # Format 1 has the length only in stage.json.
    config_path = Path(reward_model) / "config.json"
    config = json.loads(config_path.read_text())
    del config["rlhf_max_length"]
    config_path.write_text(json.dumps(config))
    assert pipeline.score(reward_model, rows)["pairs"] == len(tiny.NOUNS)

    overrides = {"ppo.reward": copied_model, "ppo.max_new_tokens": 40, "format": "text", "output_dir": tmp_path / "ppo"}
    results = pipeline.ppo(one_recipe, overrides)
    assert (
        results["scorer_truncated_count"]
        == sum(8 * line["scorer_truncated"] for line in read_metrics(tmp_path / "ppo", "ppo"))
        > 8
    )
    assert "scored without their end" in capsys.readouterr().out
    pipeline.generate(results["model"], [{"prompt": "how"}], best_of=4, reward=copied_model)
    assert "exceeded the best-of-n reward's input length" in capsys.readouterr().out
