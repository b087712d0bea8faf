"""Early stopping of PPO, and the accuracy check of the reward model before it."""

import json
import random
from pathlib import Path

import pytest
import tiny
import torch
from helpers import FP32, build_user_turn, read_metrics, read_weights
from safetensors.torch import load_file
from word_task import PROMPTS

import pipeline
from pipeline import UserError
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import load_chat
from pipeline.stages.reward import describe_low_accuracy


@pytest.fixture
def word_recipe(word_model, tmp_path):
    ppo = {"max_steps": 40, "batch_size": 64, "learning_rate": 3e-3, "max_new_tokens": 12, "kl_coef": 0}
    data = {"prompts": [{"prompt": prompt} for prompt in PROMPTS]}
    return {"model": word_model, "output_dir": tmp_path / "run", "precision": "fp32", "data": data, "ppo": ppo}


def read_validation_log(recipe):
    return [json.loads(line) for line in (recipe["output_dir"] / "ppo" / "validation.jsonl").read_bytes().splitlines()]


def sample_words(directory):
    policy = CausalLM(directory, load_chat(directory), FP32)
    requests = [
        GenerationRequest(policy.chat.encode_prompt([build_user_turn(prompt)]), (9, n))
        for n, prompt in enumerate(PROMPTS[:200])
    ]
    return [
        (policy.chat.decode_completion(output.ids).split(), output.finished)
        for output in sample_requests(policy, requests, 12, 1, 1024)
    ]


def is_healthy(completions):
    """By other means than those of early stopping."""
    words = [word for completion, _ in completions for word in completion]
    return (
        sum(finished for _, finished in completions) > 0.65 * len(completions)
        and 1 < len(words) / len(completions) < 10
        and max(map(words.count, set(words))) < 0.6 * len(words)
    )


HACKS = {
    "length": (lambda completion_ids: [len(ids) for ids in completion_ids], {"long", "unfinished", "repetition"}),
    "one word": (lambda completions: [text.count("great") for text in completions], {"repetition", "sameness"}),
    "empty": (lambda completions: [-len(text) / 5 for text in completions], {"short", "empty"}),
}


@pytest.mark.parametrize("hack", HACKS)
@pytest.mark.slow
def test_reward_hacking_stops_the_run_and_the_selected_checkpoint_is_healthy(word_recipe, tmp_path, hack):
    reward, expected = HACKS[hack]
    hacked = pipeline.ppo(word_recipe, {"ppo.reward": reward, "ppo.guard": False, "output_dir": tmp_path / "off"})
    assert not is_healthy(sample_words(hacked["model"]))

    results = pipeline.ppo(word_recipe, {"ppo.reward": reward, "ppo.guard.max_rollbacks": 0})
    assert expected & set(results["alarms"]) and "Stopped at step" in results["reason"]
    assert results["step"] < len(read_metrics(word_recipe["output_dir"], "ppo")) < 40
    assert is_healthy(sample_words(results["model"]))


@pytest.mark.parametrize("lora", [None, True])
def test_the_saved_model_is_the_best_checkpoint_and_validation_is_not_trained_on(word_recipe, lora):
    trained_on = set()

    def score_and_record(prompts, completions):
        trained_on.update(prompts if len(prompts) == 32 else ())
        return tiny.count_good(completions)

    settings = {"reward": score_and_record, "lora": lora, "batch_size": 32, "kl_coef": 0.1, "save_every": 1}
    only_kl = {"max_kl": 1, "every": 1, "ignore": ["repetition", "sameness", "long", "short", "empty", "unfinished"]}
    results = pipeline.ppo(word_recipe, {"ppo": settings | {"guard": only_kl}})
    validations = read_validation_log(word_recipe)
    assert results["alarms"] == ["kl"] and validations[-1]["kl"] > 1 >= results["kl"]
    best = max(validations[:-1], key=lambda result: result["score"])
    assert 0 < results["step"] == best["step"] < validations[-1]["step"]
    assert trained_on and not trained_on & {row["prompt"] for row in validations[0]["prompts"]}

    # Started from the saved model, a new run's first validation samples the completions of the selected one.
    again = word_recipe | {"model": results["model"], "output_dir": word_recipe["output_dir"].parent / "again"}
    pipeline.ppo(again, {"ppo": settings | {"max_steps": 1}})
    assert read_validation_log(again)[0]["replies"] == best["replies"] != validations[-1]["replies"]


def test_the_starting_model_is_saved_if_the_selection_judge_prefers_no_checkpoint(word_recipe, word_model):
    def penalize_good_words(completions):
        return [-score for score in tiny.count_good(completions)]

    settings = {"reward": tiny.count_good, "max_steps": 6, "guard": {"judge": penalize_good_words, "every": 3}}
    summary = pipeline.run(word_recipe, {"ppo": settings, "evaluate.judge": penalize_good_words})
    assert (
        summary["stages"]["ppo"]["step"] == 0
        and read_validation_log(word_recipe)[-1]["score"] > read_validation_log(word_recipe)[0]["score"]
    )
    start = load_file(Path(word_model) / "model.safetensors")
    torch.testing.assert_close(read_weights(word_recipe["output_dir"], "ppo"), start, rtol=0, atol=0)
    assert summary["verdict"].startswith("PPO did not improve") and summary["comparisons"][0]["win_rate"] == 0.5
    assert summary["judge"]["part_played"] == "chose the checkpoint"


def test_the_final_judge_changes_no_weight_and_a_stop_condition_can_be_ignored(word_recipe, tmp_path):
    settings = {"reward": tiny.count_good, "max_steps": 4, "guard": {"max_kl": 1e-6, "ignore": "kl"}}
    summaries = [
        pipeline.run(word_recipe, {"ppo": settings, "evaluate.judge": HACKS[hack][0], "output_dir": tmp_path / hack})
        for hack in ("length", "empty")
    ]
    torch.testing.assert_close(
        read_weights(tmp_path / "length", "ppo"), read_weights(tmp_path / "empty", "ppo"), rtol=0, atol=0
    )
    assert summaries[0]["stages"]["ppo"]["alarms"] == [] and summaries[0]["judge"]["independent"]
    assert summaries[0]["checkpoints"][-1]["step"] == 4


def test_an_empty_heading_does_not_disable_early_stopping(word_recipe):
    with pytest.raises(UserError, match="write `false`"):
        pipeline.ppo(word_recipe, {"ppo.guard": None})


def test_a_reward_model_with_random_accuracy_stops_the_run_before_ppo(one_recipe, tmp_path):
    rng = random.Random(1)
    pairs = [rng.sample(tiny.GOOD + tiny.BAD, 2) for _ in PROMPTS]
    one_recipe["data"]["preferences"] = [
        {"prompt": p, "chosen": a, "rejected": b} for p, (a, b) in zip(PROMPTS, pairs, strict=True)
    ]
    one_recipe["data"]["held_out"] = 0.5
    del one_recipe["reward"]["min_accuracy"]
    for command in (pipeline.run, pipeline.ppo):
        with pytest.raises(
            UserError, match=r"not significantly better than random guessing.*add preferences.*reward\.min_accuracy=0"
        ):
            command(one_recipe)
    assert not (tmp_path / "run" / "ppo").exists()
    assert pipeline.reward(one_recipe)["accuracy_low"] < 0.5
    assert pipeline.run(one_recipe, ["reward.min_accuracy=0"])["comparisons"]


def test_too_few_validation_pairs_are_reported():
    def describe_accuracy(pairs, low, high):
        return describe_low_accuracy(
            {"held_out_pairs": pairs, "accuracy": (low + high) / 2, "accuracy_low": low, "accuracy_high": high}
        )

    assert "too few validation pairs (0)" in describe_low_accuracy(
        {}
    ) and "too few validation pairs (12)" in describe_accuracy(12, 0.39, 0.86)
    assert "not significantly better" in describe_accuracy(
        12, 0.05, 0.45
    ) and "not significantly better" in describe_accuracy(400, 0.47, 0.57)
    assert describe_accuracy(12, 0.55, 0.95) is None
