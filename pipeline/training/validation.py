"""Periodic validation of a supervised stage, and selection of the step with the lowest validation loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

from pipeline.config.schema import StageSettings
from pipeline.data.batching import count_epoch_steps
from pipeline.training.loop import StateDict
from pipeline.training.optimization import Metrics
from pipeline.training.snapshots import Weights, WeightSnapshots

_MIN_INTERVAL = 5
_MAX_VALIDATIONS_PER_EPOCH = 10
_STEPS_PER_VALIDATION_BATCH = 3  # A forward pass costs a third of a step, so validation adds at most a ninth.


class SupervisedValidation(TypedDict, total=False):
    held_out_loss: float  # Absent if there is no validation data.
    held_out_in_order: float  # DPO only.
    scores: list[list[float]]  # The reward model only, like the next two. One element per ranking.
    losses: list[float]
    normalization: dict[str, float]


def compute_validation_interval(settings: StageSettings, example_count: int, validation_count: int) -> int:
    """Return the steps between validations; 0 validates only the last step.

    It does not depend on the step count, so an extended run validates the same steps as a longer one.
    """
    if not validation_count:
        return 0
    if settings.eval_every is not None:
        return settings.eval_every
    return max(
        _MIN_INTERVAL,
        _STEPS_PER_VALIDATION_BATCH * count_epoch_steps(validation_count, settings.batch_size),
        math.ceil(count_epoch_steps(example_count, settings.batch_size) / _MAX_VALIDATIONS_PER_EPOCH),
    )


@dataclass
class Validator:
    """`results` holds a result for step 0 only if the untrained model may be selected."""

    validate_model: Callable[[], SupervisedValidation]
    snapshots: WeightSnapshots
    interval: int
    steps: int
    results: dict[int, SupervisedValidation] = field(default_factory=dict)

    @property
    def candidates(self) -> dict[int, SupervisedValidation]:
        """The results that can be selected, by step."""
        return self.results if self.interval else {step: self.results[step] for step in sorted(self.results)[-1:]}

    @property
    def selected_step(self) -> int:
        """The step with the lowest validation loss; the later of equals."""
        return min(reversed(self.candidates), key=lambda step: self.results[step].get("held_out_loss", 0.0))

    def get_selected_weights(self) -> Weights | None:
        return self.snapshots.get_weights(self.selected_step)

    def update_snapshots(self, current_step: int) -> None:
        """Call it before the weights of `current_step` are updated."""
        if self.interval and current_step in self.results:
            self.snapshots.keep_steps([self.selected_step], current_step)

    def validate_if_due(self, step: int) -> Metrics:
        """`step` is the number of completed steps. Return the metrics to log."""
        is_due = step == self.steps or (step and self.interval and step % self.interval == 0)
        if not is_due or step in self.results:
            return {}
        self.results[step] = self.validate_model()
        return {name: value for name, value in self.results[step].items() if isinstance(value, float)}

    def state_dict(self) -> StateDict:
        return {"validations": self.results}

    def load_state_dict(self, state: StateDict) -> None:
        self.results = state["validations"]
