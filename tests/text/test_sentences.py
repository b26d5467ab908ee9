import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.text.sentences import find_phrase, format_sentence, parse_sentences, truncate_words


def parse_one(text):
    (sentence,) = parse_sentences(text)
    return sentence


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The image depicts a **red** bus.", ["a red bus"]),
        ("In this image, we can see a dog. We can also see trees.", ["a dog", "there are also trees"]),
        ("We can see a dog and we can see cats.", ["there is a dog and there are cats"]),
        ("In an indoor setting, a cat naps. In a park, dogs run.", ["a cat naps", "In a park, dogs run"]),
        (
            'A sign on St. Mark Street reads "Stop. Look." ### Done',
            ['A sign on St. Mark Street reads "Stop. Look."', "Done"],
        ),
        ("This image has a red bus. The photo also contains two dogs.", ["a red bus", "two dogs"]),
        ("The image has been cropped.", ["The image has been cropped"]),
        ("The image has a dog in it.", ["The image has a dog in it"]),
        ("The image has a border and shows a dog.", ["The image has a border and shows a dog"]),
        ("A picture frame on a wall.", ["A picture frame on a wall"]),
        ("1. **Desk Chair**: The chair is red.", ["The chair is red"]),
        ("... !", []),
    ],
)
def test_sentences_lose_their_lead_in_and_markdown(text, expected):
    assert list(map(str, parse_sentences(text))) == expected


def test_log_probabilities_stay_with_their_words():
    (sentence,) = parse_sentences("The photo shows - a dog.", [-1, -2, -3, -4, -5, -6])
    assert list(zip(sentence.words, sentence.log_probs, strict=True)) == [("a", -5), ("dog", -6)]


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("A boy is in a bathtub and is licking a cone.", "cone", "A boy is in a bathtub"),
        (
            "A kitchen with a refrigerator, a microwave, and a sink.",
            "sink",
            "A kitchen with a refrigerator and a microwave",
        ),
        ("A woman with many pots hanging on the wall.", "wall", "A woman"),
        ("A man on a bench with a black and white dog.", "dog", "A man on a bench"),
        ('A fridge has a magnet that says "Go to bed".', "bed", "A fridge has a magnet"),
        ("Two dogs are on a lawn, while a cat in a box watches.", "box", "Two dogs are on a lawn"),
        ("A woman walks along a path in what appears to be a park.", "appears", "A woman walks along a path"),
        ('A page titled "Invoice 7" is presented.', "presented", 'A page titled "Invoice 7"'),
        ("In a park, a horse is running.", "horse", None),
        ("There are two vehicles: a car and a bus.", "bus", "There are two vehicles"),
        ("A fork holds peas, and they lie in a way that suggests a face.", "suggests", "A fork holds peas"),
        ("black t-shirt with blue shorts", "shorts", "black t-shirt"),
        ("gray tank top and gray pants", "pants", "gray tank top"),
        ("A horse is running.", "horse", None),
    ],
)
def test_a_removed_clause_leaves_a_grammatical_sentence(text, word, expected):
    sentence = parse_one(text)
    shortened = sentence.remove_clause(sentence.terms.index(word))
    assert (shortened and str(shortened)) == expected


def test_a_quotation_may_contain_avoided_words():
    sentence = parse_one('A poster says "You may park" and may be old.')
    assert find_phrase(sentence, ["may", "the image"]) == 7


def test_the_phrase_of_a_noun_extends_to_its_article():
    sentence = parse_one("A dog next to a big red ball.")
    assert sentence.get_phrase(7) == "a big red ball"


def test_formatting_keeps_a_brand_and_existing_punctuation():
    assert list(map(format_sentence, ["a dog", "iPhone case", 'a sign "Stop!"'])) == [
        "A dog.",
        "iPhone case.",
        'A sign "Stop!"',
    ]


@given(
    st.lists(st.sampled_from(["a", "dog,", "cat", "and", "with", "sink.", '"hi', "In"]), max_size=20), st.integers(3, 9)
)
def test_truncation_never_exceeds_the_limit_or_empties_a_text(words, max_words):
    assert bool(words) <= len(truncate_words(" ".join(words), max_words).split()) <= max_words
