"""PPO and its alternatives on the review task: win rate against SFT, KL and training time, as a table and a plot.

    .venv/bin/python benchmarks/methods.py OUT [key=value ...] [--seeds N]

`key=value` overrides the quickstart recipe. Each seed has its own run directory in OUT, so a rerun resumes.
"""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import pipeline

ALTERNATIVES = "[reinforce, rloo, grpo, dpo, best-of-4, best-of-16]"

Runs = dict[str, list[dict[str, Any]]]
"""For each method, its row of `methods` in `summary.json`, for each seed."""


def plot_runs(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, label in zip(
        panels, ("kl", "seconds"), ("KL per sequence (nats)", "training time (s)"), strict=True
    ):
        for (name, rows), marker in zip(runs.items(), "osD^vPX", strict=True):
            axes.plot([row[key] for row in rows], [row["win_rate"] for row in rows], marker, alpha=0.8, label=name)
        axes.set_xlabel(label)
    panels[0].set_ylabel("win rate against SFT")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=130)


def main(out: Path, overrides: Annotated[list[str] | None, typer.Argument()] = None, seeds: int = 1) -> None:
    runs: Runs = {}
    for seed in range(seeds):
        settings = [f"alternatives={ALTERNATIVES}", *(overrides or []), f"seed={seed}", f"output_dir={out / str(seed)}"]
        for row in pipeline.run("quickstart", settings)["methods"]:
            runs.setdefault(row["model"], []).append(row)
    for name, rows in runs.items():
        rates = ", ".join(f"{row['win_rate']:.1%}" for row in rows)
        kls = ", ".join(f"{row['kl']:.1f}" for row in rows)
        print(f"| {name} | {rates} | {kls} | {fmean(row['seconds'] for row in rows):.0f} |")
    plot_runs(runs, out / "methods.png")


if __name__ == "__main__":
    typer.run(main)
