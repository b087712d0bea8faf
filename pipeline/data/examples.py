"""Tokenization of tables of records into the examples that each stage trains on."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import TypeVar

import msgspec

from pipeline.data import encoding
from pipeline.data.batching import SequenceShape, compute_group_shape
from pipeline.data.chat import ChatTokenizer
from pipeline.data.encoding import ClassifierEncoder, ClassifierInput, TokenSequence
from pipeline.data.load_report import TruncationStats
from pipeline.data.mapping import map_table
from pipeline.data.reasoning import remove_reasoning
from pipeline.data.records import Demonstration, IgnoredRowError, InvalidRowError, Preference, Record
from pipeline.data.table import Table

Encoded = TypeVar("Encoded")


class Ranking(msgspec.Struct, frozen=True):
    """A ranking tokenized for a classifier. It is one batch element, so each response is scored once for all pairs."""

    inputs: list[ClassifierInput]
    ranks: list[int]
    margin: float
    response_characters: list[int] = msgspec.field(name="reply_characters")  # Hashed into stage.json by this name.

    def get_shape(self, max_packed_length: float = 0) -> SequenceShape:
        return compute_group_shape([encoded["input_ids"] for encoded in self.inputs], max_packed_length)


@dataclass(frozen=True)
class RankedSequences:
    """A ranking tokenized for a causal LM. Its fields, like those of `Ranking`, are hashed into stage.json."""

    sequences: list[TokenSequence]
    ranks: list[int]

    def get_shape(self, max_packed_length: float) -> SequenceShape:
        return compute_group_shape([sequence.ids for sequence in self.sequences], max_packed_length)


@dataclass(frozen=True)
class EncodedPrompt:
    record: Record
    ids: list[int]


def _list_settings(encoder: ChatTokenizer | ClassifierEncoder, max_length: int) -> list[object]:
    """Return everything that the token ids depend on, for the cache key.

    A tokenizer is identified by its contents, so an SFT model and its base model use the same cache entries.
    """
    tokenizer = encoder.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    options = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.model_input_names]
    stop_ids = getattr(encoder, "stop_ids", None)
    modes = [type(encoder).__name__, encoder.format, getattr(encoder, "thinking", None)]
    return [rules, options, modes, stop_ids, max_length, version("transformers")]


def encode_demonstrations(
    records: Table[Demonstration], chat: ChatTokenizer, max_length: int, origin: str
) -> Table[TokenSequence]:
    def encode_record(record: Demonstration, truncation: TruncationStats) -> list[TokenSequence]:
        return encoding.encode_demonstration(chat, record, max_length, truncation)

    return map_table(records, TokenSequence, encode_record, origin, lambda: _list_settings(chat, max_length))


def _require_distinct(responses: list[Encoded], max_length: int) -> list[Encoded]:
    """A ranking whose tokenized `responses` are all equal gives no gradient."""
    if all(response == responses[0] for response in responses):
        raise InvalidRowError(f"the responses are identical within {max_length} tokens")
    return responses


def encode_rankings(
    records: Table[Preference], encoder: ClassifierEncoder, max_length: int, origin: str
) -> Table[Ranking]:
    def encode_record(record: Preference, truncation: TruncationStats) -> list[Ranking]:
        if isinstance(encoder, encoding.TemplateEncoder):
            encoder.chat.check_not_templated(record.prompt, record.responses[0])
        prompt, answers = remove_reasoning(record.prompt, record.responses)
        if len(set(answers)) == 1 < len(set(record.responses)):
            raise IgnoredRowError("the responses differ only in their reasoning, which a reward model does not read")
        inputs = encoder(prompt, answers, max_length, truncation)
        return [Ranking(_require_distinct(inputs, max_length), record.ranks, record.margin, list(map(len, answers)))]

    rankings = map_table(records, Ranking, encode_record, origin, lambda: _list_settings(encoder, max_length))
    if records and not rankings:
        raise rankings.reports[0].build_error("DPO can train on them.")
    return rankings


def encode_ranked_sequences(
    records: Table[Preference], chat: ChatTokenizer, max_length: int, origin: str
) -> Table[RankedSequences]:
    def encode_record(record: Preference, truncation: TruncationStats) -> list[RankedSequences]:
        sequences = encoding.encode_responses(chat, record.prompt, record.responses, max_length, truncation)
        return [RankedSequences(_require_distinct(sequences, max_length), record.ranks)]

    return map_table(records, RankedSequences, encode_record, origin, lambda: _list_settings(chat, max_length))


def encode_prompts(records: Table[Record], chat: ChatTokenizer, max_length: int, origin: str) -> Table[EncodedPrompt]:
    def encode_record(record: Record, truncation: TruncationStats) -> list[EncodedPrompt]:
        return [EncodedPrompt(record, encoding.encode_prompt(chat, record.prompt, max_length, truncation))]

    return map_table(records, EncodedPrompt, encode_record, origin, lambda: _list_settings(chat, max_length))
