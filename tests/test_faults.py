"""A full disk, out-of-memory errors, non-finite losses, boundary sizes, remote code and secrets."""

import gc
import itertools
import json
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
import tiny
import torch
from helpers import assert_same_training, invoke_cli, plan_stage, read_metrics, read_weights

import pipeline
from pipeline import UserError
from pipeline.models.kernels import linear
from pipeline.training.optimization import ModelOptimizer


@contextmanager
def limit_file_size(size):
    """A write past `size` bytes fails, as it does on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize(("save_every", "failing_file"), [(1, "step-00000003.pt"), (None, "model")])
def test_full_disk_leaves_the_last_checkpoint_intact(one_recipe, tmp_path, save_every, failing_file):
    one_recipe["sft"] |= {"max_steps": 2, "save_every": 1}
    one_recipe["keep_checkpoints"] = 1
    pipeline.sft(one_recipe)
    one_recipe["sft"] |= {"max_steps": 4, "save_every": save_every}
    with limit_file_size(50_000), pytest.raises(UserError, match=f"Cannot write .*{failing_file}: .*File too large"):
        pipeline.sft(one_recipe)
    assert not list(tmp_path.rglob("*.partial"))
    assert "Resuming from step 2" in invoke_cli("sft", one_recipe).output
    assert len(read_metrics(tmp_path / "run", "sft")) == 4


def inject_oom(monkeypatch, max_tokens):
    """Fail above `max_tokens` in the forward pass, and above half of it partway through the backward pass."""
    compute_output = linear.ChunkedLinear.compute_output
    backward = linear._Linear.backward

    def check_token_count(rows, limit):
        if rows.shape[:-1].numel() > limit:
            torch.empty(2**60, dtype=torch.uint8)

    def run_forward(layer, rows):
        check_token_count(rows, max_tokens)
        return compute_output(layer, rows)

    def run_backward(context, grad_output):
        check_token_count(grad_output, max_tokens // 2 if context.layer.out_features == 96 else max_tokens)
        return backward(context, grad_output)

    monkeypatch.setattr(linear.ChunkedLinear, "compute_output", run_forward)
    monkeypatch.setattr(linear._Linear, "backward", staticmethod(run_backward))


def test_oom_halves_the_token_budget_and_gives_equal_updates(one_recipe, tmp_path, monkeypatch, capsys):
    pipeline.run(one_recipe, {"output_dir": tmp_path / "expected"})
    inject_oom(monkeypatch, 70)
    for name in ("sft", "reward", "ppo"):
        getattr(pipeline, name)(one_recipe)
        assert "Out of memory. Retrying with micro_batch_tokens=512" in capsys.readouterr().out
    assert_same_training(tmp_path / "run", tmp_path / "expected")


def test_oom_on_a_single_row_is_a_user_error(one_recipe, monkeypatch):
    inject_oom(monkeypatch, 2)
    assert "Error: Out of memory. Lower `max_length`" in invoke_cli("sft", one_recipe).stderr


def inject_loss_scale(monkeypatch, steps, scale):
    """Multiply the SFT loss by `scale` in `steps`, which count from 1."""
    run_update = ModelOptimizer.run_update
    step_numbers = itertools.count(1)

    def run_scaled_update(optimizer, *terms):
        if next(step_numbers) not in steps:
            return run_update(optimizer, *terms)
        (term,) = terms

        def compute_sums(batch):
            sums = term.compute_sums(batch)
            return sums | {"loss": scale * sums["loss"]}

        return run_update(optimizer, replace(term, compute_sums=compute_sums))

    monkeypatch.setattr(ModelOptimizer, "run_update", run_scaled_update)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_update_is_skipped(one_recipe, tmp_path, monkeypatch, value):
    inject_loss_scale(monkeypatch, {2, 3}, value)
    pipeline.run(one_recipe, ["sft.max_steps=5", "sft.save_every=1", "keep_checkpoints=9"])
    assert [line["loss"] is None for line in read_metrics(tmp_path / "run", "sft")] == [False, True, True, False, False]
    checkpoint_paths = sorted((tmp_path / "run" / "sft").rglob("*.pt"))
    first = torch.load(checkpoint_paths[0])["learner"]
    third = torch.load(checkpoint_paths[2])["learner"]
    torch.testing.assert_close(
        (first["weights"], first["optimizer"]["state"]), (third["weights"], third["optimizer"]["state"])
    )
    assert all(weight.isfinite().all() for weight in read_weights(tmp_path / "run", "sft").values())


def test_consecutive_non_finite_updates_stop_training_with_the_cause(one_recipe, monkeypatch):
    inject_loss_scale(monkeypatch, {1, 2, 3}, float("nan"))
    with pytest.raises(UserError, match=r"Skipped 3 consecutive updates .*loss nan.* starting model or the data"):
        pipeline.sft(one_recipe, ["sft.max_steps=9"])


@pytest.mark.parametrize("steps", [1, 3, 9])
@pytest.mark.parametrize("name", ["sft", "reward", "ppo", "dpo"])
def test_diverged_model_is_never_saved(one_recipe, tmp_path, name, steps):
    """A reward model's head starts at zero, so its first update leaves the backbone unchanged."""
    overrides = {f"{name}.learning_rate": 1e30, f"{name}.max_steps": steps + 2 if name == "reward" else steps}
    with pytest.raises(UserError, match="lower `learning_rate`"):
        getattr(pipeline, name)(
            one_recipe, {**overrides, "ppo.reward": lambda completion_ids: map(sum, completion_ids)}
        )
    assert not (tmp_path / "run" / name / "model").exists()


def test_training_accepts_one_demonstration_and_fewer_prompts_than_a_batch(one_recipe, tmp_path):
    one_recipe["data"] = {"demonstrations": [{"prompt": "how", "completion": "good"}], "prompts": [{"prompt": "the"}]}
    assert pipeline.sft(one_recipe)["held_out_loss"] is None
    pipeline.ppo(one_recipe, {"ppo.reward": tiny.count_good})
    assert [line["optimizer_steps"] for line in read_metrics(tmp_path / "run", "ppo")] == [2, 4]
    with pytest.raises(UserError, match="too few prompts to split off test prompts"):
        pipeline.run(one_recipe, {"ppo.reward": tiny.count_good})


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "rloo", "grpo"])
def test_empty_completions_with_equal_rewards_have_zero_gradient(one_recipe, tmp_path, capsys, algorithm):
    model = shutil.copytree(one_recipe["model"], tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(400))}))
    one_recipe["ppo"] |= {"reward": tiny.count_good, "algorithm": algorithm, "guard": False}
    assert pipeline.ppo(one_recipe, {"model": model})["reply_length"] == 1
    assert "All 8 completions scored 0" in capsys.readouterr().out
    assert read_metrics(tmp_path / "run", "ppo")[0]["grad_norm"] == 0


def test_prompt_longer_than_the_context_is_truncated(one_recipe, capsys):
    one_recipe["data"] = {"prompts": [{"prompt": "how was the film " * 200}]}
    (prompt,) = plan_stage("ppo", one_recipe, {"ppo.reward": tiny.count_good}).prompts
    assert 100 < len(prompt.ids) <= 128 - 8
    assert pipeline.ppo(one_recipe, {"ppo.reward": tiny.count_good})["reply_length"] <= 8
    assert "truncated 1 of 1 rows to 120 tokens" in capsys.readouterr().out


@pytest.mark.slow
def test_memory_does_not_grow_over_a_long_ppo_run(one_recipe):
    measurements = []
    call_indices = itertools.count()

    def compute_reward(completions):
        if len(completions) == 4 and next(call_indices) in (100, 499):
            gc.collect()
            tensor_count = sum(type(value) is torch.Tensor for value in gc.get_objects())
            measurements.append((psutil.Process().memory_info().rss / 1e6, tensor_count))
        return tiny.count_good(completions)

    one_recipe["ppo"] |= {
        "reward": compute_reward,
        "max_steps": 500,
        "batch_size": 4,
        "minibatches": 1,
        "max_new_tokens": 2,
    }
    pipeline.ppo(one_recipe, {"ppo.learning_rate": 1e-6, "ppo.save_every": 100, "ppo.guard.replies": 16})
    (early_megabytes, early_tensor_count), (megabytes, tensor_count) = measurements
    assert megabytes - early_megabytes < 10
    assert tensor_count - early_tensor_count < 100


REMOTE_CODE = """
import pathlib
from transformers import GPT2Config, GPT2LMHeadModel

pathlib.Path({marker!r}).touch()

class CustomConfig(GPT2Config):
    model_type = "custom"

class CustomModel(GPT2LMHeadModel):
    config_class = CustomConfig
"""


def test_remote_code_runs_only_on_request(one_recipe, tmp_path, monkeypatch):
    model = shutil.copytree(one_recipe["model"], tmp_path / "model")
    marker = tmp_path / "imported"
    (model / "custom.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    overrides = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"},
    }
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | overrides))
    assert "set RLHF_TRUST_REMOTE_CODE=1" in invoke_cli("sft", one_recipe, f"model={model}").stderr
    assert not marker.exists()
    monkeypatch.setenv("RLHF_TRUST_REMOTE_CODE", "1")
    one_recipe["model"] = str(model)
    pipeline.sft(one_recipe)
    assert pipeline.ppo(one_recipe, {"ppo.reward": tiny.count_good})["reply_length"] and marker.exists()


def test_secrets_are_absent_from_the_run_directory_and_the_log(one_recipe, tmp_path, monkeypatch):
    secret = "made-up-secret-for-this-test"
    for name in ("HF_TOKEN", "RLHF_JUDGE_API_KEY", "WANDB_API_KEY"):
        monkeypatch.setenv(name, secret)
    succeeded = invoke_cli("run", one_recipe, "trackers=tensorboard")
    (tmp_path / "leaky.py").write_text("import os\ndef f(prompts):\n    raise KeyError(os.environ['HF_TOKEN'])\n")
    failed = invoke_cli("ppo", one_recipe, f"ppo.reward={tmp_path}/leaky.py:f")
    assert succeeded.exit_code == 0 and "KeyError" in failed.output and secret not in succeeded.output + failed.output
    assert not [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
