"""`--dry-run`: estimate each stage's time and memory from a few real steps in a temporary directory."""

import copy
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import TypedDict

import psutil
import torch
from accelerate.utils import release_memory

from pipeline.artifacts.run_directory import METRICS_FILE, RunDirectory
from pipeline.config.schema import EarlyStoppingSettings
from pipeline.training.loop import LoopSettings
from pipeline.utils.logging import logger, suppress_logging
from pipeline.workflow.planning import Plan
from pipeline.workflow.setup import RunSetup, build_stage

_TRIAL_STEPS = 3
_POLL_INTERVAL_SECONDS = 0.02


class CostEstimate(TypedDict):
    seconds: float
    gigabytes: float


class DryRunResult(TypedDict):
    plan: dict[str, str]
    estimates: dict[str, CostEstimate]


def estimate_costs(plan: Plan, names: list[str], restart: bool) -> dict[str, CostEstimate]:
    """Estimate those of the stages `names` that would be trained."""
    distributed = plan.setup.distributed
    output_directory = plan.setup.recipe.output_dir
    names = _list_stages_to_train(plan, names, restart)
    estimates = {}
    with ExitStack() as stack:
        # Beside the run directory, because every process must see it.
        parent = next(path for path in (output_directory, *output_directory.parents) if path.is_dir())
        directory = distributed.run_on_main(
            lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".trial", dir=parent))
        )
        setup = _build_trial_setup(plan.setup, RunDirectory(Path(directory)), names)
        for name in names:
            step_seconds, gigabytes = _run_trial(name, setup)
            estimates[name] = CostEstimate(seconds=step_seconds * plan.stages[name].steps, gigabytes=gigabytes)
            duration = timedelta(seconds=round(estimates[name]["seconds"]))
            logger.info(
                f"  {name}: about {duration} at {step_seconds:.2g} s per step, and {gigabytes:.1f} GB per process"
            )
    logger.info("All checks passed. Nothing was saved.")
    return estimates


def _list_stages_to_train(plan: Plan, names: list[str], restart: bool) -> list[str]:
    run = RunDirectory(plan.setup.recipe.output_dir)
    to_train: list[str] = []
    for name in names:
        upstream = [earlier for earlier in to_train if run.get_model_path(earlier) in plan.stages[name].input_models]
        status = None if upstream or restart else plan.check_cache(name)[0]
        if run.read_record(name):
            cause = f"It depends on {upstream[0]}" if upstream else "--restart is set"
            logger.info(f"  {name}: {status or f'{cause}, so it is retrained.'}")
        if not (status and status.is_reusable):
            to_train.append(name)
    return to_train


def _build_trial_setup(setup: RunSetup, trial: RunDirectory, names: list[str]) -> RunSetup:
    """Shorten every stage. A model that is yet to be trained is replaced by the result of its own trial."""
    shortened = {"max_steps": _TRIAL_STEPS, "save_every": None}
    stages = {
        name: getattr(setup.recipe, name).model_copy(update=shortened) for name in ("sft", "reward", "dpo", "ppo")
    }
    stages["ppo"] = stages["ppo"].model_copy(update={"guard": EarlyStoppingSettings(enabled=False), "critic_warmup": 0})
    recipe = setup.recipe.model_copy(update={**stages, "output_dir": trial.path})
    corpus = copy.copy(setup.corpus)
    corpus.data = corpus.data.model_copy(update={"max_held_out": 8})
    sft_model = trial.get_model_path("sft") if "sft" in names else setup.models.sft
    reward_model = trial.get_model_path("reward") if "reward" in names else setup.models.reward
    models = replace(setup.models, sft=sft_model, reward=reward_model, pending=frozenset())
    scorers = replace(setup.scorers, models=models, run_directory=trial.path)
    return replace(setup, recipe=recipe, corpus=corpus, models=models, scorers=scorers)


def _run_trial(name: str, setup: RunSetup) -> tuple[float, float]:
    """Return the median seconds per step of the stage `name`, and its peak memory in GB."""
    trial = RunDirectory(setup.recipe.output_dir)
    loop = LoopSettings(name, trial.path / name, setup.recipe.seed, trackers=[], keep_checkpoints=1)
    loop.directory.mkdir(exist_ok=True)
    with suppress_logging(), _poll_memory(setup.distributed.device) as memory_samples:
        build_stage(name, setup).train_model(setup.distributed, loop)
    release_memory()
    lines = setup.distributed.run_on_main(lambda: trial.read_jsonl(name, METRICS_FILE))
    return median(line["seconds"] for line in lines), max(memory_samples, default=0) / 1e9


def _measure_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


@contextmanager
def _poll_memory(device: torch.device) -> Iterator[list[int]]:
    """Yield a list to which a background thread appends the bytes in use."""
    samples: list[int] = []
    stop_event = threading.Event()

    def append_samples() -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            samples.append(_measure_memory(device))

    threading.Thread(target=append_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()
