"""Suggestions for unknown recipe keys, and the table of TRL's setting names."""

from pathlib import Path

import pytest

from pipeline import UserError
from pipeline.config.loader import load_recipe, load_settings, load_sources
from pipeline.config.schema import CommonSettings, Recipe
from pipeline.config.trl_names import TRL_SETTINGS
from pipeline.config.validation import iter_keys


def get_error_message(key):
    with pytest.raises(UserError) as raised:
        load_recipe({"model": "m", key: 1})
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "expected_keys"),
    [
        # TRL's names
        ("sft.eval_steps", ["sft.eval_every"]),
        ("report_to", ["trackers"]),
        ("reward.report_to", ["trackers"]),
        ("ppo.beta", ["ppo.kl_coef"]),
        ("beta", ["dpo.beta", "ppo.kl_coef"]),
        ("dpo.num_train_epochs", ["dpo.epochs"]),
        ("reward.lora.r", ["reward.lora.rank"]),
        ("num_generations", ["ppo.replies_per_prompt"]),
        # Misspellings and abbreviations
        ("ppo.kl_coeff", ["ppo.kl_coef"]),
        ("sft.lora.rnak", ["sft.lora.rank"]),
        ("stf", ["sft"]),
        ("dpo.Learning-Rate", ["dpo.learning_rate"]),
        ("evaluate.judge.lable", ["evaluate.judge.label"]),
        ("ppo.lr", ["ppo.learning_rate"]),
        ("ppo.kl", ["ppo.kl_coef", "ppo.kl_target"]),
        # Valid names in the wrong section
        ("kl_coef", ["ppo.kl_coef"]),
        ("sft.max_length", ["max_length"]),
        ("ppo.max_kl", ["ppo.guard.max_kl"]),
        ("reward.rank", ["reward.lora.rank"]),
    ],
)
def test_unknown_key_suggests_the_equivalent_key(key, expected_keys):
    assert get_error_message(key).startswith(f"Unknown key `{key}`. Did you mean `{'` or `'.join(expected_keys)}`?")


@pytest.mark.parametrize("key", ["sft.warmup_steps", "sft.logging_steps", "sft.weight_decay", "ppo.use_vllm", "xyz"])
def test_unknown_key_with_no_close_match_has_no_suggestion(key):
    assert get_error_message(key) == f"Unknown key `{key}`."


def test_suggestion_notes_a_difference_in_meaning():
    assert "`sft.batch_size`? `batch_size` is the total" in get_error_message("sft.per_device_train_batch_size")
    assert "`micro_batch_tokens` sets gradient accumulation" in get_error_message("gradient_accumulation_steps")
    assert "`ppo.max_steps`? It counts rollouts" in get_error_message("ppo.num_train_epochs")


def test_commands_suggest_only_their_own_keys():
    with pytest.raises(UserError, match="Did you mean `sheet`"):
        load_sources("data.xlsx", {"sheets": "a"})
    with pytest.raises(UserError, match=r"^Unknown key `report_to`\.$"):
        load_settings(CommonSettings, [], report_to="wandb")


def test_trl_table_maps_to_existing_keys():
    keys = {prefix + row.key for prefixes, rows in TRL_SETTINGS.items() for prefix in prefixes for row in rows}
    assert keys - set(iter_keys(Recipe)) == set()


def test_trl_page_matches_the_table():
    page = (Path(__file__).parents[1] / "docs" / "trl.md").read_text(encoding="utf-8")
    table = page.split("| TRL name | Section | Key | Note |\n")[1].split("\n\n")[0]
    actual = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[1:]]
    expected = []
    for prefixes, settings in TRL_SETTINGS.items():
        sections = ", ".join(f"`{prefix.rstrip('.')}`" for prefix in prefixes if prefix) or "top level"
        expected += [[f"`{setting.name}`", sections, f"`{setting.key}`", setting.note] for setting in settings]
    assert actual == expected
