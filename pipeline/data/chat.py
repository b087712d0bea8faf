"""Rendering of conversations to token ids, and decoding of sampled ids to text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from transformers import PreTrainedTokenizerBase

from pipeline.config.schema import PromptFormat
from pipeline.data.control_tokens import build_pretemplated_pattern, find_control_tokens
from pipeline.data.reasoning import (
    THINK_OPENING,
    ParsedCompletion,
    get_prefill,
    has_open_trace,
    join_reasoning,
    split_reasoning,
)
from pipeline.data.records import InvalidRowError, Message, Prompt, to_messages
from pipeline.data.templates import add_system_prompt, has_bos_prefix, remove_system_prompt, render_template
from pipeline.data.turn_format import ANSWER_PROBE, build_turn, probe_turn_format
from pipeline.utils.errors import UserError

# A Unicode noncharacter, inserted into each control token that appears in a message's text. The text on either side
# of it is tokenized separately, so the tokenizer never matches the control token.
_SEPARATOR = "\ufdd0"
_CONTEXT_CHARACTERS = 32
# Contains everything that templates are known to trim or rewrite. A template that copies it verbatim does not have to
# be rendered for each completion.
_PROBE_COMPLETION = ' \n<think>a</think>\r\n\n"b" & <c>\t \n'


class ChatTokenizer:
    """A tokenizer with a prompt `format`. The chat format requires the tokenizer to have a chat template.

    If `thinking` is True, reasoning traces are encoded, and if it is False they are dropped. If it is None they are
    dropped too, unless the template has no markers for a trace: then think tags are ordinary text.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        format: PromptFormat,
        stop_ids: Iterable[int] = (),
        thinking: bool | None = None,
    ) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no end-of-text token (`eos_token`).")
        self.tokenizer = tokenizer
        self.format = format
        self.thinking = thinking
        self.system_prompt: str | None = None
        self._bos_text = tokenizer.bos_token if has_bos_prefix(tokenizer) else ""
        if tokenizer.is_fast:  # tokenizer.json can enable truncation and padding.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        stop_ids = [tokenizer.eos_token_id, *stop_ids]
        is_chat = format == "chat"
        self._renders_finished_turns = False
        # The probes omit the saved system prompt, since a token or a tag that it mentions is no part of the template.
        template = remove_system_prompt(tokenizer.get_chat_template() if tokenizer.chat_template else "")
        render = partial(render_template, tokenizer, template) if is_chat else self._render_turns
        turns = [build_turn("user", "a"), build_turn("assistant", "b"), build_turn("user", "c")]
        try:
            self._turn_format = probe_turn_format(render, template if is_chat else "")
            control_tokens = find_control_tokens(tokenizer, render, template, stop_ids)
            history = render(turns, True)
            probe = render([*turns, build_turn("assistant", _PROBE_COMPLETION)], False)
        except InvalidRowError as error:
            raise UserError(f"Cannot use {tokenizer.name_or_path}: {error}.") from None
        self.has_reasoning_markers = bool(self._turn_format.reasoning_closing)
        self.keeps_reasoning = bool(thinking) or (thinking is None and not self.has_reasoning_markers)
        self._copies_completions = probe == history + _PROBE_COMPLETION + self._turn_format.closing
        self._control_pattern = re.compile("|".join(map(re.escape, control_tokens.values())) or "(?!)")
        self._pretemplated_pattern = build_pretemplated_pattern(
            tokenizer, render if is_chat else None, control_tokens.values()
        )
        self._configure_stop_tokens(control_tokens, stop_ids, history)
        self._anchor_ids = self._tokenize_text("a")
        self._cached_context = ("", self._tokenize_text(""))

    def _configure_stop_tokens(self, control_tokens: dict[int, str], model_stop_ids: list[int], history: str) -> None:
        """Find the tokens that end a completion, and those that decoding omits. `history` has several turns."""
        turn_format = self._turn_format
        markers = turn_format.answer_opening + turn_format.reasoning_opening + turn_format.reasoning_closing
        self._marker_tokens = [token for token in control_tokens.values() if token in markers]
        turn_ids = {token_id for token_id, token in control_tokens.items() if token not in markers}
        self.closing_ids = self._tokenize_text(turn_format.closing)
        end_of_turn_ids = [token_id for token_id in self.closing_ids if token_id in turn_ids]
        # A template with no closing token, such as GLM's, ends a turn with the header of the next one.
        end_of_turn_ids += [token_id for token_id in self._tokenize_text(history)[1:] if token_id in model_stop_ids]
        self.stop_ids = list(dict.fromkeys([*end_of_turn_ids[:1], *model_stop_ids]))
        stop_texts = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        self._stop_texts = [text for text in stop_texts if text and text.strip()]
        self._text_before_stop = turn_format.closing.partition(self._stop_texts[0])[0]
        # An added token that is not special can be an ordinary word of the template's default system prompt.
        added_tokens = self.tokenizer.added_tokens_decoder
        self._hidden_ids = {*self.stop_ids, *(token_id for token_id in turn_ids if added_tokens[token_id].special)}

    def prepare_for_scoring(self) -> None:
        """Encode conversations as a classifier reads them: finished, as the template renders them, without traces."""
        self.keeps_reasoning = False
        turns = [build_turn("user", "a")]
        finished = self._render_turns([*turns, build_turn("assistant", ANSWER_PROBE)], False)
        if not finished.startswith(self._render_turns(turns, True)):
            self._renders_finished_turns = True
            self._turn_format = replace(self._turn_format, answer_opening="")

    def check_not_templated(self, prompt: Prompt, completion: str = "") -> None:
        """For rows of a file. Sampled text may contain anything."""
        contents = [turn["content"] for turn in to_messages(prompt) if turn["role"] != "system"]
        if len(contents) == 1 and self._pretemplated_pattern.match(contents[0] + completion):
            raise InvalidRowError(
                "the text is already formatted with a chat template. Give the turns as `messages`, or as a `prompt` "
                "and a `completion` without the turn markers"
            )

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """Return the ids that precede a completion of `messages`. They are the same in every stage."""
        return self.encode_exchange(messages, [])[0]

    def encode_exchange(
        self, messages: list[Message], completions: Sequence[str], allow_prefill: bool = True
    ) -> tuple[list[int], list[list[int]]]:
        """Return the prompt's ids, and the ids of each completion followed by the template's closing text."""
        prefill = get_prefill(messages) if allow_prefill else None
        turns = list(map(self._prepare_turn, messages if prefill is None else messages[:-1]))
        prompt_text = self._render_turns(turns, True)
        if prefill is not None:
            prompt_text += self._render_prefill(self._escape_text(prefill))
        prompt_ids = self._tokenize_text(prompt_text)
        if not prompt_ids:  # A model needs one input token. This is the one that `generate` starts from.
            bos_id = self.tokenizer.bos_token_id
            prompt_ids = [self.tokenizer.eos_token_id if self.tokenizer.bos_token is None else bos_id]
        # A completion is tokenized after the end of its prompt, the only part that can change its first token.
        context = prompt_text[-_CONTEXT_CHARACTERS:]
        if completions and context != self._cached_context[0]:  # Most templates end every prompt with the same text.
            self._cached_context = (context, self._tokenize_text(context))
        context_ids = self._cached_context[1]

        def encode_completion(completion: str) -> list[int]:
            text = self._escape_text(self._remove_stop_text(completion))
            if prefill is None:
                text = self._render_completion(turns, prompt_text, self._split_reasoning(text))
            else:
                text = self._render_continuation(prefill, text) + self._turn_format.closing
            ids = self._tokenize_text(context + text)
            is_merged_with_context = ids[: len(context_ids)] != context_ids
            return self._tokenize_text(text) if is_merged_with_context else ids[len(context_ids) :]

        return prompt_ids, list(map(encode_completion, completions))

    def truncate_after_stop(self, completion_ids: list[int]) -> list[int]:
        """Return `completion_ids` up to and including the first stop token, appending one if there is none."""
        for index, token_id in enumerate(completion_ids):
            if token_id in self.stop_ids:
                return completion_ids[: index + 1]
        return [*completion_ids, self.stop_ids[0]]

    def decode_completion(self, completion_ids: list[int], prompt: Prompt = "") -> str:
        """Return the text that was sampled after `prompt`, with any trace in the form of `join_reasoning`."""
        ids = [token_id for token_id in completion_ids if token_id not in self._hidden_ids]
        # Decoded after an anchor token, since SentencePiece drops a leading space.
        anchor, text = self.tokenizer.decode(
            [self._anchor_ids, self._anchor_ids + ids], clean_up_tokenization_spaces=False
        )
        text = text[len(anchor) :]
        if completion_ids[-1:] == self.stop_ids[:1]:
            text = text.removesuffix(self._text_before_stop)
        prefill = get_prefill(prompt)
        if prefill is not None:
            is_in_trace = self.thinking and has_open_trace(prefill)
            return self._remove_markers(self._turn_format.parse_trace_end(text) if is_in_trace else text)
        reasoning, answer = map(self._remove_markers, self._turn_format.parse_completion(text))
        return THINK_OPENING + reasoning if reasoning and not answer else join_reasoning(reasoning, answer)

    def set_system_prompt(self, system_prompt: str) -> None:
        if self.format == "text":
            raise UserError("`system_prompt` needs `format: chat`.")
        if match := self._control_pattern.search(system_prompt):
            raise UserError(f"`system_prompt` cannot contain the model's control token {match[0]}.")
        self.tokenizer.chat_template = add_system_prompt(self.tokenizer.chat_template, system_prompt)
        self.system_prompt = system_prompt

    def _render_turns(self, turns: list[Message], add_generation_prompt: bool) -> str:
        if add_generation_prompt and self._renders_finished_turns:
            finished = self._render_turns([*turns, build_turn("assistant", ANSWER_PROBE)], False)
            return finished.rpartition(ANSWER_PROBE)[0]
        if self.format == "chat":
            return render_template(self.tokenizer, None, turns, add_generation_prompt)
        text = "".join(turn["content"] for turn in turns)
        return self._bos_text + text + ("" if add_generation_prompt else self.tokenizer.eos_token)

    def _render_completion(self, turns: list[Message], prompt_text: str, completion: ParsedCompletion) -> str:
        """Return the text from the end of `prompt_text` to the end of the turn."""
        text = completion.answer + self._turn_format.closing
        if not (self._copies_completions and completion.answer):
            full_text = self._render_turns([*turns, build_turn("assistant", completion.answer)], False)
            start = prompt_text + self._turn_format.answer_opening
            # A template may trim the answer, but must not cut it at a closing think tag.
            if full_text.startswith(start) and completion.answer.strip() in full_text[len(start) :]:
                text = full_text[len(start) :]
        return self._turn_format.render_opening(completion) + text

    def _render_prefill(self, prefill: str) -> str:
        turn_format = self._turn_format
        if has_open_trace(prefill) and not self.keeps_reasoning:
            raise InvalidRowError("the prefill opens a think block, which needs `thinking: true`")
        if has_open_trace(prefill) and self.has_reasoning_markers:
            return turn_format.reasoning_opening + prefill.partition("<think>")[2].lstrip()
        reasoning, answer = self._split_reasoning(prefill)
        if reasoning:
            return turn_format.reasoning_opening + reasoning + turn_format.reasoning_closing + answer
        return turn_format.answer_opening + answer

    def _render_continuation(self, prefill: str, continuation: str) -> str:
        if has_open_trace(prefill) and self.has_reasoning_markers:
            return self._turn_format.render_trace_end(continuation)
        if has_open_trace(prefill):
            return continuation.removeprefix("<think>")
        reasoning, answer = self._split_reasoning(continuation)
        if reasoning:
            raise InvalidRowError("a reasoning trace cannot follow a prefill that starts the answer")
        return answer

    def _split_reasoning(self, text: str) -> ParsedCompletion:
        """`reasoning` is empty unless the template's own markers will delimit it."""
        if not self.keeps_reasoning:
            return ParsedCompletion("", split_reasoning(text).answer)
        return split_reasoning(text) if self.has_reasoning_markers else ParsedCompletion("", text)

    def _prepare_turn(self, message: Message) -> Message:
        if message["role"] != "assistant":
            # The template adds the BOS token.
            return build_turn(message["role"], self._escape_text(message["content"].removeprefix(self._bos_text)))
        parsed = self._split_reasoning(self._escape_text(self._remove_stop_text(message["content"])))
        return build_turn("assistant", parsed.answer, parsed.reasoning)

    def _remove_stop_text(self, completion: str) -> str:
        """Remove the stop tokens that are spelled at the end of `completion`, since the real one follows it."""
        while stop_text := next(filter(completion.rstrip().endswith, self._stop_texts), None):
            completion = completion.rstrip().removesuffix(stop_text)
        return completion

    def _remove_markers(self, text: str) -> str:
        for token in self._marker_tokens:
            text = text.replace(token, "")
        return text

    def _escape_text(self, text: str) -> str:
        return self._control_pattern.sub(lambda match: match[0][0] + _SEPARATOR + match[0][1:], text)

    def _tokenize_text(self, text: str) -> list[int]:
        pieces = text.split(_SEPARATOR)
        if not self.tokenizer.is_fast:
            return [token_id for piece in pieces for token_id in self.tokenizer.encode(piece, add_special_tokens=False)]
        # The same ids as `encode` in half the time, since no offsets or masks are computed.
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        return [token_id for encoding in encodings for token_id in encoding.ids]
