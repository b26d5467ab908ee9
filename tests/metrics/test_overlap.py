"""BLEU, ROUGE-L and CIDEr-D, on cases with known values."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.metrics.bleu import compute_bleu
from cutline.metrics.cider import compute_cider, compute_corpus_cider
from cutline.metrics.corpus import Corpus
from cutline.metrics.rouge import compute_rouge_l

WORD_LISTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=80)


def test_bleu_clips_counts_and_breaks_length_ties_toward_the_shorter_reference():
    assert compute_bleu(Corpus(["a a a b"], [["a b c", "a a c d e"]]))[0].corpus_score == pytest.approx(3 / 4)


def test_bleu_applies_the_brevity_penalty():
    assert compute_bleu(Corpus(["a b"], [["a b c d"]]))[1].corpus_score == pytest.approx(math.exp(-1))


@given(WORD_LISTS, WORD_LISTS)
def test_rouge_uses_the_longest_common_subsequence(candidate, reference):
    row = [0] * (len(reference) + 1)
    for word in candidate:
        previous_row = row.copy()
        for index, reference_word in enumerate(reference):
            row[index + 1] = (
                previous_row[index] + 1 if word == reference_word else max(row[index], previous_row[index + 1])
            )
    expected = 2.44 * row[-1] / (len(candidate) + 1.44 * len(reference))
    assert compute_rouge_l(Corpus([" ".join(candidate)], [[" ".join(reference)]])).corpus_score == pytest.approx(
        expected
    )


def test_cider_with_external_frequencies_equals_the_score_within_that_corpus():
    references = [["a dog runs on grass", "a dog plays"], ["a cat on a sofa"], ["two dogs on grass"]]
    candidates = ["a dog on grass", "a cat", "two cats"]
    image_scores = compute_cider(Corpus(candidates, references)).image_scores
    assert compute_cider(Corpus(candidates[:1], references[:1]), references).corpus_score == pytest.approx(
        image_scores[0]
    )
    assert image_scores[0] > 0


@pytest.mark.parametrize("texts", [["A dog runs fast.", "The cat sleeps here!"], ["犬が走っている", "猫は寝ます"]])
def test_corpus_cider_of_identical_untokenized_captions_is_1000(texts):
    assert compute_corpus_cider([text.upper() for text in texts], [[text] for text in texts]) == pytest.approx(1000)


def test_corpus_cider_is_zero_without_document_frequencies():
    assert (
        compute_corpus_cider([], [])
        == compute_corpus_cider(["a dog"], [["a dog"]])
        == compute_corpus_cider(["", ""], [["."], ["."]])
        == 0
    )
