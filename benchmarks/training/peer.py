"""Each workload in the peer library: TRL, or `generate` for sampling. Each function returns units per second.

`precision` is fp32, autocast (bf16 arithmetic on fp32 weights, as in this package), or bf16 (bf16 weights, which are
faster but lose small updates). Gradient checkpointing, which TRL enables and which only costs time here, is off.
"""

import time
from itertools import combinations, pairwise
from pathlib import Path

import datasets
import torch
import transformers

from benchmarks.training.workloads import LEARNING_RATE, MAX_LENGTH, Workload, read_rows

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def _load_model(directory: Path, precision: str) -> transformers.PreTrainedModel:
    auto_class = (
        transformers.AutoModelForCausalLM
        if directory.name == "policy"
        else transformers.AutoModelForSequenceClassification
    )
    return auto_class.from_pretrained(directory, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)


def _build_arguments(directory: Path, precision: str, batch_size: int, micro_batch: int) -> dict[str, object]:
    return {
        "output_dir": str(directory / "peer"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "learning_rate": LEARNING_RATE,
        "num_train_epochs": 1,
        "bf16": precision == "autocast",
        "use_cpu": _DEVICE == "cpu",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }


def _time_steps(trainer: transformers.Trainer) -> list[float]:
    timer = _StepTimer()
    trainer.add_callback(timer)
    trainer.train()
    return [end - start for start, end in pairwise(timer.times)]


def measure_ppo(workload: Workload, directory: Path, precision: str, micro_batch: int) -> float:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "policy")
    prompts = [row["prompt"] for row in read_rows(directory)]
    encoded = (
        tokenizer.apply_chat_template(prompts, add_generation_prompt=True) if workload.is_chat else tokenizer(prompts)
    )
    rows = datasets.Dataset.from_dict({"input_ids": encoded["input_ids"]})
    settings = PPOConfig(
        **_build_arguments(directory, precision, workload.batch_size, micro_batch),
        total_episodes=workload.row_count,
        num_ppo_epochs=workload.epochs,
        response_length=workload.new_tokens,
        local_rollout_forward_batch_size=workload.batch_size,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
    )
    policy, reference, reward, value = (
        _load_model(directory / name, precision) for name in ("policy", "policy", "reward", "reward")
    )
    trainer = PPOTrainer(settings, tokenizer, policy, reference, reward, rows, value, eval_dataset=rows)
    return workload.compute_throughput(_time_steps(trainer))


def measure_sft(workload: Workload, directory: Path, precision: str, micro_batch: int) -> float:
    from trl import SFTConfig, SFTTrainer

    arguments = _build_arguments(directory, precision, workload.batch_size, micro_batch)
    settings = SFTConfig(**arguments, max_length=MAX_LENGTH, train_sampling_strategy="group_by_length")
    rows = datasets.Dataset.from_list(read_rows(directory))
    return workload.compute_throughput(
        _time_steps(SFTTrainer(_load_model(directory / "policy", precision), settings, train_dataset=rows))
    )


def measure_reward(workload: Workload, directory: Path, precision: str, micro_batch: int) -> float:
    """TRL trains on pairs, so each ranking is expanded to all of its pairs."""
    from trl import RewardConfig, RewardTrainer

    pairs = [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in read_rows(directory)
        for chosen, rejected in combinations([[{"role": "assistant", "content": text}] for text in row["responses"]], 2)
    ]
    batch_size = workload.batch_size * len(pairs) // workload.row_count
    settings = RewardConfig(**_build_arguments(directory, precision, batch_size, micro_batch), max_length=MAX_LENGTH)
    rows = datasets.Dataset.from_list(pairs)
    trainer = RewardTrainer(_load_model(directory / "reward", precision), settings, train_dataset=rows)
    return workload.compute_throughput(_time_steps(trainer))


def measure_sampling(workload: Workload, directory: Path, precision: str, micro_batch: int) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "policy")
    model = _load_model(directory / "policy", precision).to(_DEVICE)
    prompts = [row["prompt"] for row in read_rows(directory)]
    options = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": workload.new_tokens,
        "pad_token_id": tokenizer.pad_token_id,
    }
    transformers.set_seed(0)
    token_count = 0
    start_time = time.perf_counter()
    for start in range(0, len(prompts), micro_batch):
        batch = prompts[start : start + micro_batch]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        completion_ids = model.generate(**inputs.to(_DEVICE), **options)[:, inputs["input_ids"].shape[1] :]
        token_count += int((completion_ids != tokenizer.pad_token_id).sum())
    return token_count / (time.perf_counter() - start_time)
