"""What `ppo.kl_target` adds between steps: a learning rate that reaches it, and weight averaging once it is reached."""

from pipeline.algorithms.kl import KL_TARGET_TOLERANCE, LearningRateController
from pipeline.algorithms.ppo import PPOTrainer
from pipeline.training.loop import StateDict
from pipeline.training.snapshots import WeightAverage

_AVERAGED_FRACTION = 0.4  # Of the steps, at the end of the run.


class KLTargetSchedule:
    """At a constant KL, updates mostly add noise to the weights, which increases KL and not the reward.

    The last step therefore ends by replacing the policy's weights with their mean over the last steps.
    """

    def __init__(self, trainer: PPOTrainer, target: float, steps: int) -> None:
        self.trainer = trainer
        self.target = target
        self.steps = steps
        self.rate_controller = LearningRateController(target, steps - trainer.critic_warmup_steps)
        self.average = WeightAverage(trainer.model.policy.model, trainer.distributed.is_main)

    def finish_step(self, step: int, kl: float) -> None:
        """`step` is the index of the step that has just run, from 0, and `kl` its KL per sequence."""
        policy_step = step - self.trainer.critic_warmup_steps
        if not self.trainer.settings.learning_rate and policy_step >= 0:
            self.rate_controller.update_scale(policy_step, kl)
        if step < (1 - _AVERAGED_FRACTION) * self.steps:
            self.average.clear_weights()  # It is not empty if `max_steps` was raised.
        elif self.average.count or kl >= (1 - KL_TARGET_TOLERANCE) * self.target:
            self.average.add_weights()
        if step == self.steps - 1 and self.average.count:
            self.trainer.load_policy_weights(lambda: self.average.weights)
            self.average.clear_weights()

    def record_rollback(self) -> None:
        """The low KL after a rollback must not raise the learning rate again."""
        self.average.clear_weights()
        self.rate_controller.can_increase = False

    def state_dict(self) -> StateDict:
        return self.rate_controller.state_dict() | self.average.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self.rate_controller.load_state_dict(state)
        self.average.load_state_dict(state)
