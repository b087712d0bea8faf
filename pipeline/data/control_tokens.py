"""The tokens that give a conversation its structure, and the detection of text that already contains that structure."""

import re
from collections.abc import Collection
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from pipeline.data.records import InvalidRowError
from pipeline.data.turn_format import ANSWER_PROBE, USER_PROBE, Renderer, build_turn

# Templates use these too, but they are part of a completion and delimit no turn.
_THINK_TAGS = ("<think>", "</think>")
# The first turn marker and the assistant marker of ChatML, Llama 3, Gemma, Mistral and Phi.
_COMMON_TURN_MARKERS = (
    (r"<\|im_start\|>", "<|im_start|>assistant"),
    (r"<\|start_header_id\|>", "<|start_header_id|>assistant"),
    (r"<start_of_turn>", "<start_of_turn>model"),
    (r"\[INST\]", "[/INST]"),
    (r"<\|(?:system|user)\|>", "<|assistant|>"),
)
_COMMON_BOS_TOKENS = ("<s>", "<bos>", "<|begin_of_text|>")
# A base model can have learned these as delimiters, though it has no template that uses them.
_COMMON_CONTROL_TOKENS = (
    *_COMMON_BOS_TOKENS,
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_start|>", "<|im_end|>", "<start_of_turn>"),
    *("<end_of_turn>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
)


def find_control_tokens(
    tokenizer: PreTrainedTokenizerBase, render: Renderer, template: str, stop_ids: Collection[int]
) -> dict[int, str]:
    """Return the added tokens that `template` emits, and the special tokens that have a role, such as `eos_token`.

    Any other special token is the user's own, and is ordinary vocabulary.
    """
    user_turn = build_turn("user", "a")
    exchange = [user_turn, build_turn("assistant", "b")]
    rendered = render([*exchange, user_turn], True) + render(exchange, False)
    for turns in ([build_turn("system", "c"), user_turn], [*exchange, build_turn("tool", "d")]):
        with suppress(InvalidRowError):  # A template may reject the role.
            rendered += render(turns, False)
    # The source has the tokens of the branches that no probe reaches.
    source = rendered + template
    named = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
    named.update(_COMMON_CONTROL_TOKENS)
    tokens = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special:
            is_control = token_id in stop_ids or token.content in named or token.content in source
        else:  # Some tokenizers do not flag their turn markers as special.
            is_control = token.content.strip() and token.content in rendered
        if is_control and token.content not in _THINK_TAGS:
            tokens[token_id] = token.content
    return tokens


def build_pretemplated_pattern(
    tokenizer: PreTrainedTokenizerBase, render: Renderer | None, control_tokens: Collection[str]
) -> re.Pattern[str]:
    """Return a pattern for text that starts with a turn marker, and later opens an assistant turn.

    `render` is None in the text format, where a marker is plain text unless it contains one of `control_tokens`.
    """
    markers = [pair for pair in _COMMON_TURN_MARKERS if render or any(token in pair[1] for token in control_tokens)]
    if render:
        turns = [build_turn("user", USER_PROBE), build_turn("assistant", ANSWER_PROBE)]
        before_user, _, after_user = render(turns, False).rpartition(USER_PROBE)
        first_marker = before_user.removeprefix(tokenizer.bos_token or "").split()[:1]
        assistant_marker = after_user.partition(ANSWER_PROBE)[0].partition("<think>")[0].strip()
        if first_marker and assistant_marker:
            markers.append((re.escape(first_marker[0]), assistant_marker))
    bos = "|".join(map(re.escape, [*_COMMON_BOS_TOKENS, *filter(None, [tokenizer.bos_token])]))
    turns_pattern = "|".join(f"{first}.*?{re.escape(assistant)}" for first, assistant in markers) or "(?!)"
    return re.compile(rf"\s*+(?:{bos})?\s*+(?:{turns_pattern})", re.DOTALL)
