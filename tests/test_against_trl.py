"""TRL as the oracle for the supervised losses, for GRPO and for the signature of reward functions."""

import math
from functools import partial

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from helpers import CPU, FP32, build_assistant_turn, build_trainer, build_user_turn, plan_stage, read_metrics
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import pipeline
from pipeline.generation.completions import Completion
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.stages.dpo import compute_dpo_sums

EXCHANGES = [
    ("how was the film", "good and great", "bad"),
    ("how", "lovely", "dull and awful and bad"),
    ("the", "a", "b"),
]
ONE_BATCH = {"data.held_out": 0, "sft.max_steps": 1, "reward.max_steps": 1}


def compute_trl_loss(trainer_class, config_class, model, tokenizer, rows, directory):
    config = config_class(
        output_dir=str(directory), use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    trainer = trainer_class(model=model, processing_class=tokenizer, train_dataset=Dataset.from_list(rows), args=config)
    with torch.no_grad():
        return trainer.compute_loss(trainer.model.eval(), trainer.data_collator(list(trainer.train_dataset))).item()


def test_the_sft_loss_equals_trls(recipe, tmp_path):
    rows = [{"prompt": prompt, "completion": " " + completion} for prompt, completion, _ in EXCHANGES]
    recipe |= {"format": "text", "data": {"demonstrations": tiny.write_rows(tmp_path / "rows.jsonl", rows)}}
    pipeline.sft(recipe, ONE_BATCH)
    model = AutoModelForCausalLM.from_pretrained(recipe["model"], dtype=torch.float32)
    expected = compute_trl_loss(
        trl.SFTTrainer, trl.SFTConfig, model, AutoTokenizer.from_pretrained(recipe["model"]), rows, tmp_path
    )
    assert read_metrics(recipe["output_dir"], "sft")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_pairwise_loss_equals_trls(recipe, trained, tmp_path):
    # Against the trained preferences and with margins, so that the loss is far from both 0 and log 2.
    rows = [
        {
            "prompt": [build_user_turn(prompt)],
            "chosen": [build_assistant_turn(bad)],
            "rejected": [build_assistant_turn(good)],
            "margin": index / 2,
        }
        for index, (prompt, good, bad) in enumerate(EXCHANGES)
    ]
    start = trained["reward"]["model"]
    recipe["data"] = {"preferences": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    pipeline.reward(recipe, {**ONE_BATCH, "reward.model": start})
    model = AutoModelForSequenceClassification.from_pretrained(start)
    expected = compute_trl_loss(
        trl.RewardTrainer, trl.RewardConfig, model, AutoTokenizer.from_pretrained(start), rows, tmp_path
    )
    assert read_metrics(recipe["output_dir"], "reward")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_dpo_loss_equals_trls(recipe, trained, tmp_path):
    rows = [{"prompt": prompt, "chosen": " " + good, "rejected": " " + bad} for prompt, good, bad in EXCHANGES]
    recipe |= {"format": "text", "data": {"preferences": rows, "held_out": 0}}
    stage = plan_stage("dpo", recipe)
    directories = (trained["sft"]["model"], recipe["model"])
    batch = CompletionBatch.from_sequences(
        [sequence for ranking in stage.examples for sequence in ranking.sequences], CPU
    )
    tuned, reference = (CausalLM(directory, stage.policy.chat, FP32)(batch)[0] for directory in directories)
    loss = compute_dpo_sums(tuned - reference, list(stage.examples), 1.0)["loss"].item() / len(rows)

    model, ref_model = (
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32) for directory in directories
    )
    trainer = partial(trl.DPOTrainer, ref_model=ref_model)
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    config = partial(trl.DPOConfig, beta=1.0)
    assert loss == pytest.approx(compute_trl_loss(trainer, config, model, tokenizer, rows, tmp_path), rel=1e-5)
    assert abs(loss - math.log(2)) > 0.01


@pytest.mark.parametrize("prompt", ["how", [build_user_turn("how")]])
def test_trls_reward_functions_work_as_they_are(one_recipe, tmp_path, prompt):
    one_recipe["data"] = {"prompts": tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])}
    one_recipe["ppo"]["reward"] = [think_format_reward, get_soft_overlong_punishment(8, 8)]
    trainer, prompts = build_trainer(one_recipe)
    _, completions, scores = trainer.train_step(list(prompts) * 4, 0)
    assert scores.raw.tolist() == pytest.approx([-len(completion.ids) / 8 for completion in completions])


def test_a_reward_function_gets_trainer_state_and_can_log_metrics(one_recipe):
    def score_with_state(completions, trainer_state, log_metric):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_metric("kl", -1.0)
        return tiny.count_good(completions)

    pipeline.ppo(one_recipe, {"ppo.reward": score_with_state})
    lines = read_metrics(one_recipe["output_dir"], "ppo")
    assert [line["progress"] for line in lines] == [0, 0.5]
    assert lines[0]["kl"] == 0


def test_grpo_has_trls_advantages_loss_and_gradient(models, one_recipe, tmp_path):
    """TRL samples and scores a batch. We compute our update from its completions, away from the reference model."""
    rewards = [0.0, 30.0, None, 10.0, 5.0, 5.0, 5.0, 5.0]
    tokenizer = AutoTokenizer.from_pretrained(models["gpt2"], pad_token="<s>")
    config = trl.GRPOConfig(
        **{"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": []},
        **{"gradient_checkpointing": False, "disable_dropout": True, "max_completion_length": 5},
        per_device_train_batch_size=8,
        num_generations=4,
        beta=0.3,
    )
    rows = [{"prompt": prompt} for prompt in ("how was", "the film") for _ in range(4)]
    trainer = trl.GRPOTrainer(
        models["gpt2"], lambda **_: rewards, config, Dataset.from_list(rows), processing_class=tokenizer
    )
    tuned_weights = AutoModelForCausalLM.from_pretrained(
        pipeline.sft(one_recipe, ["sft.eval_every=0"])["model"]
    ).state_dict()
    trainer.model.load_state_dict(tuned_weights)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)
    expected_loss = trainer.compute_loss(trainer.model, batch)
    expected_loss.backward()

    recipe = {"model": models["gpt2"], "output_dir": tmp_path / "grpo", "format": "text", "precision": "fp32"}
    settings = {"algorithm": "grpo", "batch_size": 8, "minibatches": 1, "kl_coef": 0.3, "unfinished_penalty": 0}
    settings |= {"reward": lambda prompts: rewards[: len(prompts)], "max_new_tokens": 5}
    ppo, encoded_prompts = build_trainer(recipe, {"data.prompts": rows, "ppo": settings})
    ppo.model.policy.model.load_state_dict(tuned_weights)
    prompts = {prompt.record.prompt: prompt for prompt in encoded_prompts}
    completions = [
        Completion(prompts[row["prompt"]], "", ids[mask.bool()].tolist(), True, [0.0] * int(mask.sum()))
        for row, ids, mask in zip(rows, batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    rollout = ppo.build_rollout(completions)
    scores = ppo.score_completions(completions)
    estimates = ppo.compute_advantages(rollout, scores, ppo.compute_rewards(rollout, scores))
    step_metrics = ppo.run_ppo_epochs(rollout, scores, estimates, 0)

    advantages = estimates.advantages[:, 0].tolist()
    assert advantages == pytest.approx(batch["advantages"].tolist(), abs=1e-3) and advantages[4:] == [0] * 4
    assert step_metrics["kl_loss"] > 0.05
    assert step_metrics["loss"] == pytest.approx(expected_loss.item(), abs=1e-4)
    expected_norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trainer.model.parameters()])
    assert step_metrics["grad_norm"] == pytest.approx(expected_norm.item(), rel=1e-3)
