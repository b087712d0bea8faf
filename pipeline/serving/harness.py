"""Compare an export with its base model on tasks of lm-evaluation-harness."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TypedDict

import numpy as np
from scipy import special

from pipeline.distributed.context import DistributedContext
from pipeline.models.loading import load_causal_lm, load_tokenizer
from pipeline.utils.errors import UserError, get_first_line
from reward_model.metrics import estimate_rate

_BATCH_SIZE = 8


class TaskComparison(TypedDict):
    """`low` and `high` bound the paired 95% confidence interval of `difference`, if the metric is a mean."""

    task: str
    metric: str
    examples: int
    base: float
    export: float
    difference: float
    low: float | None
    high: float | None


Scores = dict[tuple[str, str], tuple[float, list[object]]]
"""Maps (task, metric) to the aggregate, and to the value of each example in the order of their ids."""


class TaskSuite:
    """The constructor loads the tasks and their data, so that a wrong name fails before any model is loaded."""

    def __init__(self, tasks: Sequence[str], limit: int | None) -> None:
        if not find_spec("lm_eval"):
            raise UserError("--tasks needs lm-evaluation-harness: pip install 'rlhf-pipeline[lm-eval]'.")
        from lm_eval.tasks import TaskManager

        self.limit = limit
        # Indexing the built-in tasks parses thousands of files.
        manager = TaskManager(include_defaults=not all(Path(task).expanduser().is_file() for task in tasks))
        try:
            self.tasks = manager.load(list(tasks))
        except Exception as error:  # The harness has no exception type of its own.
            raise UserError(f"Cannot load the tasks {', '.join(tasks)}: {get_first_line(error)}") from error

    def compare_models(self, base: str, export: str) -> list[TaskComparison]:
        base_scores = self._evaluate_model(base)
        comparisons = []
        for (task, metric), (value, examples) in self._evaluate_model(export).items():
            base_value, base_examples = base_scores[task, metric]
            is_mean = all(isinstance(example, Real) for example in examples)
            is_mean = is_mean and math.isclose(np.mean(np.array(examples)), value, abs_tol=1e-9)
            low, high = estimate_difference(np.array(base_examples), np.array(examples)) if is_mean else (None, None)
            comparison = TaskComparison(
                task=task,
                metric=metric,
                examples=len(examples),
                base=base_value,
                export=value,
                difference=value - base_value,
                low=low,
                high=high,
            )
            comparisons.append(comparison)
        return comparisons

    def _evaluate_model(self, name: str) -> Scores:
        """No chat template is applied, which is the harness's default, so both models read the same text."""
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        for task in self.tasks["tasks"].values():
            task.set_fewshot_seed(0)  # Both models get the same few-shot examples.
        distributed = DistributedContext()
        with distributed.handle_failures():
            network = load_causal_lm(name).to(distributed.device)
            model = HFLM(network, tokenizer=load_tokenizer(name), batch_size=_BATCH_SIZE)
            try:
                output = evaluate(model, self.tasks, limit=self.limit, bootstrap_iters=0)
            except (ValueError, AssertionError) as error:  # Such as a task that runs generated code.
                raise UserError(f"lm-evaluation-harness failed on {name}: {get_first_line(error)}") from error
        scores: Scores = {}
        for task, samples in output["samples"].items():
            for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
                for metric in sample["metrics"]:
                    key = f"{metric},{sample['filter']}"
                    _, examples = scores.setdefault(
                        (task, key.removesuffix(",none")), (float(output["results"][task][key]), [])
                    )
                    examples.append(sample[metric])
        return scores


def estimate_difference(base: np.ndarray, export: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% confidence interval of the mean of `export - base`. [examples], [examples]"""
    differences = export.astype(float) - base
    if np.isin([base, export], (0, 1)).all():  # Student's interval would have no width if no example changed.
        rate = estimate_rate(*(int((differences == sign).sum()) for sign in (1, -1, 0)))
        return 2 * rate.low - 1, 2 * rate.high - 1
    if len(differences) < 2:
        return None, None
    radius = special.stdtrit(len(differences) - 1, 0.975) * differences.std(ddof=1) / math.sqrt(len(differences))
    return float(differences.mean() - radius), float(differences.mean() + radius)


def format_comparison(comparison: TaskComparison) -> str:
    text = "{task} {metric} on {examples} examples: {export:.3f} - {base:.3f} (base) = {difference:+.3f}"
    interval = ", with no confidence interval." if comparison["low"] is None else ", 95% CI [{low:+.3f}, {high:+.3f}]."
    return (text + interval).format_map(comparison)
