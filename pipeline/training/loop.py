"""The training loop that all stages share.

A step's data, random numbers and learning rate are functions of the seed and the step number, and dropout is off. The
weights, the optimizer state and `TrainingTask.stateful` therefore suffice for an exact resume at any process count.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.artifacts.checkpoints import load_newest_checkpoint, save_checkpoint
from pipeline.models.base import get_trainable_parameters
from pipeline.models.kernels.allocator import keep_freed_memory
from pipeline.training.metric_logging import MetricsLogger
from pipeline.training.optimization import Metrics, ModelOptimizer
from pipeline.training.signals import defer_stop_signals
from pipeline.utils.errors import StopRequested, UserError
from pipeline.utils.logging import logger
from pipeline.utils.progress import track_progress

_WARMUP_FRACTION = 0.05
_FINAL_RATE_FACTOR = 0.1

StateDict = dict[str, Any]


class Stateful(Protocol):
    """The stateful components of one task store their entries in one dictionary, so their keys must differ."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


@dataclass(frozen=True)
class LoopSettings:
    """The settings that are the same for every stage, with the `title` and output `directory` of one."""

    title: str
    directory: Path
    seed: int
    trackers: Sequence[str]
    keep_checkpoints: int


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    steps: int
    train_step: Callable[[int], Metrics]  # Takes the step's index, from 0. It may scale the learning rate.
    learning_rate: float
    save_every: int | None
    progress_metrics: Sequence[str]
    stateful: Sequence[Stateful]
    on_start: Callable[[int], object] = lambda step: None  # Takes the number of steps already completed.
    evaluate_step: Callable[[int], Metrics] = lambda step: {}  # Likewise, after each step. It is not timed.
    should_stop: Callable[[], bool] = lambda: False
    policy_metadata: Mapping[str, object] | None = None


def compute_rate_factor(step: int, steps: int) -> float:
    """Return the learning rate multiplier of `step`, from 0: linear warmup, then linear decay."""
    warmup_steps = max(1, round(_WARMUP_FRACTION * steps))
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return 1 - (1 - _FINAL_RATE_FACTOR) * (step + 1 - warmup_steps) / (steps - warmup_steps)


def run_training_loop(optimizer: ModelOptimizer, task: TrainingTask, settings: LoopSettings) -> Metrics:
    """Run `task` from its newest checkpoint, if there is one. Return the metrics of the last step."""
    distributed = optimizer.distributed
    dtype = "bf16" if any(getattr(module, "bf16", False) for module in optimizer.network.modules()) else "fp32"
    parameter_count = sum(weight.numel() for weight in get_trainable_parameters(optimizer.network).values())
    logger.info(f"Training {parameter_count / 1e6:.3g}M parameters, computing in {dtype}.")
    checkpoint_directory = settings.directory / "checkpoints"
    checkpoint = _restore_checkpoint(optimizer, task, checkpoint_directory)
    step = checkpoint.get("step", 0)
    metrics = checkpoint.get("metrics", {})

    with ExitStack() as stack:
        stack.enter_context(keep_freed_memory(distributed.compute))
        metrics_logger = None
        if distributed.is_main:
            metrics_logger = MetricsLogger(settings.directory, settings.trackers, checkpoint.get("logged_bytes", 0))
            stack.enter_context(closing(metrics_logger))
        advance_progress = stack.enter_context(track_progress(settings.title, task.steps, step))
        get_stop_signal = stack.enter_context(defer_stop_signals())

        def save_state() -> None:
            task_state = {key: value for part in task.stateful for key, value in part.state_dict().items()}
            state = {
                "learner": optimizer.state_dict(),
                "task": checkpoint["task"] | task_state,
                "policy": task.policy_metadata,
                "metrics": metrics,
                "logged_bytes": metrics_logger and metrics_logger.size,
            }
            keep_count = settings.keep_checkpoints
            distributed.run_on_main(lambda: save_checkpoint(checkpoint_directory, step, state, keep_count))

        task.on_start(step)
        while step < task.steps and not task.should_stop():
            start_time = time.perf_counter()
            optimizer.set_learning_rate(task.learning_rate * compute_rate_factor(step, task.steps))
            metrics = task.train_step(step)
            metrics |= {"learning_rate": optimizer.get_learning_rate(), "seconds": time.perf_counter() - start_time}
            advance_progress("  ".join(f"{name} {metrics[name]:.3g}" for name in task.progress_metrics))
            step += 1
            is_last = step == task.steps or task.should_stop()
            # A stage can end before the optimizer's limit of skipped updates, and must not save a broken model.
            if is_last and (optimizer.skipped_in_a_row > 1 or not optimizer.update_count):
                raise optimizer.build_divergence_error("The last updates had non-finite losses, and were skipped.")
            for name, value in task.evaluate_step(step).items():
                if not math.isfinite(value):
                    raise optimizer.build_divergence_error(f"The trained model's {name} is not finite.")
                metrics[name] = value
            if metrics_logger:
                metrics_logger.log_step(step, metrics)
            signal = max(distributed.gather_objects(get_stop_signal()))
            if signal or (task.save_every and (step % task.save_every == 0 or is_last)):
                save_state()
            if signal:
                raise StopRequested(signal)
    return metrics


def _restore_checkpoint(optimizer: ModelOptimizer, task: TrainingTask, directory: Path) -> StateDict:
    """Load the newest checkpoint into `optimizer` and `task`, and return its other entries.

    Its `task` entry keeps only the state of components that are now disabled, for a later run that enables them.
    """
    checkpoint: StateDict = {"task": {}}
    checkpoint |= load_newest_checkpoint(directory, mmap=optimizer.distributed.process_count > 1) or {}
    if "step" in checkpoint:
        optimizer.load_state_dict(checkpoint.pop("learner"))
        for component in task.stateful:
            initial_state = component.state_dict()
            component.load_state_dict({key: checkpoint["task"].pop(key, value) for key, value in initial_state.items()})
        logger.info(f"Resuming from step {checkpoint['step']}.")
    if len(set(optimizer.distributed.gather_objects(checkpoint.get("step")))) > 1:
        raise UserError(f"The processes see different checkpoints in {directory}. All must share `output_dir`.")
    return checkpoint
