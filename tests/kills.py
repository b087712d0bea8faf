"""Kills a tiny pipeline at random times, reruns it, and checks that the result equals that of an uninterrupted run.

    .venv/bin/python tests/kills.py [KILL_COUNT] [SEED]

Every second kill waits for a partially written file. Runs are forked, so that none repeats the imports.
"""

import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from pipeline.utils.logging import suppress_logging

os.environ.update(HF_HUB_OFFLINE="1", ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import bitsandbytes  # noqa: F401  (peft imports it lazily, which would be repeated in every forked run)
import tiny
import torch
from helpers import read_metrics, read_weights

import pipeline
import pipeline.workflow.train

STAGES = ["sft", "reward", "ppo"]
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def run_silently(recipe):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
    os.dup2(sys.stderr.fileno(), 2)
    with suppress_logging():
        pipeline.run(recipe)


def start_run(recipe, directory):
    recipe = recipe | {"output_dir": str(directory)}
    process = multiprocessing.get_context("fork").Process(target=run_silently, args=[recipe])
    process.start()
    return process


def run_to_completion(recipe, directory):
    """Return the metrics and the weights of every stage."""
    process = start_run(recipe, directory)
    process.join()
    assert process.exitcode == 0
    return [read_metrics(directory, name) for name in STAGES], [read_weights(directory, name) for name in STAGES]


def is_saving(directory):
    parents = [directory, *(directory / name / child for name in STAGES for child in ("", "checkpoints"))]
    return any(name.endswith(".partial") for parent in parents if parent.is_dir() for name in os.listdir(parent))  # noqa: PTH208


def main(kill_count=50, seed=0):
    rng = random.Random(seed)
    kills_by_phase = Counter()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["RLHF_CACHE"] = str(root / "cache")
        recipe = tiny.build_recipe(tiny.save_language_model("llama", root / "model"), tiny.save_data(root), root)
        for name in STAGES:
            recipe[name] |= {"max_steps": 8, "save_every": 2}
        recipe["ppo"] |= {"kl_target": 1, "guard": {"replies": 16}}
        recipe["reward"]["lora"] = True
        gc.freeze()  # Otherwise the garbage collection after every stage scans, and so copies, the parent's heap.
        start_time = time.time()
        expected_metrics, expected_weights = run_to_completion(recipe, root / "uninterrupted")
        run_seconds = (root / "uninterrupted" / "summary.json").stat().st_mtime - start_time

        directory = root / "run"
        while kills_by_phase.total() < kill_count:
            shutil.rmtree(directory, ignore_errors=True)
            waits_for_save = kills_by_phase.total() % 2 == 1
            kill_signal = signal.SIGKILL if waits_for_save else rng.choice(SIGNALS)
            process = start_run(recipe, directory)
            time.sleep(rng.uniform(0, run_seconds))
            while waits_for_save and process.is_alive() and not is_saving(directory):
                pass
            if not process.is_alive():
                continue
            os.kill(process.pid, kill_signal)
            process.join()
            stage = next((name for name in reversed(STAGES) if (directory / name).exists()), "planning")
            suffix = ", during a save" if is_saving(directory) else ""
            kills_by_phase[f"{kill_signal.name} in or after {stage}{suffix}"] += 1
            metrics, weights = run_to_completion(recipe, directory)
            assert metrics == expected_metrics
            torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    for phase, count in sorted(kills_by_phase.items()):
        print(f"{count:3} {phase}")
    print(f"All {kill_count} runs ended with the weights and metrics of the uninterrupted run.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
