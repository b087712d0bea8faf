"""The invariants of a PPO step that docs/architecture.md lists, and that PPO learns."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from helpers import CPU, FP32, assert_same_weights, build_trainer, read_metrics, read_weights
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.data.encoding import TokenSequence
from pipeline.generation.completions import generate_completions
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.lora import disable_adapters


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("lora", "temperature"), [(None, 0.7), (True, 1.3)])
def test_before_the_first_update_kl_is_0_and_the_sampler_matches_the_trainer(ppo_recipe, lora, temperature, precision):
    overrides = {"ppo.lora": lora, "ppo.temperature": temperature, "ppo.minibatches": 1, "precision": precision}
    pipeline.ppo(ppo_recipe, overrides)
    first, second = read_metrics(ppo_recipe["output_dir"], "ppo")
    assert (first["kl"], first["kl_k3"], first["clip_fraction"]) == (0, 0, 0)
    assert second["kl_k3"] > 0
    # The trainer against the sampler: at the start, and once the adapters are no longer zero.
    tolerance = 1e-5 if precision == "fp32" else 0.02
    assert first["logprob_mismatch"] < tolerance and second["logprob_mismatch"] < tolerance


def test_a_sampler_that_ignores_the_adapters_shows_as_a_mismatch(one_recipe, tmp_path, monkeypatch):
    def generate_without_adapters(distributed, policy, *arguments):
        with disable_adapters(policy):
            return generate_completions(distributed, policy, *arguments)

    monkeypatch.setattr("pipeline.algorithms.ppo.generate_completions", generate_without_adapters)
    pipeline.ppo(one_recipe, {"ppo.lora": True, "ppo.reward": lambda completion_ids: map(sum, completion_ids)})
    first, second = read_metrics(tmp_path / "run", "ppo")
    assert first["logprob_mismatch"] < 1e-5 and second["logprob_mismatch"] > 0.02


def test_the_ratio_is_1_on_every_minibatch_while_the_weights_are_unchanged(one_recipe):
    """After the first step, the later minibatches divide by the sampler's probabilities."""
    overrides = {
        "ppo.lora": True,
        "ppo.temperature": 0.7,
        "ppo.reward": lambda completion_ids: map(sum, completion_ids),
    }
    ppo, prompts = build_trainer(one_recipe, overrides)
    ppo.optimizer.set_learning_rate(0.01)
    assert ppo.train_step(prompts[:8], 0).metrics["approx_kl"] > 1e-3
    ppo.optimizer.set_learning_rate(0)
    step_metrics = ppo.train_step(prompts[:8], 1).metrics
    assert (step_metrics["ratio"], step_metrics["approx_kl"]) == pytest.approx((1, 0), abs=1e-5)


@pytest.mark.parametrize("error", [float("nan"), 1e-3])
def test_the_weight_comparison_fails_on_one_wrong_weight(error):
    expected = {"weight": torch.zeros(1000)}
    with pytest.raises(AssertionError):
        assert_same_weights({"weight": torch.tensor([error] + [0.0] * 999)}, expected)


@pytest.mark.parametrize("lora", [None, True])
def test_the_reference_model_stays_the_sft_model_and_is_not_the_base(recipe, lora):
    sft = pipeline.sft(recipe, {"sft.lora": True, "sft.learning_rate": 0.02})["model"]
    ppo, prompts = build_trainer(
        recipe, {"ppo.lora": lora, "ppo.reward": lambda completion_ids: [i[0] for i in completion_ids]}
    )
    ppo.optimizer.set_learning_rate(0.01)
    ppo.train_step(prompts[:8], 0)

    batch = CompletionBatch.from_sequences([TokenSequence.from_prompt_completion([5, 6], [7, 8, 9])], CPU)
    sft_logprobs, base_logprobs = (
        CausalLM(path, ppo.model.policy.chat, FP32)(batch)[0] for path in (sft, recipe["model"])
    )
    torch.testing.assert_close(ppo.reference_model(batch), sft_logprobs)
    assert not torch.allclose(sft_logprobs, base_logprobs, atol=0.01)
    assert not torch.allclose(sft_logprobs, ppo.model(batch)[0], atol=0.01)


def test_under_lora_the_reference_model_is_the_policy_itself(ppo_recipe):
    ppo, _ = build_trainer(ppo_recipe, {"ppo.lora": True})
    calls = []
    ppo.model.policy.model.register_forward_hook(lambda *_: calls.append(1))
    ppo.reference_model(CompletionBatch.from_sequences([TokenSequence.from_prompt_completion([5], [7])], CPU))
    assert calls == [1]


@pytest.mark.parametrize("lora", [None, True])
def test_step_count_clipping_and_fp32_weights(ppo_recipe, lora):
    norms = []
    dtypes = set()

    def record_gradients(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        norms.append(torch.cat([parameter.grad.flatten() for parameter in parameters]).norm().item())
        dtypes.update(tensor.dtype for parameter in parameters for tensor in (parameter, parameter.grad))

    overrides = {
        "ppo.epochs": 2,
        "ppo.minibatches": 3,
        "ppo.max_grad_norm": 0.01,
        "ppo.guard": False,
        "ppo.lora": lora,
        "precision": "bf16",
    }
    with register_optimizer_step_pre_hook(record_gradients):
        pipeline.ppo(ppo_recipe, overrides)
    assert norms == pytest.approx([0.01] * 2 * 2 * 3, rel=1e-3)
    assert dtypes == {torch.float32}
    assert [line["optimizer_steps"] for line in read_metrics(ppo_recipe["output_dir"], "ppo")] == [6, 12]


def test_an_update_too_small_for_bf16_reaches_the_saved_model(one_recipe, models):
    pipeline.sft(one_recipe, {"model": models["llama"], "sft.learning_rate": 1e-6, "precision": "bf16"})
    name = "model.layers.0.mlp.up_proj.weight"
    before = AutoModelForCausalLM.from_pretrained(models["llama"]).state_dict()[name]
    assert before.dtype == torch.bfloat16
    assert (read_weights(one_recipe["output_dir"], "sft")[name] != before).float().mean() > 0.95


def test_only_truncated_completions_are_penalized(recipe, tmp_path):
    directory = shutil.copytree(recipe["model"], tmp_path / "model")
    stops = list(range(10, 50))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    overrides = {
        "model": str(directory),
        "ppo.reward": lambda prompts: [0.5] * len(prompts),
        "ppo.unfinished_penalty": 3,
    }
    ppo, prompts = build_trainer(recipe, overrides | {"ppo.max_new_tokens": 4})
    completions = ppo.sample_completions(ppo.model.policy, prompts, (0,))
    rewards = ppo.compute_rewards(ppo.build_rollout(completions), ppo.score_completions(completions))

    stops.append(ppo.model.policy.chat.tokenizer.eos_token_id)
    cases = {(len(completion.ids) == 4, completion.ids[-1] in stops) for completion in completions}
    assert cases == {(True, True), (True, False), (False, True)}
    for completion, row in zip(completions, rewards, strict=True):  # Equal scores standardize to 0.
        assert row[len(completion.ids) - 1].item() == pytest.approx(0 if completion.ids[-1] in stops else -3)


@pytest.mark.parametrize(
    ("shape", "critic", "lora"), [("gpt2", "shared", True), ("neox", "separate", None), ("llama", "shared", True)]
)
@pytest.mark.slow
def test_ppo_raises_a_counting_reward(one_recipe, models, shape, critic, lora):
    recipe = one_recipe | {"model": models[shape]}
    pipeline.sft(recipe, {"sft.max_steps": 60, "sft.learning_rate": 1e-2})
    settings = {"reward": tiny.count_good, "critic": critic, "lora": lora, "max_steps": 15, "batch_size": 32}
    recipe["ppo"] |= {**settings, "learning_rate": 5e-3, "guard": False}
    pipeline.ppo(recipe)
    scores = [line["score"] for line in read_metrics(recipe["output_dir"], "ppo")]
    assert sum(scores[-3:]) / 3 > scores[0] + 0.75


def test_the_kl_penalty_lowers_the_kl(one_recipe):
    pipeline.sft(one_recipe, {"sft.max_steps": 60, "sft.learning_rate": 1e-2})
    one_recipe["ppo"] |= {"reward": tiny.count_good, "max_steps": 15, "batch_size": 32, "learning_rate": 3e-3}
    one_recipe["ppo"]["guard"] = False
    unpenalized_kl, penalized_kl = (pipeline.ppo(one_recipe, {"ppo.kl_coef": weight})["kl"] for weight in (0, 5))
    assert penalized_kl < unpenalized_kl / 3


def test_a_value_model_from_the_reward_model_starts_at_its_weighted_score(ppo_recipe):
    ppo, _ = build_trainer(ppo_recipe, {"ppo.reward.weight": 3})
    scorer = ppo.scorer.parts[0]
    inputs = scorer.encoder("how", ["good"], 128)
    value = ppo.model.critic(
        CompletionBatch.from_sequences([TokenSequence.from_prompt_completion(inputs[0]["input_ids"], [0])], CPU)
    )
    torch.testing.assert_close(value, 3 * scorer.normalization(scorer.classifier(inputs)[:, 0]))


def test_a_reward_that_is_not_causal_makes_the_value_model_start_from_the_sft_model(ppo_recipe, models, capsys):
    build_trainer(ppo_recipe, {"ppo.reward": models["scalar"]})
    assert f"The value model starts from {Path(ppo_recipe['model'])}." in capsys.readouterr().out
