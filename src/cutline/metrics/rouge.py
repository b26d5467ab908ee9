"""ROUGE-L (Lin 2004) from the maximum precision and recall over the references, as in the COCO caption evaluation."""

from collections.abc import Sequence

from cutline.metrics.corpus import Corpus
from cutline.metrics.statistics import MetricStatistics

_BETA = 1.2
MAX_WORDS = 20_000  # The bit masks of a candidate this long take up to 50 MB.


def compute_rouge_l(corpus: Corpus) -> MetricStatistics:
    corpus.check_lengths("ROUGE-L", MAX_WORDS)
    return MetricStatistics.from_image_scores(list(map(_score_image, corpus.candidates, corpus.references)))


def _score_image(candidate: str, references: Sequence[str]) -> float:
    # Split at U+0020 only: "1 1/2", joined by a no-break space, is one token.
    words = candidate.split(" ")
    position_masks: dict[str, int] = {}
    for index, word in enumerate(words):
        position_masks[word] = position_masks.get(word, 0) | 1 << index
    full_mask = (1 << len(words)) - 1
    max_lcs_length, recall = 0, 0.0
    for reference in references:
        reference_words = reference.split(" ")
        # Bit-parallel LCS (Hyyrö 2004): `row` is a row of the table, with a zero bit where the length increases.
        row = full_mask
        for mask in filter(None, map(position_masks.get, reference_words)):
            matched = row & mask
            row = (row + matched) | (row - matched)
        lcs_length = len(words) - (row & full_mask).bit_count()
        max_lcs_length, recall = max(max_lcs_length, lcs_length), max(recall, lcs_length / len(reference_words))
    if not candidate or not max_lcs_length:
        return 0.0
    precision = max_lcs_length / len(words)
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
