"""Every recipe key, with its type, range and default. docs/recipe.md explains them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self, runtime_checkable

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from pipeline.config.scorers import HUMAN_JUDGE, ONE_OR_MORE, TRAINED, Judges, Scorers, ScorerSettings, Section

PromptFormat = Literal["chat", "text"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
StopReason = Literal["kl", "repetition", "sameness", "long", "short", "empty", "unfinished"]

# The attributes of a saved model's config that record how it was trained.
FORMAT_KEY = "rlhf_format"
SYSTEM_PROMPT_KEY = "rlhf_system_prompt"
THINKING_KEY = "rlhf_thinking"
SAMPLING_KEY = "rlhf_sampling"  # The temperature and `max_new_tokens`.
MAX_LENGTH_KEY = "rlhf_max_length"  # Of a reward model.

ALTERNATIVES = ("reinforce", "rloo", "grpo", "dpo")
BEST_OF_N_PATTERN = re.compile(r"best-of-([1-9][0-9]{0,2})")

# A LoRA update starts from zero and passes through two small matrices, so it needs a higher learning rate.
_LORA_LEARNING_RATE_FACTOR = 10


def get_thinking_budget(max_length: int) -> int:
    """The default `max_new_tokens` under `thinking`, which has room for a reasoning trace."""
    return max_length // 2


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    four_bit: bool = False
    last_layers: PositiveInt | None = None


@runtime_checkable
class DatasetLike(Protocol):
    """Any dataset class of `datasets`. A protocol, because importing that library takes seconds."""

    def with_format(self) -> object: ...


class Source(Section):
    """A data source. `path` is an absolute path or glob, a Hub name, a `Dataset` or a list of rows."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: str | list[object] | DatasetLike
    columns: dict[str, str | tuple[str, ...] | None] = {}
    values: dict[str, dict[str, str | None]] = {}
    split: str | None = None
    config: str | None = None
    data_dir: str | None = None
    sheet: str | None = None

    @field_validator("path", mode="plain")
    @classmethod
    def _check_path(cls, path: object) -> object:
        if not (isinstance(path, DatasetLike) or (isinstance(path, str | list) and path)):
            raise ValueError("expected a file, a directory, a glob, a Hub name, a `Dataset` or a list of dicts")
        return path

    @field_validator("columns")
    @classmethod
    def _unwrap_single_columns(cls, columns: dict[str, object]) -> dict[str, object]:
        unique = {name: tuple(dict.fromkeys(target)) for name, target in columns.items() if isinstance(target, tuple)}
        return columns | {
            name: target if len(target) > 1 else next(iter(target), None) for name, target in unique.items()
        }

    @field_validator("values", mode="before")
    @classmethod
    def _convert_booleans(cls, value: object) -> object:
        """YAML parses `true` as a boolean, in a key too."""
        if isinstance(value, dict):
            return {cls._convert_booleans(key): cls._convert_booleans(item) for key, item in value.items()}
        return str(value).lower() if isinstance(value, bool) else value

    @field_serializer("path")
    def _serialize_path(self, path: object) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.path if isinstance(self.path, str) else f"the {type(self.path).__name__} given in Python"


Sources = Annotated[list[Source], Field(min_length=1)]
DATA_KEYS = ("demonstrations", "preferences", "prompts", "test_prompts", "replies")


class DataSettings(Section):
    demonstrations: Sources | None = None
    preferences: Sources | None = None
    prompts: Sources | None = None
    test_prompts: Sources | None = None
    replies: Sources | None = None
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    max_held_out: PositiveInt = 500


class StageSettings(Section):
    epochs: NonNegativeInt = 1
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat | None = None
    max_grad_norm: PositiveFloat = 1.0
    save_every: PositiveInt | None = 200
    eval_every: NonNegativeInt | None = None
    lora: LoraSettings | None = None

    @field_validator("lora", mode="before")
    @classmethod
    def _expand_lora_flag(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value

    def get_learning_rate(self, full_default: float) -> float:
        """Return `learning_rate` if it is set, else the stage's default for full fine-tuning, scaled up for LoRA."""
        return self.learning_rate or full_default * (_LORA_LEARNING_RATE_FACTOR if self.lora else 1)


class RewardSettings(StageSettings):
    epochs: PositiveInt = 1
    model: str | None = None
    layers: PositiveInt | None = None
    min_accuracy: Fraction | None = None
    debias_length: bool = True


class DpoSettings(StageSettings):
    epochs: PositiveInt = 1
    beta: PositiveFloat = 0.1


class EarlyStoppingSettings(Section):
    """Early stopping during PPO."""

    enabled: bool = True
    every: PositiveInt | None = None
    replies: Annotated[int, Field(ge=16)] = 64
    max_kl: PositiveFloat | None = None
    max_rollbacks: NonNegativeInt = 2
    ignore: Annotated[list[StopReason], ONE_OR_MORE] = []
    judge: Judges | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_enabled_flag(cls, value: object) -> object:
        if value is None:  # YAML parses an empty section as None, which must not disable early stopping.
            raise ValueError("write `false` to disable early stopping, or omit the key")
        return {"enabled": value} if isinstance(value, bool) else value


class PpoSettings(StageSettings):
    algorithm: Literal["ppo", "reinforce", "rloo", "grpo"] = "ppo"
    replies_per_prompt: PositiveInt | None = None
    reward: Scorers = [ScorerSettings(model=TRAINED)]
    critic: Literal["separate", "shared"] = "separate"
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 64
    minibatches: PositiveInt = 2
    save_every: PositiveInt | None = 20
    eval_every: PositiveInt | None = None
    max_new_tokens: PositiveInt = 128
    temperature: PositiveFloat = 1.0
    kl_coef: NonNegativeFloat = 0.05
    kl_target: PositiveFloat | None = None
    unfinished_penalty: NonNegativeFloat = 1.0
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    clip_range: PositiveFloat = 0.2
    value_clip_range: PositiveFloat = 0.2
    value_coef: NonNegativeFloat = 0.1
    critic_warmup: NonNegativeInt = 0
    lm_coef: NonNegativeFloat = 0.0
    guard: EarlyStoppingSettings = EarlyStoppingSettings()

    @property
    def scorers(self) -> list[ScorerSettings]:
        """The parts of `reward`, then those of `guard.judge`."""
        return [*self.reward, *(self.guard.judge or [])]

    @property
    def uses_trained_reward(self) -> bool:
        return any(scorer.model == TRAINED for scorer in self.reward)

    @property
    def group_size(self) -> int:
        return self.replies_per_prompt or (4 if self.algorithm in ("rloo", "grpo") else 1)

    def compute_kl_budget(self, completion_length: float) -> float:
        """Return the KL per sequence at which training stops, for a mean of `completion_length` tokens."""
        return self.guard.max_kl or max(30.0, 0.5 * completion_length, 3 * (self.kl_target or 0))

    def check_group_size(self) -> None:
        if self.batch_size % self.group_size:
            raise ValueError(
                f"`batch_size` ({self.batch_size}) must be a multiple of `replies_per_prompt` ({self.group_size})"
            )
        if self.algorithm in ("rloo", "grpo") and self.group_size < 2:
            raise ValueError(f"{self.algorithm} uses a per-prompt baseline, so `replies_per_prompt` must be 2 or more")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.minibatches > self.batch_size:
            raise ValueError(f"`minibatches` ({self.minibatches}) cannot exceed `batch_size` ({self.batch_size})")
        self.check_group_size()
        if self.eval_every and self.guard.every:
            raise ValueError("`eval_every` and `guard.every` both set the validation interval, so give only one")
        if any(scorer.model == HUMAN_JUDGE for scorer in self.scorers):
            raise ValueError(f"training cannot use human judgments, so use `{HUMAN_JUDGE}` only as `evaluate.judge`")
        return self


class EvaluateSettings(Section):
    judge: Judges | None = None
    max_prompts: PositiveInt = 500


class AnnotateSettings(Section):
    guidelines: str | None = None
    replies: Annotated[int, Field(ge=2, le=6)] = 2
    older_share: Fraction = 0.2
    random_share: Fraction = 0.2
    overlap: Fraction = 0.1
    lease_minutes: PositiveFloat = 10
    labels: PositiveInt = 500
    labeller: Judges | None = None
    rounds: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_automatic_labeling(self) -> Self:
        if self.rounds and not self.labeller:
            raise ValueError("`rounds` run unattended, so they need a `labeller`")
        if any(scorer.model in (TRAINED, HUMAN_JUDGE) for scorer in self.labeller or ()):
            raise ValueError("`labeller` replaces `people`, and cannot be the reward model that trains on its labels")
        return self


class CommonSettings(Section):
    """The settings that a recipe has in common with `compare`, `generate` and `chat`."""

    seed: Seed = 0
    format: PromptFormat | None = None
    system_prompt: str | None = None
    thinking: bool | None = None
    max_length: Annotated[int, Field(ge=8)] = 1024
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    micro_batch_tokens: PositiveInt | None = None
    fast_kernels: Literal["auto", False] = "auto"

    @field_validator("fast_kernels", mode="plain")
    @classmethod
    def _parse_fast_kernels(cls, value: object) -> object:
        """A command-line option gives "false" as a string."""
        if value not in ("auto", "false", False):
            raise ValueError(f"expected `auto` or `false`, got {value!r}")
        return "auto" if value == "auto" else False


class Recipe(CommonSettings):
    model: Annotated[str, Field(min_length=1)]
    output_dir: Path
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ONE_OR_MORE] = []
    activation_checkpointing: bool = False
    keep_checkpoints: PositiveInt = 2
    alternatives: Annotated[list[str], ONE_OR_MORE] = []
    data: DataSettings = DataSettings()
    sft: StageSettings = StageSettings()
    reward: RewardSettings = RewardSettings()
    ppo: PpoSettings = PpoSettings()
    dpo: DpoSettings = DpoSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    annotate: AnnotateSettings = AnnotateSettings()

    @property
    def trained_alternatives(self) -> list[str]:
        return [name for name in self.alternatives if not BEST_OF_N_PATTERN.fullmatch(name)]

    def get_stage_settings(self, stage: str) -> StageSettings:
        return getattr(self, stage, None) or self.get_ppo_settings(stage)

    def get_ppo_settings(self, stage: str) -> PpoSettings:
        """Return the `ppo` section, with `algorithm` set to `stage` if that is an alternative such as `grpo`."""
        return self.ppo if stage == "ppo" else self.ppo.model_copy(update={"algorithm": stage})

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        for index, name in enumerate(self.alternatives):
            if name not in ALTERNATIVES and not BEST_OF_N_PATTERN.fullmatch(name):
                raise ValueError(f"`alternatives` can be {', '.join(ALTERNATIVES)} or best-of-N, not {name!r}")
            if name in (self.ppo.algorithm, *self.alternatives[:index]):
                raise ValueError(f"{name} is named twice, in `alternatives` and `ppo.algorithm` together")
            if name in ALTERNATIVES and name != "dpo":
                self.get_ppo_settings(name).check_group_size()
        return self
