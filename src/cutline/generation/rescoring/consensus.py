"""The rescorer `consensus`: minimum Bayes risk selection, which prefers the caption most similar to the others."""

from collections import Counter
from collections.abc import Sequence
from math import hypot

import numpy as np

from cutline.generation.rescoring.base import Candidates
from cutline.metrics.corpus import MAX_NGRAM_ORDER
from cutline.metrics.tokenizers import tokenize_characters


class ConsensusRescorer:
    """Scores a caption by its expected similarity to the candidates, under the softmax of their search scores.

    Similarity is CIDEr's n-gram cosine without the IDF weights, which would depend on other images.
    """

    def score(self, batch: Sequence[Candidates]) -> list[list[float]]:
        return [_compute_expected_similarities(candidates.texts, np.array(candidates.scores)) for candidates in batch]


def _compute_expected_similarities(texts: Sequence[str], scores: np.ndarray) -> list[float]:
    weights = np.exp(scores - scores.max())
    vectors = [_build_ngram_vector(tokenize_characters(text).split()) for text in texts]
    mean_vector: dict[tuple[str, ...], float] = {}
    for vector, probability in zip(vectors, (weights / weights.sum()).tolist(), strict=True):
        for ngram, value in vector.items():
            mean_vector[ngram] = mean_vector.get(ngram, 0.0) + probability * value
    return [sum(value * mean_vector[ngram] for ngram, value in vector.items()) / MAX_NGRAM_ORDER for vector in vectors]


def _build_ngram_vector(words: list[str]) -> dict[tuple[str, ...], float]:
    """Return n-gram counts, L2-normalized within each order."""
    vector: dict[tuple[str, ...], float] = {}
    for order in range(1, MAX_NGRAM_ORDER + 1):
        counts = Counter(zip(*(words[start:] for start in range(order)), strict=False))
        norm = hypot(*counts.values())
        vector |= {ngram: count / norm for ngram, count in counts.items()}
    return vector
