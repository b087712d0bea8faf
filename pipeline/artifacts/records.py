"""The JSON that a stage stores. A key is absent where it does not apply, or where an earlier format lacked it."""

from typing import Any, NotRequired, TypedDict

from pipeline.config.schema import StopReason

SavedSettings = dict[str, Any]
"""The `model_dump` of a recipe, or of one of its sections, in the schema of the release that wrote it."""


class LabelSummary(TypedDict, total=False):
    round: int
    stored: int  # Labels in the label store.
    fingerprint: str  # Of the label store.
    preferences: int
    model_labelled: int
    base: str  # The hash of the base model's weights.


class Rollback(TypedDict):
    """After the validation of `step` met the stop conditions `alarms`, the policy was reset to `restored_step`."""

    step: int
    restored_step: int
    alarms: list[StopReason]


class StageResults(TypedDict, total=False):
    """docs/metrics.md defines each key."""

    step: int
    model: str
    labels: LabelSummary
    # SFT, the reward model and DPO.
    held_out_loss: float | None
    held_out_loss_before: float | None
    held_out_in_order: float | None
    # The reward model.
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    longer_wins: float
    length_controlled_accuracy: float
    length_slope: float
    held_out_pairs: int
    score_shift: float
    score_scale: float
    # PPO and the other policy gradient algorithms.
    score: float | None
    score_before: float | None
    kl: float
    finished: float
    reply_length: float
    kl_penalty: float
    truncation_penalty: float
    truncation_penalty_before: float
    unscored_count: int
    scorer_truncated_count: int
    rollbacks: list[Rollback]
    alarms: list[StopReason]
    reason: str


class StageRecord(TypedDict, total=False):
    """The contents of stage.json."""

    format_version: int
    inputs: dict[str, str]  # The hash of each value of `Stage.get_inputs`.
    settings: SavedSettings
    recipe: SavedSettings
    seed: int
    steps: int
    validation_limit: int
    commits: dict[str, str]
    sources: str | None
    results: StageResults


class StoredCompletion(TypedDict):
    text: str
    ids: list[int]
    finished: bool


class ValidationResult(TypedDict):
    """One line of validation.jsonl, which also has every key of `compute_text_metrics`."""

    step: int
    score: float | None
    kl: float
    finished: float
    reply_length: float
    replies: list[StoredCompletion]
    min_score: NotRequired[float | None]
    unscored: NotRequired[float]
    judge: NotRequired[str | None]  # The hash of `ppo.guard.judge`.
    win_rate: NotRequired[float]
    failures: NotRequired[int]
    reward: NotRequired[float | None]
    alarms: NotRequired[dict[StopReason, str]]
    prompts: NotRequired[list[dict[str, Any]]]  # On the first line only: the fields of each prompt's `Record`.
