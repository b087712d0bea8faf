"""This package's PPO with the unmodified recipe, and TRL's trainers with the best settings found for them."""

import copy
import tempfile
from pathlib import Path

import datasets
import peft
import torch
import transformers

from benchmarks.quality.monitor import TrainingMonitor
from pipeline.training.loop import LoopSettings


def train_rlhf_pipeline(monitor: TrainingMonitor) -> None:
    """Early stopping is on, as in the recipe, and its validation is timed."""
    recipe = monitor.recipe
    distributed = monitor.setup.distributed
    stage = monitor.build_stage()
    trainer = stage.build_trainer(distributed, recipe.seed)
    stage.build_trainer = lambda *_: trainer  # type: ignore[method-assign]  # Loads the models before the timer starts.
    policy = trainer.model.policy
    monitor.start_timer(lambda: (policy.build_merged_model() if policy.lora else policy.model).state_dict())
    with tempfile.TemporaryDirectory() as directory:
        loop = LoopSettings("ppo", Path(directory), recipe.seed, recipe.trackers, recipe.keep_checkpoints)
        stage.train_model(distributed, loop)


def _load_tokenizer(monitor: TrainingMonitor) -> transformers.PreTrainedTokenizerBase:
    """TRL needs a pad token other than EOS. GPT-2 has no unused token, so its last token serves."""
    return transformers.AutoTokenizer.from_pretrained(monitor.setup.models.sft, padding_side="left", pad_token="Ġgazed")


def _get_dtype(monitor: TrainingMonitor) -> torch.dtype:
    """bf16 where this package uses it too. Emulated bf16 would slow TRL."""
    return monitor.reference.compute_dtype


def _load_policy(monitor: TrainingMonitor) -> transformers.PreTrainedModel:
    """The hook makes the head's input contiguous. Otherwise a frozen head is copied per row, which slows TRL."""
    model = transformers.AutoModelForCausalLM.from_pretrained(monitor.setup.models.sft, dtype=_get_dtype(monitor))
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten().view(inputs[0].shape))
    return model


def _load_reward_model(monitor: TrainingMonitor) -> transformers.PreTrainedModel:
    """Scores are scaled to a standard deviation of 1, as in this package."""
    directory = monitor.setup.models.reward
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, dtype=_get_dtype(monitor))
    model.score.weight.data /= model.config.score_scale
    return model


def _add_adapters(model: transformers.PreTrainedModel, lora: bool) -> torch.nn.Module:
    """Use the rank and alpha of the quickstart recipe, in every layer."""
    task_type = "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM"
    config = peft.LoraConfig(
        task_type=task_type, r=16, lora_alpha=32, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
    )
    return peft.get_peft_model(model, config) if lora else model


def _get_merged_weights(policy: peft.PeftModel, lora: bool) -> dict[str, torch.Tensor]:
    return (copy.deepcopy(policy).float().merge_and_unload() if lora else policy).state_dict()


def _build_arguments(monitor: TrainingMonitor) -> dict[str, object]:
    return {
        "output_dir": tempfile.gettempdir(),
        "seed": monitor.recipe.seed,
        "temperature": monitor.recipe.ppo.temperature,
        "lr_scheduler_type": "constant",
        "bf16": False,  # Weights in bf16 are faster than autocast.
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }


def train_trl_ppo(monitor: TrainingMonitor, lora: bool = True, **settings: object) -> None:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = _load_tokenizer(monitor)
    policy = _add_adapters(_load_policy(monitor), lora)
    rows = datasets.Dataset.from_dict({"input_ids": [prompt.ids for prompt in monitor.build_stage().prompts]})
    tuned_settings = {
        "learning_rate": 2e-3,
        "lam": 0.8,
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": 4,
        "num_ppo_epochs": 1,
        "kl_coef": 0.01,
    }
    config = PPOConfig(
        **_build_arguments(monitor) | tuned_settings | settings,
        total_episodes=10**5,
        response_length=monitor.recipe.ppo.max_new_tokens,
        stop_token="eos",
        missing_eos_penalty=monitor.recipe.ppo.unfinished_penalty,
        num_sample_generations=0,
    )
    reference_model = None if lora else _load_policy(monitor)
    reward_model = _load_reward_model(monitor)
    value_model = _add_adapters(_load_reward_model(monitor), lora)
    trainer = PPOTrainer(config, tokenizer, policy, reference_model, reward_model, rows, value_model, eval_dataset=rows)
    monitor.start_timer(lambda: _get_merged_weights(policy, lora))
    trainer.train()


def train_trl_rloo(monitor: TrainingMonitor, lora: bool = True, **settings: object) -> None:
    from trl import RLOOConfig, RLOOTrainer

    tokenizer = _load_tokenizer(monitor)
    policy = _add_adapters(_load_policy(monitor), lora)
    model = _load_reward_model(monitor).to(monitor.setup.distributed.device)
    reward_tokenizer = transformers.AutoTokenizer.from_pretrained(monitor.setup.models.reward)

    @torch.no_grad()
    def compute_rewards(
        prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: object
    ) -> list[float]:
        texts = [prompt + text + reward_tokenizer.eos_token for prompt, text in zip(prompts, completions, strict=True)]
        inputs = reward_tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        scores = model(**inputs).logits[:, 0].float().cpu()
        is_truncated = torch.tensor([ids[-1] != reward_tokenizer.eos_token_id for ids in completion_ids])
        return (scores - monitor.recipe.ppo.unfinished_penalty * is_truncated).tolist()

    rows = datasets.Dataset.from_dict({"prompt": [prompt.record.prompt for prompt in monitor.build_stage().prompts]})
    tuned_settings = {"learning_rate": 2e-3, "per_device_train_batch_size": 32, "num_generations": 4, "beta": 0.02}
    config = RLOOConfig(
        **_build_arguments(monitor) | tuned_settings | settings,
        max_steps=10**4,
        max_completion_length=monitor.recipe.ppo.max_new_tokens,
        disable_dropout=True,
    )
    trainer = RLOOTrainer(policy, compute_rewards, config, train_dataset=rows, processing_class=tokenizer)
    monitor.start_timer(lambda: _get_merged_weights(policy, lora))
    trainer.train()
