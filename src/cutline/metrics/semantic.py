"""Embedding-based caption metrics. Each returns one score per image, not multiplied by 100.

Image and candidate embeddings are (images, dimensions). The references of one image are (references, dimensions).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.metrics.statistics import FloatArray

type Embeddings = NDArray[np.floating[Any]]
# The scale is that of CLIPScore (Hessel et al. 2021). SigLIP 2 gives unrelated captions cosine similarities around
# zero, which CLIPScore's lower bound of 0 would tie. About 0.1% of Flickr8k's validation pairs are below this bound.
_SCALE, _MIN_COSINE = 2.5, -0.15
_MAX_SIMILARITY_COUNT = 8_000_000
_TIE_TOLERANCE = 1e-5  # Above the rounding error of a float32 dot product, which can differ between equal columns.


def compute_siglip_score(images: Embeddings, candidates: Embeddings) -> FloatArray:
    """Return the reference-free image-caption similarity."""
    cosines: FloatArray = (_l2_normalize(images) * _l2_normalize(candidates)).sum(axis=1)
    return _SCALE * np.maximum(cosines - _MIN_COSINE, 0)


def compute_ref_siglip_score(
    siglip_scores: FloatArray, candidates: Embeddings, references: Sequence[Embeddings]
) -> FloatArray:
    """Return the harmonic mean of `siglip_scores` and the similarity to the nearest reference, as in RefCLIPScore."""
    pairs = zip(candidates, references, strict=True)
    nearest = np.array(
        [compute_similarity_matrix(candidate, group)[0, 1:].max(initial=0) for candidate, group in pairs]
    )
    return np.asarray(2 * siglip_scores * nearest / np.maximum(siglip_scores + nearest, 1e-12))


def compute_sentence_similarity(candidates: Embeddings, references: Sequence[Embeddings]) -> FloatArray:
    """Return the cosine similarity between each candidate and the mean of its normalized references."""
    return np.asarray((_l2_normalize(candidates) * _compute_centroids(references)).sum(axis=1))


def compute_self_retrieval(
    candidates: Embeddings, references: Sequence[Embeddings], image_indices: Sequence[int]
) -> FloatArray:
    """Return 1 for each candidate that is more similar to its own image's references than to any other's, else 0.

    `image_indices` gives each candidate's index in `references`. The similarity is `compute_sentence_similarity`.
    """
    centroids = _compute_centroids(references).astype(np.float32)
    batch_size, results = max(1, _MAX_SIMILARITY_COUNT // len(centroids)), []
    for start in range(0, len(candidates), batch_size):
        batch = slice(start, start + batch_size)
        cosines = _l2_normalize(candidates[batch]).astype(np.float32) @ centroids.T  # (batch, images)
        own_cosines = cosines[np.arange(len(cosines)), image_indices[batch]]
        results.append((cosines >= own_cosines[:, None] - _TIE_TOLERANCE).sum(axis=1) == 1)
    return np.concatenate(results).astype(np.float64)


def compute_meaning_score(siglip_scores: FloatArray, sentence_similarities: FloatArray) -> FloatArray:
    """Return the unweighted mean of the two scores, which have similar variance on unrelated captions."""
    return (siglip_scores + sentence_similarities) / 2


def compute_similarity_matrix(candidate: Embeddings, references: Embeddings) -> FloatArray:
    """Return the pairwise cosine similarities of a candidate and its references. The candidate has index 0."""
    vectors = _l2_normalize(np.vstack([candidate, references]))
    return vectors @ vectors.T


def _compute_centroids(references: Sequence[Embeddings]) -> FloatArray:
    return _l2_normalize(np.array([_l2_normalize(group).mean(axis=0) for group in references]))


def _l2_normalize(vectors: Embeddings) -> FloatArray:
    float64_vectors = vectors.astype(np.float64)
    return np.asarray(float64_vectors / np.maximum(np.linalg.norm(float64_vectors, axis=-1, keepdims=True), 1e-12))
