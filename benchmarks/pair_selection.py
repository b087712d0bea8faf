"""Reward model accuracy against label count, for active learning and for random pairs, on the review task.

    .venv/bin/python benchmarks/pair_selection.py runs/selection [key=value ...]

The quickstart's SFT model generates the responses, and its sentiment classifier labels them. At values label count the
reward model is retrained, and active learning then uses it to select the next pairs. The test set is random pairs on
the test prompts, from the same labeler. Finished parts are cached, so an interrupted command resumes.
"""

import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from matplotlib.figure import Figure

import pipeline
from pipeline.config.loader import load_recipe

LABEL_COUNTS = (64, 128, 256, 512)
TEST_PAIR_COUNT = 1000


def measure_accuracies(recipe: dict[str, object], directory: Path, test_path: Path, **settings: object) -> list[float]:
    cache_path = directory.with_suffix(".json")
    if not cache_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        accuracies = []
        for label_count in LABEL_COUNTS:
            overrides = {"output_dir": directory, "annotate.labels": label_count, **settings}
            pipeline.annotate(recipe, overrides)
            accuracies.append(pipeline.score(pipeline.reward(recipe, overrides)["model"], test_path)["accuracy"])
        cache_path.write_text(json.dumps(accuracies))
        shutil.rmtree(directory)
    return list(json.loads(cache_path.read_text()))


def plot_curves(curves: dict[str, list[list[float]]], path: Path) -> None:
    plot = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = plot.add_subplot(xscale="log", xlabel="model-labelled pairs", ylabel="test accuracy")
    for name, runs in curves.items():
        (line,) = axes.plot(LABEL_COUNTS, [fmean(values) for values in zip(*runs, strict=True)], "-", label=name)
        for run in runs:
            axes.plot(LABEL_COUNTS, run, ".", color=line.get_color(), alpha=0.5)
    axes.set_xticks(LABEL_COUNTS, map(str, LABEL_COUNTS))
    axes.minorticks_off()
    axes.legend(frameon=False)
    plot.savefig(path, dpi=130)


def main(
    out: Path,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 3,
    random_fraction: Annotated[
        float, typer.Option("--random-share", help="`annotate.random_share` for active learning.")
    ] = 0.2,
) -> None:
    quickstart = load_recipe("quickstart", [*(overrides or []), f"output_dir={out / 'sft'}"]).model_dump(mode="json")
    data = {name: quickstart["data"][name] for name in ("prompts", "test_prompts")}
    recipe = quickstart | {
        "model": pipeline.sft(quickstart)["model"],
        "data": data | {"held_out": 0},
        "annotate": {"labeller": quickstart["evaluate"]["judge"]},
    }
    swapped_data = {"prompts": data["test_prompts"], "test_prompts": data["prompts"]}
    test_overrides = {
        "output_dir": out / "test",
        "annotate.labels": TEST_PAIR_COUNT,
        "annotate.random_share": 1,
        "seed": 99,
    }
    pipeline.annotate(recipe | {"data": swapped_data}, test_overrides)

    curves: dict[str, list[list[float]]] = {"chosen": [], "random": []}
    for seed in range(seeds):
        for name, fraction in (("chosen", random_fraction), ("random", 1)):
            settings = {"seed": seed, "annotate.random_share": fraction}
            accuracies = measure_accuracies(recipe, out / f"{name}-{seed}", out / "test" / "labels.db", **settings)
            curves[name].append(accuracies)
    print(f"\n{'pairs':8}" + "".join(f"{count:>24}" for count in LABEL_COUNTS))
    for name, runs in curves.items():
        cells = (f"{fmean(values):.1%} ({min(values):.1%} to {max(values):.1%})" for values in zip(*runs, strict=True))
        print(f"{name:8}" + "".join(f"{cell:>24}" for cell in cells))
    plot_curves(curves, out / "pair-selection.png")


if __name__ == "__main__":
    typer.run(main)
