"""Tokenizers. The expected tokens are from the COCO evaluation, so these tests need no Java."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.metrics.ptb import tokenize_ptb
from cutline.metrics.tokenizers import select_tokenizer, tokenize_characters, tokenize_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('A man\u2019s "T-shirt", isn\'t it?', "a man 's t-shirt is n't it"),
        ("The dogs' bowl (red) [new]", "the dogs bowl -lrb- red -rrb- -lsb- new -rsb-"),
        ("You cannot see O'Neil at 5 o'clock.", "you can not see o'neil at 5 o'clock"),
        ("A St. Bernard in the U.S. -- etc.", "a st. bernard in the u.s. etc."),
        ("$1,000.50, £5 and 5.5cm at 3:30pm", "$ 1,000.50 # 5 and 5.5 cm at 3:30 pm"),
        ("1 1/2 cups, ½ black and/or white", "1\xa01/2 cups 1/2 black and/or white"),
        ("No. 5 says no.", "no. 5 says no"),
        ("Café, naïve 🐕 AT&amp;T", "café naïve at&t"),
        ("two\nlines\r\nor\u2028three", "two lines or three"),
        ("...", ""),
    ],
)
def test_ptb_tokens(text, expected):
    assert tokenize_ptb(text) == expected


def test_ptb_rules_read_at_most_2000_characters():
    assert list(map(len, tokenize_ptb("a1" * 2250).split())) == [2000, 2000, 500]


@given(st.text())
def test_any_text_becomes_one_line_of_tokens(text):
    for tokens in (tokenize_ptb(text), tokenize_words(text), tokenize_characters(text)):
        assert not tokens or all(tokens.split(" "))
        assert len(tokens.splitlines()) <= 1


def test_scripts_without_spaces_are_split_into_characters_with_combining_marks():
    assert tokenize_characters("一只狗、Golden Retriever。") == "一 只 狗 golden retriever"
    assert tokenize_characters("ที่นี่") == "ที่ นี่"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ein Schild „Große Straße“ (Wald\xadweg).", "ein schild grosse strasse waldweg"),
        ("L\u2019homme « assis » au cafe\u0301 !", "l homme assis au café"),
        ("ಒಂದು ನಾಯಿ, कुत्ता।", "ಒಂದು ನಾಯಿ कुत्ता"),
    ],
)
def test_word_tokens_keep_combining_marks_and_drop_all_punctuation(text, expected):
    assert tokenize_words(text) == expected


def test_the_script_of_the_references_selects_the_tokenizer():
    assert select_tokenizer([["犬が走る"], ["a dog"]]) == "characters"
    assert select_tokenizer([["собака бежит"], ["개가 달린다"]]) == "words"
    assert select_tokenizer([["Ein Mädchen läuft.", "Ein Hund rennt.", "Zwei Kinder am Strand."]]) == "words"
    assert select_tokenizer([["POÄNG armchair"], ["a dog\u2019s bed, 20\xd730 cm"]]) == "ptb"
    assert select_tokenizer([["a sign that says 犬"], *[["a dog"]] * 50]) == "ptb"
