"""Combines a query's text, modifiers and example images into one vector for scoring images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from cutline.errors import CutlineError, format_parameter
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import DualEncoder, SimilarityThresholds
from cutline.retrieval.terms import tokenize_text
from cutline.runtime.session import Array

type MatchLevel = Literal["none", "weak", "clear"]
MATCH_LEVELS: tuple[MatchLevel, ...] = ("none", "weak", "clear")
MAX_QUERY_CHARACTERS = 50_000
NEUTRAL_TEXT = "a photo"
"""A word's direction is its embedding minus the embedding of this text."""
# Image-image cosine similarities vary several times as widely as image-text ones.
_LIKE_WEIGHT, _MORE_WEIGHT, _NOT_WEIGHT = 0.3, 1.0, 0.4
# With SigLIP 2, nearly all captions are below this similarity to `NEUTRAL_TEXT`, and narration is at 0.8 to 0.9.
_MAX_DESCRIPTIVE_SIMILARITY, _SENTENCE_TEMPERATURE = 0.72, 0.025
_LIKE_THRESHOLDS = SimilarityThresholds(0.58, 0.68)
_NEGATION_PATTERN = re.compile(r"(?:(?:,\s*(?:but\s+)?|\s+but\s+)(?:not|without)|\s+without)\s+([^,]+)", re.IGNORECASE)
# An opening quote follows no letter or digit, unlike the inch mark in 24" x 36".
_PHRASE_PATTERN = re.compile(r'(?<![A-Za-z0-9])["“”„«»]([^"“”„«»]+)["“”«»]')
_MAX_OPERATOR_QUERY_LENGTH = 100  # Longer queries are prose, in which "not" and quotes are no operators.


@dataclass(frozen=True)
class TextQuery:
    text: str | None
    more: tuple[str, ...] = ()
    not_: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()
    """The quoted parts of `text`, which an image's texts must contain."""

    @property
    def unquoted_text(self) -> str:
        return _PHRASE_PATTERN.sub(" ", self.text or "") if self.phrases else self.text or ""

    @classmethod
    def parse(cls, text: str | None, more: Sequence[str], not_: Sequence[str]) -> TextQuery:
        """The text encoder embeds "not heavy" like "heavy", so a short query's negated clauses move to `not_`."""
        texts = [*([] if text is None else [text]), *more, *not_]
        if not all(phrase.strip() for phrase in texts):
            raise CutlineError(
                f"The query, {format_parameter('more')} or {format_parameter('not_')} is empty. "
                "Pass at least one word, or omit it."
            )
        if sum(map(len, texts)) > MAX_QUERY_CHARACTERS:
            raise CutlineError(f"The query has more than {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
        if not text or len(_PHRASE_PATTERN.sub("", text)) > _MAX_OPERATOR_QUERY_LENGTH:
            return cls(text, tuple(more), tuple(not_))
        masked_text = _PHRASE_PATTERN.sub(lambda match: "_" * len(match[0]), text)  # A quoted "not" is no operator.
        remainder, clauses = text, list[str]()
        for match in reversed(list(_NEGATION_PATTERN.finditer(masked_text))):
            remainder = remainder[: match.start()] + remainder[match.end() :]
            clauses.insert(0, text[match.start(1) : match.end()].strip())
        if remainder.strip():
            text, not_ = remainder.strip(), [*not_, *clauses]
        phrases = tuple(dict.fromkeys(filter(tokenize_text, _PHRASE_PATTERN.findall(text))))
        return cls(text, tuple(more), tuple(not_), phrases)


class Query:
    def __init__(self, dual_encoder: DualEncoder, text_query: TextQuery, like_embeddings: Sequence[Array]) -> None:
        """`like_embeddings` are the pooled vectors of example images. At least one, or a text, is required."""
        self._dual_encoder, adapter = dual_encoder, dual_encoder.adapter
        self.text_query = text_query
        text = _PHRASE_PATTERN.sub(r"\1", text_query.text or "") if text_query.phrases else text_query.text
        self._text_embedding = self._embed_text(text) if text else None
        self._like_embeddings = l2_normalize(np.array(like_embeddings)) if like_embeddings else None
        components = [] if self._text_embedding is None else [adapter.project("texts", self._text_embedding)]
        if self._like_embeddings is not None:
            components.append(_LIKE_WEIGHT * l2_normalize(adapter.project("pictures", self._like_embeddings).mean(0)))
        components += [_MORE_WEIGHT * self._compute_direction(word) for word in text_query.more]
        components += [-_NOT_WEIGHT * self._compute_direction(word) for word in text_query.not_]
        self.vector = l2_normalize(np.sum(components, 0))
        self.uses_offsets = self._text_embedding is not None
        """Whether the images' score offsets apply. They measure similarity to texts, so a query needs a text."""

    def score_images(self, pooled: Array) -> Array:
        adapter = self._dual_encoder.adapter
        vectors = adapter.project("pictures", pooled)
        # Unlike a matrix product, a row-wise sum gives identical images identical scores at any row index.
        scores: Array = (vectors * self.vector).sum(1)
        return scores - adapter.compute_offsets("pictures", vectors) if self.uses_offsets else scores

    def get_match_levels(self, pooled: Array) -> Array:
        """Return how well each image matches the text or one of the example images, as an index of `MATCH_LEVELS`."""
        dual_encoder, embeddings, levels = self._dual_encoder, l2_normalize(pooled), np.zeros(len(pooled), int)
        if self._like_embeddings is not None:
            levels = np.searchsorted(_LIKE_THRESHOLDS, (embeddings @ self._like_embeddings.T).max(1), "right")
        if self._text_embedding is not None:
            text_levels = np.searchsorted(dual_encoder.thresholds, embeddings @ self._text_embedding, "right")
            # The pretrained dual encoder does not know the collection's own vocabulary, but the adapter may.
            scores = dual_encoder.adapter.compute_scores(embeddings, self._text_embedding[None])[:, 0]
            levels = np.max([levels, text_levels, scores >= dual_encoder.adapter.score_threshold], 0)
        return levels

    def _embed_text(self, text: str) -> Array:
        """A long text is a weighted mean of its sentences. One that describes nothing embeds like `NEUTRAL_TEXT`."""
        chunks = self._dual_encoder.embedder.embed_query_chunks(text)
        if len(chunks) > 1:
            similarities = (chunks @ self._neutral_embedding).clip(_MAX_DESCRIPTIVE_SIMILARITY)
            chunks = chunks * np.exp((similarities.min() - similarities) / _SENTENCE_TEMPERATURE)[:, None]
        return l2_normalize(chunks.sum(0))

    def _compute_direction(self, word: str) -> Array:
        project = partial(self._dual_encoder.adapter.project, "texts")
        direction: Array = project(self._dual_encoder.embedder.embed_query(word)) - project(self._neutral_embedding)
        return direction

    @cached_property
    def _neutral_embedding(self) -> Array:
        return self._dual_encoder.embedder.embed_query(NEUTRAL_TEXT)
