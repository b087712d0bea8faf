"""The base class of SFT, the reward model and DPO: epochs over a fixed set of examples."""

from collections.abc import Callable
from typing import Generic, TypeVar

from pipeline.artifacts.records import StageResults
from pipeline.config.schema import DataSettings, StageSettings
from pipeline.data.batching import count_epoch_steps, get_epoch_batch
from pipeline.data.splits import split_table
from pipeline.data.table import Table
from pipeline.models.base import BaseNetwork
from pipeline.training.loop import TrainingTask
from pipeline.training.optimization import Metrics
from pipeline.training.snapshots import WeightSnapshots
from pipeline.training.validation import SupervisedValidation, Validator, compute_validation_interval
from pipeline.utils.logging import logger
from pipeline.utils.model_identity import identify_model

Example = TypeVar("Example")


class SupervisedStage(Generic[Example]):
    default_learning_rate = 5e-5
    example_name = "rankings"

    def __init__(self, settings: StageSettings, start_model: str, examples: Table[Example], data: DataSettings) -> None:
        self.settings = settings
        self.start_model = start_model
        self.input_models = [start_model]
        split = split_table(examples, data.held_out, data.max_held_out)
        self.examples = split.train
        self.validation = split.validation
        self.epoch_steps = count_epoch_steps(len(self.examples), settings.batch_size)
        self.steps = settings.max_steps or settings.epochs * self.epoch_steps

    def describe_plan(self) -> str:
        return (
            f"{self.steps} steps ({self.epoch_steps} per epoch) on {len(self.examples)} {self.example_name}, "
            f"with {len(self.validation)} more for validation, from {self.start_model}"
        )

    def get_inputs(self) -> dict[str, object]:
        data = (self.examples.fingerprint, self.validation.fingerprint)
        return {"data": data, "model": identify_model(self.start_model)}

    def create_validator(
        self, network: BaseNetwork, validate_model: Callable[[], SupervisedValidation], is_main: bool
    ) -> Validator:
        interval = compute_validation_interval(self.settings, len(self.examples), len(self.validation))
        return Validator(validate_model, WeightSnapshots(network.model, is_main), interval, self.steps)

    def build_task(
        self, train_batch: Callable[[list[Example]], Metrics], validator: Validator, seed: int
    ) -> TrainingTask:
        def train_step(step: int) -> Metrics:
            validator.update_snapshots(step)
            metrics = train_batch(get_epoch_batch(self.examples, self.settings.batch_size, seed, step))
            return {"epoch": (step + 1) / self.epoch_steps, **metrics}

        return TrainingTask(
            steps=self.steps,
            train_step=train_step,
            learning_rate=self.settings.get_learning_rate(self.default_learning_rate),
            save_every=self.settings.save_every,
            progress_metrics=["loss"],
            stateful=[validator, validator.snapshots],
            on_start=validator.validate_if_due,  # A checkpoint of format 1 has no validation result.
            evaluate_step=validator.validate_if_due,
        )

    def log_selected_step(self, results: StageResults) -> None:
        step = results.get("step", self.steps)
        if step == 0:
            logger.warning("No step lowered the validation loss. Saved the starting model. Lower `learning_rate`.")
        elif step < self.steps:
            logger.info(f"Saved step {step} of {self.steps}, which has the lowest validation loss.")
