"""Annotation tasks, their labels, and the preference records built from them.

labels.db stores both structs as JSON. `msgspec.field(name=...)` gives the stored name of a renamed attribute.
"""

from typing import Literal, Self

import msgspec

from pipeline.artifacts.records import LabelSummary
from pipeline.data.records import Preference, Prompt, is_model_labeled, to_messages
from pipeline.utils.hashing import hash_value

MAX_TASK_RESPONSES = 6
MAX_LABEL_SECONDS = 24 * 60 * 60
MODEL_LABELED = "model-labelled"


class AnnotationTask(msgspec.Struct, frozen=True):
    """A prompt and the responses to rank."""

    prompt: Prompt
    responses: list[str] = msgspec.field(name="replies")
    sources: list[str] = []  # The name of the model that generated each response.
    columns: dict[str, object] = {}
    round: int = 0
    batch: int | None = None  # The index of the sampling batch, or None if the responses came from a file.

    @classmethod
    def from_responses(cls, prompt: Prompt, sources: dict[str, str], columns: dict[str, object] | None = None) -> Self:
        """`sources` maps each response to its source. Responses are sorted, so `id` does not depend on their order."""
        responses = sorted(sources)
        return cls(prompt, responses, [sources[response] for response in responses], columns or {})

    @property
    def id(self) -> str:
        turns = [(turn["role"], turn["content"]) for turn in to_messages(self.prompt)]
        return hash_value(msgspec.json.encode([turns, self.responses]))


class Label(msgspec.Struct, frozen=True, kw_only=True):
    """One labeler's ranking of a task's responses, or a skip."""

    id: str
    task: str  # The task's ID.
    via: Literal["page", "judge", "import"]
    ranks: list[int] | None  # In the order of the task's responses. None for a skip.
    annotator: str | None = None
    labelled_by: str | None = None
    all_bad: bool = False
    written: str | None = None  # A better response that the annotator wrote.
    margin: float = 0.0
    display_order: list[int] | None = msgspec.field(default=None, name="shown")  # Indices of the task's responses.
    seconds: float | None = None
    round: int = 0

    def __post_init__(self) -> None:
        """Replace an out-of-range `seconds`, new or stored, with None. The label itself remains valid."""
        if self.seconds is not None and not 0 <= self.seconds <= MAX_LABEL_SECONDS:
            msgspec.structs.force_setattr(self, "seconds", None)

    @property
    def labeler(self) -> str:
        return self.annotator or self.labelled_by or ""

    @property
    def provenance(self) -> str:
        if is_model_labeled(self.labelled_by):
            return MODEL_LABELED
        return "labelled by a person" if self.via == "page" else "imported"


def build_preference(task: AnnotationTask, label: Label) -> Preference:
    """Return the training record of `label`. A written response ranks above all of the task's responses."""
    assert label.ranks is not None
    return Preference(
        prompt=task.prompt,
        responses=[label.written, *task.responses] if label.written else task.responses,
        ranks=[1, *(rank + 1 for rank in label.ranks)] if label.written else label.ranks,
        all_bad=label.all_bad and not label.written,
        margin=label.margin,
        annotator=label.annotator,
        labelled_by=label.labelled_by,
    )


def normalize_whitespace(text: str) -> str:
    """Return a comparison key: responses that differ only in whitespace look identical on the page."""
    return " ".join(text.split())


def describe_labels(labels: LabelSummary) -> str:
    """Return text such as "72 preferences, 8 model-labelled"."""
    preference_count = labels.get("preferences", 0)
    text = f"{preference_count} preferences"
    if model_labeled_count := labels.get("model_labelled"):
        text += f", {'all' if model_labeled_count == preference_count else model_labeled_count} {MODEL_LABELED}"
    return text
