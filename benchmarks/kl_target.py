"""The quickstart's PPO settings on two tasks: the final KL against `ppo.kl_target`, and the gain over SFT.

    .venv/bin/python benchmarks/kl_target.py reviews OUT DIRECTORY [key=value ...] [--seed N ...]
    .venv/bin/python benchmarks/kl_target.py e2e OUT devset.csv.gz [key=value ...] [--seed N ...]

DIRECTORY has the four JSONL files of the movie reviews. All seeds share one SFT model and one reward model, and
finished stages are reused.
"""

import csv
import gzip
import re
from pathlib import Path
from typing import Annotated

import typer

import pipeline

Overrides = Annotated[list[str] | None, typer.Argument()]
_SENTIMENT_JUDGE = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE"}
_REVIEW_SEEDS = [0, 1, 2, 3, 4]
_TEST_INTERVAL = 5  # Every fifth attribute list of E2E is a test prompt.

app = typer.Typer()


def score_coverage(prompts: list[str], completions: list[str]) -> list[float]:
    """The fraction of a prompt's `attribute[value]` values that its completion mentions, other than yes and no."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        values = set(re.findall(r"\[(.*?)\]", prompt.lower())) - {"yes", "no"}
        scores.append(sum(value in completion.lower() for value in values) / len(values))
    return scores


def run_seeds(output_directory: Path, settings: dict[str, object], overrides: list[str], seeds: list[int]) -> None:
    """`settings` have dotted keys, and name the starting model, the reward, the judge and the test prompts."""
    settings = settings | dict(override.split("=", 1) for override in overrides)
    for seed in seeds:
        directory = output_directory / f"seed-{seed}"
        results = pipeline.ppo("quickstart", settings | {"seed": seed, "output_dir": directory})
        summary = pipeline.compare(
            str(settings["model"]),
            results["model"],
            prompts=settings["data.test_prompts"],
            judge=settings["evaluate.judge"],
            out=directory / "comparison",
            seed=seed,
        )
        kl = list(summary["models"].values())[-1]["kl"]
        print(
            f"seed {seed}: win rate {summary['comparisons'][0]['win_rate']:.1%} at {kl:.2f} nats, "
            f"step {results['step']}, {len(results.get('rollbacks', []))} rollbacks",
            flush=True,
        )


@app.command("reviews")
def run_reviews(
    output_directory: Path, directory: Path, overrides: Overrides = None, seed: list[int] = _REVIEW_SEEDS
) -> None:
    names = ("demonstrations", "preferences", "prompts", "test_prompts")
    settings = {f"data.{name}": directory / f"{name}.jsonl" for name in names} | {"output_dir": output_directory}
    sft_model = pipeline.sft("quickstart", settings)["model"]
    reward_model = pipeline.reward("quickstart", settings)["model"]
    scorers = {"ppo.reward": reward_model, "evaluate.judge": _SENTIMENT_JUDGE}
    run_seeds(output_directory, settings | scorers | {"model": sft_model}, overrides or [], seed)


@app.command("e2e")
def run_e2e(output_directory: Path, file: Path, overrides: Overrides = None, seed: list[int] = [0]) -> None:  # noqa: B006
    with gzip.open(file, "rt", encoding="utf-8", newline="") as lines:
        rows = [{"prompt": f"{row['mr']} =>", "completion": f" {row['ref']}"} for row in csv.DictReader(lines)]
    prompts = [{"prompt": prompt} for prompt in dict.fromkeys(row["prompt"] for row in rows)]
    data = {"demonstrations": rows, "preferences": None, "prompts": prompts, "test_prompts": prompts[::_TEST_INTERVAL]}
    settings = {f"data.{name}": value for name, value in data.items()} | {
        "output_dir": output_directory,
        "ppo.max_new_tokens": 48,
    }
    sft_model = pipeline.sft("quickstart", settings | {"sft.max_steps": 30, "data.max_held_out": 32})["model"]
    scorers = {"ppo.reward": score_coverage, "evaluate.judge": score_coverage}
    run_seeds(output_directory, settings | scorers | {"model": sft_model}, overrides or [], seed)


if __name__ == "__main__":
    app()
