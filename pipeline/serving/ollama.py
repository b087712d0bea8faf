"""An Ollama Modelfile, with a Go template that renders the prompts of the trained Jinja template."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Self

from pipeline.data.chat import ChatTokenizer
from pipeline.data.records import InvalidRowError, Message
from pipeline.data.templates import has_bos_prefix, render_template
from pipeline.serving.policy import TrainedPolicy
from pipeline.utils.errors import UserError

# Ollama selects a built-in renderer or parser for these architectures, and a Modelfile cannot turn that off.
_BUILT_IN_ARCHITECTURES = ("gemma4", "gpt_oss", "laguna", "nemotron_h")
_GGUF_ADVICE = "Export with --format gguf, and serve that with llama-server."
_UNSUPPORTED_TEMPLATE = f"The chat template moves or rewrites messages, so it has no Ollama equivalent. {_GGUF_ADVICE}"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Go templates have no trim function and no arithmetic: `len (slice . 1)` is the index of the last byte.
_TRIM_DEFINITION = (
    '{{ define "trim" }}{{ if . }}{{ $last := len (slice . 1) }}'
    '{{ if le (index . 0) 32 }}{{ template "trim" (slice . 1) }}'
    '{{ else if le (index . $last) 32 }}{{ template "trim" (slice . 0 $last) }}'
    "{{ else }}{{ . }}{{ end }}{{ end }}{{ end }}"
)
# Renders nothing. Ollama reads these tags from the template, to return a trace in a message's `thinking` field.
_THINKING_TAGS = "{{ range .Messages }}{{ if false }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"


def _build_probe(roles: str, padding: str = "") -> list[Message]:
    """Return a conversation with one message for each initial in `roles`. Its contents are private-use characters."""
    return [
        {"role": _ROLES[role], "content": f"{padding}\ue000{index}\ue001{padding}"} for index, role in enumerate(roles)
    ]


@dataclass(frozen=True)
class PromptLayout:
    """The constant text around the messages of a prompt."""

    default_start: str  # Before the first user message, if there is no system message.
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    generation_prompt: str
    trimmed_roles: frozenset[str]

    @classmethod
    def from_chat(cls, chat: ChatTokenizer) -> Self:
        """Raise `UserError` if the template's text depends on more than the roles of the adjacent messages."""
        render = partial(render_template, chat.tokenizer, None, add_generation_prompt=True)
        default_start, after_user, after_assistant, generation_prompt = _split_prompt(render(_build_probe("uau")), 4)
        try:
            before_system, after_system, _ = _split_prompt(render(_build_probe("su")), 3)
            roles = "suauau"
        except InvalidRowError:  # The template rejects a system message, so it is prepended to the first user message.
            before_system, after_system = default_start, "\n\n"
            roles = "uauau"
        padded_probe = _build_probe(roles, "\t")
        padded_prompt = render(padded_probe)
        trimmed_roles = frozenset(turn["role"] for turn in padded_probe if turn["content"] not in padded_prompt)
        layout = cls(
            default_start, before_system, after_system, after_user, after_assistant, generation_prompt, trimmed_roles
        )
        probes = [_build_probe("u"), _build_probe(roles.removesuffix("auau")), _build_probe(roles)]
        if any(layout.render_prompt(probe) != render(probe) for probe in probes):
            raise UserError(_UNSUPPORTED_TEMPLATE)
        return layout

    def render_prompt(self, messages: list[Message]) -> str:
        """The equivalent of the Go template, for `messages` that end with the user's and need no trimming."""
        suffixes = {"system": self.after_system, "user": self.after_user, "assistant": self.after_assistant}
        start = self.before_system if messages[0]["role"] == "system" else self.default_start
        history = "".join(turn["content"] + suffixes[turn["role"]] for turn in messages[:-1])
        return start + history + messages[-1]["content"] + self.generation_prompt

    def build_go_template(self, implicit_prefix: str) -> str:
        """`implicit_prefix` is the BOS token if Ollama's tokenizer adds it. A final assistant message is a prefill."""

        def format_content(role: str, field: str) -> str:
            return f'{{{{ template "trim" {field} }}}}' if role in self.trimmed_roles else f"{{{{ {field} }}}}"

        before_system = _format_literal(self.before_system.removeprefix(implicit_prefix))
        default_start = _format_literal(self.default_start.removeprefix(implicit_prefix))
        parts = [
            _TRIM_DEFINITION if self.trimmed_roles else "",
            "{{ if .System }}" + before_system + format_content("system", ".System"),
            _format_literal(self.after_system) + "{{ else }}" + default_start + "{{ end }}",
            "{{ range $index, $_ := .Messages }}{{ $remaining := len (slice $.Messages $index) }}",
            '{{ if eq .Role "assistant" }}' + format_content("assistant", ".Content"),
            "{{ if gt $remaining 1 }}" + _format_literal(self.after_assistant) + "{{ end }}",
            '{{ else if ne .Role "system" }}' + format_content("user", ".Content"),
            "{{ if gt $remaining 2 }}" + _format_literal(self.after_user),
            "{{ else }}" + _format_literal(self.generation_prompt) + "{{ end }}{{ end }}{{ end }}",
        ]
        return "".join(parts)


def _split_prompt(prompt: str, part_count: int) -> list[str]:
    parts = re.split(r"\ue000\d\ue001", prompt)
    if len(parts) != part_count:
        raise UserError(_UNSUPPORTED_TEMPLATE)
    return parts


def _format_literal(text: str) -> str:
    """Return a Go action that prints `text`. It cannot close the action, or the triple quotes of the Modelfile."""
    escaped = (char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}" for char in text)
    return '{{ "' + "".join(escaped).replace("\\U0000000a", "\\n") + '" }}'


def build_modelfile(policy: TrainedPolicy, gguf_name: str) -> str:
    model_type = policy.spec.config.model_type
    if model_type.startswith(_BUILT_IN_ARCHITECTURES):
        raise UserError(f"Ollama replaces the template of a {model_type} model with its own. {_GGUF_ADVICE}")
    chat = policy.chat
    tokenizer = chat.tokenizer
    try:
        layout = PromptLayout.from_chat(chat)
    except InvalidRowError as error:
        raise UserError(f"Cannot write an Ollama template: {error}.") from None
    template = layout.build_go_template(tokenizer.bos_token if has_bos_prefix(tokenizer) else "")
    if chat.thinking and "</think>" in tokenizer.chat_template:
        template += _THINKING_TAGS
    parameters = {"temperature": policy.sampling.temperature, "num_predict": policy.sampling.max_new_tokens}
    parameters |= {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    # A parameter has no escape sequences. The first stop token is also the GGUF file's EOS.
    stop_tokens = filter(None, tokenizer.convert_ids_to_tokens(chat.stop_ids))
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if token.isprintable() and '"' not in token]
    return "\n".join(lines) + "\n"
