"""Cached SigLIP embeddings of images and of texts of any length."""

import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from cutline.errors import CutlineError
from cutline.media.images import ImageInput, PictureError
from cutline.progress import track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.text.embedder import TextEmbedder
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder, map_with_cache
from cutline.vision.store import ArrayCache, ImageFeatures
from cutline.vision.thumbnails import THUMBNAIL_SIZE, ThumbnailCache, compress_thumbnail

if TYPE_CHECKING:
    from torch import Tensor

# Cached image tokens save `caption` and `train` an encoding, but a large collection's would thrash the cache.
MAX_TOKEN_CACHE_IMAGES = 20_000
_TEXT_BATCH_SIZE = 64
_MAX_CHUNK_CHARACTERS = 2000  # No longer text fits the text encoder, so it is split without being tokenized.
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f\u0964])\s+|(?<=[\u3002\uff01\uff1f])")


class ImageTextEmbedder(ImageEncoder):
    """An image encoder together with the text encoder that it was trained with."""

    def __init__(
        self,
        config: EncoderConfig,
        runtime: RuntimeConfig,
        tuned_weights: Mapping[str, Tensor] | None = None,
        allows_int8_texts: bool = False,
    ) -> None:
        super().__init__(config, runtime, tuned_weights)
        self._allows_int8_texts = allows_int8_texts
        if not self.backbone.has_text_encoder:
            raise CutlineError(f"{config.model} does not match images with texts. Use a SigLIP model.")
        self.embedding_size = self.backbone.hidden_size
        self._pooled_cache = ArrayCache("pooled", self.store.key, "<f2", (self.embedding_size,))

    def embed_images(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[ImageFeatures | PictureError]:
        """Like `encode`, but an image whose pooled embedding is cached is not encoded again, and has no tokens."""
        remaining_capacity, thumbnails = MAX_TOKEN_CACHE_IMAGES, ThumbnailCache()

        def get_cached(key: str) -> ImageFeatures | None:
            embedding = self._pooled_cache.get(key)
            return (
                None
                if embedding is None
                else ImageFeatures(key, np.empty((0, self.embedding_size), np.float16), embedding)
            )

        def put_cached(key: str, features: ImageFeatures) -> None:
            nonlocal remaining_capacity
            remaining_capacity -= 1
            if features.thumbnail:
                thumbnails.put(key, features.thumbnail)
            self.store.put(features) if remaining_capacity >= 0 else self._pooled_cache.put(key, features.pooled)

        compute = partial(self.encode_uncached, executor=executor)
        return map_with_cache(
            images, lambda key: get_cached(key) is not None, get_cached, put_cached, compute, executor
        )

    def _start_batch(self, batch: Sequence[tuple[Array, str]]) -> Iterator[ImageFeatures]:
        """Thumbnails are compressed while the encoder runs."""
        results = super()._start_batch(batch)
        has_detail = self.backbone.image_size >= THUMBNAIL_SIZE
        thumbnails = [compress_thumbnail(pixels) if has_detail else None for pixels, _ in batch]
        return (features._replace(thumbnail=content) for features, content in zip(results, thumbnails, strict=True))

    def embed_query(self, text: str) -> Array:
        """Return the unit embedding of one text, with low latency and without caching."""
        return l2_normalize(self.embed_query_chunks(text).mean(0))

    def embed_query_chunks(self, text: str) -> Array:
        """Return (chunks, embedding_size) unit embeddings. A text that fits the text encoder is one chunk."""
        embedder = _load_query_embedder(self.backbone.repository, self.runtime)
        return l2_normalize(embedder.embed(_split_into_chunks(normalize_text(text), embedder)))

    def embed_texts(self, texts: Sequence[str], *, quiet: bool = False) -> Array:
        """Return (texts, embedding_size) unit embeddings, and cache them as they are computed."""
        cache = ArrayCache("texts", self._embedder.cache_key, "<f2", (self.embedding_size,))
        text_embeddings = {text: cache.get(compute_cache_key(text)) for text in map(normalize_text, texts)}
        missing = [text for text, embedding in text_embeddings.items() if embedding is None]
        with nullcontext(lambda _: None) if quiet else track_progress("Encoding texts", len(missing)) as advance:
            for batch in batched(missing, _TEXT_BATCH_SIZE, strict=False):
                chunks_by_text = [_split_into_chunks(text, self._embedder) for text in batch]
                # Chunks are cached too, so that a text shortened by the sentence filter needs no further encoding.
                chunk_embeddings = {
                    chunk: cache.get(compute_cache_key(chunk)) for chunks in chunks_by_text for chunk in chunks
                }
                if uncached_chunks := [chunk for chunk, embedding in chunk_embeddings.items() if embedding is None]:
                    chunk_embeddings.update(
                        zip(
                            uncached_chunks,
                            l2_normalize(self._embedder.embed(uncached_chunks, quiet=True)).astype(np.float16),
                            strict=True,
                        )
                    )
                for text, chunks in zip(batch, chunks_by_text, strict=True):
                    embeddings = np.array([chunk_embeddings[chunk] for chunk in chunks], np.float32)
                    text_embeddings[text] = chunk_embeddings[text] = embeddings.mean(0).astype(np.float16)
                for text in {*uncached_chunks, *batch}:
                    cache.put(compute_cache_key(text), np.asarray(chunk_embeddings[text]))
                advance(len(batch))
        return l2_normalize(
            np.array([text_embeddings[normalize_text(text)] for text in texts]).reshape(-1, self.embedding_size)
        )

    def embed_uncached_texts(self, texts: Sequence[str]) -> Array:
        """Return unit embeddings of texts that are unlikely to recur. Long ones are truncated."""
        embeddings = self._embedder.embed(list(map(normalize_text, texts)), quiet=True)
        return l2_normalize(embeddings.reshape(-1, self.embedding_size))

    def unload(self) -> None:
        super().unload()
        self._embedder.unload()

    @cached_property
    def _embedder(self) -> TextEmbedder:
        repository = self.backbone.repository
        return TextEmbedder(repository.name, repository.revision, self.runtime, allows_int8=self._allows_int8_texts)


def normalize_text(text: str) -> str:
    """Return the canonical form of `text`, which is both the text encoder's input and the cache key."""
    return " ".join(unicodedata.normalize("NFC", text).encode(errors="replace").decode().lower().split())


def split_sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text) if part]


def l2_normalize(vectors: Array) -> Array:
    values = np.asarray(vectors, np.float32)
    scaled: Array = values / np.linalg.norm(values, axis=-1, keepdims=True).clip(1e-12)
    return scaled


@lru_cache(1)
def _load_query_embedder(repository: ModelRepository, runtime: RuntimeConfig) -> TextEmbedder:
    """Cached, so that a second search in the same process does not reload the text encoder."""
    return TextEmbedder(repository.name, repository.revision, runtime, query_mode=True, allows_int8=True)


def _split_into_chunks(text: str, embedder: TextEmbedder) -> list[str]:
    """Split `text` into chunks that fit the text encoder: first into sentences, then recursively in half."""
    if len(text) < 2 or (len(text) < _MAX_CHUNK_CHARACTERS and embedder.is_within_max_length(text)):
        return [text]
    parts = split_sentences(text)
    if len(parts) == 1:
        middle = len(text) // 2
        split_index = space if (space := text.rfind(" ", 0, middle + 1)) > middle // 2 else middle
        parts = [text[:split_index].strip(), text[split_index:].strip()]
    return [chunk for part in parts for chunk in _split_into_chunks(part, embedder)]
