"""Image-text retrieval metrics. In a tie, the relevant item ranks last."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

RANK_CUTOFFS = (1, 5, 10)
DISTRACTOR_COUNT = 100


def build_relevance_matrix[T: Hashable](texts: Sequence[Iterable[T]]) -> tuple[list[T], NDArray[np.bool_]]:
    """Given each image's texts, return the distinct texts and the (images, texts) relevance matrix."""
    columns: dict[T, int] = {}
    column_indices = [[columns.setdefault(text, len(columns)) for text in image_texts] for image_texts in texts]
    relevance = np.zeros((len(column_indices), len(columns)), bool)
    for row, indices in zip(relevance, column_indices, strict=True):
        row[indices] = True
    return list(columns), relevance


def compute_retrieval_metrics(scores: NDArray[Any], relevance: NDArray[np.bool_]) -> dict[str, float]:
    """Return image-to-text (`i2t`) and text-to-image (`t2i`) metrics in percent. Both arguments are (images, texts).

    `i2t_r5` is recall at 5: the queries that have a relevant item in the top 5 of the whole gallery.

    `i2t_rank5` is the relevant items that rank in the top 5 against 100 distractors, or all if there are fewer. It is
    the exact expectation over all samples of distractors, so it needs no seed.
    """
    values: dict[str, float] = {}
    for direction, score_matrix, relevance_matrix in (("i2t", scores, relevance), ("t2i", scores.T, relevance.T)):
        queries = [
            ((row[~is_relevant] >= row[is_relevant, None]).sum(1).tolist(), len(row) - int(is_relevant.sum()))
            for row, is_relevant in zip(score_matrix, relevance_matrix, strict=True)
            if is_relevant.any()
        ]
        values |= {
            f"{direction}_r{cutoff}": 100 * fmean(min(outranking_counts) < cutoff for outranking_counts, _ in queries)
            for cutoff in RANK_CUTOFFS
        }
        for cutoff in RANK_CUTOFFS:
            probabilities = (
                _compute_top_k_probability(count, negative_count, cutoff)
                for outranking_counts, negative_count in queries
                for count in outranking_counts
            )
            values[f"{direction}_rank{cutoff}"] = 100 * fmean(probabilities)
    return values


def compute_alignment_accuracy(scores: NDArray[Any], relevance: NDArray[np.bool_]) -> float:
    """Return the balanced accuracy, in percent, of predicting that a pair is relevant if its score is positive."""
    return 50 * float((scores[relevance] > 0).mean() + (scores[~relevance] <= 0).mean())


def compute_image_retrieval_metrics(embeddings: NDArray[Any], relevance: NDArray[np.bool_]) -> dict[str, float]:
    """Return image-to-image recall at K in percent, over the images for which another image is relevant."""
    scores, other_relevance = embeddings @ embeddings.T, relevance & ~np.eye(len(relevance), dtype=bool)
    np.fill_diagonal(scores, -np.inf)
    reciprocal_ranks = compute_reciprocal_ranks(scores, other_relevance)[other_relevance.any(1)]
    return {
        f"i2i_r{cutoff}": 100 * float((reciprocal_ranks >= 1 / cutoff).mean())
        for cutoff in RANK_CUTOFFS
        if len(reciprocal_ranks)
    }


def compute_reciprocal_ranks(scores: NDArray[Any], relevance: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the reciprocal rank of the best relevant item in each row."""
    best_scores = np.where(relevance, scores, -np.inf).max(1, keepdims=True)
    reciprocal_ranks: NDArray[np.float64] = 1 / (1 + ((scores >= best_scores) & ~relevance).sum(1))
    return reciprocal_ranks


@cache
def _compute_top_k_probability(outranking_count: int, negative_count: int, cutoff: int) -> float:
    """Return the hypergeometric probability that under `cutoff` sampled distractors outrank the relevant item."""
    sample_size = min(DISTRACTOR_COUNT, negative_count)
    favorable_count = sum(
        math.comb(outranking_count, k) * math.comb(negative_count - outranking_count, sample_size - k)
        for k in range(min(cutoff, sample_size + 1))
    )
    return favorable_count / math.comb(negative_count, sample_size)
