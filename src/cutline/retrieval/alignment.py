"""Decides from two thumbnails whether one image shows the same pixels as a window of the other.

Embeddings cannot decide this: a product in another color is nearer to the original than a crop is.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from cutline.runtime.session import Array

SKETCH_SIZE = 24
_CELL_COUNT = 6  # The coarse search compares grids of this many cells per side.
_WINDOW_EXTENTS = 0.88 ** np.arange(7)  # As fractions of a side.
_WINDOW_STEPS_PER_EXTENT = 12
_NOISE_LEVEL = 1.5  # The error of compression in a thumbnail, in 8-bit levels.
_REFINEMENT_SIZES, _MAX_ITERATIONS = (12, 24), 8
_MAX_REFINEMENT_ERROR = 0.6
_MIN_EXTENT = 0.3
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# JPEG quality 15 reaches about two thirds of each of the following limits.
_MAX_EDGE_ERROR = 0.3
_BLOCK_LIMITS = {3: (14.0, 22.0, 8.0), 8: (4.5, 7.5, 2.5)}
"""By a square block's side in pixels: the largest mean error of luma, of chroma, and of chroma without a tint."""
_CHROMA_BLUR = 0.2  # Chroma subsampling moves this fraction of a block's color.


class Window(NamedTuple):
    """A rectangle, in fractions of an image's size."""

    left: float
    top: float
    width: float
    height: float

    @property
    def is_whole_image(self) -> bool:
        return min(self.width, self.height) > 0.98


WHOLE_IMAGE = Window(0, 0, 1, 1)


class Overlap(NamedTuple):
    window: Window
    difference: float
    """The largest error as a fraction of its limit, so at most 1."""
    tint: float
    """The chroma error, in 8-bit levels, that resampling does not explain. Coarse quantization may explain it."""


def create_sketch(thumbnail: Image.Image) -> Array:
    """Return the grayscale input of `locate_windows`."""
    return np.asarray(thumbnail.convert("L").resize((SKETCH_SIZE, SKETCH_SIZE), Image.Resampling.BOX))


def locate_windows(sketch: Array, crop_sketches: Array) -> tuple[Array, Array]:
    """For each of `crop_sketches`, return the most similar window of `sketch`, (crops, 4), and the relative error.

    Windows are the products of two sets of intervals, so all are compared in a few matrix products.
    """
    intervals, weights, gram_matrices = _get_intervals()
    rows = weights @ (sketch.astype(np.float32) - 128)  # (intervals, cells, pixels)
    crops = weights[0] @ (crop_sketches.astype(np.float32) - 128) @ weights[0].T  # (crops, cells, cells)
    columns = crops[:, None] @ weights  # (crops, intervals, cells, pixels)
    products = rows.reshape(len(rows), -1) @ columns.reshape(len(crops), len(rows), -1).mT
    squared_norms = (rows.mT @ rows).reshape(len(rows), -1) @ gram_matrices  # (intervals, intervals)
    distances = (squared_norms - 2 * products).reshape(len(crops), -1)
    distances[:, 0] -= _CELL_COUNT**2  # The whole image wins a near tie.
    vertical, horizontal = intervals[np.array(np.divmod(distances.argmin(1), len(rows)))]
    errors = (distances.min(1) / _CELL_COUNT**2 + (crops**2).mean((1, 2))).clip(0)
    errors = np.sqrt(errors / (crops.var((1, 2)) + _NOISE_LEVEL**2))
    return np.stack([horizontal[:, 0], vertical[:, 0], horizontal[:, 1], vertical[:, 1]], 1), errors


def verify_window(image: Image.Image, crop: Image.Image, start: Window) -> Overlap | None:
    """Return the window near `start` that `crop` shows, or None if there is none."""
    if start == WHOLE_IMAGE and (overlap := _compare_pixels(image, crop, start)):
        return overlap
    window = _refine_window(image, crop, start)
    return window and _compare_pixels(image, crop, window)


def _refine_window(image: Image.Image, crop: Image.Image, window: Window) -> Window | None:
    """Align `window` with `crop` by inverse compositional Lucas-Kanade iteration. Return None if they stay unlike."""
    image, crop = image.convert("L"), crop.convert("L")
    for size in _REFINEMENT_SIZES:
        template = _resample_window(crop, WHOLE_IMAGE, size)
        if (contrast := template.std()) < _NOISE_LEVEL:  # A plain crop would match any plain background.
            return None
        vertical, horizontal = np.gradient(template, 1 / size)
        positions = (np.arange(size) + 0.5) / size
        jacobian = np.array([horizontal, vertical, horizontal * positions, vertical * positions[:, None]]).reshape(
            4, -1
        )
        solver = np.linalg.solve(jacobian @ jacobian.T + np.eye(4), jacobian)
        for _ in range(_MAX_ITERATIONS):
            residual = (template - _resample_window(image, window, size)).ravel()
            step = (solver @ residual).tolist()
            window = _move_window(window, *step)
            if max(map(abs, step)) * size < 0.05:
                break
        if residual.std() > _MAX_REFINEMENT_ERROR * contrast + _NOISE_LEVEL:
            return None
    return window


def _compare_pixels(image: Image.Image, crop: Image.Image, window: Window) -> Overlap | None:
    """Edges reveal other content, and the means of blocks reveal another color."""
    size = round(min(window.width, window.height) * image.width / 2)
    pixels = np.array([_resample_window(image, window, size), _resample_window(crop, WHOLE_IMAGE, size)])
    lumas = pixels @ _LUMA_WEIGHTS  # (2, size, size)
    edges = np.hstack([np.diff(lumas, axis=axis).reshape(2, -1) for axis in (1, 2)])
    errors = [(edges[0] - edges[1]).std() / (edges.std() + _NOISE_LEVEL / 3) / _MAX_EDGE_ERROR]
    if errors[0] > 1:
        return None
    chromas, tint = pixels.transpose(0, 3, 1, 2) - lumas[:, None], 0.0  # (2, 3, size, size)
    for side, (max_luma_error, max_chroma_error, max_untinted_error) in _BLOCK_LIMITS.items():
        shape = size - side + 1, size
        box_filter = (np.tri(*shape, side - 1, np.float32) - np.tri(*shape, -1, np.float32)) / side
        luma_errors = np.abs(box_filter @ (lumas[0] - lumas[1]) @ box_filter.T)
        block_chromas = box_filter @ chromas @ box_filter.T
        chroma_errors = np.abs(block_chromas[0] - block_chromas[1]).max(0)
        errors += luma_errors.max() / max_luma_error, chroma_errors.max() / max_chroma_error
        unexplained_errors = chroma_errors - _CHROMA_BLUR * np.abs(block_chromas).max((0, 1))
        tint = max(tint, float(unexplained_errors.max()) - max_untinted_error)
    return Overlap(window, float(max(errors)), tint) if max(errors) <= 1 else None


def _resample_window(image: Image.Image, window: Window, size: int) -> Array:
    left, top, width, height = (value * image.width for value in window)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box), np.float32)


def _move_window(window: Window, shift_x: float, shift_y: float, growth_x: float, growth_y: float) -> Window:
    """Apply a step that is relative to the window's size, and keep the window inside the image."""

    def move_interval(start: float, extent: float, shift: float, growth: float) -> tuple[float, float]:
        new_start = min(max(start + shift * extent, 0), 1 - _MIN_EXTENT)
        return new_start, max(min(start + (shift + 1 + growth) * extent, 1) - new_start, _MIN_EXTENT)

    left, width = move_interval(window.left, window.width, shift_x, growth_x)
    top, height = move_interval(window.top, window.height, shift_y, growth_y)
    return Window(left, top, width, height)


@cache
def _get_intervals() -> tuple[Array, Array, Array]:
    """Return the (start, extent) of the intervals, the first being the whole side, and their resampling matrices.

    The matrices are (intervals, cells, pixels). Their Gram matrices, (pixels ** 2, intervals), give the windows' norms.
    """
    intervals = np.array(
        [
            (start, extent)
            for extent in _WINDOW_EXTENTS
            for start in np.linspace(0, 1 - extent, 1 + int(np.ceil(_WINDOW_STEPS_PER_EXTENT * (1 / extent - 1))))
        ]
    )
    edges = SKETCH_SIZE * (intervals[:, :1] + intervals[:, 1:] * np.linspace(0, 1, _CELL_COUNT + 1))
    overlaps = np.diff((edges[:, :, None] - np.arange(SKETCH_SIZE)).clip(0, 1), axis=1)
    weights = (overlaps / overlaps.sum(2, keepdims=True)).astype(np.float32)
    return intervals, weights, (weights.mT @ weights).reshape(len(weights), -1).T.copy()
