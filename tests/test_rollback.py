"""After a collapse, PPO rolls back to a healthy checkpoint and continues."""

import os
import signal

import pytest
import torch
from helpers import read_metrics, read_weights
from word_task import build_recipe

import pipeline
from pipeline.algorithms.ppo import PPOTrainer
from pipeline.models.base import copy_trainable_parameters
from pipeline.training.loop import compute_rate_factor
from pipeline.utils.errors import StopRequested


@pytest.fixture
def word_recipe(word_model, tmp_path):
    settings = {"reward": "word_task:reward_good_start", "max_steps": 6, "batch_size": 32, "learning_rate": 1e-3}
    return build_recipe(word_model, tmp_path / "run", **settings, guard={"every": 1})


def inject_collapse(monkeypatch, steps, signal_steps=()):
    """Randomize the policy at the end of each of `steps`, from 1. Return its weights at the start of every step."""
    train_step = PPOTrainer.train_step
    weights = []

    def train_and_randomize(trainer, prompts, step):
        weights.append(copy_trainable_parameters(trainer.model.policy))
        result = train_step(trainer, prompts, step)
        generator = torch.Generator().manual_seed(0)
        for parameter in trainer.model.policy.parameters():
            if parameter.requires_grad and step + 1 in steps:
                parameter.detach().normal_(generator=generator)
        if step + 1 in signal_steps:
            os.kill(os.getpid(), signal.SIGTERM)
        return result

    monkeypatch.setattr(PPOTrainer, "train_step", train_and_randomize)
    return weights


@pytest.mark.parametrize(("lora", "step"), [(None, 1), (True, 1), (None, 4)])
def test_a_collapse_restores_healthy_weights_and_halves_the_learning_rate(
    word_recipe, tmp_path, monkeypatch, lora, step
):
    weights = inject_collapse(monkeypatch, [step])
    results = pipeline.ppo(word_recipe, {"ppo.lora": lora})
    (rollback,) = results["rollbacks"]
    assert rollback["step"] == step and (rollback["restored_step"] == 0) == (step == 1) and rollback["alarms"]
    torch.testing.assert_close(weights[step], weights[rollback["restored_step"]], rtol=0, atol=0)
    assert results["alarms"] == []
    lines = read_metrics(tmp_path / "run", "ppo")
    factors = [1] * step + [2] * (6 - step)
    assert [line["kl_coef"] for line in lines] == pytest.approx([0.05 * factor for factor in factors])
    expected_rates = [1e-3 * compute_rate_factor(index, 6) / factor for index, factor in enumerate(factors)]
    assert [line["learning_rate"] for line in lines] == pytest.approx(expected_rates)


def test_the_learning_rate_controller_does_not_undo_a_rollback(word_recipe, tmp_path, monkeypatch):
    inject_collapse(monkeypatch, [1])
    pipeline.ppo(word_recipe, {"ppo.learning_rate": None, "ppo.kl_target": 4})
    rates = [line["learning_rate"] for line in read_metrics(tmp_path / "run", "ppo")]
    assert rates[1:] == pytest.approx([2e-5 * compute_rate_factor(step, 6) / 2 for step in range(1, 6)])


def test_rollbacks_are_bounded_and_a_higher_limit_resumes(word_recipe, monkeypatch):
    inject_collapse(monkeypatch, [2, 3, 4])
    results = pipeline.ppo(word_recipe)
    assert len(results["rollbacks"]) == 2 and results["alarms"] and "Stopped at step 4 of 6" in results["reason"]
    results = pipeline.ppo(word_recipe, {"ppo.guard.max_rollbacks": 3})
    assert [rollback["step"] for rollback in results["rollbacks"]] == [2, 3, 4] and not results["alarms"]


def test_resuming_before_and_after_a_rollback_and_while_averaging_is_exact(word_recipe, tmp_path, monkeypatch):
    word_recipe["ppo"] |= {"kl_target": 0.005, "learning_rate": 4e-3}
    signal_steps = []
    inject_collapse(monkeypatch, [2], signal_steps)
    expected = pipeline.ppo(word_recipe, {"output_dir": tmp_path / "uninterrupted"})
    signal_steps += [2, 3, 5]
    for _ in signal_steps:
        with pytest.raises(StopRequested):
            pipeline.ppo(word_recipe)
    assert torch.load(tmp_path / "run/ppo/checkpoints/step-00000005.pt")["task"]["average_count"] == 1
    assert pipeline.ppo(word_recipe)["rollbacks"] == expected["rollbacks"] != []
    assert read_metrics(tmp_path / "run", "ppo") == read_metrics(tmp_path / "uninterrupted", "ppo")
    torch.testing.assert_close(
        read_weights(tmp_path / "run", "ppo"), read_weights(tmp_path / "uninterrupted", "ppo"), rtol=0, atol=0
    )
