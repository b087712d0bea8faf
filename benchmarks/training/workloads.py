"""The benchmark workloads, and the input files that this package and the peer both read."""

import json
import random
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.data_preparation import generate_pairs
from pipeline.data.records import Demonstration, Message, Preference, to_messages
from pipeline.utils.atomic_io import write_jsonl

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 384
LEARNING_RATE = 1e-6  # Low enough that completion lengths stay equal in both implementations.


@dataclass(frozen=True)
class Workload:
    kind: str
    unit: str
    steps: int
    peer_settings: list[dict[str, object]]
    batch_size: int = 16
    model: str = CHAT_MODEL
    new_tokens: int = 0
    epochs: int = 1
    response_count: int = 2
    lora: bool = False
    shape: tuple[int, int, int, int, int] | None = None  # The values of `_SHAPE_KEYS`.

    @property
    def row_count(self) -> int:
        return self.steps * self.batch_size

    @property
    def is_chat(self) -> bool:
        return self.model == CHAT_MODEL and not self.shape

    def compute_throughput(self, step_seconds: list[float]) -> float:
        """Exclude the steps with the first two updates, whose time is dominated by page faults."""
        timed = step_seconds[2 if self.epochs == 1 else 1 :] or step_seconds
        return self.batch_size * len(timed) / sum(timed)


def _list_settings(*choices: tuple[str, int]) -> list[dict[str, object]]:
    return [{"precision": precision, "micro_batch": size} for precision, size in choices]


_short_ppo = partial(Workload, "ppo", "episodes", batch_size=64, model="distilbert/distilgpt2", new_tokens=24)
_chat_ppo = partial(Workload, "ppo", "episodes", batch_size=16, new_tokens=64)
WORKLOADS = {
    "ppo-short": _short_ppo(5, _list_settings(("fp32", 16), ("bf16", 16), ("bf16", 32))),
    "ppo-short-4": _short_ppo(3, _list_settings(("bf16", 16)), epochs=4),
    "ppo-chat": _chat_ppo(4, _list_settings(("fp32", 4), ("bf16", 4), ("bf16", 8))),
    "ppo-chat-4": _chat_ppo(2, _list_settings(("bf16", 4)), epochs=4),
    "lora-32": Workload("ppo", "episodes", 2, [], 32, new_tokens=64, lora=True),
    "lora-256": Workload("ppo", "episodes", 1, [], 256, new_tokens=64, lora=True),
    "sft": Workload("sft", "rows", 6, _list_settings(("autocast", 2), ("bf16", 2), ("bf16", 4))),
    "reward-pairs": Workload("reward", "rankings", 5, _list_settings(("bf16", 1), ("bf16", 2))),
    "reward-4-way": Workload("reward", "rankings", 4, _list_settings(("bf16", 1)), batch_size=4, response_count=4),
    "sampling": Workload("sampling", "tokens", 2, _list_settings(("bf16", 128), ("bf16", 64)), 64, new_tokens=192),
}
# For a GPU: Llama shapes with random weights, which almost never sample EOS, so completions have 128 tokens.
_SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_SHAPES = {"135m": (30, 576, 9, 3, 1536), "500m": (28, 1280, 20, 4, 3456), "1.5b": (30, 2048, 32, 8, 6144)}
WORKLOADS |= {
    f"random-{size}": Workload("ppo", "episodes", 4, _list_settings(("bf16", 32)), 64, new_tokens=128, shape=shape)
    for size, shape in _SHAPES.items()
}


def _iter_examples(
    file: str | None, kind: type[Demonstration | Preference]
) -> Iterator[tuple[list[Message], list[str]]]:
    """Yield each prompt as messages, with its completions from best to worst."""
    from pipeline.config.loader import load_sources
    from pipeline.data.loading import load_records

    if file is None:
        for pair in generate_pairs(10**4):
            yield pair["prompt"], [pair[side][0]["content"] for side in ("chosen", "rejected")]
        return
    for record in load_records(load_sources(file, {}), kind):
        if isinstance(record, Preference):
            ranked = sorted(zip(record.ranks, record.responses, strict=True))
            yield to_messages(record.prompt), [response for _, response in ranked]
        else:
            yield to_messages(record.prompt), [record.completion]


def _generate_rows(
    workload: Workload, tokenizer: "PreTrainedTokenizerBase", demonstrations: str | None, preferences: str | None
) -> Iterator[dict[str, object]]:
    def count_tokens(*messages: Message) -> int:
        return len(tokenizer.apply_chat_template(list(messages))["input_ids"])

    if workload.kind == "reward":
        examples = _iter_examples(preferences, Preference)
        for prompt, responses in examples:
            responses = responses[:2] + (next(examples)[1][:2] if workload.response_count == 4 else [])
            if max(count_tokens(*prompt, {"role": "assistant", "content": text}) for text in responses) < MAX_LENGTH:
                yield {"prompt": prompt, "responses": responses, "ranks": list(range(1, len(responses) + 1))}
        return
    for prompt, (completion, *_) in _iter_examples(demonstrations, Demonstration):
        if not workload.is_chat:
            if len(ids := tokenizer.encode(prompt[-1]["content"])) >= 8:
                yield {"prompt": tokenizer.decode(ids[:8])}
        elif workload.kind != "sft":
            if count_tokens(*prompt) <= 100:
                yield {"prompt": prompt}
        elif count_tokens(*prompt, {"role": "assistant", "content": completion}) < MAX_LENGTH:
            yield {"prompt": prompt, "completion": [{"role": "assistant", "content": completion}]}


def prepare_inputs(workload: Workload, directory: Path, demonstrations: str | None, preferences: str | None) -> None:
    """Write `rows.jsonl`, a `policy` with the pad token that TRL needs, and a `reward` model with a random head."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if workload.shape:
        _prepare_random_inputs(workload, directory)
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    # GPT-2 has no unused token, so the last token of its vocabulary is the pad token.
    tokenizer.pad_token = "<|endoftext|>" if workload.is_chat else "Ġgazed"
    classes = {"policy": transformers.AutoModelForCausalLM, "reward": transformers.AutoModelForSequenceClassification}
    for name, model_class in classes.items():
        transformers.set_seed(0)
        options = {"pad_token_id": tokenizer.pad_token_id} | ({"num_labels": 1} if name == "reward" else {})
        model_class.from_pretrained(workload.model, **options).save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    with redirect_stdout(StringIO()):
        rows = list(islice(_generate_rows(workload, tokenizer, demonstrations, preferences), workload.row_count))
    write_jsonl(directory / "rows.jsonl", rows)


def _prepare_random_inputs(workload: Workload, directory: Path) -> None:
    """The vocabulary has one token per synthetic word, so re-encoding a completion preserves its length."""
    import tokenizers
    import torch
    import transformers

    words = ["<pad>", "<end>", *(f"w{number}" for number in range(49150))]
    rng = random.Random(0)
    vocabulary = {f"▁{word}": token_id for token_id, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "▁w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    token_options = {"pad_token": "▁<pad>", "eos_token": "▁<end>", "padding_side": "left"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **token_options)
    sizes = dict(zip(_SHAPE_KEYS, workload.shape or (), strict=True)) | {"vocab_size": len(words), "num_labels": 1}
    classes = {"policy": transformers.LlamaForCausalLM, "reward": transformers.LlamaForSequenceClassification}
    for name, model_class in classes.items():
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = model_class(
                transformers.LlamaConfig(**sizes, pad_token_id=0, eos_token_id=1, tie_word_embeddings=True)
            )
        model.bfloat16().save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    del model
    torch.cuda.empty_cache()
    rows = ({"prompt": " ".join(rng.choices(words[2:], k=64))} for _ in range(workload.row_count))
    write_jsonl(directory / "rows.jsonl", rows)


def read_rows(directory: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (directory / "rows.jsonl").read_text().splitlines()]
