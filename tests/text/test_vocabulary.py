import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.text.truncation import trim_incomplete_phrase
from cutline.text.vocabulary import EOS_TOKEN_ID, VocabularyConfig, get_suppressed_token_ids, train_tokenizer

TEXTS = [
    "Wall shelf, stainless steel",
    "Größe: 2,5 m (ca.)",
    "Красный стул !",
    "赤い椅子です。",
    "A <end> tag, <0x41>.",
] * 2
TOKENIZER = train_tokenizer(TEXTS, VocabularyConfig())


@pytest.mark.parametrize("text", sorted(set(TEXTS)))
def test_a_training_caption_round_trips(text):
    token_ids = TOKENIZER.encode(text).ids
    assert TOKENIZER.decode(token_ids) == text
    assert not {EOS_TOKEN_ID, *get_suppressed_token_ids(TOKENIZER)} & set(token_ids)


@given(st.lists(st.text(st.characters(categories=["L", "N"]), min_size=1), min_size=1).map(" ".join))
def test_unseen_text_round_trips(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text).ids) == unicodedata.normalize("NFC", text)


def test_pretokenized_spacing_is_normalized():
    assert TOKENIZER.decode(TOKENIZER.encode("A dog 's ball ,\n a .22 shell .").ids) == "A dog's ball, a .22 shell."


def test_the_vocabulary_does_not_depend_on_caption_order():
    assert train_tokenizer(TEXTS[::-1], VocabularyConfig()).to_str() == TOKENIZER.to_str()


@pytest.mark.parametrize(
    ("truncated", "expected"),
    [
        ("A dog runs on the beach with a", "A dog runs on the beach"),
        ("A dog runs on the beach with a bright", "A dog runs on the beach"),
        ("A chair on a rug next to a", "A chair on a rug"),
        ("A chair in front of the", "A chair"),
        ("A dog runs. It has a", "A dog runs."),
        ("A view of St. Mark's square, and the tall", "A view of St. Mark's square"),
        ("Wandregal, Edelstahl gebür", "Wandregal"),
        ("赤い椅子です。青い", "赤い椅子です。"),
        ("Chair", "Chair"),
    ],
)
def test_a_truncated_caption_is_trimmed_to_a_complete_phrase(truncated, expected):
    assert trim_incomplete_phrase(truncated) == expected


def test_a_word_vocabulary_keeps_frequent_words_and_marks_the_rest_unknown():
    tokenizer = train_tokenizer(["A red cup.", "A blue cup."], VocabularyConfig(kind="words", min_count=2))
    assert tokenizer.decode(tokenizer.encode("A cup.").ids) == "A cup."
    assert tokenizer.encode("red").ids == tokenizer.encode("blue").ids == get_suppressed_token_ids(tokenizer)
    assert tokenizer.token_to_id("<end>") == EOS_TOKEN_ID
