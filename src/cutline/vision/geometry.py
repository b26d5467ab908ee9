"""Conversions between masks, boxes and grid cells. Coordinates are fractions of the image's width and height."""

from functools import cache

import numpy as np

from cutline.runtime.session import Array


@cache
def get_grid_boxes(grid_size: int) -> Array:
    """Return the cell boxes of a square grid in row-major order. The array is cached, so do not modify it."""
    top, left = np.divmod(np.arange(grid_size**2), grid_size)
    return np.asarray(np.stack([left, top, left + 1, top + 1], -1) / grid_size, np.float32)


def masks_to_boxes(masks: Array) -> Array:
    """Return the bounding boxes (left, top, right, bottom) of non-empty `masks` of shape (regions, size, size)."""
    size, columns, rows = masks.shape[-1], masks.max(1), masks.max(2)
    edges = columns.argmax(1), rows.argmax(1), size - columns[:, ::-1].argmax(1), size - rows[:, ::-1].argmax(1)
    return np.asarray(np.stack(edges, -1) / size, np.float32)


def boxes_to_cell_weights(boxes: Array, grid_size: int) -> Array:
    """Return the fraction of each box's area in each cell: (regions, grid_size²)."""
    x_overlaps, y_overlaps = (
        _compute_overlaps(boxes[:, 0], boxes[:, 2], grid_size),
        _compute_overlaps(boxes[:, 1], boxes[:, 3], grid_size),
    )
    return _normalize_areas(y_overlaps[:, :, None] * x_overlaps[:, None, :])


def masks_to_cell_weights(masks: Array, grid_size: int) -> Array:
    """Return the fraction of each mask's area in each cell: (regions, grid_size²)."""
    edges = np.linspace(0, 1, masks.shape[-1] + 1)
    overlaps = _compute_overlaps(edges[:-1], edges[1:], grid_size)  # (mask_size, grid_size)
    return _normalize_areas(overlaps.T @ masks.astype(np.float32) @ overlaps)


def _compute_overlaps(starts: Array, ends: Array, grid_size: int) -> Array:
    """Return the length of each interval's overlap with each of `grid_size` equal bins."""
    edges = np.linspace(0, 1, grid_size + 1)
    overlaps = np.minimum(ends[:, None], edges[1:]) - np.maximum(starts[:, None], edges[:-1])
    return np.asarray(overlaps.clip(0), np.float32)


def _normalize_areas(areas: Array) -> Array:
    return np.asarray(areas / areas.sum((1, 2), keepdims=True)).reshape(-1, areas.shape[-1] ** 2)
