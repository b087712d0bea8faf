"""Loading recipes: overrides, path resolution and validation."""

import re
from pathlib import Path

import pytest

from pipeline import UserError
from pipeline.config.loader import apply_judge_options, load_recipe
from pipeline.config.schema import Recipe
from pipeline.config.validation import iter_keys

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ppo.kl_coeff=1", "Unknown key `ppo.kl_coeff`. Did you mean `ppo.kl_coef`?"),
        ("fast_kernels=true", "fast_kernels: expected `auto` or `false`, got True."),
        ("fast_kernels=off", "fast_kernels: expected `auto` or `false`, got 'off'."),
        ("ppo.reward={function: 3}", "ppo.reward: write a function as `file.py:name`"),
        ("data.prompts={path: 3}", "data.prompts.path: expected a file"),
        ("sft.batch_size=0", "sft.batch_size: the value should be greater than 0"),
        ("sft.learning_rate=nan", "sft.learning_rate: the value should be a finite number"),
        ("data.prompts.0=[]", "data.prompts.path: expected a file"),
        ("data.prompts.path={}", "data.prompts.path: expected a file"),
        ("ppo.critic=both", "'separate' or 'shared'"),
        ("ppo.minibatches=999", "cannot exceed `batch_size`"),
        ("ppo.reward={weight: 1}", "either `model` or `function`"),
        ("ppo.reward=[a", "not valid YAML"),
        ("evaluate.judge={model: a, endpoint: 'http://127.0.0.1', request: {api_key: b}}", "RLHF_JUDGE_API_KEY"),
        ("seed", "key=value"),
    ],
)
def test_invalid_override_raises_a_one_line_error(override, message):
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        load_recipe("quickstart", [override])
    assert "\n" not in str(raised.value)


def test_overrides_convert_types_and_preserve_text():
    overrides = ["sft.learning_rate=1e-5", "sft.lora.rank=4", "ppo.lora=true", "ppo.max_steps=null"]
    recipe = load_recipe("quickstart", [*overrides, "system_prompt=Rule #1: a=${b}", "evaluate.judge.label=1"])
    assert (recipe.sft.learning_rate, recipe.sft.lora.rank, recipe.ppo.lora.rank) == (1e-5, 4, 16)
    assert (recipe.ppo.max_steps, recipe.system_prompt) == (None, "Rule #1: a=${b}")
    assert recipe.evaluate.judge[0].label == "1" and "sst-2" in recipe.evaluate.judge[0].model


def test_fast_kernels_is_disabled_by_an_override_or_in_yaml(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: m\nfast_kernels: false\n")
    assert load_recipe("quickstart").fast_kernels == "auto"
    assert load_recipe("quickstart", ["fast_kernels=false"]).fast_kernels is False
    assert load_recipe("quickstart", {"fast_kernels": "false"}).fast_kernels is False
    assert load_recipe(tmp_path).model_dump(mode="json")["fast_kernels"] is False
    assert load_recipe(tmp_path, ["fast_kernels=auto"]).fast_kernels == "auto"


def test_judge_options_apply_to_every_shorthand():
    for judge in ("org/name", Path("org/name"), "{model: org/name}"):
        assert apply_judge_options(judge, label="a", rubric=None) == {"model": "org/name", "label": "a"}
    assert apply_judge_options(len, weight=2) == {"function": len, "weight": 2}


def test_nested_and_dotted_keys_are_equivalent_and_preserve_siblings():
    nested = load_recipe("quickstart", {"ppo": {"max_steps": 2}, "evaluate": {"judge": {"function": "a:b"}}})
    assert nested == load_recipe("quickstart", ["ppo.max_steps=2", "evaluate.judge=a:b"])
    assert nested.ppo.max_new_tokens == 32
    assert load_recipe({"model": "m", "ppo.kl_coef": 0.2, "sft": {"lora": {}}}).ppo.kl_coef == 0.2


def test_paths_resolve_against_the_file_or_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project" / "base").mkdir(parents=True)
    text = "model:\xa0base\ndata: {prompts: p.jsonl}\nppo: {reward: [trained, 'r.py:f', org/name]}\nsft:\n"
    (tmp_path / "project" / "custom.yaml").write_text(text, encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("project/custom.yaml", ["data.preferences=q.jsonl", "ppo.reward.1.weight=2"])
    assert (recipe.model, recipe.output_dir) == (str(tmp_path / "project/base"), tmp_path / "runs/custom")
    paths = [source.path for source in recipe.data.prompts + recipe.data.preferences]
    assert paths == [f"{tmp_path}/project/p.jsonl", f"{tmp_path}/q.jsonl"]
    expected = [("trained", 1), (f"{tmp_path}/project/r.py:f", 2), ("org/name", 1)]
    assert [(scorer.name, scorer.weight) for scorer in recipe.ppo.reward] == expected


def test_data_accepts_multiple_sources_and_an_override_replaces_the_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    entries = ["a.csv", {"path": "org/set", "split": "test"}, "data/typo", [{"path": "/x", "prompt": "row"}]]
    recipe = {"model": "m", "data": {"prompts": entries}}
    sources = load_recipe(recipe, ["data.prompts.0.columns.prompt=Q", "data.prompts.2=b/*.tsv"]).data.prompts
    assert [source.path for source in sources] == [f"{tmp_path}/a.csv", "org/set", f"{tmp_path}/b/*.tsv", entries[3]]
    assert (sources[0].columns, sources[1].split) == ({"prompt": "Q"}, "test")
    assert load_recipe(recipe).data.prompts[2].path == f"{tmp_path}/data/typo"  # A local path, not a Hub dataset.
    (workbook,) = load_recipe(recipe, ["data.prompts=c.xlsx", "data.prompts.sheet=2024"]).data.prompts
    assert (workbook.path, workbook.sheet, workbook.columns) == (f"{tmp_path}/c.xlsx", "2024", {})
    with pytest.raises(UserError, match=re.escape("Did you mean `data.prompts.columns`")):
        load_recipe({"model": "m", "data": {"prompts": [{"path": "a.csv", "colums": {}}]}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nseed: 1\nseed: 2\n", "line 3.*duplicate key"),
        ("modle: a\n", "Did you mean `model`"),
        ("", "not a recipe"),
    ],
)
def test_invalid_recipe_file_is_rejected(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def test_every_key_is_documented():
    page = (ROOT / "docs" / "recipe.md").read_text()
    assert [key for key in iter_keys(Recipe) if not re.search(rf"[`.]{key.split('.')[-1]}`", page)] == []


def test_deeply_dotted_key_is_rejected():
    with pytest.raises(UserError, match="nested over the limit"):
        load_recipe({"model": "m", "a." * 3000 + "b": 1})
