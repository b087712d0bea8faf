"""Every chat template that TRL ships: training ids equal serving ids, and a completion decodes to itself."""

import copy
import re
from functools import cache
from itertools import compress
from pathlib import Path

import pytest
import tiny
import trl
from helpers import build_assistant_turn, build_user_turn
from trl.chat_template_utils import add_response_schema, parse_response

from pipeline import UserError
from pipeline.data.chat import ChatTokenizer
from pipeline.data.encoding import TemplateEncoder, encode_demonstration
from pipeline.data.reasoning import split_reasoning
from pipeline.data.records import Demonstration, InvalidRowError
from pipeline.data.templates import build_training_template

DIRECTORY = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.jinja") if not path.stem.endswith("_training"))
IMAGE_TEMPLATES = ["idefics2", "idefics3", "llava_next", "smolvlm"]  # They read only lists of content parts.
TOKEN_PATTERN = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK)\]|</?(?:assistant|user)>"
)
QUESTION = [build_user_turn("How many legs?")]
TRACED = "<think>\nCount them.\n</think>\n\nEight."


@cache
def build_base_tokenizer():
    return tiny.build_byte_tokenizer(bos_token="<s>", eos_token="<|endoftext|>")


def build_stock_tokenizer(name):
    """A byte-level tokenizer that has the template's markers as special tokens."""
    tokenizer = copy.deepcopy(build_base_tokenizer())
    tokenizer.chat_template = (DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(TOKEN_PATTERN.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def build_chat(name, thinking):
    tokenizer = build_stock_tokenizer(name)
    tokenizer.chat_template = build_training_template(tokenizer, thinking)
    stop_ids = tokenizer.convert_tokens_to_ids(["<|user|>"]) if name.startswith("glm") else []
    return ChatTokenizer(tokenizer, "chat", stop_ids, thinking)


def encode_turn(chat, prompt, completion):
    (sequence,) = encode_demonstration(chat, Demonstration(prompt=prompt, completion=completion), 9999)
    labels = list(compress(sequence.ids, sequence.completion_mask))
    return sequence.ids[: -len(labels)], labels


def parse_with_trl(name, prompt_ids, labels):
    """Return None if TRL has no response parser for the template."""
    try:
        tokenizer = add_response_schema(build_stock_tokenizer(name))
    except ValueError:
        return None
    message = parse_response(tokenizer, labels, prefix=prompt_ids)
    return (message.get("reasoning_content") or message.get("thinking") or "").strip(), message["content"].strip()


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in IMAGE_TEMPLATES])
def test_a_template_round_trips(name, thinking):
    chat = build_chat(name, thinking)
    history = [*QUESTION, build_assistant_turn("Six."), build_user_turn("Again.")]
    for prompt, completion in [(QUESTION, "Eight."), (history, "Eight."), (QUESTION, TRACED)]:
        prompt_ids, labels = encode_turn(chat, prompt, completion)
        served = chat.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, enable_thinking=not thinking)
        assert prompt_ids == served["input_ids"]
        assert labels[-1] in chat.stop_ids
        assert chat.decode_completion(labels) == (completion if thinking else "Eight.")

        has_trace = thinking and completion == TRACED
        text = chat.tokenizer.decode(prompt_ids + labels)
        before_answer = text.rpartition(prompt[-1]["content"])[2].partition("Eight.")[0]
        assert before_answer.count("Count them.") == has_trace
        assert before_answer.count("<think>") <= before_answer.count("</think>") <= 1
        if not thinking:
            assert chat.tokenizer.decode(labels).lstrip().startswith("Eight.")
        if has_trace and chat.has_reasoning_markers:
            assert parse_with_trl(name, prompt_ids, labels) in (("Count them.", "Eight."), None)


@pytest.mark.parametrize("name", IMAGE_TEMPLATES)
def test_a_template_that_drops_text_is_refused(name):
    with pytest.raises(UserError, match="the chat template"):
        build_chat(name, False)


@pytest.mark.parametrize(
    ("name", "thinking", "completion", "prompt_end", "expected_labels"),
    [
        ("qwen3", True, TRACED, "assistant\n", "<think>\nCount them.\n</think>\n\nEight.<|im_end|>"),
        ("qwen3", False, TRACED, "assistant\n<think>\n\n</think>\n\n", "Eight.<|im_end|>"),
        ("qwen3_6", True, "<think>Count.</think>Eight.", "<think>\n", "Count.\n</think>\n\nEight.<|im_end|>"),
        ("qwen3_6", True, "Count.\n</think>\n\nEight.", "<think>\n", "Count.\n</think>\n\nEight.<|im_end|>"),
        ("olmo3_think", True, "Eight.", "assistant\n<think>", "\n</think>\n\nEight.<|endoftext|>"),
        ("olmo3_think", False, "Eight.", "assistant\n<think>\n</think>\n\n", "Eight.<|endoftext|>"),
        ("gptoss", False, "Eight.", "assistant<|channel|>final<|message|>", "Eight.<|return|>"),
        ("gemma4", True, TRACED, "model\n", "<|channel>thought\nCount them.\n<channel|>Eight.<turn|>"),
        ("glm5", True, TRACED, "<|assistant|><think>", "Count them.</think>Eight.<|user|>"),
    ],
)
def test_an_assistant_turn_has_the_models_own_form(name, thinking, completion, prompt_end, expected_labels):
    chat = build_chat(name, thinking)
    prompt_ids, labels = encode_turn(chat, QUESTION, completion)
    assert chat.tokenizer.decode(prompt_ids).endswith(prompt_end)
    assert chat.tokenizer.decode(labels) == expected_labels


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss"])
def test_a_truncated_trace_is_not_decoded_as_the_answer(name):
    chat = build_chat(name, True)
    _, labels = encode_turn(chat, QUESTION, TRACED)
    end = next(end for end in range(len(labels)) if chat.tokenizer.decode(labels[:end]).endswith("Count"))
    assert chat.decode_completion(labels[:end]) == "<think>\nCount"


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss", "deepseekv3_v5"])
def test_a_saved_template_can_switch_its_thinking_mode(name):
    tokenizer = build_chat(name, False).tokenizer
    assert build_training_template(tokenizer, False) == tokenizer.chat_template
    assert build_training_template(tokenizer, True).rstrip() == build_chat(name, True).tokenizer.chat_template.rstrip()


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", ["smollm2", "qwen3", "deepseek_r1_distill", "gptoss", "mistral"])
def test_a_completion_continues_a_prefill(name, thinking):
    chat = build_chat(name, thinking)
    prompt = [*QUESTION, build_assistant_turn("It has")]
    prompt_ids, labels = encode_turn(chat, prompt, " eight.")
    whole_turn = "".join(chat.tokenizer.decode(list(encode_turn(chat, QUESTION, "It has eight."))))
    assert chat.tokenizer.decode(prompt_ids + labels) == whole_turn
    assert chat.tokenizer.decode(prompt_ids).endswith("It has")
    assert chat.decode_completion(labels, prompt) == " eight."


@pytest.mark.parametrize("length", [len("<think>\n"), len("<think>\nCount"), TRACED.index("Eight"), len(TRACED) - 3])
@pytest.mark.parametrize("name", ["smollm2", "qwen3", "deepseek_r1_distill", "gptoss"])
def test_a_prefill_can_end_anywhere_in_a_traced_turn(name, length):
    chat = build_chat(name, True)
    prompt = [*QUESTION, build_assistant_turn(TRACED[:length])]
    prompt_ids, labels = encode_turn(chat, prompt, TRACED[length:])
    whole_turn = "".join(chat.tokenizer.decode(list(encode_turn(chat, QUESTION, TRACED))))
    assert chat.tokenizer.decode(prompt_ids + labels) == whole_turn
    decoded = chat.decode_completion(labels, prompt)
    assert split_reasoning(decoded).answer == TRACED[max(length, TRACED.index("Eight")) :]
    assert encode_turn(chat, prompt, decoded) == (prompt_ids, labels)


@pytest.mark.parametrize(
    ("thinking", "prefill", "message"), [(False, "<think>\nSo", "thinking: true"), (True, "It has", "cannot follow")]
)
def test_a_trace_that_cannot_be_rendered_around_a_prefill_is_refused(thinking, prefill, message):
    with pytest.raises(InvalidRowError, match=message):
        encode_turn(build_chat("qwen3", thinking), [*QUESTION, build_assistant_turn(prefill)], TRACED)


@pytest.mark.parametrize("name", ["qwen3", "olmo3_think", "deepseek_r1_distill", "gemma4_v6", "gptoss", "glm5_3"])
@pytest.mark.parametrize("is_trained_here", [False, True])
def test_a_classifier_reads_what_its_template_renders(name, is_trained_here):
    chat = build_chat(name, False) if is_trained_here else ChatTokenizer(build_stock_tokenizer(name), "chat")
    (encoded,) = TemplateEncoder(chat)(QUESTION, ["Eight."], 9999)
    expected = chat.tokenizer.apply_chat_template([*QUESTION, build_assistant_turn("Eight.")], tokenize=False)
    assert chat.tokenizer.decode(encoded["input_ids"]) == expected


def test_think_tags_that_are_special_tokens_delimit_a_trace():
    tokenizer = build_chat("qwen3", True).tokenizer
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    chat = ChatTokenizer(tokenizer, "chat", thinking=True)
    _, labels = encode_turn(chat, QUESTION, TRACED)
    assert tokenizer.decode(labels) == TRACED + "<|im_end|>"
    assert chat.decode_completion(labels) == TRACED


def test_an_answer_that_mentions_a_closing_think_tag_stays_whole():
    chat = build_chat("deepseekv3_v2", False)
    assert chat.decode_completion(encode_turn(chat, QUESTION, "Use </think> here.")[1]) == "Use </think> here."
