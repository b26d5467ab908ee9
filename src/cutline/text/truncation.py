"""Truncate a caption at a sentence or phrase boundary."""

import re

DANGLING_WORDS = (
    *("a", "an", "the", "and", "or", "but", "of", "with", "in", "on", "at", "to", "for", "from", "by", "into", "as"),
    *("its", "his", "her", "their", "is", "are", "while", "that", "which", "who"),
)
"""English function words that cannot end a phrase."""
_INCOMPLETE_ENDINGS = (*DANGLING_WORDS, "next", "close", "front")  # What remains of "next to" or "in front of"

_SENTENCE_END = re.compile(r"""(?<=[\w)]{3})[.!?]["”)]?(?=\s|$)|[。！？]""")  # noqa: RUF001 (full-width marks)
_PHRASE_START = re.compile(rf"[,;:、，]|\s+(?:{'|'.join(DANGLING_WORDS)})(?=\s|$)")  # noqa: RUF001


def trim_incomplete_phrase(text: str) -> str:
    """Trim truncated `text` to its last complete sentence or, if it has none, to its last complete phrase."""
    if sentence_ends := list(_SENTENCE_END.finditer(text)):
        return text[: sentence_ends[-1].end()]
    phrase_starts = list(_PHRASE_START.finditer(text))
    words = (text[: phrase_starts[-1].start()] if phrase_starts else text.rsplit(" ", 1)[0]).split(" ")
    while len(words) > 1 and words[-1] in _INCOMPLETE_ENDINGS:
        words.pop()
    return " ".join(words).rstrip(",;: ") or text


def truncate_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters at a sentence or phrase end, keeping a final period if it fits."""
    if len(text) <= max_length:
        return text
    # One extra character shows whether the last word or sentence is complete.
    truncated = trim_incomplete_phrase(text[: max_length + 1] + "\u2026")[:max_length].rstrip()
    return (
        f"{truncated}."
        if text.endswith(".") and truncated[-1:].isalnum() and len(truncated) < max_length
        else truncated
    )
