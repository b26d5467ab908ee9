"""Tokenizes texts and queries for full-text search."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_TERMS = 32
_STOP_WORDS = frozenset(
    "a an the and or of in on at to for from with by as into is are was were be it its this that these those there "  # noqa: SIM905
    "his her their my our some while photo photos picture pictures image images".split()
)
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")
_POSSESSIVE = re.compile(r"(?<=\w)['\u2019]s\b")
# A hash in a file name stays whole, or runs of its letters would match words such as "bed" and "face".
_TOKEN = re.compile(r"\b[0-9a-f]{8,}\b|\d+|[^\s\d]+")
_WORD = re.compile(r"[^\s,;\u3001\uff0c]+")
_PLURAL_ENDINGS = (("", "s"), ("y", "ies"), *((ending, f"{ending}es") for ending in ("s", "x", "z", "o", "ch", "sh")))


class _CharacterMap(dict[int, str]):
    """A lazily filled table for `str.translate`."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if category == "Cf":  # Such as a soft hyphen.
            replacement = ""
        elif category[0] not in "LMN":
            replacement = " "
        elif unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
            replacement = f" {character} "
        else:
            replacement = re.sub(r"[\u0300-\u036f\ufe00-\ufe0f]", "", unicodedata.normalize("NFD", character))
        self[code_point] = replacement
        return replacement


_CHARACTER_MAP = _CharacterMap()


def tokenize_text(text: str) -> list[str]:
    """Return the runs of letters and of digits, without case and accents.

    In scripts that do not separate words, each character is a token, so that a word is found as a phrase.
    """
    return _TOKEN.findall(_POSSESSIVE.sub("", unicodedata.normalize("NFKC", text).casefold()).translate(_CHARACTER_MAP))


class Term(NamedTuple):
    """A word or a quoted phrase of a query."""

    spellings: tuple[str, ...]
    """The token sequences that match, each joined by spaces."""

    @classmethod
    def from_phrase(cls, phrase: str) -> Term:
        return cls((" ".join(tokenize_text(phrase)),))

    @property
    def expression(self) -> str:
        """The term in FTS5's query syntax. Tokens contain no punctuation, so they cannot end the quoted string."""
        return " OR ".join(f'"{spelling}"' for spelling in self.spellings)

    def occurs_in(self, tokens: Sequence[str]) -> bool:
        text = f" {' '.join(tokens)} "
        return any(f" {spelling} " in text for spelling in self.spellings)


def parse_terms(text: str) -> list[Term]:
    """Return the distinct words of `text`, without stop words. Of more than `MAX_TERMS`, the longest are kept."""
    words = dict.fromkeys(" ".join(tokenize_text(word)) for word in _WORD.findall(text))
    content_words = sorted((word for word in words if word and word not in _STOP_WORDS), key=len, reverse=True)
    return [Term((word, *_inflect_word(word))) for word in content_words[:MAX_TERMS]]


def _inflect_word(word: str) -> Iterable[str]:
    """Yield the regular English plurals and singulars that `word` may have."""
    for singular, plural in _PLURAL_ENDINGS if word.isascii() and word.isalpha() else ():
        for ending, replacement in ((singular, plural), (plural, singular)):
            if word.endswith(ending) and min(len(word), len(form := word.removesuffix(ending) + replacement)) > 2:
                yield form
