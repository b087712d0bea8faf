"""The recipe keys that correspond to settings of TRL, transformers and peft. docs/trl.md has the same table."""

from itertools import product
from typing import NamedTuple


class TrlSetting(NamedTuple):
    name: str
    key: str
    note: str = ""  # How the meaning differs, if it does.


_BATCH_SIZE_NOTE = "`batch_size` is the total over all processes. `micro_batch_tokens` sets gradient accumulation."
_TOKEN_COUNT_NOTE = "It counts tokens, not sequences."

TRL_SETTINGS: dict[tuple[str, ...], list[TrlSetting]] = {
    ("",): [
        TrlSetting("model_name_or_path", "model"),
        TrlSetting("model_revision", "model", "Write `owner/name@revision`."),
        TrlSetting("sft_model_path", "model"),
        TrlSetting("report_to", "trackers"),
        TrlSetting("bf16", "precision", "Write `precision: bf16`."),
        TrlSetting("fp16", "precision", "There is no fp16 training."),
        TrlSetting("dtype", "precision", "Trained weights are always fp32."),
        TrlSetting("gradient_checkpointing", "activation_checkpointing"),
        TrlSetting("save_total_limit", "keep_checkpoints"),
        TrlSetting("per_device_eval_batch_size", "micro_batch_tokens", _TOKEN_COUNT_NOTE),
        TrlSetting("local_rollout_forward_batch_size", "micro_batch_tokens", _TOKEN_COUNT_NOTE),
    ],
    ("sft.", "reward.", "dpo.", "ppo."): [
        TrlSetting("per_device_train_batch_size", "batch_size", _BATCH_SIZE_NOTE),
        TrlSetting("gradient_accumulation_steps", "batch_size", _BATCH_SIZE_NOTE),
        TrlSetting("eval_steps", "eval_every"),
        TrlSetting("save_steps", "save_every"),
        TrlSetting("use_peft", "lora"),
        TrlSetting("lora_r", "lora.rank"),
        TrlSetting("r", "lora.rank"),
        TrlSetting("lora_alpha", "lora.alpha"),
        TrlSetting("load_in_4bit", "lora.four_bit"),
    ],
    ("sft.", "reward.", "dpo."): [TrlSetting("num_train_epochs", "epochs")],
    ("dpo.",): [TrlSetting("beta", "beta")],
    ("ppo.",): [
        TrlSetting("beta", "kl_coef", "Except in GRPO, its unit is the standard deviation of the score."),
        TrlSetting("num_train_epochs", "max_steps", "It counts rollouts. `ppo.epochs` counts passes over one rollout."),
        TrlSetting("total_episodes", "max_steps", "Divide by `ppo.batch_size`."),
        TrlSetting("num_ppo_epochs", "epochs"),
        TrlSetting("num_iterations", "epochs"),
        TrlSetting("generation_batch_size", "batch_size"),
        TrlSetting("num_mini_batches", "minibatches"),
        TrlSetting("steps_per_generation", "minibatches", "It counts optimizer steps, not micro-batches."),
        TrlSetting("num_generations", "replies_per_prompt"),
        TrlSetting("max_completion_length", "max_new_tokens"),
        TrlSetting("response_length", "max_new_tokens"),
        TrlSetting("reward_model_path", "reward"),
        TrlSetting("reward_weights", "reward.weight", "Set it on each item of `ppo.reward`."),
        TrlSetting("missing_eos_penalty", "unfinished_penalty", "Its unit is the standard deviation of the score."),
        TrlSetting("epsilon", "clip_range"),
        TrlSetting("cliprange", "clip_range"),
        TrlSetting("cliprange_value", "value_clip_range"),
        TrlSetting("vf_coef", "value_coef"),
        TrlSetting("lam", "gae_lambda"),
    ],
}
"""Grouped by the prefixes of the recipe sections that they apply to. The empty prefix is the top level."""


def find_equivalent_keys(name: str) -> dict[str, str]:
    """Return the dotted recipe keys that correspond to the TRL setting `name`, each with its note."""
    return {
        prefix + setting.key: setting.note
        for prefixes, settings in TRL_SETTINGS.items()
        for prefix, setting in product(prefixes, settings)
        if setting.name == name
    }
