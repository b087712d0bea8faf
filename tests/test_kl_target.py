"""`ppo.kl_target`: the exact KL loss, its controllers, and weight averaging."""

import numpy as np
import pytest
import tiny
import torch
from helpers import build_trainer, read_metrics, read_weights
from transformers import AutoModelForCausalLM, AutoTokenizer
from word_task import PROMPTS, build_recipe, reward_good_start

import pipeline
from pipeline.algorithms.kl import KLController, LearningRateController
from pipeline.algorithms.ppo import PPOTrainer
from pipeline.models.logprobs import compute_logprobs_and_kl


@torch.no_grad()
def measure_kl(directory, reference_directory):
    """KL per sequence at temperature 1, in plain transformers."""
    model, reference = map(AutoModelForCausalLM.from_pretrained, (directory, reference_directory))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt_ids = torch.tensor(tokenizer(PROMPTS)["input_ids"])
    torch.manual_seed(0)
    ids = model.generate(prompt_ids, attention_mask=torch.ones_like(prompt_ids), max_new_tokens=6)
    start = prompt_ids.shape[1]
    logprobs, reference_logprobs = (item(ids).logits[:, start - 1 : -1].log_softmax(-1) for item in (model, reference))
    is_stop = ids[:, start:] == tokenizer.eos_token_id
    is_sampled = is_stop.cumsum(1) - is_stop.long() == 0
    return ((logprobs.exp() * (logprobs - reference_logprobs)).sum(-1) * is_sampled).sum(1).mean().item()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_chunked_kl_equals_torch_distributions_gradients_included(temperature):
    torch.manual_seed(0)
    logits = torch.randn(50, 50_000, requires_grad=True)  # several chunks
    reference_logits, tokens = torch.randn(50, 50_000), torch.randint(50_000, (50,))
    policy, reference = (
        torch.distributions.Categorical(logits=item / temperature) for item in (logits, reference_logits)
    )
    expected = policy.log_prob(tokens), torch.distributions.kl_divergence(policy, reference)
    *actual, log_ratios = compute_logprobs_and_kl(logits, reference_logits, tokens, temperature)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(log_ratios, expected[0] - reference.log_prob(tokens))
    upstream = tuple(torch.randn(2, 50))
    gradients = (torch.autograd.grad(outputs, logits, upstream)[0] for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)


def test_a_token_that_both_models_exclude_adds_no_kl():
    logits = torch.tensor([[0.7, 0.3, 0.0]]).log().requires_grad_()
    _, kls, _ = compute_logprobs_and_kl(logits, torch.tensor([[0.4, 0.6, 0.0]]).log(), torch.tensor([0]))
    assert kls.item() == pytest.approx(0.7 * np.log(1.75) + 0.3 * np.log(0.5))
    assert torch.autograd.grad(kls, logits)[0].isfinite().all()


@pytest.mark.parametrize(("kl", "expected"), [(0, 0), (2, 0.15), (4, 0.3), (8, 0.6 * 2**0.15), (400, 1.2 * 4**0.15)])
def test_the_coefficient_is_the_regression_slope_times_the_kl_ratio(kl, expected):
    controller = KLController(0.05, target=4)
    controller.update_slope(covariance=0.6, variance=2.0)
    controller.update_coefficient(kl)
    assert controller.coefficient == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kls", "expected"), [([0, 0.1, 0.2], 2.25), ([0, 4, 0.2], 1), ([0, 10, 9], 1 / 1.5), ([0] * 9, 10)]
)
def test_the_learning_rate_rises_only_until_kl_first_reaches_the_target(kls, expected):
    controller = LearningRateController(target=4, steps=9)
    for step, kl in enumerate(kls):
        controller.update_scale(step, kl)
    assert controller.scale == pytest.approx(expected)


@pytest.mark.parametrize("lora", [None, True])
def test_kl_starts_at_0_and_the_rewards_have_no_penalty(word_model, tmp_path, lora):
    settings = {"reward": reward_good_start, "kl_target": 1, "lora": lora, "minibatches": 1, "unfinished_penalty": 0}
    trainer, prompts = build_trainer(build_recipe(word_model, tmp_path, **settings))
    trainer.optimizer.set_learning_rate(0.01)
    first, second = (trainer.train_step(prompts[:16], step) for step in range(2))
    assert first.metrics["kl"] == 0 < second.metrics["kl"] and trainer.kl_controller.coefficient > 0
    rewards = trainer.compute_rewards(trainer.build_rollout(second.completions), second.scores)
    torch.testing.assert_close(rewards.sum(1), second.scores.standardized.float())


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (0.5, {}),
        (2, {"lora": True, "learning_rate": None}),
        (1, {"algorithm": "grpo"}),
        (1, {"algorithm": "rloo", "epochs": 2}),
    ],
)
@pytest.mark.slow
def test_the_saved_model_is_within_a_quarter_of_the_target(word_model, tmp_path, target, settings):
    settings = {"reward": tiny.count_good, "kl_target": target, "max_steps": 24, **settings}
    results = pipeline.ppo(build_recipe(word_model, tmp_path, **settings))
    assert measure_kl(results["model"], word_model) == pytest.approx(target, rel=0.25)
    assert results["score"] > results["score_before"] + 0.3


@pytest.mark.slow
def test_a_reward_of_noise_does_not_take_kl_past_the_target(word_model, tmp_path):
    rng = np.random.default_rng(0)
    settings = {"reward": lambda prompts: rng.random(len(prompts)), "kl_target": 0.1, "max_steps": 24, "guard": False}
    results = pipeline.ppo(build_recipe(word_model, tmp_path, **settings))
    assert measure_kl(results["model"], word_model) < 0.125


def test_the_saved_weights_are_the_mean_of_the_last_steps(word_model, tmp_path, monkeypatch):
    name = "transformer.h.0.mlp.c_fc.weight"
    weights = []
    train_step = PPOTrainer.train_step

    def train_and_record(trainer, *arguments):
        result = train_step(trainer, *arguments)
        weights.append(trainer.model.policy.model.get_parameter(name).detach().clone())
        return result

    monkeypatch.setattr("pipeline.algorithms.ppo.PPOTrainer.train_step", train_and_record)
    settings = {"reward": tiny.count_good, "kl_target": 0.05, "max_steps": 5, "batch_size": 32, "guard": False}
    pipeline.ppo(build_recipe(word_model, tmp_path, **settings))
    assert read_metrics(tmp_path, "ppo")[3]["kl"] > 0.75 * 0.05  # The condition for averaging to start.
    torch.testing.assert_close(read_weights(tmp_path, "ppo")[name], (weights[3] + weights[4]) / 2)


def test_a_missed_target_and_an_unused_coefficient_are_reported(word_model, tmp_path, capsys):
    pipeline.ppo(build_recipe(word_model, tmp_path, reward="tiny:count_good", kl_target=50, kl_coef=1, max_steps=2))
    output = capsys.readouterr().out
    assert "`ppo.kl_target` is 50. Raise" in output and "set ppo.kl_target=null" in output
    pipeline.ppo(build_recipe(word_model, tmp_path, reward="tiny:count_good", kl_target=50, max_steps=2))
    assert "Finished before" in capsys.readouterr().out


@pytest.mark.slow
def test_kl_neither_overshoots_nor_oscillates_around_the_target(word_model, tmp_path):
    pipeline.ppo(build_recipe(word_model, tmp_path, reward=tiny.count_good, kl_target=0.3, max_steps=20, guard=False))
    assert [line["kl"] for line in read_metrics(tmp_path, "ppo")[3:]] == pytest.approx([0.3] * 17, rel=0.4)
