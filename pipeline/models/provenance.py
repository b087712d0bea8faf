"""The models and functions that influenced a trained model. They are stored in its config, so copies keep them."""

import os
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from transformers import PreTrainedConfig

from pipeline.config.scorers import ScorerSettings
from pipeline.models.loading import load_config
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import get_resolved_commits, hash_model_weights, split_revision

PROVENANCE_CONFIG_KEY = "rlhf_influences"


class Role(StrEnum):
    """How a model or function influenced a trained model. The values are stored in model configs."""

    LABELER = "labelled the preferences"
    REWARD_MODEL_BASE = "is what the reward model started from"
    REWARD = "supplied PPO's reward"
    CHECKPOINT_SELECTOR = "chose the checkpoint"
    BEST_OF_N_SELECTOR = "picked the best of n"


Provenance = dict[str, Role]
"""Maps every key of a model or function (see `_list_keys`) to its role."""


def _list_keys(name: str, is_judge: bool) -> list[str]:
    """The keys that `name` is recorded under, or with `is_judge` looked up under. The Hub is not queried.

    `name` can be any `labelled_by` text. Every revision of a repository matches, and a name with no owner matches that
    name under any owner, as `rewards.py:f` matches `rewards:f`. Format 1 recorded every name without its owner.
    """
    if os.path.isdir(name):  # noqa: PTH112 - `Path` raises on a long label
        return [hash_model_weights(name)]
    commit_keys = [hash_model_weights(name)] if get_resolved_commits().get(name) else []
    repository = name if ":" in name else split_revision(name)[0]
    source, colon, function = Path(repository).name.partition(":")
    short_name = re.sub(r"^.*\.", "", source.removesuffix(".py")) if colon else source.lower()
    without_owner = hash_value((short_name, function))
    with_any_owner = hash_value((f"*/{short_name}", function))
    if colon or Path(repository).is_absolute() or "/" not in repository:
        return [*commit_keys, without_owner, *([with_any_owner] if is_judge else [])]
    return [*commit_keys, hash_value((repository.lower(), function)), without_owner if is_judge else with_any_owner]


def assign_role(role: Role, names: Iterable[str | None]) -> Provenance:
    return {key: role for name in set(names) if name for key in _list_keys(name, is_judge=False)}


def read_provenance(*configs: PreTrainedConfig) -> Provenance:
    stored = [getattr(config, PROVENANCE_CONFIG_KEY, None) or {} for config in configs]
    return {key: Role(value) for roles in stored for key, value in roles.items()}


def collect_scorer_provenance(role: Role, scorers: Iterable[ScorerSettings]) -> Provenance:
    """Assign `role` to the scorers, and add the stored provenance of those that are local models."""
    provenance: Provenance = {}
    for scorer in scorers:
        if scorer.model and Path(scorer.model).is_dir():
            provenance |= read_provenance(load_config(scorer.model))
        provenance |= assign_role(role, [scorer.name])
    return provenance


def find_judge_role(judge: Iterable[ScorerSettings], provenance: Provenance) -> Role | None:
    """The role that any scorer of `judge` had in training, or None if the judge is independent."""
    keys = (key for scorer in judge for key in _list_keys(scorer.name, is_judge=True))
    return next((provenance[key] for key in keys if key in provenance), None)
