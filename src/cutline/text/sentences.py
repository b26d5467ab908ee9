"""`Sentence`: generated English text as words with log-probabilities, from which a clause can be removed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

from cutline.text.parts_of_speech import tag_nouns, tag_verbs
from cutline.text.truncation import DANGLING_WORDS

_MIN_WORDS = 2
_MEDIUM = r"(?:image|picture|photo|photograph)"
# "has" is removed only before a noun phrase that is complete without the subject. That excludes "has been cropped",
# "has a dog in it" and "has a border and shows a dog".
_HAS = (
    r"(?:has|contains|includes)(?= (?:an?|some|several|many|multiple|two|three|four|five|six|\d+) )"
    r"(?!.* (?:in|on|to) it\b)"
    r"(?!.* (?:and|but) (?:also|is|was|has|shows|depicts|features|contains|includes|appears|looks) )"
)
_LEAD_IN = re.compile(
    rf"(?:alt(?: text)?: |caption: )?(?:(?:in )?th(?:e|is) {_MEDIUM},? "
    r"(?:(?:we|i|you) can see|there (?:is|are)|shows|depicts|features|captures|displays|presents|is(?: of)?"
    rf"|(?:also )?{_HAS}) "
    rf"|in (?:th(?:e|is) {_MEDIUM}|an? \w+ setting), )?(?:an? {_MEDIUM} (?:of|shows) )?",
    re.IGNORECASE,
)
_VIEWER = re.compile(r"(?<!\S)(?:we|i) can (also )?see(?= \S)", re.IGNORECASE)
_MARKDOWN = re.compile(r"^(?:#+|[-•])$|\*+|`+|^_+|_+$")
_HEADING_END = re.compile(r"(?::\*\*|\*\*:)$")  # As in "**Chair**: The chair is red."
_SENTENCE_END = re.compile(r"""(?<!\b[A-Z])(?<!\b(?:St|Mt|Mr|Ms|Dr|Jr|No|vs))(?<!\bMrs)[.!?]["”)]?$""")
_QUOTE = re.compile(r'["“”]')
_CLAUSE_STARTS = frozenset(
    re.findall(
        r"\w+",
        "and or but while with without that which who where whose as because in on at near next beside behind under "
        "above below over across along against around through towards toward from by into inside outside during for "
        "wearing holding featuring including surrounded reading saying titled labeled labelled named called",
    )
)
_WORDS_BEFORE_CLAUSE = frozenset(
    (*DANGLING_WORDS, *_CLAUSE_STARTS, "be", "has", "have", "can", "what", "there", "also", "front", "way")
)
_SUBORDINATORS = frozenset(("while", "as", "where", "which", "who", "that", "one"))
_COPULAS = frozenset(("is", "are"))
_OBJECT_PRONOUNS = frozenset(("him", "it", "them", "other", "himself", "herself"))
_DETERMINERS = frozenset(("a", "an", "the", "his", "her", "its", "their", "some", "several", "two", "three"))


@dataclass(frozen=True)
class Sentence:
    words: tuple[str, ...]
    """With their punctuation, except for the final period."""
    log_probs: tuple[float | None, ...]
    """For each word. None if the model reports none."""

    def __str__(self) -> str:
        return " ".join(self.words)

    def __len__(self) -> int:
        return len(self.words)

    @property
    def terms(self) -> list[str]:
        return list(map(normalize_word, self.words))

    def find_quotations(self) -> list[range]:
        """Return the word indices of each quotation. One that is not closed extends to the end."""
        spans, start = [], None
        for index, word in enumerate(self.words):
            for _ in _QUOTE.findall(word):
                if start is not None:
                    spans.append(range(start, index + 1))
                start = index if start is None else None
        return spans if start is None else [*spans, range(start, len(self))]

    @property
    def quoted_indices(self) -> set[int]:
        return {index for span in self.find_quotations() for index in span}

    def get_phrase(self, index: int) -> str:
        """Return the noun phrase that ends with the word at `index`."""
        start, terms = index, self.terms
        while (
            start > max(0, index - 3)
            and terms[start] not in _DETERMINERS
            and (terms[start - 1] in _DETERMINERS or terms[start - 1] not in {*_WORDS_BEFORE_CLAUSE, "of"})
            and not self.words[start - 1].endswith(",")
        ):
            start -= 1
        return " ".join(self.words[start : index + 1]).rstrip(",;:")

    def remove_clause(self, index: int) -> Sentence | None:
        """Remove the clause with the word at `index`, and all later ones. Return None if that is the main clause."""
        terms, quotations = self.terms, self.find_quotations()
        quoted = {position for span in quotations for position in span[1:]}
        for end in range(index, _MIN_WORDS - 1, -1):
            follows_break = self.words[end - 1].endswith((",", ";", ":")) or any(end == s.stop for s in quotations)
            if end not in quoted and (follows_break or terms[end] in _CLAUSE_STARTS) and self._is_complete(end):
                return self._truncate(end)
        return None

    def _is_complete(self, end: int) -> bool:
        """Whether the first `end` words end with a noun or a quotation, and leave no clause without its verb."""
        words, terms = self.words[:end], self.terms[:end]
        ends_with_noun = tag_nouns(words)[-1] and terms[-1] not in _WORDS_BEFORE_CLAUSE and terms[-2] not in _COPULAS
        if not (ends_with_noun or terms[-1] in _OBJECT_PRONOUNS or _QUOTE.search(words[-1][1:])):
            return False
        if any(word.endswith(":") for word in words[:-1]):  # A list would lack some of the items that it announces.
            return False
        clause_starts = [index for index, term in enumerate(terms) if term in _SUBORDINATORS]
        if terms[0] in _CLAUSE_STARTS:  # An opening phrase such as "In a park," is followed by the main clause.
            commas = [index for index, word in enumerate(words[:-1]) if word.endswith(",")]
            return bool(commas) and any(tag_verbs(words)[max(commas[0], *clause_starts, 0) :])
        return not clause_starts or any(tag_verbs(words)[clause_starts[-1] :])

    def _truncate(self, end: int) -> Sentence:
        """A list that loses its last items gets a new "and"."""
        words, log_probs = [*self.words[: end - 1], self.words[end - 1].rstrip(",;:")], list(self.log_probs[:end])
        commas = [index for index, word in enumerate(words) if word.endswith(",")]
        is_list = self.words[end - 1].endswith(",") and commas and end - commas[-1] <= 4
        if is_list and _WORDS_BEFORE_CLAUSE.isdisjoint(set(self.terms[commas[-1] + 1 : end]) - _DETERMINERS):
            words[commas[-1] : commas[-1] + 1] = words[commas[-1]].rstrip(","), "and"
            log_probs.insert(commas[-1] + 1, 0.0)
        return Sentence(tuple(words), tuple(log_probs))


def parse_sentences(text: str, word_log_probs: Sequence[float] = ()) -> Iterator[Sentence]:
    """Yield the sentences of `text`, without Markdown and without openings such as "The image shows"."""
    words, log_probs = list[str](), list[float | None]()
    pairs = list(zip(text.split(), word_log_probs or repeat(None), strict=False))
    for index, (raw_word, log_prob) in enumerate(pairs):
        is_list_marker = not words and index < len(pairs) - 1 and re.fullmatch(r"\d\d?[.)]", raw_word)
        if word := "" if is_list_marker else _MARKDOWN.sub("", raw_word):
            words.append(word)
            log_probs.append(log_prob)
        if _HEADING_END.search(raw_word):
            words, log_probs = [], []
        is_in_quotation = len(_QUOTE.findall(" ".join(words))) % 2
        if words and (index == len(pairs) - 1 or (_SENTENCE_END.search(word) and not is_in_quotation)):
            lead_in = _LEAD_IN.match(" ".join(words))
            start = len(lead_in[0].split()) if lead_in else 0
            words[-1] = words[-1].removesuffix(".")
            if any(map(normalize_word, words[start:])):
                yield _remove_viewer(Sentence(tuple(words[start:]), tuple(log_probs[start:])))
            words, log_probs = [], []


def _remove_viewer(sentence: Sentence) -> Sentence:
    """Replace each "we can see" with "there is" or "there are"."""
    if not (match := _VIEWER.search(text := str(sentence))):
        return sentence
    start, end = len(text[: match.start()].split()), len(text[: match.end()].split())
    words = ["there", "is" if sentence.terms[end] in ("a", "an", "the") else "are", *["also"] * bool(match[1])]
    log_probs = (*sentence.log_probs[:start], *[0.0] * len(words), *sentence.log_probs[end:])
    return _remove_viewer(Sentence((*sentence.words[:start], *words, *sentence.words[end:]), log_probs))


def find_phrase(sentence: Sentence, phrases: Sequence[str]) -> int | None:
    """Return the index of the first word outside a quotation at which one of `phrases` begins."""
    terms, quoted = sentence.terms, sentence.quoted_indices
    patterns = [list(map(normalize_word, phrase.split())) for phrase in phrases]
    indices = (index for index in range(len(terms)) if index not in quoted)
    return next((i for i in indices if any(terms[i : i + len(pattern)] == pattern for pattern in patterns)), None)


def limit_words(sentence: Sentence, max_words: int) -> Sentence:
    """Remove trailing clauses or, if the main clause is too long, trailing words."""
    if len(sentence) <= max_words:
        return sentence
    if (shortened := sentence.remove_clause(max_words)) and len(shortened) <= max_words:
        return shortened
    end = max_words
    while end > 1 and sentence.terms[end - 1] in _WORDS_BEFORE_CLAUSE:
        end -= 1
    return Sentence((*sentence.words[: end - 1], sentence.words[end - 1].rstrip(",;:")), sentence.log_probs[:end])


def format_sentence(text: str) -> str:
    """Capitalize `text`, and end it with a period."""
    is_terminated = re.search(r"""[.!?…。！？।]["”)]?$""", text)  # noqa: RUF001 (full-width marks)
    is_brand = text[1:2].isupper()  # Such as "iPhone"
    return (text[:1] if is_brand else text[:1].upper()) + text[1:] + ("" if is_terminated else ".")


def truncate_words(text: str, max_words: int) -> str:
    """Keep the sentences that fit into `max_words`, or else the beginning of the first."""
    words = text.split()
    if len(words) <= max_words:
        return text
    if ends := [index for index, word in enumerate(words[:max_words], 1) if _SENTENCE_END.search(word)]:
        return " ".join(words[: ends[-1]])
    shortened = limit_words(Sentence(tuple(words), (None,) * len(words)), max_words)
    return f"{shortened}{'.' * text.endswith('.')}"


def normalize_word(word: str) -> str:
    return re.sub(r"^\W+|(?:['\u2019]s)?\W*$", "", word.casefold())
