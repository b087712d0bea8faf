"""Judge-independent metrics of a set of completions, and the detection of mode collapse and length collapse."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from pipeline.config.schema import StopReason
from pipeline.data.records import to_text
from pipeline.generation.completions import Completion

TextMetrics = Mapping[str, float]

# In characters, so that the metrics are comparable across tokenizers and work for scripts without spaces.
_NGRAM_LENGTH = 8
_MIN_WORD_COUNT = 200  # The minimum denominator, so that a few repeats in a small sample do not give a high rate.
_BLANK = re.compile(r"""[\s.,;:!?'"\u2026\u3002]*""")  # Punctuation alone counts as empty.
# JSON keys and XML tags. Structured output repeats them, and the equal values between them, by design.
_MARKUP = re.compile(r'"[^"\n]{1,64}"\s*:|</?\w{1,64}>')
# Markup, a bracketed list, a digit or an operator. Data, equations and code also repeat words by design.
_NOT_PROSE = re.compile(_MARKUP.pattern + r"|\[[^\[\]]*\]|[\d=+*/<>|{}()]")


def _list_ngrams(text: str) -> list[str]:
    text = " ".join(text.lower().split())
    return [text[start : start + _NGRAM_LENGTH] for start in range(max(1, len(text) - _NGRAM_LENGTH + 1))]


def compute_repetition(texts: Sequence[str]) -> float:
    """The fraction of character n-grams that occurred earlier in the same text."""
    ngram_lists = [_list_ngrams(_MARKUP.sub("", text)) for text in texts]
    return 1 - sum(len(set(ngrams)) for ngrams in ngram_lists) / sum(map(len, ngram_lists))


def compute_word_repetition(texts: Sequence[str]) -> float:
    """The fraction of words that equal one of the previous three. N-grams miss short repeats: "great and great"."""
    segments = [re.findall(r"[^\W\d]+", segment.lower()) for text in texts for segment in _NOT_PROSE.split(text)]
    repeats = [word in words[max(0, index - 3) : index] for words in segments for index, word in enumerate(words)]
    return sum(repeats) / max(len(repeats), _MIN_WORD_COUNT)


def compute_similarity(texts: Sequence[str], prompts: Sequence[str]) -> float:
    """The mean fraction of a text's n-grams that occur in a text for another prompt (any other text, if one prompt)."""
    groups: Sequence[object] = prompts if len(set(prompts)) > 1 else range(len(texts))
    group_sizes = Counter(groups)
    ngram_sets = [set(_list_ngrams(text)) for text in texts]
    total_counts = Counter(ngram for ngrams in ngram_sets for ngram in ngrams)
    group_counts: dict[object, Counter[str]] = defaultdict(Counter)
    for ngrams, group in zip(ngram_sets, groups, strict=True):
        group_counts[group].update(ngrams)
    return fmean(
        fmean(total_counts[ngram] - group_counts[group][ngram] for ngram in ngrams)
        / max(1, len(texts) - group_sizes[group])
        for ngrams, group in zip(ngram_sets, groups, strict=True)
    )


def compute_text_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    texts = [completion.answer for completion in completions]
    return {
        "reply_length": fmean(len(completion.ids) for completion in completions),
        "characters": fmean(map(len, texts)),
        "finished": fmean(completion.finished for completion in completions),
        "empty": fmean(bool(_BLANK.fullmatch(text)) for text in texts),
        "repetition": compute_repetition(texts),
        "stutter": compute_word_repetition(texts),
        "sameness": compute_similarity(texts, [to_text(completion.prompt.record.prompt) for completion in completions]),
    }


def detect_collapse(metrics: TextMetrics, baseline: TextMetrics, max_new_tokens: int) -> dict[StopReason, str]:
    """Describe each stop condition that `metrics` meets. Thresholds are relative to `baseline`, which may be poor."""

    def has_increased(name: str, headroom_fraction: float) -> bool:
        return metrics[name] > baseline[name] + headroom_fraction * (1 - baseline[name])

    length = baseline["reply_length"]
    headroom = max_new_tokens - length
    max_length = min(3 * length, length + 0.75 * headroom if headroom > 0.2 * max_new_tokens else max_new_tokens)
    min_characters = baseline["characters"] / 3
    if baseline["finished"] < 0.5:  # Its length is set by truncation, and learning to stop is not length collapse.
        min_characters = min(min_characters, _NGRAM_LENGTH)
    conditions: list[tuple[StopReason, bool, str, str, str]] = [
        ("repetition", has_increased("repetition", 0.2), "repeated text", "repetition", ".0%"),
        ("repetition", has_increased("stutter", 0.06), "repeated words", "stutter", ".0%"),
        ("sameness", has_increased("sameness", 0.3), "mode collapse", "sameness", ".0%"),
        ("long", metrics["reply_length"] > max_length, "excessive length", "reply_length", ".0f"),
        ("short", metrics["characters"] < min_characters, "length collapse", "characters", ".0f"),
        ("empty", has_increased("empty", 0.15), "empty completions", "empty", ".0%"),
        ("unfinished", metrics["finished"] < baseline["finished"] - 0.25, "truncated completions", "finished", ".0%"),
    ]
    return {
        reason: f"{description} (`{name}` is {metrics[name]:{spec}}, baseline {baseline[name]:{spec}})"
        for reason, is_met, description, name, spec in conditions
        if is_met
    }
