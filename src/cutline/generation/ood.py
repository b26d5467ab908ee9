"""Out-of-distribution (OOD) scoring, because a decoder is just as confident on images unlike its training set."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

OOD_WEIGHT_PREFIX = "familiarity/"
"""The key prefix of the scorer's tensors in a model's stored weights."""
MAX_REFERENCE_IMAGES = 1000
_MARGIN = 1.25
_STEEPNESS = 8


@dataclass(frozen=True)
class OutOfDistributionScorer:
    reference_embeddings: Tensor  # (images, feature_size): L2-normalized pooled features of training images
    midpoint_distance: Tensor
    """The cosine distance to the nearest reference embedding at which the score is 0.5."""

    @classmethod
    def fit(cls, train_pooled: Tensor, val_pooled: Tensor) -> OutOfDistributionScorer:
        """Set the midpoint to `_MARGIN` times the 90th percentile of the nearest-neighbor distance.

        The percentile is computed for validation and for training images, and the larger is used.
        """
        references = F.normalize(train_pooled.float(), dim=-1).half()
        percentiles = [_compute_nearest_distances(references, val_pooled).quantile(0.9), torch.tensor(1e-3)]
        if len(references) > 1:
            percentiles.append(
                (1 - (references.float() @ references.float().T).fill_diagonal_(-1).amax(1)).quantile(0.9)
            )
        return cls(references, _MARGIN * torch.stack(percentiles).max())

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> OutOfDistributionScorer | None:
        return (
            cls(weights[f"{OOD_WEIGHT_PREFIX}known"], weights[f"{OOD_WEIGHT_PREFIX}edge"])
            if f"{OOD_WEIGHT_PREFIX}known" in weights
            else None
        )

    def to_weights(self) -> dict[str, Tensor]:
        return {
            f"{OOD_WEIGHT_PREFIX}known": self.reference_embeddings,
            f"{OOD_WEIGHT_PREFIX}edge": self.midpoint_distance,
        }

    def __call__(self, pooled: Tensor) -> list[float]:
        """Return a score that is exactly 1 at in-distribution distances, and falls to 0 around the midpoint."""
        return (
            (
                2
                / (
                    1
                    + 3
                    * (_compute_nearest_distances(self.reference_embeddings, pooled) / self.midpoint_distance)
                    ** _STEEPNESS
                )
            )
            .clamp(max=1)
            .tolist()
        )


def _compute_nearest_distances(references: Tensor, pooled: Tensor) -> Tensor:
    return 1 - (F.normalize(pooled.float(), dim=-1) @ references.float().T).amax(1)
