"""Negative sampling that excludes image-text pairs from the same item."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cutline.models.dual_encoder.embedder import normalize_text
from cutline.runtime.session import Array
from cutline.training.job import Example


class ItemIndex:
    """The normalized texts of each image content hash and of each group."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._texts: dict[tuple[str, str], set[str]] = defaultdict(set)
        for example in examples:
            for key in _get_item_keys(example):
                self._texts[key].update(map(normalize_text, example.sample.texts))

    def get_related_mask(self, examples: Sequence[Example], texts: Sequence[str]) -> Array:
        """(examples, texts): whether the text belongs to the image, to a duplicate of it, or to its group."""
        queries = [normalize_text(text) for text in texts]
        text_sets = ([self._texts[key] for key in _get_item_keys(example)] for example in examples)
        return np.array([np.any([[q in text_set for q in queries] for text_set in sets], 0) for sets in text_sets])


def _get_item_keys(example: Example) -> list[tuple[str, str]]:
    group = example.sample.group
    return [("image", example.key), *([] if group is None else [("group", group)])]


def sample_negatives(is_related: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the rows that have an unrelated column, and one uniformly sampled such column for each."""
    rows = np.flatnonzero(~is_related.all(1))
    return rows, np.where(is_related, -1, rng.random(is_related.shape))[rows].argmax(1)
