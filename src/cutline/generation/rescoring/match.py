"""The rescorer `match`: the cosine similarity of SigLIP's image and caption embeddings."""

from collections.abc import Sequence

import numpy as np

from cutline.generation.rescoring.base import Candidates
from cutline.media.failures import require_success
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.text.embedder import TextEmbedder
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder


class MatchRescorer:
    def __init__(self, repository: ModelRepository, runtime: RuntimeConfig) -> None:
        self._encoder = ImageEncoder(EncoderConfig(repository.name, repository.revision), runtime)
        self._embedder = TextEmbedder(repository.name, repository.revision, runtime, allows_int8=True)

    def score(self, batch: Sequence[Candidates]) -> list[list[float]]:
        text_embeddings = l2_normalize(
            self._embedder.embed([text for candidates in batch for text in candidates.texts])
        )
        groups = np.split(text_embeddings, np.cumsum([len(candidates.texts) for candidates in batch])[:-1])
        return [
            (group @ image_embedding).tolist()
            for group, image_embedding in zip(groups, l2_normalize(self._embed_images(batch)), strict=True)
        ]

    def _embed_images(self, batch: Sequence[Candidates]) -> Array:
        embeddings = [self._encoder.store.get_pooled(candidates.key) for candidates in batch]
        missing = [index for index, embedding in enumerate(embeddings) if embedding is None]
        for index, features in zip(missing, list(self._encoder.encode(batch[i].image for i in missing)), strict=True):
            embeddings[index] = require_success(features).pooled
        return np.array(embeddings, np.float32)
