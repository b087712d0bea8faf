"""Whole runs under DDP, FSDP and multiple nodes; launcher settings; gradient checkpointing and QLoRA."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from forked import CLI_SCRIPT, ForkedProcess
from helpers import CPU, FP32, assert_same_training, assert_same_weights, build_trainer, find_free_port, read_metrics
from transformers import AutoModelForCausalLM

import pipeline
from pipeline import UserError
from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.loading import load_chat
from pipeline.models.lora import list_lora_layers
from pipeline.models.precision import ComputeSettings

STAGES = ["sft", "reward", "ppo"]
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
BATCH = CompletionBatch.from_sequences(
    [
        TokenSequence.from_prompt_completion([5, 6], list(range(7, 40))),
        TokenSequence.from_prompt_completion([5, 9, 9], [8]),
    ],
    CPU,
)

# With two ranks, rank 1 samples the odd-numbered requests.
EMPTY_ODD_COMPLETIONS_SCRIPT = """
from pipeline.generation import completions, continuous_batching, sampler

def sample_requests(policy, requests, *args):
    outputs = sampler.sample_requests(policy, requests, *args)
    for index, request in enumerate(requests):
        if request.seed[-1] % 2:
            logprobs = outputs[index].logprobs[:1]
            outputs[index] = continuous_batching.GenerationOutput(policy.chat.stop_ids[:1], True, logprobs)
    return outputs
"""
TWO_RANK_MAIN_SCRIPT = """
import os
from pipeline.cli import app
completions.sample_requests = sample_requests
assert os.environ["WORLD_SIZE"] == "2"
app()
"""

# atexit handlers run in reverse order, so this one is last. The threads of a surviving group can abort the process.
PROCESS_GROUP_EXIT_SCRIPT = """
import atexit, weakref, torch
atexit.register(lambda: print(f"group released: {group() is None}", flush=True))
from pipeline.cli import app
try:
    app()
finally:
    group = weakref.ref(torch.distributed.group.WORLD)
"""

# Only the validation of step 1 meets a stop condition.
COLLAPSE_SCRIPT = """
from pipeline.algorithms.checkpoint_selection import SelectionCriteria

def find_stop_reasons(criteria, result):
    return {"empty": "injected"} if result.get("step") == 1 else {}
"""

SHORT_HEARTBEAT_SCRIPT = """
from pipeline.distributed import heartbeat
heartbeat.HEARTBEAT_TIMEOUT_SECONDS = 8
"""


def write_recipe(recipe):
    path = Path(recipe["output_dir"]).with_suffix(".yaml")
    if not path.exists() or path.read_text() != json.dumps(recipe):
        path.write_text(json.dumps(recipe))
    return path


def fork_ranks(recipe, script=CLI_SCRIPT, local_size=2, **environment):
    """Start two ranks with torchrun's environment variables. A `local_size` of 1 makes each rank a node."""
    environment |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": str(local_size),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    path = write_recipe(recipe)
    return [
        ForkedProcess(script, "run", path, RANK=str(rank), LOCAL_RANK=str(rank % local_size), **environment)
        for rank in (0, 1)
    ]


def start_torchrun(recipe, options, program, port=None, **environment):
    path = write_recipe(recipe)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [*launcher, f"--master-port={port or find_free_port()}", *options, *program, "run", path],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(*processes):
    output = "".join(process.communicate(timeout=240)[0] for process in processes)
    assert all(process.returncode == 0 for process in processes), output
    return output


def set_uneven_batches(recipe):
    """An odd `batch_size` shards unevenly, and a PPO minibatch of one item leaves rank 1 with none."""
    for name in STAGES:
        recipe[name]["batch_size"] = 5
    recipe["ppo"]["minibatches"] = 3
    return recipe


@pytest.mark.slow
def test_ddp_matches_one_process_when_a_rank_samples_only_empty_completions(recipe, tmp_path, monkeypatch):
    (tmp_path / "start.py").write_text(EMPTY_ODD_COMPLETIONS_SCRIPT + TWO_RANK_MAIN_SCRIPT)
    ranks = fork_ranks(set_uneven_batches(recipe), tmp_path / "start.py")
    assert wait_for_output(*ranks).count("on cpu x 2") == 1
    namespace = {}
    exec(EMPTY_ODD_COMPLETIONS_SCRIPT, namespace)
    monkeypatch.setattr(namespace["completions"], "sample_requests", namespace["sample_requests"])
    expected = pipeline.run(recipe, {"output_dir": tmp_path / "single_process"})
    assert_same_training(tmp_path / "run", tmp_path / "single_process")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["comparisons"] == expected["comparisons"]


@pytest.mark.slow
def test_fsdp_matches_one_process_and_resumes_across_process_counts(one_recipe, models, tmp_path):
    recipe = set_uneven_batches(one_recipe | {"model": models["llama"], "micro_batch_tokens": 40})
    recipe["reward"]["lora"] = True
    for directory in ("run", "single_process"):
        pipeline.sft(recipe, {"output_dir": tmp_path / directory, "sft.max_steps": 1})
    output = wait_for_output(*fork_ranks(recipe, **FSDP, FSDP_ACTIVATION_CHECKPOINTING="true"))
    assert "Resuming from step 1" in output and "on cpu x 2, sharded" in output
    pipeline.run(recipe, {"output_dir": tmp_path / "single_process"})
    assert_same_training(tmp_path / "run", tmp_path / "single_process")
    for directory in ("run", "single_process"):
        pipeline.ppo(recipe, {"output_dir": tmp_path / directory, "ppo.max_steps": 3})
    assert_same_training(tmp_path / "run", tmp_path / "single_process")


@pytest.mark.slow
def test_fsdp_without_resharding_trains_dpo_with_lora_and_releases_the_process_group(one_recipe, tmp_path):
    one_recipe |= {"dpo": {"lora": True, "max_steps": 3, "batch_size": 5}, "alternatives": "dpo"}
    one_recipe["data"]["held_out"] = 0
    one_recipe["ppo"]["lora"] = True
    script = tmp_path / "start.py"
    script.write_text(PROCESS_GROUP_EXIT_SCRIPT)
    launcher = start_torchrun(one_recipe, ["--nproc-per-node=2"], [script], **FSDP, FSDP_RESHARD_AFTER_FORWARD="false")
    assert wait_for_output(launcher).count("group released: True") == 2
    pipeline.run(one_recipe, {"output_dir": tmp_path / "single_process"})
    assert_same_training(tmp_path / "run", tmp_path / "single_process", ["ppo", "dpo"])


@pytest.mark.slow
def test_fsdp_matches_one_process_under_a_kl_target_with_a_rollback(one_recipe, tmp_path, monkeypatch):
    one_recipe["data"].pop("preferences")
    one_recipe["sft"]["epochs"] = 0
    one_recipe["ppo"] |= {"reward": "tiny:count_good", "lora": True, "kl_target": 1e-3, "max_steps": 5}
    one_recipe["ppo"] |= {"batch_size": 15, "guard": {"replies": 16, "every": 1}}
    script = tmp_path / "start.py"
    script.write_text(
        f"{COLLAPSE_SCRIPT}SelectionCriteria.find_stop_reasons = find_stop_reasons\nfrom pipeline.cli import app\napp()"
    )
    assert "Rolled back from step 1 to step 0" in wait_for_output(*fork_ranks(one_recipe, script, **FSDP))
    namespace = {}
    exec(COLLAPSE_SCRIPT, namespace)
    monkeypatch.setattr(namespace["SelectionCriteria"], "find_stop_reasons", namespace["find_stop_reasons"])
    pipeline.run(one_recipe, {"output_dir": tmp_path / "single_process"})
    assert_same_training(tmp_path / "run", tmp_path / "single_process", ["ppo"])
    checkpoints = (
        path / "ppo/checkpoints/step-00000005.pt" for path in (tmp_path / "run", tmp_path / "single_process")
    )
    assert_same_weights(*(torch.load(path)["learner"]["weights"] for path in checkpoints))


@pytest.mark.parametrize("failure", ["kill", "suspend"])
@pytest.mark.slow
def test_node_failure_exits_the_other_node_and_the_run_resumes(one_recipe, tmp_path, failure):
    """A suspended node keeps its sockets open, as a machine that has lost its network does."""
    one_recipe["sft"] |= {"max_steps": 100, "save_every": 10, "batch_size": 2}
    script = tmp_path / "start.py"
    script.write_text(
        (SHORT_HEARTBEAT_SCRIPT if failure == "suspend" else "") + "from pipeline.cli import app\napp()\n"
    )

    def start_nodes():
        if failure == "kill":
            return fork_ranks(one_recipe, script, local_size=1)
        port = find_free_port()
        options = ["--nnodes=2", "--nproc-per-node=1"]
        return [start_torchrun(one_recipe, [*options, f"--node-rank={rank}"], [script], port) for rank in (0, 1)]

    first, second = start_nodes()
    while not list((tmp_path / "run").glob("sft/checkpoints/*.pt")):
        assert first.poll() is None, first.communicate()[0]
        time.sleep(0.02)
    launcher = psutil.Process(second.pid)
    failed_processes = [launcher, *launcher.children(recursive=True)]
    try:
        for process in failed_processes:
            getattr(process, failure)()
        output, _ = first.communicate(timeout=60)
    finally:
        for process in failed_processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        second.communicate()
    assert first.returncode != 0 and "Error: Another rank has exited or is unreachable" in output
    if failure == "kill":
        output = wait_for_output(*start_nodes())
        assert "on cpu x 2" in output and "Resuming from step" in output
    else:
        pipeline.run(one_recipe)
    assert [line["step"] for line in read_metrics(tmp_path / "run", "sft")] == list(range(1, 101))
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, r"mixed_precision fp16 \(use bf16 or no\)"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "gradient_accumulation_steps 4"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "dynamo_backend"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "use_deepspeed"),
        (FSDP | {"FSDP_VERSION": "1", "FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_version 1.*fsdp_offload_params"),
        (FSDP, "one process"),
    ],
)
def test_unsupported_launcher_setting_is_rejected(one_recipe, monkeypatch, settings, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        pipeline.sft(one_recipe)


@pytest.mark.parametrize("lora", [None, LoraSettings()])
def test_gradient_checkpointing_saves_fewer_activations_and_gives_equal_gradients(any_model, lora):
    """Equal gradients also show that dropout stays disabled."""

    def run_backward_pass(compute):
        torch.manual_seed(0)
        policy = CausalLM(any_model, load_chat(any_model), compute, lora)
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            logprobs, _ = policy(BATCH)
        logprobs.sum().backward()
        return [weight.grad.to_dense() for weight in policy.parameters() if weight.requires_grad], sum(saved_sizes)

    expected_gradients, baseline_saved_size = run_backward_pass(FP32)
    gradients, saved_size = run_backward_pass(ComputeSettings(CPU, "fp32", True))
    torch.testing.assert_close(gradients, expected_gradients)
    assert saved_size < baseline_saved_size / 2


@pytest.mark.parametrize(("shape", "precision"), [("gpt2", "bf16"), ("neox", "fp32"), ("llama", "fp32")])
@pytest.mark.slow
def test_qlora_trains_in_every_stage_and_the_merged_model_matches(one_recipe, models, tmp_path, shape, precision):
    recipe = one_recipe | {"model": models[shape], "precision": precision}
    for name in STAGES:
        recipe[name] |= {"lora": {"four_bit": True}, "learning_rate": 1e-2, "max_steps": 6}
    summary = pipeline.run(recipe)
    assert summary["stages"]["sft"]["held_out_loss"] < summary["stages"]["sft"]["held_out_loss_before"] - 0.1
    assert read_metrics(tmp_path / "run", "ppo")[0]["kl"] == 0

    trainer, prompts = build_trainer(recipe)
    trainer.optimizer.set_learning_rate(0.01)
    trainer.train_step(prompts[:8], 0)
    policy = trainer.model.policy
    frozen = [layer.base_layer.weight for layer in list_lora_layers(policy)]
    assert frozen and {weight.dtype for weight in frozen} == {torch.uint8}
    policy.build_merged_model().save_pretrained(tmp_path / "merged")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(BATCH.inputs).logits[BATCH.loss_mask]
    expected = logits.log_softmax(-1)[range(len(logits)), BATCH.targets]
    torch.testing.assert_close(policy(BATCH)[0], expected, rtol=0, atol=0.08 if policy.bf16 else 1e-3)
