"""`Verifier`: checks generated sentences against their image, removes unsupported clauses and composes a caption.

The constants were chosen on 192 validation photos of COCO and Flickr8k. This module imports no torch.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import count
from math import log
from typing import NamedTuple

import numpy as np

from cutline.generation.config import Verdict
from cutline.generation.presets import LabelConfig
from cutline.media.images import ImageSource, PictureError
from cutline.models.dual_encoder.embedder import ImageTextEmbedder, l2_normalize
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.process_memory import trim_heap
from cutline.runtime.session import Array
from cutline.text.parts_of_speech import tag_nouns, tag_verbs
from cutline.text.sentences import Sentence, normalize_word
from cutline.text.truncation import DANGLING_WORDS
from cutline.vision.backbone import EncoderConfig
from cutline.vision.store import ImageFeatures

VERIFIER_VERSION = 2
"""Increment it when the same replies give another caption or confidence."""
# A noun's evidence is a logit: its SigLIP similarity, its log-probability, and the fraction of other replies with it.
_SIMILARITY_WEIGHT, _LOG_PROB_WEIGHT, _SUPPORT_WEIGHT, _EVIDENCE_BIAS = 50.0, 0.5, 3.0, -3.4
_DEFAULT_LOG_PROB, _DEFAULT_SUPPORT = -0.7, 0.5  # For a backend without log-probabilities, and for a single reply.
_MIN_EVIDENCE = 0.5
_PARAGRAPH_PASSES = ((0.0, True), (0.0, False), (-1.0, False))
"""The minimum evidence of each pass over the sentences, and whether a sentence must have a new noun."""
_MIN_NEW_WORDS = 2
_FUNCTION_STEMS = frozenset(word.removesuffix("s") for word in (*DANGLING_WORDS, "there", "it", "he", "she", "they"))
_FACT_EVIDENCE, _UNREAD_TEXT_EVIDENCE = 3.0, -2.0
_MIN_WORDS = 5  # A shorter sentence has the least risk, but says too little.
_MIN_TEXT_LOG_PROB = log(0.6)
"""Without OCR, a quoted word or a number is kept only if the model generated it with at least this probability."""
_RISK_WEIGHT = 0.01  # Subtracted from a sentence's cosine similarity for each unit of its risk.
_QUOTATION_BONUS = 0.02  # At 224 pixels, SigLIP cannot read most text, and so undervalues a correct quotation.
_SPECIFICITY_WEIGHTS, _TRUTH_WEIGHTS, _MAX_CONFIDENCE_WORDS = (28.5, 0.14, -4.1), (0.47, 2.45), 16
_DOUBTFUL_CONFIDENCE, _DOUBTFUL_EVIDENCE = 0.72, -1.0
_LOGIT_SCALE = 100.0  # Near SigLIP's learned scale.
# These nouns name a position or a quantity, which SigLIP cannot look for.
_ABSTRACT_NOUNS = frozenset(
    re.findall(
        r"\S+",
        "background foreground front back top bottom side middle center centre left right corner edge distance group "
        "bunch pair couple lot number variety row line piece set kind type other one scene view area shot setting day "
        "air way part color close-up",
    )
)


class Subject(NamedTuple):
    """An image, its generated sentences, and what is known about it."""

    embedding: Array
    replies: Sequence[Sequence[Sentence]]
    facts: str = ""
    """Text from the user, whose words need no evidence."""
    visible_text: str | None = None
    """The text that OCR read. None if it did not run."""


@dataclass(frozen=True)
class CheckedSentence:
    sentence: Sentence
    evidence: dict[int, float]
    """By the index of each noun."""
    order: int
    """From 1, over all replies. A sentence that follows its predecessor in a paragraph keeps its antecedents."""
    is_opening: bool
    """Whether it is the first sentence of its reply."""
    has_unread_text: bool = False
    """Whether its main clause has a quotation or a number that failed its check."""

    @property
    def nouns(self) -> list[str]:
        return [_get_stem(self.sentence.words[index]) for index in sorted(self.evidence)]

    @property
    def risk(self) -> float:
        """The negative log of the estimated probability that every noun is in the image."""
        return float(np.logaddexp(0, -np.array([*self.evidence.values()])).sum())


class Verifier:
    def __init__(self, model: str, runtime: RuntimeConfig) -> None:
        self._embedder = ImageTextEmbedder(EncoderConfig(model), runtime, allows_int8_texts=True)
        self.revision = self._embedder.backbone.repository.revision

    def embed_images(self, images: Iterable[ImageSource]) -> Generator[ImageFeatures | PictureError]:
        return self._embedder.embed_images(images)

    def unload(self) -> None:
        """Return the memory of both encoders to the system. Their next use loads them again, in about a second."""
        self._embedder.unload()
        trim_heap()

    def warm_up(self, image: ImageSource) -> None:
        """Load both encoders and the noun tagger. `image` must miss the feature cache."""
        list(self.embed_images([image]))
        self._embedder.embed_uncached_texts(["a photo"])
        tag_nouns(["a", "photo"])

    @cached_property
    def _embed_descriptions(self) -> Callable[[tuple[str, ...]], Array]:
        return lru_cache(partial(self._embedder.embed_texts, quiet=True))

    def select_label(self, config: LabelConfig, embedding: Array) -> str:
        """The probabilities of a label's descriptions are summed."""
        descriptions = tuple(text for texts in config.values.values() for text in texts)
        logits = _LOGIT_SCALE * self._embed_descriptions(descriptions) @ l2_normalize(embedding)
        weights = np.exp(logits - logits.max())
        starts = np.cumsum([0, *map(len, config.values.values())])[:-1]
        probabilities = np.add.reduceat(weights, starts) / weights.sum()
        return list(config.values)[probabilities.argmax()] if probabilities.max() >= config.min_probability else ""

    def compose_captions(
        self, subjects: Sequence[Subject], paragraph_words: int = 0
    ) -> list[tuple[list[list[Sentence]], Verdict]]:
        """Return each subject's captions, best first, and the verdict on the first. Each subject has a sentence.

        With `paragraph_words`, the best sentence is followed by others up to that length, and is the only caption.
        """
        checked = self._check_nouns(subjects)
        openings = [_select_openings(sentences) for sentences in checked]
        embeddings = iter(self._embedder.embed_uncached_texts([str(s.sentence) for group in openings for s in group]))
        results = []
        for subject, sentences, group in zip(subjects, checked, openings, strict=True):
            similarities = np.array([next(embeddings) for _ in group]) @ l2_normalize(subject.embedding)
            scores = similarities - _RISK_WEIGHT * np.array([item.risk for item in group])
            scores += _QUOTATION_BONUS * np.array([bool(item.sentence.find_quotations()) for item in group])
            ranking = np.argsort(-scores, kind="stable")
            selected = [group[ranking[0]]]
            captions = [[group[index].sentence] for index in ranking]
            if paragraph_words:
                selected = _extend_paragraph(selected[0], sentences, paragraph_words)
                captions = [[item.sentence for item in selected]]
            results.append((captions, _create_verdict(selected, float(similarities[ranking[0]]))))
        return results

    def _check_nouns(self, subjects: Sequence[Subject]) -> list[list[CheckedSentence]]:
        sentences = {sentence for subject in subjects for reply in subject.replies for sentence in reply}
        noun_indices = {sentence: _find_head_nouns(sentence) for sentence in sentences}
        nouns = sorted({sentence.terms[index] for sentence, indices in noun_indices.items() for index in indices})
        embeddings = self._embedder.embed_texts([f"a photo of a {noun}." for noun in nouns], quiet=True)
        noun_embeddings = dict(zip(nouns, embeddings, strict=True))

        def check_subject(subject: Subject) -> Generator[CheckedSentence]:
            embedding, known_stems = l2_normalize(subject.embedding), set(map(_get_stem, subject.facts.split()))
            reply_stems = [{_get_stem(word) for item in reply for word in item.words} for reply in subject.replies]

            def compute_evidence(sentence: Sentence, index: int) -> float:
                stem, log_prob = _get_stem(sentence.words[index]), sentence.log_probs[index]
                other_count = len(reply_stems) - 1
                support_count = sum(stem in stems for stems in reply_stems) - 1
                evidence = (
                    _SIMILARITY_WEIGHT * float(noun_embeddings[sentence.terms[index]] @ embedding)
                    + _LOG_PROB_WEIGHT * (_DEFAULT_LOG_PROB if log_prob is None else log_prob)
                    + _SUPPORT_WEIGHT * (support_count / other_count if other_count else _DEFAULT_SUPPORT)
                    + _EVIDENCE_BIAS
                )
                return max(evidence, _FACT_EVIDENCE) if stem in known_stems else evidence

            orders = count(1)
            for reply in subject.replies:
                for position, sentence in enumerate(reply):
                    evidence = {index: compute_evidence(sentence, index) for index in noun_indices[sentence]}
                    yield _remove_unread_text(CheckedSentence(sentence, evidence, next(orders), not position), subject)

        return [list(check_subject(subject)) for subject in subjects]


def _find_head_nouns(sentence: Sentence) -> list[int]:
    """Return the index of the last noun of each compound, outside quotations."""
    quoted, terms = sentence.quoted_indices, sentence.terms
    is_noun = [*tag_nouns(sentence.words), False]
    return [
        index
        for index, term in enumerate(terms)
        if is_noun[index]
        and (not is_noun[index + 1] or terms[index + 1] in _ABSTRACT_NOUNS or sentence.words[index].endswith(","))
        and term.isascii()
        and term.replace("-", "").isalpha()
        and not (index in quoted or {term, _get_stem(term)} & _ABSTRACT_NOUNS)
    ]


def _find_unread_text(sentence: Sentence, subject: Subject) -> int | None:
    """Return the index of the first quotation or number that is not known to be in the image."""
    numbers = [range(index, index + 1) for index, word in enumerate(sentence.words) if re.search(r"\d", word)]
    known_text = f" {_normalize_text(f'{subject.facts} {subject.visible_text or ""}')} "
    for span in sorted([*sentence.find_quotations(), *numbers], key=lambda span: span.start):
        if f" {_normalize_text(' '.join(sentence.words[span.start : span.stop]))} " in known_text:
            continue
        log_probs = (sentence.log_probs[index] for index in span)
        if subject.visible_text is not None or any((value or 0) < _MIN_TEXT_LOG_PROB for value in log_probs):
            return span.start
    return None


def _remove_clause(item: CheckedSentence, index: int) -> CheckedSentence | None:
    if not (shortened := item.sentence.remove_clause(index)):
        return None
    # An inserted "and" moves the last words, so nouns are matched by their text.
    values = {item.sentence.terms[position]: value for position, value in item.evidence.items() if position < index}
    evidence = {position: values[term] for position, term in enumerate(shortened.terms) if term in values}
    return replace(item, sentence=shortened, evidence=evidence)


def _remove_unread_text(item: CheckedSentence, subject: Subject) -> CheckedSentence:
    if (index := _find_unread_text(item.sentence, subject)) is None:
        return item
    unread = replace(item, evidence=item.evidence | {index: _UNREAD_TEXT_EVIDENCE}, has_unread_text=True)
    return _remove_clause(item, index) or unread


def _remove_weak_nouns(item: CheckedSentence, min_evidence: float) -> CheckedSentence | None:
    """Return None if such a noun is in the main clause."""
    weak_indices = [index for index, value in item.evidence.items() if value < min_evidence]
    return _remove_clause(item, min(weak_indices)) if weak_indices else item


def _select_openings(sentences: Sequence[CheckedSentence]) -> list[CheckedSentence]:
    """Return the distinct first sentences, each also without its weakly supported clauses.

    SigLIP compares both versions, because a noun alone scores low when it names the setting and not the subject.
    """
    openings = [item for item in sentences if item.is_opening]
    openings = [item for item in openings if not item.has_unread_text] or openings
    openings += filter(None, [_remove_weak_nouns(item, _MIN_EVIDENCE) for item in openings])
    min_length = min(_MIN_WORDS, max(len(item.sentence) for item in openings) - 1)
    distinct: dict[tuple[str, ...], CheckedSentence] = {}
    for item in openings:
        if len(item.sentence) >= min_length:
            distinct.setdefault(tuple(item.sentence.terms), item)
    return list(distinct.values())


def _extend_paragraph(
    opening: CheckedSentence, sentences: Sequence[CheckedSentence], max_words: int
) -> list[CheckedSentence]:
    """Append the supported sentences that name something new and then, up to half of `max_words`, further details."""
    paragraph = [opening]
    for min_evidence, needs_new_noun in _PARAGRAPH_PASSES:
        for item in filter(None, (_remove_weak_nouns(item, min_evidence) for item in sentences)):
            word_count = sum(len(selected.sentence) for selected in paragraph)
            if not needs_new_noun and 2 * word_count >= max_words:
                break
            stems = {_get_stem(word) for selected in paragraph for word in selected.sentence.words}
            new_stems = set(map(_get_stem, item.sentence.words)) - stems - _FUNCTION_STEMS
            is_new = not new_stems.isdisjoint(item.nouns) if needs_new_noun else len(new_stems) >= _MIN_NEW_WORDS
            # The first sentence of another reply usually introduces the subject again.
            is_restatement = item.is_opening and bool(item.nouns) and item.nouns[0] in stems
            is_usable = any(tag_verbs(item.sentence.words)) and not (item.has_unread_text or is_restatement)
            if is_new and is_usable and word_count + len(item.sentence) <= max_words:
                terms = item.sentence.terms  # It replaces a sentence that it extends.
                paragraph[1:] = [s for s in paragraph[1:] if s.sentence.terms != terms[: len(s.sentence)]]
                paragraph.append(item)
    return sorted(paragraph, key=lambda item: 0 if item is opening else item.order)


def _create_verdict(selected: Sequence[CheckedSentence], similarity: float) -> Verdict:
    """The confidence is the product of two logistic models: that the caption is specific, and that it is true."""
    nouns = [(value, item.sentence, index) for item in selected for index, value in item.evidence.items()]
    evidence, sentence, index = min(nouns, key=lambda noun: noun[0], default=(0.0, None, 0))
    word_count = min(len(selected[0].sentence), _MAX_CONFIDENCE_WORDS)
    logits = np.dot(_SPECIFICITY_WEIGHTS, (similarity, word_count, 1)), np.dot(_TRUTH_WEIGHTS, (evidence, 1))
    confidence = float(np.prod(1 / (1 + np.exp(-np.array(logits)))))
    is_doubtful = confidence < _DOUBTFUL_CONFIDENCE or evidence < _DOUBTFUL_EVIDENCE
    return Verdict(confidence, is_doubtful, sentence.get_phrase(index) if sentence else None)


def _get_stem(word: str) -> str:
    return normalize_word(word).removesuffix("s")


def _normalize_text(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
