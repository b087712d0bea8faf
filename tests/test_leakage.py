"""Test prompts stay out of the training data, and records that contain none stay in it."""

import unicodedata

import pytest
from helpers import build_assistant_turn, build_user_turn
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.loader import load_recipe
from pipeline.data import cache
from pipeline.data.corpus import Corpus

UNRELATED = "An unrelated sentence"


def load_corpus(test_prompts, **data):
    data["test_prompts"] = [{"prompt": prompt} for prompt in test_prompts]
    return Corpus(load_recipe({"model": "m", "data": data}).data)


def is_prompt_removed(test_prompt, training_prompt):
    prompts = [training_prompt, UNRELATED]
    corpus = load_corpus(
        [test_prompt],
        prompts=[{"prompt": prompt} for prompt in prompts],
        demonstrations=[{"prompt": prompt, "completion": "yes"} for prompt in prompts],
        preferences=[{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in prompts],
    )
    (row_count,) = {len(table) for table in (corpus.prompts, corpus.demonstrations, corpus.preferences)}
    return row_count == 1


@pytest.mark.parametrize(
    ("test_prompt", "variant"),
    [
        ("Where is Peru?", "WHERE is peru"),
        ("Name the Straße.", "name the STRASSE!"),
        ("Un café", unicodedata.normalize("NFD", "Un café")),
        ("fine 12?", "\ufb01ne\u00a0\uff11\uff12\uff1f"),
        ('It\'s "good".', "It\u2019s \u201cgood.\u201d"),
        ("Say 'hi' again", 'Say "hi" again\u2026'),
        ("¿Qué es?", "qué\u200b es"),
        ("你好吗\uff1f", "你好吗。"),
        (
            "Where is Peru?",
            [build_user_turn("where is Peru"), build_assistant_turn("Far."), build_user_turn("How far?")],
        ),
    ],
)
def test_a_variant_of_a_test_prompt_is_removed(test_prompt, variant):
    assert is_prompt_removed(test_prompt, variant) and is_prompt_removed(variant, test_prompt)


@pytest.mark.parametrize(
    ("test_prompt", "other"),
    [
        ("2+2", "2-2"),
        ("1.5", "15"),
        ("What is 2²?", "What is 22?"),
        ("Explain C", "Explain C++"),
        ("Differentiate f", "Differentiate f'"),
        ("Define resume", "Define résumé"),
        ("how was the film", "how was the film and the book"),
        ("?", "!"),
    ],
)
def test_a_different_prompt_is_kept(test_prompt, other):
    assert not is_prompt_removed(test_prompt, other) and not is_prompt_removed(other, test_prompt)


@pytest.mark.parametrize(
    ("test_prompt", "text", "is_leak"),
    [
        ("The film", "The film was long.", True),
        ("The film", "the FILM, sadly, was long.", True),
        ("The film", "The film", True),
        ("Where is Peru?", "Where is Peru?\nFar. Why?", True),
        ("Where is Peru?", "where is peru\nIn South America.", True),
        ("2+2=", "2+2=4", True),
        ("这部电影", "这部电影很好看", True),
        ("The film", "The filmmaker is new.", False),
        ("The film", "I liked the film a lot.", False),
        ("I don", "I don't know.", False),
        ("2+2", "2+2+3 is 7.", False),
        ("Round 1.", "Round 1.5 to 2.", False),
        ("Where is Guinea?", "Where is Guinea Bissau? In Africa.", False),
    ],
)
def test_a_text_is_removed_if_it_begins_with_a_test_prompt(test_prompt, text, is_leak):
    corpus = load_corpus(
        [test_prompt],
        demonstrations=[{"text": text}, {"text": UNRELATED}],
        preferences=[{"prompt": "", "chosen": "yes", "rejected": rejected} for rejected in (text, UNRELATED)],
    )
    assert len(corpus.demonstrations) == len(corpus.preferences) == 2 - is_leak


def test_a_test_prompt_that_ends_inside_the_completion_is_removed():
    rows = [("Scene after", " scene collapses."), ("Scene af", "ter scene."), ("Scene after", " scenery")]
    demonstrations = [{"prompt": prompt, "completion": completion} for prompt, completion in rows]
    corpus = load_corpus(["Scene after scene"], demonstrations=demonstrations)
    assert [record.completion for record in corpus.demonstrations] == [" scenery"]


WORD_LISTS = st.lists(st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=4), min_size=1, max_size=12)


@given(WORD_LISTS, WORD_LISTS)
def test_prefix_search_equals_comparing_every_pair(prompts, texts):
    texts = [*texts, ["c"]]
    corpus = load_corpus(map(" ".join, prompts), demonstrations=[{"text": " ".join(words)} for words in texts])
    expected = [words for words in texts if not any(words[: len(prompt)] == prompt for prompt in prompts)]
    assert [record.completion.split() for record in corpus.demonstrations] == expected


def test_cached_matches_depend_on_the_test_prompts(monkeypatch):
    monkeypatch.setattr(cache, "MIN_ROWS", 10)
    rows = [{"text": f"{index % 3} and {index}"} for index in range(30)]
    counts = [len(load_corpus(prompts, demonstrations=rows).demonstrations) for prompts in (["0"], ["0", "1"], ["0"])]
    assert counts == [20, 10, 20]
