"""BLEU-1 to BLEU-4 (Papineni et al. 2002) with the closest reference length, as in the COCO caption evaluation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.metrics.corpus import MAX_NGRAM_ORDER, Corpus
from cutline.metrics.statistics import FloatArray, MetricStatistics

# COCO's smoothing terms. They prevent division by zero, and rank captions that have no match of some n-gram order.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


def compute_bleu(corpus: Corpus) -> list[MetricStatistics]:
    """Return the statistics of BLEU-1 to BLEU-4.

    A row has the candidate and reference lengths, then the clipped and total n-gram counts of each order.
    """
    candidate_lengths = corpus.lengths[corpus.candidate_indices]
    # The minimum key has the closest length; ties go to the shorter reference.
    radix = corpus.lengths.max() + 1
    keys = np.abs(corpus.lengths - candidate_lengths[corpus.image_indices]) * radix + corpus.lengths
    keys[corpus.candidate_indices] = radix * radix
    columns: list[NDArray[Any]] = [candidate_lengths, np.minimum.reduceat(keys, corpus.candidate_indices) % radix]
    for order_index, table in enumerate(corpus.ngram_tables):
        match_counts = np.minimum(table.counts, table.candidate_counts) * table.is_reference
        clipped_counts = np.maximum.reduceat(match_counts, table.run_starts)
        columns.append(
            np.bincount(
                corpus.image_indices[table.sentence_indices[table.run_starts]],
                clipped_counts,
                minlength=len(candidate_lengths),
            )
        )
        columns.append(np.maximum(candidate_lengths - order_index, 0))
    rows = np.column_stack(columns).astype(np.float64)
    return [
        MetricStatistics(rows[:, : 4 + 2 * order_index].copy(), _reduce_statistics)
        for order_index in range(MAX_NGRAM_ORDER)
    ]


def _reduce_statistics(sums: FloatArray) -> FloatArray:
    precisions = (sums[..., 2::2] + _NUMERATOR_EPSILON) / (sums[..., 3::2] + _DENOMINATOR_EPSILON)
    brevity_penalty = np.exp(
        np.minimum(0, 1 - (sums[..., 1] + _DENOMINATOR_EPSILON) / (sums[..., 0] + _NUMERATOR_EPSILON))
    )
    return np.asarray(brevity_penalty * precisions.prod(axis=-1) ** (1 / precisions.shape[-1]))
