"""METEOR's per-image statistics and score (section 2.1 of the paper)."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from cutline.metrics.corpus import Corpus, TextLimitError, find_run_starts
from cutline.metrics.meteor.alignment import MAX_MATCHES, MatchLimitError, align_matches, find_matches
from cutline.metrics.meteor.language import EnglishResources, Hashes, load_paraphrase_table
from cutline.metrics.statistics import FloatArray, MetricStatistics

_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# Memory is proportional to the candidate length times the total reference length. This limit is in characters squared.
_MAX_BATCH_COST = 20_000_000
MAX_WORDS = 2_000


def compute_meteor(corpus: Corpus, cache_directory: Path) -> MetricStatistics:
    """Score each image against its best reference. The converted paraphrase table is stored in `cache_directory`."""
    resources = EnglishResources()
    corpus = Corpus.from_texts(corpus.candidates, corpus.references, resources.normalize_text)
    corpus.check_lengths("METEOR", MAX_WORDS)
    paraphrases = load_paraphrase_table(resources.paraphrase_path, cache_directory)

    def compute_rows(start: int, stop: int) -> FloatArray:
        """Return the statistics of images `start` to `stop`, bisecting the range if it has too many matches."""
        with suppress(MatchLimitError):
            return _compute_statistics(
                Corpus(corpus.candidates[start:stop], corpus.references[start:stop]), resources, paraphrases
            )
        if stop - start == 1:
            message = f"METEOR takes up to {MAX_MATCHES:,} word matches between a caption and its references."
            raise TextLimitError(message, int(start))
        middle = (start + stop) // 2
        return np.concatenate([compute_rows(start, middle), compute_rows(middle, stop)])

    costs = [
        len(candidate) * sum(map(len, references))
        for candidate, references in zip(corpus.candidates, corpus.references, strict=True)
    ]
    bounds = pairwise([*find_run_starts(np.cumsum(costs) // _MAX_BATCH_COST), len(costs)])
    return MetricStatistics(np.concatenate([compute_rows(start, stop) for start, stop in bounds]), _reduce_statistics)


def _compute_statistics(corpus: Corpus, resources: EnglishResources, paraphrases: Hashes) -> FloatArray:
    """Return (images, 6): the matched and total weight of the candidate and reference, chunks, and matched words."""
    word_ids, vocabulary = corpus.encoded_words
    weights = np.array([1 - _DELTA if word in resources.function_words else _DELTA for word in vocabulary])[word_ids]
    cumulative_weights = np.concatenate([[0], np.cumsum(weights)])
    sentence_count, candidate_indices = len(corpus.sentences), corpus.candidate_indices[corpus.image_indices]
    total_weights = np.bincount(corpus.sentence_indices, weights, minlength=sentence_count)

    reference_start, reference_length, candidate_start, candidate_length, stage = align_matches(
        corpus, find_matches(corpus, resources, paraphrases)
    )
    sentence, reference_end, candidate_end = (
        corpus.sentence_indices[reference_start],
        reference_start + reference_length,
        candidate_start + candidate_length,
    )
    starts_chunk = np.ones(len(reference_start), dtype=bool)
    starts_chunk[1:] = (
        (reference_start[1:] != reference_end[:-1])
        | (candidate_start[1:] != candidate_end[:-1])
        | (sentence[1:] != sentence[:-1])
    )
    candidate_weights, reference_weights, chunk_counts, match_counts = (
        np.bincount(sentence, values, minlength=sentence_count)
        for values in (
            _STAGE_WEIGHTS[stage] * (cumulative_weights[candidate_end] - cumulative_weights[candidate_start]),
            _STAGE_WEIGHTS[stage] * (cumulative_weights[reference_end] - cumulative_weights[reference_start]),
            starts_chunk,
            reference_length + candidate_length,
        )
    )
    # A single chunk that covers both sentences has no fragmentation penalty.
    chunk_counts[(chunk_counts == 1) & (match_counts == corpus.lengths + corpus.lengths[candidate_indices])] = 0
    rows = np.column_stack(
        [
            candidate_weights,
            total_weights[candidate_indices],
            reference_weights,
            total_weights,
            chunk_counts,
            match_counts / 2,
        ]
    )
    scores = _reduce_statistics(rows)
    scores[corpus.candidate_indices] = -1
    return np.asarray(rows[np.lexsort((-scores, corpus.image_indices))[corpus.candidate_indices]])


def _reduce_statistics(sums: FloatArray) -> FloatArray:
    numerators, denominators = sums[..., 0::2], sums[..., 1::2]
    precision, recall, fragmentation = np.moveaxis(numerators / np.where(denominators, denominators, 1), -1, 0)
    weighted_mean = _ALPHA * precision + (1 - _ALPHA) * recall
    return np.asarray(
        precision * recall / np.where(weighted_mean, weighted_mean, 1) * (1 - _GAMMA * fragmentation**_BETA)
    )
