"""The result of `explain`, and its JSON serialization."""

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from cutline.explaining.maps import compute_heatmap
from cutline.models.adaribert.model import CrossModalAttention
from cutline.runtime.session import Array

FORMAT_VERSION = 1
_TOP_K = 10
_CONTEXT_WORDS = 10  # On each side of the selected word.
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True, eq=False)
class Word:
    text: str
    start: int
    end: int
    """`start` and `end` are the word's offsets in the text, in code points."""
    weights: Array = field(repr=False)
    """One weight per image token. They sum to 1."""
    probability: float | None = None
    """The caption model's probability of the word, given the preceding words."""
    known: bool = True
    """False if the vocabulary cannot represent the word. Its map is then that of the unknown token."""


@dataclass(frozen=True, eq=False)
class Explanation:
    """The result of `explain`: for each word of `text`, a weight for each of the image's `boxes`."""

    image: str
    """The image's file name without its directory, or an empty string for an in-memory image."""
    model: str
    text: str
    method: str
    words: list[Word] = field(repr=False)
    load_image: Callable[[], Image] = field(repr=False)
    """Loads `display_image` lazily, because only rendering needs it."""
    boxes: Array = field(repr=False)
    """(tokens, 4): left, top, right and bottom, as fractions of the upright image's size."""
    footprints: Array = field(repr=False)
    layer: int | None = None
    head: int | None = None
    smooth: bool = True
    cross_modal_attention: CrossModalAttention | None = field(default=None, repr=False)
    """The attention of every head. Only ADARIBERT models set it."""

    @cached_property
    def display_image(self) -> Image:
        """The upright image, reduced to screen size."""
        return self.load_image()

    def map(self, word: Word) -> Array:
        """Return the word's heatmap: a square array with a peak of 1 that covers the whole upright image."""
        return compute_heatmap(word.weights, self.footprints)

    def to_json(self, *, viewer: bool = False) -> dict[str, Any]:
        """With `viewer`, return the input of view.js, which for ADARIBERT includes every head's attention."""
        words = [self._serialize_word(word) for word in self.words]
        result = {name: getattr(self, name) for name in ("image", "model", "text", "method", "layer", "head", "smooth")}
        result = {"format": FORMAT_VERSION, **result, "boxes": _to_rounded_list(self.boxes, 4), "words": words}
        if self.cross_modal_attention:
            result["score"] = self.cross_modal_attention.score
            for word, is_adjective in zip(words, self.cross_modal_attention.is_adjective, strict=True):
                word["adjective"] = is_adjective
            if viewer:
                layers = zip(
                    _prepend_means(self.cross_modal_attention.to_patches),
                    _prepend_means(self.cross_modal_attention.to_words),
                    strict=True,
                )
                result["heads"] = [[_compress_head(*head) for head in zip(*layer, strict=True)] for layer in layers]
                for word in words:
                    del word["weights"], word["map"]
        return result

    def _serialize_word(self, word: Word) -> dict[str, Any]:
        attributes = {name: getattr(word, name) for name in ("text", "start", "end", "probability", "known")}
        return attributes | {"weights": _to_rounded_list(word.weights, 5), "map": _to_rounded_list(self.map(word), 3)}


def _to_rounded_list(values: Array, digits: int) -> Any:
    return values.astype(float).round(digits).tolist()


def _prepend_means(attention: Array) -> Array:
    """Return (layers + 1, heads + 1, ...), with the mean at index 0 of both axes."""
    for axis in (0, 1):
        attention = np.concatenate([attention.mean(axis, keepdims=True), attention], axis)
    return attention


def _compress_head(to_patches: Array, to_words: Array) -> str:
    """Return the viewer's data for one head as deflated JSON. Uncompressed, 448 tokens take 1 MB per head."""
    levels = np.rint(to_words / to_words.max(1, keepdims=True).clip(1e-30) * (len(_HEX_DIGITS) - 1)).astype(int)
    rows = []
    for index, (patch_weights, word_weights) in enumerate(zip(to_patches, to_words, strict=True)):
        context_indices = np.arange(max(0, index - _CONTEXT_WORDS), min(len(word_weights), index + _CONTEXT_WORDS + 1))
        rows.append(
            {
                "picture": round(float(patch_weights.sum()), 3),
                "patches": _select_weights(patch_weights, np.argsort(-patch_weights)[:_TOP_K]),
                "words": _select_weights(word_weights, np.argsort(-word_weights)[:_TOP_K]),
                "near": _select_weights(word_weights, context_indices),
                "graph": _HEX_DIGITS[levels[index]].tobytes().decode(),
            }
        )
    return base64.b64encode(zlib.compress(json.dumps(rows, separators=(",", ":")).encode())).decode()


def _select_weights(weights: Array, indices: Array) -> list[Any]:
    return [indices.tolist(), _to_rounded_list(weights[indices], 3)]
