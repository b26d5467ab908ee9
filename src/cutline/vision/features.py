"""`FeatureBatch`: the padded image features that decoders receive."""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cutline.runtime.session import Array
from cutline.vision.geometry import get_grid_boxes
from cutline.vision.store import ImageFeatures


class FeatureBatch(NamedTuple):
    tokens: Tensor  # (images, tokens, hidden_size)
    mask: Tensor  # (images, tokens), false for padding
    pooled: Tensor  # (images, hidden_size)
    boxes: Tensor  # (images, tokens, 4): left, top, right and bottom, as fractions of the upright image's size

    @classmethod
    def from_features(cls, images: Sequence[ImageFeatures]) -> FeatureBatch:
        """Images with fewer tokens than others are padded with zeros."""
        token_counts = torch.tensor([len(image.tokens) for image in images])
        boxes = [get_grid_boxes(isqrt(len(image.tokens))) if image.boxes is None else image.boxes for image in images]
        return cls(
            pad_arrays([image.tokens for image in images]),
            torch.arange(int(token_counts.max())) < token_counts[:, None],
            torch.from_numpy(np.stack([image.pooled for image in images])),
            pad_arrays(boxes).float(),
        )

    def to(self, device: torch.device | str) -> FeatureBatch:
        return FeatureBatch(*(tensor.to(device) for tensor in self))

    def select_images(self, indices: Tensor | slice) -> FeatureBatch:
        return FeatureBatch(*(tensor[indices] for tensor in self))


def pad_arrays(arrays: Sequence[Array]) -> Tensor:
    """Zero-pad 2-D `arrays` and stack them to shape (arrays, max_rows, columns)."""
    batch = np.zeros((len(arrays), max(map(len, arrays)), arrays[0].shape[1]), arrays[0].dtype)
    for rows, array in zip(batch, arrays, strict=True):
        rows[: len(array)] = array
    return torch.from_numpy(batch)
