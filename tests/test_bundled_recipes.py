"""The assistant recipes, on a tiny model and on fake datasets with the layout of their Hub datasets."""

import gzip
import json

import pytest
import tiny

import pipeline
from pipeline.config.loader import load_recipe
from pipeline.data.corpus import Corpus

SHORT_STAGE = {"max_steps": 2, "batch_size": 8}


def build_transcript_pairs(prefix):
    prompts = [f"\n\nHuman: {prefix} {index}\n\nAssistant:" for index in range(60)]
    return [{"chosen": f"{prompt} good", "rejected": f"{prompt} bad"} for prompt in prompts]


@pytest.fixture(autouse=True)
def hub_datasets(hub):
    for subset in ("helpful-base", "helpful-online", "helpful-rejection-sampled"):
        directory = hub / "Anthropic" / "hh-rlhf" / subset
        directory.mkdir(parents=True)
        for split in ("train", "test"):
            lines = "".join(json.dumps(row) + "\n" for row in build_transcript_pairs(f"{subset[8:12]} {split}"))
            (directory / f"{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    directory = hub / "databricks" / "databricks-dolly-15k"
    directory.mkdir(parents=True)
    rows = [{"instruction": f"say {n}", "context": "", "response": str(n), "category": "open_qa"} for n in range(60)]
    tiny.write_rows(directory / "databricks-dolly-15k.jsonl", rows)


@pytest.mark.parametrize("name", ["assistant", "assistant-gpu"])
@pytest.mark.slow
def test_assistant_recipe_runs_with_the_independent_judge(name, models, tmp_path):
    judge_overrides = {"model": models["llama"], "output_dir": tmp_path / "judge"}
    judge = pipeline.reward(
        "assistant-judge", judge_overrides | {"reward": SHORT_STAGE | {"model": models["encoder"]}}
    )["model"]
    overrides = {"model": models["llama"], "output_dir": tmp_path / "run", "evaluate.judge": judge, "sft": SHORT_STAGE}
    overrides |= {"reward": SHORT_STAGE | {"model": None, "min_accuracy": 0}}
    overrides |= {"ppo": SHORT_STAGE | {"max_new_tokens": 8, "critic_warmup": 0}}
    comparisons = pipeline.run(name, overrides)["comparisons"]
    assert [(comparison["prompts"], comparison["independent"]) for comparison in comparisons] == [(60, True)] * 3
    card = (tmp_path / "run" / "ppo" / "model" / "README.md").read_text()
    assert "`Anthropic/hh-rlhf helpful-base train`" in card and "Judge: `judge/reward/model`" in card


def test_judge_and_reward_model_train_on_disjoint_prompts():
    def load_prompts(name):
        return {json.dumps(record.prompt) for record in Corpus(load_recipe(name).data).preferences}

    judge_prompts = load_prompts("assistant-judge")
    assert judge_prompts and not judge_prompts & load_prompts("assistant")
