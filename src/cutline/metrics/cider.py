"""CIDEr-D (Vedantam et al. 2015), as in the COCO caption evaluation."""

from collections.abc import Sequence

import numpy as np

from cutline.metrics.corpus import MAX_NGRAM_ORDER, Corpus
from cutline.metrics.statistics import MetricStatistics
from cutline.metrics.tokenizers import TOKENIZERS, select_tokenizer

_SIGMA = 6.0


def compute_corpus_cider(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Return CIDEr-D of untokenized text, times 100. Fewer than two images have no document frequencies and score 0."""
    if len(candidates) < 2:
        return 0.0
    return (
        100
        * compute_cider(
            Corpus.from_texts(candidates, references, TOKENIZERS[select_tokenizer(references)])
        ).corpus_score
    )


def compute_cider(corpus: Corpus, documents: Sequence[Sequence[str]] = ()) -> MetricStatistics:
    """Take document frequencies from `documents` (tokenized references per image), or else from `corpus`."""
    image_count = len(corpus.candidates)
    if documents:
        corpus = Corpus([*corpus.candidates, *[""] * len(documents)], [*corpus.references, *documents])
    first_document_sentence = corpus.candidate_indices[image_count] if documents else 0
    sentence_count = len(corpus.sentences)
    candidate_indices = corpus.candidate_indices[corpus.image_indices]  # (sentences,)
    similarity = np.zeros(sentence_count)
    for table in corpus.ngram_tables:
        is_in_document = np.logical_or.reduceat(
            table.is_reference & (table.sentence_indices >= first_document_sentence), table.run_starts
        )
        document_frequency = np.bincount(table.ngram_ids[table.run_starts], is_in_document)
        squared_idf = (np.log(len(documents) or image_count) - np.log(np.maximum(document_frequency, 1)))[
            table.ngram_ids
        ] ** 2
        norm = np.sqrt(np.bincount(table.sentence_indices, squared_idf * table.counts**2, minlength=sentence_count))
        clipped_products = np.minimum(table.counts, table.candidate_counts) * table.counts * table.is_reference
        norm_products = norm * norm[candidate_indices]
        similarity += np.bincount(
            table.sentence_indices, squared_idf * clipped_products, minlength=sentence_count
        ) / np.where(norm_products, norm_products, 1)
    similarity *= np.exp(-((corpus.lengths - corpus.lengths[candidate_indices]) ** 2) / (2 * _SIGMA**2))
    reference_counts = np.bincount(corpus.image_indices) - 1
    return MetricStatistics.from_image_scores(
        (10 / MAX_NGRAM_ORDER * np.bincount(corpus.image_indices, similarity) / np.maximum(reference_counts, 1))[
            :image_count
        ]
    )
