"""Training time to a 90% judged win rate, and the KL at that point, from one SFT model and one reward model.

    .venv/bin/python -m benchmarks.quality OUT [key=value ...] [--trainer NAME ...] [--seed N ...] [--peer KEY=JSON]

`key=value` overrides the quickstart recipe, as in `data.prompts=FILE`, and `--peer` overrides a TRL setting. The time
excludes loading and evaluation. The same code evaluates every trainer.
"""

import json
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

import pipeline
from benchmarks.processes import finish_job, run_job

TRAINERS = ["ours", "trl-ppo", "trl-rloo"]


def execute_job(
    trainer: str, overrides: list[str], peer: dict[str, object], goal: float, limit: float, first: float
) -> None:
    from benchmarks.quality import trainers
    from benchmarks.quality.monitor import StopTraining, TrainingMonitor
    from pipeline.models.lora import import_bitsandbytes

    import_bitsandbytes()
    monitor = TrainingMonitor(overrides, goal, limit, first)
    with suppress(StopTraining):
        if trainer == "ours":
            trainers.train_rlhf_pipeline(monitor)
        else:
            getattr(trainers, f"train_{trainer.replace('-', '_')}")(monitor, **peer)
    finish_job(curve=monitor.curve)


def main(
    out: Annotated[Path | None, typer.Argument(help="Caches the SFT and reward models.")] = None,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    trainer: list[str] = TRAINERS,
    seed: list[int] = [0, 1, 2],  # noqa: B006
    peer: list[str] = [],  # noqa: B006
    goal: float = 0.9,
    limit: Annotated[float, typer.Option(help="The timeout, in seconds of training.")] = 300,
    first: Annotated[float, typer.Option(help="The seconds of training before the first evaluation.")] = 12,
    job: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if job:
        execute_job(**json.loads(job))
        return
    overrides = [f"output_dir={out or 'runs/quality'}", *(overrides or [])]
    with redirect_stdout(sys.stderr):
        pipeline.sft("quickstart", overrides)
        pipeline.reward("quickstart", overrides)
    settings = {key: json.loads(value) for key, _, value in (item.partition("=") for item in peer)}
    medians = {}
    for name in trainer:
        times = []
        for run_seed in seed:
            arguments = {
                "trainer": name,
                "overrides": [*overrides, f"seed={run_seed}"],
                "peer": settings,
                "goal": goal,
                "limit": limit,
                "first": first,
            }
            curve = run_job("benchmarks.quality", arguments, old_trl=name == "trl-ppo")["curve"]
            descriptions = (
                f"{point['seconds']:.0f} s {point['win_rate']:.0%} {point['kl']:.1f} nats" for point in curve
            )
            print(f"{name}, seed {run_seed}: {'; '.join(descriptions)}", flush=True)
            times.append(next((point["seconds"] for point in curve if point["win_rate"] >= goal), float("inf")))
        medians[name] = median(times)
    for name, seconds in medians.items():
        ratio = f", {seconds / medians['ours']:.1f} times ours" if "ours" in medians else ""
        print(f"{name}: median {seconds:.0f} s{ratio}")


typer.run(main)
