"""Each workload in this package, with default settings except for sizes. Each function returns units per second."""

import time
from pathlib import Path

import pipeline
from benchmarks.training.workloads import LEARNING_RATE, Workload, read_rows
from pipeline.artifacts.run_directory import METRICS_FILE, RunDirectory
from pipeline.distributed.context import DistributedContext
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import load_chat


def _time_steps(stage: str, data_key: str, workload: Workload, directory: Path, **settings: object) -> list[float]:
    recipe = {
        "model": directory / "policy",
        "output_dir": directory / "run",
        "precision": "bf16" if workload.shape else "auto",
        "format": "chat" if workload.is_chat else "text",
        "data": {data_key: directory / "rows.jsonl", "held_out": 0},
        stage: {"batch_size": workload.batch_size, "learning_rate": LEARNING_RATE, "save_every": None, **settings},
    }
    getattr(pipeline, stage)(recipe)
    return [line["seconds"] for line in RunDirectory(directory / "run").read_jsonl(stage, METRICS_FILE)]


def measure_ppo(workload: Workload, directory: Path) -> float:
    """Early stopping is off, since the peer has none."""
    step_seconds = _time_steps(
        "ppo",
        "prompts",
        workload,
        directory,
        reward=directory / "reward",
        guard=False,
        max_new_tokens=workload.new_tokens,
        epochs=workload.epochs,
        minibatches=1,
        critic="separate",
        lora=workload.lora,
    )
    return workload.compute_throughput(step_seconds)


def measure_sft(workload: Workload, directory: Path) -> float:
    return workload.compute_throughput(_time_steps("sft", "demonstrations", workload, directory))


def measure_reward(workload: Workload, directory: Path) -> float:
    return workload.compute_throughput(
        _time_steps("reward", "preferences", workload, directory, model=directory / "reward")
    )


def measure_sampling(workload: Workload, directory: Path) -> float:
    distributed = DistributedContext()
    chat = load_chat(str(directory / "policy"))
    policy = CausalLM(str(directory / "policy"), chat, distributed.compute, frozen=True)
    requests = [
        GenerationRequest(chat.encode_prompt(row["prompt"]), (index,)) for index, row in enumerate(read_rows(directory))
    ]
    start_time = time.perf_counter()
    outputs = sample_requests(policy, requests, workload.new_tokens, 1.0, distributed.token_budget)
    return sum(len(output.ids) for output in outputs) / (time.perf_counter() - start_time)
