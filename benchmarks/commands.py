"""The wall time of each command, including loading and saving, on inputs that were not used for tuning.

    .venv/bin/python -m benchmarks.commands [CASE ...]

A case runs in one process, through the Python API, on synthetic pairs with completions of up to 32 tokens.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

import pipeline
from benchmarks.data_preparation import generate_pairs
from benchmarks.processes import finish_job, run_job

# The model, the row count, and the word count of a prompt.
CASES = {
    "pythia-70m": ("EleutherAI/pythia-70m", 16, 30),
    "pythia-70m-x10": ("EleutherAI/pythia-70m", 160, 30),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", 16, 30),
    "prompts-100": ("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 55),
    "prompts-1000": ("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 780),
}


def score_length(completions: list[str], **_: object) -> list[int]:
    return [len(completion) for completion in completions]


def time_commands(case: str, directory: Path) -> dict[str, float]:
    model, row_count, prompt_words = CASES[case]
    words = iter(word for pair in generate_pairs(10**4) for word in pair["chosen"][0]["content"].split())
    word_counts = {"prompt": prompt_words, "chosen": 20, "rejected": 20}
    rows = [{key: " ".join(islice(words, count)) for key, count in word_counts.items()} for _ in range(row_count)]
    stage = {"lora": True, "batch_size": min(row_count, 16)}
    recipe: dict[str, object] = {
        "model": model,
        "output_dir": directory,
        "max_length": 1200,
        "data": {"preferences": rows, "held_out": 0},
    }
    recipe |= {"sft": stage, "reward": stage | {"min_accuracy": 0}, "dpo": stage}
    recipe["ppo"] = stage | {"max_new_tokens": 32, "guard": False}
    sft, reward, ppo = (directory / name / "model" for name in ("sft", "reward", "ppo"))
    commands: dict[str, Callable[[], object]] = {
        "sft": lambda: pipeline.sft(recipe),
        "reward": lambda: pipeline.reward(recipe),
        "ppo": lambda: pipeline.ppo(recipe),
        "dpo": lambda: pipeline.dpo(recipe),
        "score": lambda: pipeline.score(reward, rows),
        "compare": lambda: pipeline.compare(
            sft, ppo, prompts=rows, judge=score_length, out=directory / "out", max_length=1200
        ),
        "generate": lambda: pipeline.generate(ppo, rows, max_length=1200),
    }
    seconds = {}
    for name, command in commands.items():
        start_time = time.perf_counter()
        command()
        seconds[name] = time.perf_counter() - start_time
    return seconds


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=", ".join(CASES))] = None,
    job: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if job:
        from pipeline.workflow import train  # noqa: F401 - excludes the imports from the first command's time

        with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            seconds = time_commands(json.loads(job)["case"], Path(directory))
        finish_job(seconds=seconds)
        return
    for case in cases or CASES:
        metrics = run_job("benchmarks.commands", {"case": case})
        times = "  ".join(f"{name} {elapsed:.1f} s" for name, elapsed in metrics["seconds"].items())
        print(f"{case:16} {times}  peak {metrics['gigabytes']:.1f} GB", flush=True)


if __name__ == "__main__":
    typer.run(main)
