"""The assistant recipe on local files, judged by a second reward model and compared with a larger base model.

    .venv/bin/python benchmarks/assistant.py OUT DEMONSTRATIONS TRAINING_PAIRS TEST_PAIRS

The judge is trained on the validation split of the recipe's reward model. Finished stages are reused.
"""

from pathlib import Path

import typer

import pipeline
from pipeline.config.loader import load_recipe
from pipeline.config.schema import DataSettings
from pipeline.data.canonical import write_canonical
from pipeline.data.loading import load_records
from pipeline.data.records import Preference
from pipeline.data.splits import split_table
from pipeline.rewards.pairwise_metrics import describe_accuracy

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M"


def write_validation_pairs(data: DataSettings, path: Path) -> None:
    pairs = load_records(data.preferences or [], Preference)
    write_canonical(split_table(pairs, data.held_out, data.max_held_out).validation, path, force=True)


def main(out: Path, demonstrations: Path, training_pairs: Path, test_pairs: Path) -> None:
    files = {"demonstrations": demonstrations, "preferences": training_pairs, "test_prompts": test_pairs}
    overrides = {"output_dir": out / "run", "data": files}
    recipe = load_recipe("assistant", overrides)
    validation_path = out / "held-out.jsonl"
    write_validation_pairs(recipe.data, validation_path)
    judge_overrides = {
        "output_dir": out / "judge",
        "data": {"preferences": validation_path, "test_prompts": test_pairs, "held_out": 0},
        "reward": {"max_steps": None, "epochs": 2},
    }
    judge = pipeline.reward("assistant-judge", judge_overrides)["model"]

    stages = pipeline.run("assistant", overrides | {"evaluate.judge": judge})["stages"]
    pipeline.compare(
        LARGER_MODEL,
        stages["ppo"]["model"],
        prompts=test_pairs,
        judge=judge,
        out=out / "larger",
        max_length=recipe.max_length,
        max_prompts=recipe.evaluate.max_prompts,
    )
    for name, model in (("Reward model", stages["reward"]["model"]), ("Judge", judge)):
        scores = pipeline.score(model, test_pairs)
        print(f"{name}: {describe_accuracy(scores, scores['pairs'])}. Longer wins: {scores['longer_wins']:.1%}.")


if __name__ == "__main__":
    typer.run(main)
