"""Rejects the degenerate candidates of any backend: literal escape sequences, and repetition loops."""

import re
from collections import Counter
from dataclasses import replace

from cutline.backends.base import BackendResult
from cutline.errors import format_parameter
from cutline.media.images import PictureError

_ESCAPE_SEQUENCE = re.compile(r"\\[nrt]\s*")
_ESCAPE_SEQUENCE_RUN = re.compile(rf"(?:{_ESCAPE_SEQUENCE.pattern}){{3}}")
_WORD = re.compile(r"\w(?:.*\w)?")  # A token without the punctuation around it
# A loop is a phrase that directly follows itself, for at least this many repeated words.
_MIN_LOOP_WORDS, _MAX_LOOP_PERIOD = 4, 50
# Descriptions legitimately repeat shorter phrases, such as "side of the image".
_PHRASE_WORDS, _MAX_PHRASE_COUNT = 6, 2
# For scripts without spaces, and loops inside a word.
_CHARACTER_LOOP = re.compile(r"(\S{1,30}?)\1{2,}")
_MIN_LOOP_CHARACTERS = 24


def reject_degenerate_candidates(
    result: BackendResult | PictureError, accepts_prompt: bool
) -> BackendResult | PictureError:
    """Return `result` without its degenerate candidates, and with the reason if it has no other."""
    if isinstance(result, PictureError) or not any(candidate.text for candidate in result.candidates):
        return result
    reasons = [describe_degeneration(candidate.text) for candidate in result.candidates]
    if all(reasons):
        options = " or ".join(map(format_parameter, ("prompt", "model") if accepts_prompt else ("model",)))
        message = f"the model's output is degenerate: it {reasons[0]}. Try another {options}"
        return replace(result, candidates=(), rejection_reason=message)
    pairs = zip(result.candidates, reasons, strict=True)
    return replace(result, candidates=[candidate for candidate, reason in pairs if not reason])


def describe_degeneration(text: str) -> str | None:
    """Return the reason that `text` is degenerate, as the predicate of a sentence, or None if it is not."""
    has_only_escapes = _ESCAPE_SEQUENCE.search(text) and not _WORD.search(_ESCAPE_SEQUENCE.sub("", text))
    if has_only_escapes or not text.strip(" .,;:"):
        return "contains no words"
    if _ESCAPE_SEQUENCE_RUN.search(text):
        return "repeats a literal escape sequence"
    words = [match[0] for token in text.casefold().split() if (match := _WORD.search(token))]
    phrase = _find_word_loop(words) or _find_recurring_phrase(words) or _find_character_loop(text)
    return f"repeats {phrase!r}" if phrase else None


def _find_word_loop(words: list[str]) -> str | None:
    for period in range(1, min(len(words) // 2, _MAX_LOOP_PERIOD) + 1):
        repeated_count = 0
        for index in range(period, len(words)):
            repeated_count = repeated_count + 1 if words[index] == words[index - period] else 0
            if repeated_count >= _MIN_LOOP_WORDS and repeated_count % period == 0:
                start = index + 1 - repeated_count
                return " ".join(words[start : start + period])
    return None


def _find_recurring_phrase(words: list[str]) -> str | None:
    counts = Counter(" ".join(words[start : start + _PHRASE_WORDS]) for start in range(len(words) - _PHRASE_WORDS + 1))
    return next((phrase for phrase, count in counts.items() if count > _MAX_PHRASE_COUNT), None)


def _find_character_loop(text: str) -> str | None:
    """A repeated unit without a letter is no loop: it can be a table's rule or part of a number."""
    units = (match[1] for match in _CHARACTER_LOOP.finditer(text) if len(match[0]) >= _MIN_LOOP_CHARACTERS)
    return next((unit for unit in units if any(map(str.isalpha, unit))), None)
