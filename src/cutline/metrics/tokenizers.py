"""The tokenizers for scoring, and the selection of one from the references."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from cutline.metrics.ptb import tokenize_ptb

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_MAX_UNSPACED_FRACTION = 0.05
_MAX_NON_ENGLISH_FRACTION = 0.2


def tokenize_characters(text: str) -> str:
    """Split unspaced scripts into characters with their combining marks. Other text is tokenized as PTB."""
    tokens: list[str] = []
    pieces = re.split(f"({UNSPACED_CHARACTER.pattern})", unicodedata.normalize("NFKC", text))
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            tokens += tokenize_ptb(piece).split()
        elif unicodedata.category(piece)[0] == "M" and tokens:
            tokens[-1] += piece
        else:
            tokens.append(piece)
    return " ".join(token for token in tokens if token.isascii() or unicodedata.category(token[0])[0] != "P")


def tokenize_words(text: str) -> str:
    """Return the case-folded runs of letters, marks and digits. No rule depends on the language."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_WORD_CHARACTERS).split())


class _WordCharacterTable(dict[int, str]):
    """A `str.translate` table that removes format characters such as the soft hyphen, and blanks other non-letters."""

    def __missing__(self, code_point: int) -> str:
        category = unicodedata.category(chr(code_point))
        return self.setdefault(code_point, chr(code_point) if category[0] in "LMN" else " " * (category != "Cf"))


_WORD_CHARACTERS = _WordCharacterTable()


def tokenize_whitespace(text: str) -> str:
    """Normalize the whitespace of pretokenized text."""
    return " ".join(text.split())


TOKENIZERS: dict[str, Callable[[str], str]] = {
    "ptb": tokenize_ptb,
    "words": tokenize_words,
    "characters": tokenize_characters,
    "spaces": tokenize_whitespace,
}


def select_tokenizer(references: Sequence[Sequence[str]]) -> str:
    """Select by the references only, so all systems are tokenized alike. The thresholds ignore foreign names."""
    texts = [text for group in references for text in group]
    unspaced_count = sum(1 for text in texts if not text.isascii() and UNSPACED_CHARACTER.search(text))
    if unspaced_count > _MAX_UNSPACED_FRACTION * len(texts):
        return "characters"
    return "words" if sum(map(_has_non_english_word, texts)) > _MAX_NON_ENGLISH_FRACTION * len(texts) else "ptb"


def _has_non_english_word(text: str) -> bool:
    """A word in uppercase does not count, because it is usually a product name."""
    words = () if text.isascii() else unicodedata.normalize("NFC", text).split()
    return any(not word.isupper() and any(c.isalpha() and not c.isascii() for c in word) for word in words)
