"""The part of `rlhf data check` that needs `--model`, and therefore torch: truncation and tokenization."""

from collections.abc import Iterator
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from pipeline.config.schema import CommonSettings, PpoSettings, PromptFormat, get_thinking_budget
from pipeline.data import examples
from pipeline.data.batching import count_shared_tokens
from pipeline.data.encoding import TokenSequence
from pipeline.data.load_report import list_skips
from pipeline.data.records import Demonstration, Preference, Record
from pipeline.data.table import Table
from pipeline.models import loading
from pipeline.models.classifier import build_training_encoder
from pipeline.workflow.inspect_data import TextSegment, TokenizationSummary, compute_percentiles
from pipeline.workflow.thinking import has_reasoning, load_chat_for_data

EncodedRecord = TokenSequence | examples.EncodedPrompt | examples.Ranking | examples.RankedSequences


def _to_sequences(item: EncodedRecord) -> list[TokenSequence]:
    """In a ranking, the tokens after the common prefix are marked as trained: the reward model learns from those."""
    if isinstance(item, TokenSequence):
        return [item]
    if isinstance(item, examples.EncodedPrompt):
        return [TokenSequence.from_prompt_completion(item.ids, [])]
    if isinstance(item, examples.RankedSequences):
        return item.sequences
    rows = [classifier_input["input_ids"] for classifier_input in item.inputs]
    prefix_length = count_shared_tokens(min(rows), max(rows))
    return [TokenSequence.from_prompt_completion(ids[:prefix_length], ids[prefix_length:]) for ids in rows]


def _decode_segments(tokenizer: PreTrainedTokenizerBase, sequence: TokenSequence) -> Iterator[TextSegment]:
    end = 0
    previous_text = ""
    for is_trained, mask_run in groupby(sequence.completion_mask):
        end += len(list(mask_run))
        # Decoding a segment on its own could drop its leading space.
        text = tokenizer.decode(sequence.ids[:end], clean_up_tokenization_spaces=False)
        yield TextSegment(text=text[len(previous_text) :], trained=is_trained)
        previous_text = text


@loading.suppress_transformers_logging()
def inspect_tokenization(
    table: Table[Record],
    model: str,
    max_length: int,
    format: PromptFormat | None,
    system_prompt: str | None,
    thinking: bool | None,
) -> TokenizationSummary:
    """Encode `table` with the same functions as the training stages."""
    config = loading.load_config(model)
    origin = " + ".join(report.origin for report in table.reports)
    format = format or loading.get_saved_format(config) or "chat"
    settings = CommonSettings(format=format, system_prompt=system_prompt, thinking=thinking)
    # A reward model reads no reasoning trace, so preferences that have traces are shown as DPO encodes them.
    is_for_dpo = loading.is_decoder(config) and thinking is not False and has_reasoning(table)
    encoded: Table[EncodedRecord]
    if table.kind is Preference and not is_for_dpo:
        encoder = build_training_encoder(model, format, system_prompt)
        tokenizer = encoder.tokenizer
        max_length = min(max_length, loading.get_context_length(config, tokenizer))
        encoded = examples.encode_rankings(table.cast_items(Preference), encoder, max_length, origin)
    else:
        chat = load_chat_for_data(model, settings, [] if table.kind is Record else [table])
        tokenizer = chat.tokenizer
        max_length = min(max_length, loading.get_context_length(config, tokenizer))
        if table.kind is Preference:
            encoded = examples.encode_ranked_sequences(table.cast_items(Preference), chat, max_length, origin)
        elif table.kind is Demonstration:
            encoded = examples.encode_demonstrations(table.cast_items(Demonstration), chat, max_length, origin)
        else:
            max_new_tokens = get_thinking_budget(max_length) if chat.thinking else PpoSettings().max_new_tokens
            max_length = max(max_length // 2, max_length - max_new_tokens)
            encoded = examples.encode_prompts(table, chat, max_length, origin)
    (report,) = encoded.reports
    lengths = [len(item.ids) if hasattr(item, "ids") else item.get_shape(0).length for item in encoded]
    return TokenizationSummary(
        name=model,
        max_length=max_length,
        cut=report.truncation.rows,
        cut_prompts=report.truncation.prompts,
        cut_replies=report.truncation.completions,
        skipped=report.skipped,
        skips=list_skips([report]),
        tokens=compute_percentiles(lengths),
        example=[list(_decode_segments(tokenizer, sequence)) for sequence in _to_sequences(encoded[0])],
    )
