"""Converts the weights of image tokens (grid cells, patches or regions) to heatmaps."""

from math import isqrt

import numpy as np

from cutline.runtime.session import Array
from cutline.vision.geometry import boxes_to_cell_weights

BLUR_SIGMA = 0.065
"""The Gaussian's standard deviation as a fraction of the image's side: about half a cell of a typical grid."""
_FINE_GRID_SIZE = 32  # For boxes that are not aligned with a grid.


def compute_footprints(boxes: Array, cell_weights: Array | None = None) -> Array:
    """Return each token's coverage of each cell, as (tokens, grid_size, grid_size).

    `cell_weights` distinguishes a region's mask from its bounding box.
    """
    grid_size = isqrt(len(boxes) if cell_weights is None else cell_weights.shape[1])
    if cell_weights is None or np.allclose(cell_weights, boxes_to_cell_weights(boxes, grid_size), atol=1e-3):
        is_on_grid = np.allclose(boxes * grid_size, np.round(boxes * grid_size), atol=1e-3)
        cell_weights = boxes_to_cell_weights(boxes, grid_size := grid_size if is_on_grid else _FINE_GRID_SIZE)
    return np.asarray(cell_weights / cell_weights.max(1, keepdims=True)).reshape(-1, grid_size, grid_size)


def compute_heatmap(weights: Array, footprints: Array) -> Array:
    """Return the (grid_size, grid_size) weighted sum of `footprints`, normalized to a peak of 1."""
    total = np.tensordot(weights, footprints, 1)
    return np.asarray(total / max(total.max(), 1e-30))


def build_resampling_matrix(grid_size: int, size: int, smooth: bool) -> Array:
    """Return the (size, grid_size) matrix that resamples one axis of a heatmap to `size` pixels, as view.js does."""
    pixels, cells = (np.arange(size)[:, None] + 0.5) / size, np.arange(grid_size)
    kernel = (
        np.exp(-0.5 * ((pixels - (cells + 0.5) / grid_size) / BLUR_SIGMA) ** 2)
        if smooth
        else pixels * grid_size // 1 == cells
    )
    return np.asarray(kernel / kernel.sum(1, keepdims=True), np.float32)
