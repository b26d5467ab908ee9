"""Detect what sentence similarity misses: copies, changed facts and malformed output. The word lists are English."""

import functools
import re
import unicodedata
from itertools import pairwise
from typing import Literal

Verdict = Literal["kept", "repeated", "meaning", "junk"]


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


NUMBER_WORDS = _parse_word_set(
    "two three four five six seven eight nine ten eleven twelve twenty dozen hundred thousand"
)
_COLORS = _parse_word_set(
    "red orange yellow green blue purple violet pink brown tan beige black white grey gray gold silver "
    "teal turquoise maroon navy"
)
_NEGATIONS = _parse_word_set("no not never none nobody nothing neither nor without cannot")
_MALE_WORDS = _parse_word_set("man men boy boys male he his him")
_FEMALE_WORDS = _parse_word_set("woman women girl girls lady ladies female she her")
FACT_WORDS = NUMBER_WORDS | _COLORS | _NEGATIONS | _MALE_WORDS | _FEMALE_WORDS
"""Words that generation neither replaces nor introduces."""

_CANONICAL_FACTS = {
    **{word: word for word in FACT_WORDS},
    **dict.fromkeys(_NEGATIONS, "not"),
    **dict.fromkeys(_MALE_WORDS, "man"),
    **dict.fromkeys(_FEMALE_WORDS, "woman"),
    "gray": "grey",
}
_ANTONYM_PAIRS = [
    tuple(map(_parse_word_set, pair.split("/")))
    for pair in (
        "large big huge giant tall long/small little tiny short",
        "young baby toddler child children kid kids/old older elderly adult adults",
        "dog dogs puppy puppies/cat cats kitten kittens",
        "up/down",
        "left/right",
        "inside indoors into/outside outdoors out",
        "over above/under below",
        "toward towards/away",
        "open/closed",
        "light bright/dark",
        "wet/dry",
    )
]
_ANTONYMS = {word: pair[1 - side] for pair in _ANTONYM_PAIRS for side in (0, 1) for word in pair[side]}
_NON_FINAL_WORDS = _parse_word_set("a an the and or of with is are while as to")
_STOP_WORDS = _NON_FINAL_WORDS | _parse_word_set("in on at by for from")
_WORD = re.compile(r"[^\W_]+")
_NEGATION_SUFFIX = re.compile(r"n['\u2019]t\b")


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, without punctuation."""
    return _WORD.findall(text.casefold())


def is_copy(source: str, paraphrase: str) -> bool:
    return "".join(split_words(source)) == "".join(split_words(paraphrase))


def classify_paraphrase(source: str, paraphrase: str, prompt: str) -> Verdict:
    source_words, output_words = (
        split_words(_NEGATION_SUFFIX.sub(" not", source)),
        split_words(_NEGATION_SUFFIX.sub(" not", paraphrase)),
    )
    if not output_words:
        return "junk"
    if "".join(source_words) == "".join(output_words):
        return "repeated"
    if paraphrase.count(". ") > source.count(". ") or _is_malformed(
        source_words, output_words, _get_prompt_words(prompt)
    ):
        return "junk"
    return (
        "meaning"
        if _extract_facts(source_words) != _extract_facts(output_words)
        or _has_changed_meaning(source_words, output_words)
        else "kept"
    )


def _extract_facts(words: list[str]) -> list[str]:
    """Return the numerals in order ("20 x 30" differs from "30 x 20"), then the sorted canonical fact words."""
    numerals = [word for word in words if not word.isalpha()]
    return numerals + sorted({_CANONICAL_FACTS[word] for word in FACT_WORDS.intersection(words)})


def _has_changed_meaning(source_words: list[str], output_words: list[str]) -> bool:
    removed, added = set(source_words).difference(output_words), set(output_words).difference(source_words)
    return (
        len(output_words) < 0.6 * len(source_words)
        or added >= {"is", "by"}  # An introduced passive often swaps subject and object.
        or any(removed & {word + "s", word.removesuffix("s"), *_ANTONYMS.get(word, ())} for word in added)
    )


def _is_malformed(source_words: list[str], output_words: list[str], prompt_words: frozenset[str]) -> bool:
    if output_words[-1] in _NON_FINAL_WORDS and output_words[-1] != source_words[-1]:
        return True
    for word in set(output_words).difference(source_words):
        if word in prompt_words or (len(word) == 1 and word != "a"):
            return True
        if not word.isascii() and _get_scripts(word) - _get_scripts("".join(source_words)):
            return True
    return any(
        first.removesuffix("s") == second.removesuffix("s")  # "dog dogs"
        or (first in ("is", "are") and second in source_words and second.endswith("s"))  # "is dives"
        or (first in ("is", "are") and second in ("a", "an") and first not in source_words)  # "the dog is a ball"
        or (
            second not in _STOP_WORDS and output_words.count(second) > max(1, source_words.count(second))
        )  # "rocks near rocks"
        for first, second in set(pairwise(output_words)).difference(pairwise(source_words))
    )


@functools.cache
def _get_prompt_words(prompt: str) -> frozenset[str]:
    """Return the words that indicate that the output repeats the prompt."""
    return frozenset(split_words(prompt.replace("{text}", " "))) - _STOP_WORDS


def _get_scripts(text: str) -> set[str]:
    return {unicodedata.name(letter, "").partition(" ")[0] for letter in text}
