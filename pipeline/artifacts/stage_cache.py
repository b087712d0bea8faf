"""Decide whether a stored stage can be reused, can be resumed, or must be retrained."""

import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from pipeline.artifacts.records import StageRecord
from pipeline.artifacts.run_directory import RunDirectory
from pipeline.config.schema import PpoSettings, StageSettings
from pipeline.config.scorers import ScorerSettings
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import identify_model
from pipeline.utils.user_code.function_loader import hash_function_sources

# These settings change no weights, or are covered by the stage's inputs.
_IGNORED_SETTINGS = ("save_every", "min_accuracy", "model", "reward")
_INPUT_DESCRIPTIONS = {"model": "starting model", "thinking": "`thinking` setting", "judge": "judge in `ppo.guard`"}


@dataclass(frozen=True)
class StageCacheStatus:
    changes: list[str]
    is_finished: bool = False
    is_started: bool = False
    can_resume: bool = False  # Training can continue under all of `changes`.

    @property
    def is_reusable(self) -> bool:
        return self.is_finished and not self.changes

    @property
    def must_restart(self) -> bool:
        return bool(self.changes) and not self.can_resume

    def __str__(self) -> str:
        if self.changes:
            action = "Resuming from the last checkpoint" if self.can_resume else "Retraining"
            return f"Changed since the last run: {', '.join(self.changes)}. {action}."
        if self.is_finished:
            return "Finished before, with the same settings, data and models. Reusing it."
        return "Started before, with the same settings, data and models." if self.is_started else ""


def fingerprint_scorer(scorer: ScorerSettings) -> tuple[object, ...]:
    """Return the values that determine the scores of `scorer`. The first identifies its model or source code."""
    options = scorer.model_dump(exclude={"model", "function"})
    if getattr(scorer, "endpoint", None):  # `model` is the server's name for it, not a Hub repository.
        return scorer.model, options
    if scorer.model:
        return identify_model(scorer.model), options
    if not isinstance(scorer.function, str):  # A function object can depend on any state, so it always differs.
        return (uuid.uuid4().hex,)
    sources = hash_function_sources(scorer.function)
    return [*sources.defining, *sources.imported], scorer.function.rpartition(":")[2], options


def diff_settings(saved: Mapping[str, object], settings: BaseModel, keys: Collection[str]) -> list[str]:
    """Return the dotted names, under `keys`, of the `settings` that differ from their values in `saved`."""
    current = settings.model_dump(mode="json", include=set(keys))
    defaults = settings.model_construct().model_dump(mode="json", include=set(keys))
    return [".".join(path) for path in _diff_values(saved, current, defaults)]


def diff_stage_settings(
    stage: str, saved: Mapping[str, object], settings: StageSettings, ignored: Collection[str] = ()
) -> list[str]:
    keys = type(settings).model_fields.keys() - {*_IGNORED_SETTINGS, *ignored}
    # `guard.judge` is an input, which is compared by its contents and not by its path.
    return [f"{stage}.{key}" for key in diff_settings(saved, settings, keys) if key != "guard.judge"]


def _diff_values(saved: object, current: object, default: object) -> Iterator[tuple[str, ...]]:
    """A key that `saved` lacks is from a later release. Neither its default nor disabling it retrains a stage."""
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        for name, value in current.items():
            default_value = default.get(name) if isinstance(default, Mapping) else None
            if name in saved or (value and value != default_value):
                yield from ((name, *path) for path in _diff_values(saved.get(name), value, default_value))
    elif saved != current:
        yield ()


def check_stage_cache(
    run: RunDirectory, stage: str, saved: StageRecord, current: StageRecord, settings: StageSettings
) -> StageCacheStatus:
    """Compare the `saved` record of `stage` with the `current` one, which holds the dump of `settings`."""
    if "settings" not in saved:
        return StageCacheStatus(["stage.json, which is missing or damaged"] if run.has_stage_files(stage) else [])
    # An input that a later release added is None where it is unused.
    changed_inputs = [
        name for name, value in current["inputs"].items() if saved["inputs"].get(name, hash_value(None)) != value
    ]
    is_rl = isinstance(settings, PpoSettings)
    step_count_keys = ["max_steps"] if is_rl else ["max_steps", "epochs"]
    unused_keys = ["kl_coef"] if getattr(settings, "kl_target", None) else []
    changed_keys = diff_stage_settings(stage, saved["settings"], settings, ignored=step_count_keys + unused_keys)
    if saved["seed"] != current["seed"]:
        changed_keys.append("seed")
    changes = [f"the {_INPUT_DESCRIPTIONS.get(name, name)}" for name in changed_inputs] + changed_keys
    if current["steps"] != saved["steps"]:
        changes.append(f"the step count, from {saved['steps']} to {current['steps']}")
    # Other early stopping settings apply from the last checkpoint. Earlier rollbacks are kept.
    resumable_keys = (f"{stage}.guard.", f"{stage}.eval_every") if is_rl else ()
    can_resume = (
        current["steps"] >= saved["steps"]
        and set(changed_inputs) <= {"judge"}
        and all(key.startswith(resumable_keys) for key in changed_keys)
    )
    return StageCacheStatus(changes, run.read_results(stage) is not None, is_started=True, can_resume=can_resume)
