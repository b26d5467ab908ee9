"""The parts of a caption that must not be translated: names from the image's fields, codes, and quoted text."""

import re
from collections.abc import Iterable
from itertools import pairwise

_WORD = re.compile(r"\w+(?:[-&]\w+)*")
_QUOTATION = re.compile(r'"[^"]*"|“[^“”]*”')
_SENTENCE_START = re.compile(r"(?:\A|[.!?:]\s)\W*(?=\w)")

type Span = tuple[int, int]


def find_protected_spans(text: str, field_values: Iterable[str] = ()) -> list[Span]:
    """Return the sorted, disjoint spans of `text` that its translation must contain unchanged.

    A capitalized word is a name if it occurs in `field_values`. At the start of a sentence, it must also be followed
    by the same capitalized word as in the field, so that "Red chair" is translated and "Red Wing boots" is not.
    """
    field_words = [_WORD.findall(value.casefold()) for value in field_values]
    known_words = {word for words in field_words for word in words}
    known_pairs = {pair for words in field_words for pair in pairwise(words)}
    quotations = list(_QUOTATION.finditer(text))
    spans = [(m.start() + 1, m.end() - 1) for m in quotations if _WORD.search(m[0])]
    unquoted_text = _QUOTATION.sub(lambda match: '"' * len(match[0]), text)
    sentence_starts = {match.end() for match in _SENTENCE_START.finditer(unquoted_text)}
    words = list(_WORD.finditer(unquoted_text))
    for word, next_word in zip(words, [*(match[0] for match in words[1:]), ""], strict=False):
        if _is_code(word[0]):
            is_name = True
        elif word.start() in sentence_starts:
            pair = word[0].casefold(), next_word.casefold()
            is_name = len(word[0]) > 2 and word[0].istitle() and next_word.istitle() and pair in known_pairs
        else:
            is_name = word[0][0].isupper() and word[0].casefold() in known_words
        if is_name:
            spans.append(word.span())
    merged_spans: list[Span] = []
    for start, end in sorted(spans):
        if merged_spans and text[merged_spans[-1][1] : start] == " ":
            start = merged_spans.pop()[0]
        merged_spans.append((start, end))
    return merged_spans


def _is_code(word: str) -> bool:
    """Match words such as BILLY, iPhone and A4, but not TV or T-shirt, which have translations."""
    if any(map(str.isdigit, word)):
        return word.isupper()
    return any(part[1:] != part[1:].lower() and len(part) > 3 for part in word.split("-"))
