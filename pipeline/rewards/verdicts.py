"""The outcome of one query to an LLM judge, and its parsing from a chat completion."""

import re
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["A", "B", "tie"]

# A verdict is a whole line, or "Reply A is better" at the start of one. These are not verdicts: "A good reply
# would...", a heading such as "Reply A:", and "Reply A is better written, but...".
_VERDICT_LINE = re.compile(
    r"\W*(?:(?:the |my |final )*(?:answer|verdict|winner|better reply)(?: is)?\W+(?:reply[ _])?)?(A|B|tie)\W*$", re.I
)
_VERDICT_SENTENCE = re.compile(
    r"\W*(?:(?:overall|so|therefore)\W+)?(?:reply[ _])?(A|B)\W* is better(?:\W*$| than\b| because\b)", re.I
)
_VERDICT_LABEL = re.compile(r"\W*reply[ _](A|B)\W*$", re.I)

# A server with no reasoning parser returns the trace between the model's own markers.
_REASONING_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_REASONING_START = re.compile(rf"<{_REASONING_TAG}>|\[THINK\]|<\|channel\|?>")
_REASONING_END = re.compile(rf"</{_REASONING_TAG}>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")


@dataclass(frozen=True)
class JudgeFailure:
    cause: str  # Failures are counted by this text, so it holds nothing that is specific to one query.
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.cause} ({self.detail})" if self.detail else self.cause


def parse_verdict(text: str, is_truncated: bool = False) -> Verdict | None:
    """Return the verdict in the first or last line after any reasoning trace. None if there is none, or they differ.

    A truncated text has no conclusion, and may be a trace whose opening marker was in the prompt. It has a verdict
    only if its first line holds nothing else.
    """
    text = _REASONING_END.split(text)[-1].strip()
    lines = [] if _REASONING_START.search(text) else text.splitlines()
    if is_truncated:
        lines = lines[:1]
        patterns = [_VERDICT_LINE]
    else:
        patterns = [_VERDICT_LINE, _VERDICT_SENTENCE, *([_VERDICT_LABEL] if len(lines) == 1 else [])]
    matches = [pattern.match(line[:200]) for line in lines[:1] + lines[-1:] for pattern in patterns]
    found = {match[1].upper() for match in matches if match}
    verdicts: dict[str, Verdict] = {"A": "A", "B": "B", "TIE": "tie"}
    return verdicts[found.pop()] if len(found) == 1 else None
