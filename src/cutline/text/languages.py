"""BCP 47 language tags, validated and named with Unicode's CLDR data, and language detection."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple, Self

from cutline.errors import CutlineError, format_parameter
from cutline.metrics.tokenizers import tokenize_words

_SPECIAL_CODES = ("und", "mul", "zxx")  # Undetermined, multiple, and no language


class Language(NamedTuple):
    code: str
    """The shortest ISO 639 code."""
    script: str | None = None
    region: str | None = None

    @classmethod
    def parse(cls, tag: str) -> Self | None:
        """Accept forms such as `de`, `deu`, `pt_BR` and `zh-Hant`. Return None if a subtag is unknown."""
        from babel.core import Locale, get_global, parse_locale

        if not re.fullmatch(r"[\w-]+", tag):
            return None
        with suppress(ValueError):
            code, region, script, *variants = parse_locale(tag.replace("-", "_"))
            code, alias_region, alias_script, *_ = parse_locale(get_global("language_aliases").get(code, code))
            language, names = cls(code, script or alias_script, region or alias_region), Locale("en")
            subtags = zip(language, (names.languages, names.scripts, names.territories), strict=True)
            if not any(variants) and code not in _SPECIAL_CODES and all(not s or s in known for s, known in subtags):
                return language
        return None

    @property
    def name(self) -> str:
        """The English name, such as `Portuguese (Brazil)`."""
        from babel import Locale

        names = Locale("en")
        details = ", ".join(filter(None, (names.scripts.get(self.script), names.territories.get(self.region))))
        return str(names.languages[self.code]) + f" ({details})" * bool(details)

    @property
    def effective_script(self) -> str | None:
        """The script subtag, or else the usual script of the language in its region."""
        from babel.core import get_global, parse_locale

        likely_subtags = get_global("likely_subtags")
        locale = likely_subtags.get(f"{self.code}_{self.region}") or likely_subtags.get(self.code)
        return self.script or (parse_locale(locale)[2] if locale else None)

    def matches(self, other: Language) -> bool:
        """Whether both have the same language and script. Regions are ignored."""
        return (self.code, self.effective_script) == (other.code, other.effective_script)

    def __str__(self) -> str:
        return "-".join(filter(None, self))


ENGLISH = Language("en")


def resolve_language(tag: str | None, translator: object = None) -> Language | None:
    """Validate the options `language` and `translator`."""
    if tag is None:
        if translator is not None:
            raise CutlineError(f"{format_parameter('translator')} needs {format_parameter('language')}, such as de.")
        return None
    if not (isinstance(tag, str) and (language := Language.parse(tag))):
        raise CutlineError(
            f"{format_parameter('language')} must be a language code such as de, ja or pt-BR, not {tag!r}."
        )
    return language


def is_english(texts: Iterable[str]) -> bool:
    """Check for function words or, because titles and keywords have few, for words in TextBlob's English lexicon."""
    words = [word for text in texts for word in tokenize_words(text).split()]
    if sum(word in ("the", "with", "and") for word in words) >= 0.05 * len(words):
        return True
    words = [word for word in words if not word.isascii() or (word.isalpha() and len(word) > 2)]
    return sum(word in _load_english_words() for word in words) >= 0.7 * len(words)


def detect_language(texts: Sequence[str]) -> Language | None:
    """Return the language of a collection of captions. Titles and codes can be mistaken for another language."""
    if is_english(texts):
        return ENGLISH
    import py3langid

    return Language.parse(py3langid.classify(" ".join(texts))[0])


@cache
def _load_english_words() -> set[str]:
    """Read the file directly, because importing TextBlob imports NLTK, which takes seconds."""
    lexicon = distribution("textblob").locate_file("textblob/en/en-lexicon.txt").read_text(encoding="utf-8")
    return {line.partition(" ")[0] for line in lexicon.splitlines()}
