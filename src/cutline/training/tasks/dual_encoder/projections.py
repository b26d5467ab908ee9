"""Trainable linear projections of image and text embeddings, and their contrastive loss."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutline.errors import CutlineError, format_parameter
from cutline.metrics.retrieval import build_relevance_matrix
from cutline.models.dual_encoder.embedder import ImageTextEmbedder, l2_normalize, normalize_text
from cutline.models.dual_encoder.model import MODALITIES
from cutline.runtime.session import Array
from cutline.training.job import Example

_DAMPING = 2.0  # Of the whitening, relative to the mean eigenvalue.
_CHUNK_ROWS = 32_768  # COCO's text embeddings take 1.9 GB, so they are never copied in one piece.


class ContrastiveBatch(NamedTuple):
    """Indices into the examples."""

    indices: Sequence[int]
    negative_indices: Sequence[int] = ()
    """Examples that contribute only their texts, as additional negatives."""


class ResidualProjection(nn.Module):
    """The identity plus a trained residual, so that weight decay pulls toward the base model.

    The residual's input is partially whitened. Otherwise a few high-variance directions would dominate each update.
    """

    def __init__(self, embeddings: Array) -> None:
        super().__init__()
        eigenvalues, eigenvectors = np.linalg.eigh(embeddings.T @ embeddings)
        eigenvalues = eigenvalues.clip(1e-6)
        # The largest eigenvalue is excluded from the mean: it belongs to the direction that all embeddings share.
        whitening = (eigenvectors / np.sqrt(eigenvalues + _DAMPING * eigenvalues[:-1].mean())) @ eigenvectors.T
        chunks = np.split(embeddings, range(_CHUNK_ROWS, len(embeddings), _CHUNK_ROWS))
        whitening /= np.concatenate([np.linalg.norm(chunk @ whitening, axis=1) for chunk in chunks]).mean()
        self.whitening = nn.Buffer(torch.from_numpy(whitening), persistent=False)
        self.change = nn.Parameter(torch.zeros_like(self.whitening))  # The residual. Its name is a checkpoint key.

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings + embeddings @ self.whitening @ self.change, dim=1)

    def get_matrix(self) -> Array:
        residual: Array = (self.whitening @ self.change.detach()).cpu().numpy()
        return residual + np.eye(len(residual), dtype=np.float32)


class ProjectionPair(nn.Module):
    def __init__(
        self,
        examples: Sequence[Example],
        pooled: Mapping[str, Array],
        embedder: ImageTextEmbedder,
        scale: float,
        superset: ProjectionPair | None = None,
    ) -> None:
        """Share the embeddings of `superset`, if given. `examples` must then be a prefix of its examples."""
        super().__init__()
        # Duplicate images share their texts and equal texts share an ID, so that neither becomes a false negative.
        text_ids: dict[str, int] = {}
        ids_by_image: dict[str, set[int]] = {}
        for example in examples:
            texts = map(normalize_text, example.sample.texts)
            ids_by_image.setdefault(example.key, set()).update(text_ids.setdefault(t, len(text_ids)) for t in texts)
        if len(text_ids) < 2:
            raise CutlineError(
                f"All training images have the same text. Use {format_parameter('text_column')} to read another column."
            )
        self.examples, self._scale, self._device = examples, scale, embedder.runtime.device
        self._positive_ids = [sorted(ids_by_image[example.key]) for example in examples]
        if superset:
            self.image_embeddings: Array = superset.image_embeddings[: len(examples)]
            self.text_embeddings: Array = superset.text_embeddings[: len(text_ids)]
        else:
            self.image_embeddings = l2_normalize(np.array([pooled[example.key] for example in examples]))
            self.text_embeddings = _embed_texts(embedder, list(text_ids))
        # These two attribute names are checkpoint keys.
        self._picture_map = ResidualProjection(self.image_embeddings)
        self._text_map = ResidualProjection(self.text_embeddings)
        self.to(self._device)

    def create_batches(self, batch_count: int, rng: np.random.Generator, negative_count: int) -> list[ContrastiveBatch]:
        return [
            ContrastiveBatch(indices.tolist(), rng.integers(len(self.examples), size=negative_count).tolist())
            for indices in np.array_split(rng.permutation(len(self.examples)), batch_count)
        ]

    def compute_losses(self, batch: ContrastiveBatch, pooled: Tensor | None = None) -> dict[str, Tensor]:
        """Symmetric InfoNCE with multiple positives. Texts of an image's group are excluded from its negatives.

        `pooled`, if given, replaces the cached embeddings of the batch's images.
        """
        image_count, indices = len(batch.indices), [*batch.indices, *batch.negative_indices]
        text_ids, relevance = build_relevance_matrix([self._positive_ids[index] for index in indices])
        _, membership = build_relevance_matrix([[self.examples[index].sample.group or index] for index in indices])
        is_positive, groups = self._to_tensor(relevance), self._to_tensor(membership).float()
        is_related, is_positive = groups[:image_count] @ (groups.T @ is_positive.float()) > 0, is_positive[:image_count]
        embeddings = (
            self._to_tensor(self.image_embeddings[indices[:image_count]])
            if pooled is None
            else F.normalize(pooled.float(), dim=1)
        )
        images, texts = self._picture_map(embeddings), self._text_map(self._to_tensor(self.text_embeddings[text_ids]))
        with torch.autocast(self._device, enabled=False):  # bf16's 8 bits of precision are too few at this scale.
            logits = self._scale * images @ texts.T  # (images, texts)
        logits = logits.masked_fill(is_related & ~is_positive, -math.inf)
        has_positive = is_positive.any(0)  # (texts,)
        return {
            "i2t": _compute_info_nce(logits, is_positive),
            "t2i": _compute_info_nce(logits.T[has_positive], is_positive.T[has_positive]),
        }

    def get_matrices(self) -> dict[str, Array]:
        return dict(zip(MODALITIES, (self._picture_map.get_matrix(), self._text_map.get_matrix()), strict=True))

    def _to_tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _embed_texts(embedder: ImageTextEmbedder, texts: Sequence[str]) -> Array:
    embeddings = np.empty((len(texts), embedder.embedding_size), np.float32)
    for start in range(0, len(texts), _CHUNK_ROWS):
        embeddings[start : start + _CHUNK_ROWS] = embedder.embed_texts(texts[start : start + _CHUNK_ROWS])
    return embeddings


def _compute_info_nce(logits: Tensor, is_positive: Tensor) -> Tensor:
    """Cross-entropy against a uniform distribution over each row's positives."""
    return -(logits.log_softmax(1).where(is_positive, 0).sum(1) / is_positive.sum(1)).mean()
