"""Rounds of iterated RLHF. A round is a set of stored labels and the policy trained on it; round 0 has no labels."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.artifacts.migrations import load_record
from pipeline.artifacts.records import LabelSummary
from pipeline.artifacts.run_directory import LABELS_FILE, RunDirectory
from pipeline.config.schema import FORMAT_KEY, PromptFormat, Recipe, Source
from pipeline.data.label_store import LabelStore
from pipeline.data.readers.label_reader import WRITTEN_SPLIT
from pipeline.utils.logging import logger


@dataclass(frozen=True)
class Round:
    number: int
    model: str
    labels: LabelSummary

    @property
    def name(self) -> str:
        return f"round {self.number}"


def _find_finished_rounds(run: RunDirectory) -> dict[int, RunDirectory]:
    """Map each round number to the directory with its newest PPO model: `run` or one of its archives."""
    directories = (*run.list_archives(), run)
    return {results["labels"]["round"]: entry for entry in directories if (results := entry.read_results("ppo"))}


def list_rounds(run: RunDirectory, format: PromptFormat, include_current: bool = False) -> list[Round]:
    """Return the archived rounds whose policy uses `format`, oldest first. `include_current` appends that of `run`."""
    rounds = []
    for number, directory in sorted(_find_finished_rounds(run).items(), key=lambda item: (item[1] == run, item[0])):
        has_format = directory.read_json("ppo", "model", "config.json").get(FORMAT_KEY) == format
        if has_format and (include_current or directory != run):
            labels = load_record(directory, "ppo")["results"]["labels"]
            rounds.append(Round(number, directory.get_model_path("ppo"), labels))
    return rounds


def get_next_round(run: RunDirectory) -> int:
    return max(_find_finished_rounds(run), default=0) + 1


def warn_if_labels_unused(recipe: Recipe) -> None:
    if not recipe.ppo.uses_trained_reward:
        logger.warning("`ppo.reward` does not include `trained`, so PPO learns nothing from the labels' rankings.")


def _is_same_file(source_path: object, path: Path) -> bool:
    return isinstance(source_path, str) and Path(source_path).is_file() and path.samefile(source_path)


def _append_store(sources: list[Source] | None, store_path: Path, split: str | None) -> list[Source]:
    """Append the label store to `sources`, and drop any entry that already names it."""
    others = [source for source in sources or () if not _is_same_file(source.path, store_path)]
    return [*others, Source(path=str(store_path), split=split)]


def add_label_sources(recipe: Recipe) -> tuple[Recipe, LabelSummary]:
    """Return `recipe` with the label store of its `output_dir` added to its data, and the round of those labels."""
    run = RunDirectory(recipe.output_dir)
    store_path = run.path / LABELS_FILE
    if not store_path.is_file():
        return recipe, LabelSummary(round=0)
    with LabelStore(store_path) as store:
        fingerprint = store.compute_fingerprint()
        has_written = [bool(label.written) for _, label in store.iter_labels()]
    if not has_written:
        return recipe, LabelSummary(round=0)

    sources = {"preferences": _append_store(recipe.data.preferences, store_path, None)}
    # Without `data.demonstrations`, SFT trains on the winners of all preferences, which include the written responses.
    if recipe.data.demonstrations and any(has_written):
        sources["demonstrations"] = _append_store(recipe.data.demonstrations, store_path, WRITTEN_SPLIT)
    rounds_by_fingerprint = {
        directory.read_record("ppo")["results"]["labels"].get("fingerprint"): number
        for number, directory in _find_finished_rounds(run).items()
    }
    round = rounds_by_fingerprint.get(fingerprint) or get_next_round(run)
    summary = LabelSummary(round=round, stored=len(has_written), fingerprint=fingerprint)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=sources)}), summary
