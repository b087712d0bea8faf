"""A small RL task: a model that writes a few random words, and an evaluation in plain transformers."""

import random

import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline

PROMPTS = [f"how was the {a} and the {b} and the {c}" for a in tiny.NOUNS for b in tiny.NOUNS for c in tiny.NOUNS]
WORDS = [*tiny.GOOD, *tiny.BAD, *tiny.NOUNS]


def train_word_model(base_model, directory):
    """A model that writes two to four different words, then stops."""
    rng = random.Random(0)
    completions = ("".join(f" {word}" for word in rng.sample(WORDS, rng.randint(2, 4))) for _ in PROMPTS)
    rows = [
        {"prompt": prompt, "completion": completion} for prompt, completion in zip(PROMPTS, completions, strict=True)
    ]
    recipe = tiny.build_recipe(base_model, {"demonstrations": rows}, directory)
    overrides = {"format": "text", "sft.max_steps": 120, "sft.batch_size": 16, "sft.learning_rate": 1e-2}
    return pipeline.sft(recipe, overrides)["model"]


def build_recipe(model, output_directory, **ppo_settings):
    """Defaults, but for the sizes and a learning rate that suits a tiny model."""
    return {
        "model": model,
        "output_dir": output_directory,
        "precision": "fp32",
        "data": {"prompts": [{"prompt": prompt} for prompt in PROMPTS]},
        "ppo": {"max_steps": 10, "learning_rate": 3e-3, "max_new_tokens": 6, **ppo_settings},
    }


def sample_completions(model_directory, max_new_tokens=6):
    """One for each of `PROMPTS`, as (text, finished)."""
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    input_ids = torch.tensor(tokenizer(PROMPTS)["input_ids"])
    torch.manual_seed(0)
    outputs = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=max_new_tokens)
    rows = outputs[:, input_ids.shape[1] :].tolist()
    return [(tokenizer.decode(row, skip_special_tokens=True), tokenizer.eos_token_id in row) for row in rows]


def measure_rate(model_directory, predicate):
    completions = sample_completions(model_directory)
    return sum(predicate(text) for text, _ in completions) / len(completions)


def starts_with_good_word(text):
    return text.startswith(tuple(f" {word}" for word in tiny.GOOD))


def reward_good_start(completions):
    return [float(starts_with_good_word(completion)) for completion in completions]


def penalize_good_start(completions):
    return [-score for score in reward_good_start(completions)]
