"""Tokenized candidates with their references, and the n-gram tables that BLEU and CIDEr-D share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError

type IntArray = NDArray[np.int64]
MAX_NGRAM_ORDER = 4


class TextLimitError(CutlineError):
    """The texts of the image at `index` exceed a limit of a metric whose cost is quadratic in their length."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


@dataclass(frozen=True, slots=True)
class NgramTable:
    """The n-grams of one order, with one row per distinct n-gram of each sentence.

    Rows are sorted by n-gram, then by sentence. The rows of one n-gram and one image therefore form a run, in which the
    candidate's row is first.
    """

    ngram_ids: IntArray
    sentence_indices: IntArray
    counts: IntArray
    is_reference: NDArray[np.bool_]
    run_starts: IntArray
    candidate_counts: IntArray
    """The count of the row's n-gram in the candidate of the row's image."""


@dataclass(frozen=True)
class Corpus:
    """One candidate and one or more references per image, each as space-separated tokens.

    Sentences are indexed image by image: the candidate, then its references.
    """

    candidates: Sequence[str]
    references: Sequence[Sequence[str]]

    @classmethod
    def from_texts(
        cls, candidates: Sequence[str], references: Sequence[Sequence[str]], tokenize: Callable[[str], str]
    ) -> Self:
        return cls(
            [tokenize(text) for text in candidates], [[tokenize(text) for text in group] for group in references]
        )

    def check_lengths(self, metric: str, max_words: int) -> None:
        """Raise `TextLimitError` if a candidate or reference has more than `max_words` words."""
        if (length := self.lengths.max(initial=0)) > max_words:
            message = f"{metric} takes texts of up to {max_words:,} words, not {length:,}."
            raise TextLimitError(message, int(self.image_indices[self.lengths.argmax()]))

    @cached_property
    def sentences(self) -> list[str]:
        return [
            text
            for candidate, references in zip(self.candidates, self.references, strict=True)
            for text in (candidate, *references)
        ]

    @cached_property
    def image_indices(self) -> IntArray:
        """The image index of each sentence."""
        return np.repeat(np.arange(len(self.references)), [len(group) + 1 for group in self.references])

    @cached_property
    def candidate_indices(self) -> IntArray:
        """The sentence index of each image's candidate."""
        return find_run_starts(self.image_indices)

    @cached_property
    def lengths(self) -> IntArray:
        return np.array([len(sentence.split()) for sentence in self.sentences], dtype=np.int64)

    @cached_property
    def encoded_words(self) -> tuple[IntArray, list[str]]:
        """The word ids of all sentences, concatenated, and the vocabulary."""
        return encode_words(" ".join(self.sentences).split())

    @cached_property
    def sentence_indices(self) -> IntArray:
        """The sentence index of each word."""
        return np.repeat(np.arange(len(self.sentences)), self.lengths)

    @cached_property
    def remaining_lengths(self) -> IntArray:
        """The number of words from each word to the end of its sentence."""
        return np.cumsum(self.lengths)[self.sentence_indices] - np.arange(len(self.sentence_indices))

    @cached_property
    def ngram_tables(self) -> list[NgramTable]:
        (word_ids, vocabulary), sentence_count = self.encoded_words, len(self.sentences)
        starts, ngram_ids, tables = np.arange(len(word_ids)), word_ids, []
        for offset in range(MAX_NGRAM_ORDER):
            if offset:
                is_in_bounds = self.remaining_lengths[starts] > offset
                starts = starts[is_in_bounds]
                ngram_ids = np.unique(
                    ngram_ids[is_in_bounds] * len(vocabulary) + word_ids[starts + offset], return_inverse=True
                )[1]
            keys, counts = np.unique(ngram_ids * sentence_count + self.sentence_indices[starts], return_counts=True)
            row_ngram_ids, sentence_indices = np.divmod(keys, sentence_count)
            image_indices = self.image_indices[sentence_indices]
            is_reference = sentence_indices != self.candidate_indices[image_indices]
            run_starts = find_run_starts(row_ngram_ids * sentence_count + image_indices)
            candidate_counts = np.repeat(
                np.where(is_reference[run_starts], 0, counts[run_starts]), np.diff(run_starts, append=len(keys))
            )
            tables.append(
                NgramTable(row_ngram_ids, sentence_indices, counts, is_reference, run_starts, candidate_counts)
            )
        return tables


def encode_words(words: Sequence[str]) -> tuple[IntArray, list[str]]:
    """Return the vocabulary index of each word, and the vocabulary."""
    word_ids = {word: index for index, word in enumerate(dict.fromkeys(words))}
    return np.fromiter(map(word_ids.__getitem__, words), np.int64, len(words)), list(word_ids)


def find_run_starts(keys: IntArray) -> IntArray:
    """Return the start index of each run of equal keys. `keys` must be non-negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def expand_ranges(starts: IntArray, lengths: IntArray) -> tuple[IntArray, IntArray]:
    """Concatenate the ranges, and return the range index and the value of each element."""
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) + (starts + lengths - np.cumsum(lengths))[range_indices]
