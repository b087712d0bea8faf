"""CPU copies of the trainable weights: at validated steps, and averaged over steps."""

from collections.abc import Collection

from torch import Tensor, nn

from pipeline.models.base import copy_trainable_parameters, get_trainable_parameters
from pipeline.training.loop import StateDict

Weights = dict[str, Tensor]


class WeightSnapshots:
    """Only the main process holds the tensors."""

    def __init__(self, model: nn.Module, is_main: bool) -> None:
        self.model = model
        self.is_main = is_main
        self.by_step: dict[int, Weights] = {}

    def keep_steps(self, steps: Collection[int], current_step: int) -> None:
        """Drop all snapshots but those of `steps`. Call it before the weights of `current_step` are updated."""
        self.by_step = {step: weights for step, weights in self.by_step.items() if step in steps}
        if current_step and current_step in steps:
            self.by_step[current_step] = copy_trainable_parameters(self.model) if self.is_main else {}

    def get_weights(self, step: int) -> Weights | None:
        """Return the argument for `build_merged_model`: empty for step 0, and None for the current weights."""
        return self.by_step.get(step) if step else {}

    def state_dict(self) -> StateDict:
        return {"kept": self.by_step}

    def load_state_dict(self, state: StateDict) -> None:
        self.by_step = state["kept"]


class WeightAverage:
    """The running mean of the trainable weights of `model`. Only the main process holds the tensors."""

    def __init__(self, model: nn.Module, is_main: bool) -> None:
        self.model = model
        self.is_main = is_main
        self.count = 0
        self.weights: Weights = {}

    def add_weights(self) -> None:
        self.count += 1
        if self.is_main and self.count == 1:
            self.weights = copy_trainable_parameters(self.model)
        elif self.is_main:
            for name, weight in get_trainable_parameters(self.model).items():
                self.weights[name].lerp_(weight.cpu(), 1 / self.count)

    def clear_weights(self) -> None:
        self.count = 0
        self.weights = {}

    def state_dict(self) -> StateDict:
        return {"average_count": self.count, "average_weights": self.weights}

    def load_state_dict(self, state: StateDict) -> None:
        self.count = state["average_count"]
        self.weights = state["average_weights"]
