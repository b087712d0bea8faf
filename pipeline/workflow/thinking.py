"""The default of `thinking`, which depends on the model and on the training data."""

from collections.abc import Iterable

import pyarrow.compute as pc

from pipeline.config.schema import CommonSettings
from pipeline.data.chat import ChatTokenizer
from pipeline.data.reasoning import split_reasoning
from pipeline.data.records import Record, get_completions, to_messages
from pipeline.data.table import Table
from pipeline.models.loading import load_chat
from pipeline.utils.logging import logger


def _list_assistant_texts(record: Record) -> list[str]:
    history = [turn["content"] for turn in to_messages(record.prompt) if turn["role"] == "assistant"]
    return [*history, *get_completions(record)]


def has_reasoning(table: Table[Record]) -> bool:
    # Searching the serialized items avoids deserializing a large table that has no think tag.
    has_tag = pc.match_substring(table.dataset.data.column("item"), "think>").to_numpy()[table.row_indices]
    return any(split_reasoning(text).reasoning for record in table[has_tag] for text in _list_assistant_texts(record))


def load_chat_for_data(model: str, settings: CommonSettings, tables: Iterable[Table[Record]]) -> ChatTokenizer:
    """Unless `settings.thinking` is set, thinking is enabled if the reasoning traces in `tables` would be dropped."""
    chat = load_chat(model, settings.format, settings.system_prompt, thinking=settings.thinking)
    if chat.keeps_reasoning or not any(map(has_reasoning, tables)):
        return chat
    if settings.thinking is False:
        logger.info("The reasoning traces in the data are not trained on, since `thinking` is false.")
        return chat
    logger.info("The data has reasoning traces, so `thinking` is true.")
    return load_chat(model, settings.format, settings.system_prompt, thinking=True)
