"""Edits to a chat template. They change its text, so a saved model renders the same prompts in other libraries."""

import json
import re
from contextlib import suppress
from datetime import date
from functools import partial

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from pipeline.data.records import InvalidRowError, Message
from pipeline.data.turn_format import USER_PROBE, build_turn, probe_turn_format
from pipeline.utils.errors import get_first_line

# For models with no template. It adds no token, so the model's vocabulary is unchanged.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# The template variables that switch thinking, with their values for off and on.
_THINKING_SWITCHES = {"enable_thinking": (False, True), "thinking": (False, True), "reasoning_effort": ("none", "high")}
_THINKING_EDITS = re.compile(r"\{# rlhf thinking #\}.*?\{# end #\}", re.DOTALL)
_SYSTEM_OPENING = "{% if messages[0]['role'] != 'system' %}{% set messages = ["
_SYSTEM_CLOSING = "] + messages %}{% endif %}"
_STRFTIME_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_FIXED_DATE = date(2024, 7, 26)  # The default date of Llama 3's template.


def has_bos_prefix(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def render_template(
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
    turns: list[Message],
    add_generation_prompt: bool,
    **variables: object,
) -> str:
    """A `template` of None is the tokenizer's own."""
    try:
        return str(
            tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        )
    except (TemplateError, TypeError) as error:
        raise InvalidRowError(f"the chat template rejects the conversation: {get_first_line(error)}") from None


def build_training_template(tokenizer: PreTrainedTokenizerBase, thinking: bool) -> str:
    """Return the tokenizer's template with a fixed date and thinking mode, or a plain template if it has none.

    The current date would change a prompt's ids from day to day. The thinking mode overrides the variables that a
    server passes. Without `thinking`, the generation prompt ends where the answer starts, so no trace can be sampled.
    """
    if tokenizer.chat_template is None:
        return ("{{ bos_token }}" if has_bos_prefix(tokenizer) else "") + _PLAIN_TEMPLATE
    template = _THINKING_EDITS.sub("", tokenizer.get_chat_template())
    template = _STRFTIME_CALL.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)
    template = _set_thinking_switch(tokenizer, template, thinking)
    with suppress(InvalidRowError):  # `ChatTokenizer` reports an unusable template.
        opening = probe_turn_format(partial(render_template, tokenizer, template), template).answer_opening
        if not thinking and opening.strip():
            suffix = "{{ " + json.dumps(opening, ensure_ascii=False) + ' if add_generation_prompt else "" }}'
            return template.removesuffix("\n") + _mark_thinking_edit(suffix)  # Jinja drops one final newline.
    return template


def _mark_thinking_edit(text: str) -> str:
    return "{# rlhf thinking #}" + text + "{# end #}"


def _set_thinking_switch(tokenizer: PreTrainedTokenizerBase, template: str, thinking: bool) -> str:
    """Assign the first variable that changes the prompt. A scale of efforts is no switch if its default is a third."""
    render_prompt = partial(render_template, tokenizer, template, [build_turn("user", USER_PROBE)], True)
    for name, values in _THINKING_SWITCHES.items():
        with suppress(InvalidRowError):
            prompts = [render_prompt(**{name: value}) for value in values]
            if prompts[0] != prompts[1] and (isinstance(values[0], bool) or render_prompt() in prompts):
                return _mark_thinking_edit(f"{{% set {name} = {json.dumps(values[thinking])} %}}") + template
    return template


def add_system_prompt(template: str, system_prompt: str) -> str:
    """Return `template` with a default system turn for conversations that have none."""
    turn = json.dumps({"role": "system", "content": system_prompt}, ensure_ascii=False)
    return _SYSTEM_OPENING + turn + _SYSTEM_CLOSING + remove_system_prompt(template)


def remove_system_prompt(template: str) -> str:
    """Undo `add_system_prompt`."""
    if not template.startswith(_SYSTEM_OPENING):
        return template
    _, end = json.JSONDecoder().raw_decode(template, len(_SYSTEM_OPENING))
    return template[end:].removeprefix(_SYSTEM_CLOSING)
