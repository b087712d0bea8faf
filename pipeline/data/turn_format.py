"""The text that a chat template puts around a completion, found by rendering probe conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.data.reasoning import THINK_CLOSING, THINK_OPENING, ParsedCompletion
from pipeline.data.records import InvalidRowError, Message

Renderer = Callable[[list[Message], bool], str]
"""Takes the turns and `add_generation_prompt`."""

USER_PROBE = "ProbeUser"
ANSWER_PROBE = "ProbeAnswer"
_REASONING_PROBE = "ProbeReasoning"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Each template reads one of these.
_REASONING_SUPPORT = re.compile(r"</think>|enable_thinking|reasoning_content|\.thinking\b")
_OPEN_THINK_BLOCK = re.compile(r"<think>\s*\Z")
# Gemma 4 generates these, but its first templates render a trace only before a tool call.
_GEMMA_MARKERS = ("<|channel>thought\n", "\n<channel|>")


def build_turn(role: str, content: str, reasoning: str = "") -> Message:
    return {"role": role, "content": content} | (dict.fromkeys(_REASONING_FIELDS, reasoning) if reasoning else {})


@dataclass(frozen=True)
class TurnFormat:
    """The two forms of an assistant turn, after the generation prompt:

    `answer_opening` ANSWER `closing`
    `reasoning_opening` TRACE `reasoning_closing` ANSWER `closing`

    `reasoning_opening` is blank if the generation prompt opens the trace. `reasoning_closing` is empty if the template
    has no markers for a trace.
    """

    answer_opening: str
    closing: str
    reasoning_opening: str = ""
    reasoning_closing: str = ""

    def render_opening(self, completion: ParsedCompletion) -> str:
        """Return the text between the generation prompt and the answer. A trace with no answer stays open."""
        if not completion.reasoning:
            return self.answer_opening
        return self.reasoning_opening + completion.reasoning + (self.reasoning_closing if completion.answer else "")

    def render_trace_end(self, continuation: str) -> str:
        """Return the `continuation` of an open trace, with the template's marker in place of the closing think tag."""
        reasoning, tag, answer = continuation.removeprefix("<think>").partition("</think>")
        return reasoning.rstrip() + self.reasoning_closing + answer.lstrip() if tag else reasoning

    def parse_trace_end(self, text: str) -> str:
        """Return the `text` that was sampled inside an open trace as a think block, followed by the answer."""
        reasoning, marker, answer = text.partition(self.reasoning_closing.strip() or "</think>")
        return "<think>" + (reasoning.rstrip() + THINK_CLOSING + answer.lstrip() if marker else reasoning)

    def parse_completion(self, text: str) -> ParsedCompletion:
        """Parse the text after the generation prompt. A model may vary the whitespace around a marker."""
        opening = self.reasoning_opening.strip()
        if self.reasoning_closing and text.lstrip().startswith(opening):
            reasoning, _, answer = text.lstrip().removeprefix(opening).partition(self.reasoning_closing.strip())
            return ParsedCompletion(reasoning.strip(), answer.lstrip())
        return ParsedCompletion("", text.removeprefix(self.answer_opening))


def probe_turn_format(render: Renderer, template: str) -> TurnFormat:
    """`template` is the source text of the template that `render` applies."""
    user_turn = build_turn("user", USER_PROBE)
    prompt = render([user_turn], True)
    plain = render([user_turn, build_turn("assistant", ANSWER_PROBE)], False)
    if USER_PROBE not in prompt or ANSWER_PROBE not in plain:
        raise InvalidRowError("the chat template does not render text messages")
    before_answer, _, closing = plain.rpartition(ANSWER_PROBE)
    # Some generation prompts differ from the start of a rendered turn. A served model continues the generation prompt.
    answer_opening = before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""
    is_trace_open = bool(_OPEN_THINK_BLOCK.search(prompt))
    if not is_trace_open and not _REASONING_SUPPORT.search(template):
        return TurnFormat(answer_opening, closing)

    traced = render([user_turn, build_turn("assistant", ANSWER_PROBE, _REASONING_PROBE)], False)
    if match := re.match(f"{re.escape(prompt)}(.*){_REASONING_PROBE}(.+){ANSWER_PROBE}", traced, re.DOTALL):
        reasoning_opening, reasoning_closing = match.groups()
    elif is_trace_open:
        reasoning_opening, reasoning_closing = "", THINK_CLOSING
    elif _GEMMA_MARKERS[1].strip() in template:
        reasoning_opening, reasoning_closing = _GEMMA_MARKERS
    else:
        reasoning_opening, reasoning_closing = THINK_OPENING, THINK_CLOSING
    if is_trace_open and "</think>" not in answer_opening:
        answer_opening = reasoning_closing
    return TurnFormat(answer_opening, closing, reasoning_opening, reasoning_closing)
