"""Scores how well each image's texts match a query, as a bonus that is added to its similarity score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cutline.retrieval.query import TextQuery
from cutline.retrieval.terms import Term, parse_terms
from cutline.retrieval.text_index import TextIndex
from cutline.runtime.session import Array

_MIN_COVERAGE = 0.3
_COMPLETE_BONUS = 1.01  # More than the range of the similarities, so these images come first.
_PARTIAL_WEIGHTS = {2: 0.7, 3: 0.3}
"""By the number of terms. A short query's word is often a name, but a sentence shares words with many captions."""
_ADJACENCY_BONUS = 0.1


class TextScores(NamedTuple):
    terms: list[Term]
    """The query's words and quoted phrases that some image has."""
    coverage: Array  # (images,): the fraction of the query's terms in each image's texts, weighted by rarity
    bonuses: Array  # (images,): multiples of the range of the similarity scores; -inf if a quoted phrase is missing
    has_phrases: bool
    """Whether some image has all the quoted phrases. If none has, no image gets a bonus or is excluded."""


def score_texts(index: TextIndex, query: TextQuery, names: Sequence[str]) -> TextScores:
    """Terms are weighted by inverse document frequency, so a term that no image has weighs the most."""
    phrases = [Term.from_phrase(phrase) for phrase in query.phrases]
    words = parse_terms(query.unquoted_text)
    indices_by_term = {term: index.find_images(term, names) for term in (*phrases, *words)}
    weights, phrase_counts = np.zeros((2, len(names)), np.float32)
    total_weight = 1e-9
    for term, indices in indices_by_term.items():
        weight = float(np.log((len(names) + 1) / max(len(indices), 1)))
        weights[indices] += weight
        phrase_counts[indices] += term in phrases
        total_weight += weight
    has_phrases = phrase_counts == len(set(phrases))
    coverage = np.where(has_phrases, np.round(weights / total_weight, 5), 0)
    coverage[(coverage < _MIN_COVERAGE) & (phrase_counts == 0)] = 0
    bonuses = np.where(coverage == 1, _COMPLETE_BONUS, _PARTIAL_WEIGHTS.get(len(indices_by_term), 0) * coverage**2)
    if len(words) > 1 and not phrases and (coverage == 1).any():
        bonuses[index.find_images(Term.from_phrase(query.unquoted_text), names)] += _ADJACENCY_BONUS
    if has_phrases.any():
        bonuses[~has_phrases] = -np.inf
    terms = [term for term, indices in indices_by_term.items() if len(indices)]
    return TextScores(terms, coverage, bonuses, bool(has_phrases.any()))
