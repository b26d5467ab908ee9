"""Word matching and alignment for METEOR.

`find_matches` lists every exact, stem, synonym and paraphrase match between a candidate and its references.
`align_matches` selects a subset in which no word is matched twice. Its beam search along the reference maximizes the
covered words, then minimizes the chunk count, then the distance between match positions (section 2 of the paper). All
references advance together, one word per step.

METEOR 1.5 differs from the paper in three ways that affect scores, and this module follows it. An inexact match counts
half of its words, rounded down on each side. A match that overlaps no other is always kept. The distance cost of a path
is that of the matches it skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutline.metrics.corpus import Corpus, IntArray, encode_words, expand_ranges, find_run_starts
from cutline.metrics.meteor.language import POSITION_FACTORS, EnglishResources, Hashes, hash_words

EXACT, STEM, SYNONYM, PARAPHRASE = range(4)
MAX_MATCHES = 400_000
_BEAM_SIZE = 40
# One integer cost ranks paths by all three criteria.
_WORD_GAIN, _CHUNK_COST = 1 << 46, 1 << 30


class MatchLimitError(Exception):
    """The corpus has more than `MAX_MATCHES` matches. Their number is quadratic in the repetitions of a word."""


class Matches(NamedTuple):
    """One array element per match. Start positions index the words of the whole corpus."""

    reference_start: IntArray
    reference_length: IntArray
    candidate_start: IntArray
    candidate_length: IntArray
    stage: IntArray


def find_matches(corpus: Corpus, resources: EnglishResources, paraphrases: Hashes) -> Matches:
    """Return all matches, sorted by reference position and then by stage."""
    word_ids, vocabulary = corpus.encoded_words
    image_indices = corpus.image_indices[corpus.sentence_indices]
    is_reference = corpus.sentence_indices != corpus.candidate_indices[image_indices]

    def join_positions(
        reference_positions: IntArray, reference_keys: IntArray, candidate_positions: IntArray, candidate_keys: IntArray
    ) -> tuple[IntArray, IntArray]:
        """Return the index pairs of reference and candidate positions that have the same image and key."""
        return _join_keys(
            image_indices[reference_positions] << 32 | reference_keys,
            image_indices[candidate_positions] << 32 | candidate_keys,
            MAX_MATCHES,
        )

    # A term is a distinct word of one image's candidate, or of its references.
    _, term_starts, term = np.unique(
        (image_indices << 32 | word_ids) << 1 | is_reference, return_index=True, return_inverse=True
    )

    def join_words(keys: Sequence[set[int]]) -> IntArray:
        """Return (2, pairs): the reference and candidate positions of words that share a key."""
        # Terms are joined before their occurrences, so that a pair of words counts once however many keys it shares.
        sizes = np.array([len(group) for group in keys], dtype=np.int64)
        row, entry = expand_ranges((np.cumsum(sizes) - sizes)[word_ids[term_starts]], sizes[word_ids[term_starts]])
        key = (
            image_indices[term_starts[row]] << 32 | np.array([key for group in keys for key in group], np.int64)[entry]
        )
        is_reference_key = is_reference[term_starts[row]]
        left, right = _join_keys(key[is_reference_key], key[~is_reference_key])
        reference_term, candidate_term = np.divmod(
            np.unique(row[is_reference_key][left] * len(term) + row[~is_reference_key][right]), len(term)
        )
        candidate_index, pair = _join_keys(term, candidate_term, MAX_MATCHES)
        reference_index, occurrence = _join_keys(term, reference_term[pair], MAX_MATCHES)
        return np.array([reference_index, candidate_index[occurrence]])

    stem_pairs = join_words(
        [{stem} for stem in encode_words([resources.stem(word) for word in vocabulary])[0].tolist()]
    )
    synonym_pairs = join_words([resources.get_synsets(word) for word in vocabulary])
    match_columns = []
    for stage, pairs in ((EXACT, stem_pairs), (STEM, stem_pairs), (SYNONYM, synonym_pairs)):
        left, right = pairs[:, (word_ids[pairs[0]] == word_ids[pairs[1]]) == (stage == EXACT)]
        match_columns.append(np.broadcast_arrays(left, 1, right, 1, stage))

    start, length, phrase_ids, phrase_hashes = _hash_spans(corpus)
    source_ids, target_ids = _find_paraphrase_pairs(phrase_hashes, paraphrases)
    spans = np.flatnonzero(np.isin(phrase_ids, np.concatenate([source_ids, target_ids])))
    spans = spans[np.argsort(start[spans], kind="stable")]
    reference_spans, candidate_spans = spans[is_reference[start[spans]]], spans[~is_reference[start[spans]]]
    # Look up the table by the reference's phrase, then by the candidate's.
    for lookup_ids, paraphrase_ids in ((target_ids, source_ids), (source_ids, target_ids)):
        span, entry = _join_keys(phrase_ids[candidate_spans], lookup_ids)
        left, right = join_positions(
            start[reference_spans], phrase_ids[reference_spans], start[candidate_spans[span]], paraphrase_ids[entry]
        )
        left, right = reference_spans[left], candidate_spans[span[right]]
        match_columns.append(np.broadcast_arrays(start[left], length[left], start[right], length[right], PARAPHRASE))
    table = np.concatenate(match_columns, axis=1)
    if table.shape[1] > MAX_MATCHES:
        raise MatchLimitError
    return Matches(*table[:, np.argsort(table[0], kind="stable")])


def _hash_spans(corpus: Corpus) -> tuple[IntArray, IntArray, IntArray, Hashes]:
    """Return the start, length and phrase id of every span of up to 7 words, and the hash of each phrase id."""
    word_ids, vocabulary = corpus.encoded_words
    hashes = hash_words(vocabulary)[word_ids]
    start, span_hashes, spans = np.arange(len(word_ids)), np.zeros_like(word_ids), []
    for offset, factor in enumerate(POSITION_FACTORS):
        is_in_bounds = corpus.remaining_lengths[start] > offset
        start = start[is_in_bounds]
        span_hashes = span_hashes[is_in_bounds] + hashes[start + offset] * factor
        spans.append(np.broadcast_arrays(start, offset + 1, span_hashes))
    start, length, span_hashes = np.concatenate(spans, axis=1)
    phrase_hashes, phrase_ids = np.unique(span_hashes, return_inverse=True)
    return start, length, phrase_ids, phrase_hashes


def _find_paraphrase_pairs(phrase_hashes: Hashes, table: Hashes) -> tuple[IntArray, IntArray]:
    """Return the entries of `table` that have both sides in the sorted `phrase_hashes`, as indices into it."""
    starts = np.searchsorted(table[0], phrase_hashes)
    source_ids, entry = expand_ranges(starts, np.searchsorted(table[0], phrase_hashes, "right") - starts)
    target_ids = np.searchsorted(phrase_hashes, table[1, entry]).clip(max=len(phrase_hashes) - 1)
    is_present = phrase_hashes[target_ids] == table[1, entry]
    return source_ids[is_present], target_ids[is_present]


def _join_keys(left: IntArray, right: IntArray, max_pairs: float = np.inf) -> tuple[IntArray, IntArray]:
    """Return the indices of all pairs of equal keys. Raise `MatchLimitError` before allocating over `max_pairs`."""
    order = np.argsort(right, kind="stable")
    starts = np.searchsorted(sorted_keys := right[order], left)
    counts = np.searchsorted(sorted_keys, left, "right") - starts
    if counts.sum() > max_pairs:
        raise MatchLimitError
    row, entry = expand_ranges(starts, counts)
    return row, order[entry]


def align_matches(corpus: Corpus, matches: Matches) -> Matches:
    """Return the matches of the best alignment with each reference."""
    start, length, candidate_start, candidate_length, stage = matches
    offsets = np.cumsum(corpus.lengths) - corpus.lengths
    local_start = candidate_start - offsets[corpus.sentence_indices[candidate_start]]  # within the candidate
    max_length = int(corpus.lengths[corpus.candidate_indices].max())
    # Candidate positions are offset per reference, so that matches of different references never overlap.
    is_isolated = ~_find_overlapping_spans(start, length) & ~_find_overlapping_spans(
        corpus.sentence_indices[start] * max_length + local_start, candidate_length
    )
    gain = _WORD_GAIN * np.where(stage == EXACT, 2, length // 2 + candidate_length // 2)
    distance = np.abs(start - offsets[corpus.sentence_indices[start]] - local_start)
    match, word = expand_ranges(local_start, candidate_length)
    bits = np.zeros((len(start), max_length // 64 + 1), dtype=np.int64)
    np.bitwise_or.at(bits, (match, word // 64), 1 << word % 64)
    # A match spans at most two of the 64-bit limbs, so a test for overlap reads only those.
    first_limb, last_limb = local_start // 64, (local_start + candidate_length - 1) // 64
    first_bits, last_bits = (bits[np.arange(len(start)), limb] for limb in (first_limb, last_limb))
    match_offsets = np.searchsorted(start, np.arange(len(corpus.sentence_indices) + 2))

    # The beam, sorted by sentence and then by cost. `chunk_end` is the open chunk's end in the candidate, or -1.
    sentence = np.unique(corpus.sentence_indices[start])
    cost, reference_end, chunk_end = np.zeros_like(sentence), np.zeros_like(sentence), np.full_like(sentence, -1)
    used_bits = np.zeros((len(sentence), bits.shape[1]), dtype=np.int64)
    # Per step: each path's parent and match, and the best paths that finished.
    history: list[tuple[IntArray, IntArray, IntArray]] = []
    while len(sentence):
        step = len(history)
        is_free, is_finished = reference_end <= step, corpus.lengths[sentence] == step
        position = offsets[sentence] + step
        path, row = expand_ranges(
            match_offsets[position], (match_offsets[position + 1] - match_offsets[position]) * (is_free & ~is_finished)
        )
        is_compatible = (
            used_bits[path, first_limb[row]] & first_bits[row] | used_bits[path, last_limb[row]] & last_bits[row]
        ) == 0
        path, row = path[is_compatible], row[is_compatible]
        # Expand each path with each of its matches, and then with no match.
        skip_paths = np.delete(np.arange(len(sentence)), path[is_isolated[row]])
        order = np.argsort(np.concatenate([path, skip_paths]), kind="stable")
        parent, row = (
            np.concatenate([path, skip_paths])[order],
            np.concatenate([row, np.full_like(skip_paths, -1)])[order],
        )
        has_match = row >= 0
        skipped_distance = np.cumsum(distance[row] * has_match) - distance[row] * has_match
        closes_chunk = (
            is_free[parent] & (chunk_end[parent] >= 0) & ~(has_match & (local_start[row] == chunk_end[parent]))
        )
        cost = (
            cost[parent]
            + _subtract_run_start(skipped_distance, parent)
            + _CHUNK_COST * closes_chunk
            - gain[row] * has_match
        )

        ranked = np.lexsort((cost, sentence[parent]))
        rank, is_done = _subtract_run_start(np.arange(len(ranked)), sentence[parent]), is_finished[parent]
        beam = ranked[(rank < _BEAM_SIZE) & ~is_done]
        history.append((parent[beam], row[beam], parent[ranked[(rank == 0) & is_done]]))
        parent, row, has_match, cost = parent[beam], row[beam], has_match[beam], cost[beam]
        sentence, used_bits = sentence[parent], used_bits[parent] | bits[row] * has_match[:, None]
        reference_end = np.where(has_match, step + length[row], reference_end[parent])
        chunk_end = np.where(
            has_match, local_start[row] + candidate_length[row], np.where(is_free[parent], -1, chunk_end[parent])
        )

    is_selected, best_paths = np.zeros(len(start) + 1, dtype=bool), sentence
    for parent, row, finished_paths in reversed(history):
        is_selected[row[best_paths]] = True
        best_paths = np.concatenate([parent[best_paths], finished_paths])
    return Matches(*(column[is_selected[:-1]] for column in matches))


def _find_overlapping_spans(starts: IntArray, lengths: IntArray) -> NDArray[np.bool_]:
    """Return whether each span overlaps another."""
    span, positions = expand_ranges(starts, lengths)
    _, index, counts = np.unique(positions, return_inverse=True, return_counts=True)
    return np.bincount(span, counts[index] > 1, minlength=len(starts)) > 0


def _subtract_run_start(values: IntArray, keys: IntArray) -> IntArray:
    """Subtract from each value the first value of its run of equal keys."""
    starts = find_run_starts(keys)
    return values - np.repeat(values[starts], np.diff(starts, append=len(keys)))
