"""The record kinds that every file is read into: prompts, demonstrations and preferences."""

from dataclasses import dataclass, field
from typing import Self, TypeVar

Message = dict[str, str]
Prompt = str | list[Message]


class InvalidRowError(Exception):
    """One row cannot be used. The message is the reason under which `LoadReport` counts it."""


class IgnoredRowError(InvalidRowError):
    """A valid row with nothing to train on, such as a thumbs-down. These never cause a file to be rejected."""


class AmbiguousFormatError(Exception):
    """A row shows that the format of its file is ambiguous. A `columns` or `values` mapping resolves the ambiguity.

    `suspect_fields` are the fields whose columns probably hold something else.
    """

    def __init__(self, message: str, *suspect_fields: str) -> None:
        super().__init__(message)
        self.suspect_fields = suspect_fields


class WrittenNumber(float):
    """A number that its file spells differently from Python, such as `1.50`. `text` is None if that is unknown."""

    def __init__(self, value: float, text: str | None = None) -> None:
        self.value = value
        self.text = text

    def __new__(cls, value: float, text: str | None = None) -> Self:
        return super().__new__(cls, value)

    def __str__(self) -> str:
        return str(self.value)

    def tolist(self) -> float:
        """Return the plain number, as a NumPy scalar does for `serialize_item`."""
        return self.value


@dataclass(frozen=True, kw_only=True)
class Record:
    """A prompt. `columns` are passed to reward functions."""

    prompt: Prompt
    columns: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Demonstration(Record):
    """`trained_turns` indexes the earlier assistant turns in `prompt` that are trained along with `completion`."""

    completion: str
    trained_turns: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Preference(Record):
    """A lower rank is better, and equal ranks tie."""

    responses: list[str]
    ranks: list[int]
    all_bad: bool = False
    margin: float = 0.0
    annotator: str | None = None
    labelled_by: str | None = None

    def get_winner(self) -> Demonstration:
        """Return the best response. Raise `IgnoredRowError` if it is tied, empty or marked bad."""
        best = min(self.ranks)
        response = self.responses[self.ranks.index(best)]
        if self.all_bad:
            raise IgnoredRowError("all the responses are marked bad")
        if self.ranks.count(best) > 1 or not response.strip():
            raise IgnoredRowError("there is no single best response")
        return Demonstration(prompt=self.prompt, completion=response)


@dataclass(frozen=True, kw_only=True)
class RatedCompletion(Record):
    """A completion with a score or a binary label. Loading converts it to a demonstration or part of a ranking."""

    completion: str
    score: float
    good: bool | None = None
    group: str | None = None  # Only completions with the same prompt and group are compared.
    labelled_by: str | None = None


RecordT = TypeVar("RecordT", bound=Record)
KINDS: dict[str, type[Record]] = {"prompts": Record, "demonstrations": Demonstration, "preferences": Preference}


def get_kind_name(kind: type[Record]) -> str:
    return next((name for name in KINDS if KINDS[name] is kind), "rated completions")


def is_model_labeled(labelled_by: str | None) -> bool:
    """Whether `labelled_by` names a model or a function, as opposed to a human annotator."""
    return labelled_by is not None and labelled_by.lower().rstrip("s") not in ("human", "person", "people", "annotator")


def to_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def join_prompt(prompt: Prompt) -> str:
    """Return the contents of all turns, without their roles."""
    return " ".join(message["content"] for message in to_messages(prompt))


def get_first_user_turn(prompt: Prompt) -> str:
    return next(message["content"] for message in to_messages(prompt) if message["role"] == "user")


def get_completions(record: Record) -> list[str]:
    """Return a preference's responses, a demonstration's completion, or one empty string for a bare prompt."""
    return getattr(record, "responses", None) or [getattr(record, "completion", "")]


def to_text(prompt: Prompt) -> str:
    """Render `prompt` as plain text, without a chat template."""
    messages = to_messages(prompt)
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
