"""Text detection by differentiable binarization (Liao et al. 2020): from an image to a rectangle around each line."""

import math

import cv2
import numpy as np

from cutline.runtime.session import Array
from cutline.vision.ocr.geometry import Rectangle
from cutline.vision.ocr.networks import DETECTION_FILENAME, Network

_STRIDE = 32
_PROBE_SIZE = 576  # The image's size in the first pass, which is the only pass for an image without text.
_DETECTION_SIZE = 1280
_MAX_DETECTION_SIZE = 2560
_MAX_SCALE = 2.0
_MIN_SCALE_STEP = 1.25
_SMALL_LINE_HEIGHT = 14  # In the network's input. Lines this small merge, or are missed.
_MIN_BLOB_SIZE = 0.1
_MAX_BLOB_ASPECT_RATIO = 3
_MAX_TILE_PIXELS = 1536 * 1536
_TILE_MARGIN = 4 * _STRIDE
_PIXEL_THRESHOLD = 0.3
_REGION_THRESHOLD = 0.5
_MIN_REGION_SIDE = 3
_UNCLIP_RATIO = 1.8


class TextDetector:
    def __init__(self) -> None:
        # PaddleOCR's normalization. With RapidOCR's, from -1 to 1, the network misses isolated lines and digits.
        self._network = Network(DETECTION_FILENAME, "LATENCY", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

    def detect_lines(self, pixels: Array) -> list[Rectangle]:
        """Return each line's rectangle, with an angle from -45 to 45. The resolution rises only if there is text."""
        height, width = pixels.shape[:2]
        size = min(math.sqrt(width * height), 1.5 * min(width, height))  # A long page is scaled by its short side.
        scale = min(_MAX_SCALE, _PROBE_SIZE / size)
        rectangles = self._detect_at_scale(pixels, scale)
        if all(_is_blob(rectangle, size) for rectangle in rectangles):
            return rectangles
        if (next_scale := min(1, _DETECTION_SIZE / size)) >= _MIN_SCALE_STEP * scale:
            rectangles = self._detect_at_scale(pixels, scale := next_scale) or rectangles
        next_scale = min(_MAX_SCALE, 2 * scale, _MAX_DETECTION_SIZE / size)
        line_heights = [scale * min(rectangle.width, rectangle.height) for rectangle in rectangles]
        if np.quantile(line_heights, 0.25) < _SMALL_LINE_HEIGHT and next_scale >= _MIN_SCALE_STEP * scale:
            rectangles = self._detect_at_scale(pixels, next_scale) or rectangles
        return rectangles

    def _detect_at_scale(self, pixels: Array, scale: float) -> list[Rectangle]:
        height, width = (max(1, round(scale * side)) for side in pixels.shape[:2])
        resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
        padded = cv2.copyMakeBorder(resized, 0, -height % _STRIDE, 0, -width % _STRIDE, cv2.BORDER_REPLICATE)
        return _extract_rectangles(self._predict_probabilities(padded)[:height, :width], scale)

    def _predict_probabilities(self, pixels: Array) -> Array:
        """Return each pixel's text probability. A large image runs as overlapping tiles, which bounds the memory."""
        height, width = pixels.shape[:2]
        if height * width <= _MAX_TILE_PIXELS:
            probabilities: Array = self._network(pixels)[0]
            return probabilities
        axis = int(width > height)
        middle = pixels.shape[axis] // (2 * _STRIDE) * _STRIDE
        first = self._predict_probabilities(np.split(pixels, [middle + _TILE_MARGIN], axis)[0])
        second = self._predict_probabilities(np.split(pixels, [middle - _TILE_MARGIN], axis)[1])
        return np.concatenate([np.split(first, [middle], axis)[0], np.split(second, [_TILE_MARGIN], axis)[1]], axis)


def _is_blob(rectangle: Rectangle, image_size: float) -> bool:
    """Whether `rectangle` is too large and square to be a line. A photo's subject is often detected as a glyph."""
    short_side, long_side = sorted([rectangle.width, rectangle.height])
    return short_side > _MIN_BLOB_SIZE * image_size and long_side < _MAX_BLOB_ASPECT_RATIO * short_side


def _extract_rectangles(probabilities: Array, scale: float) -> list[Rectangle]:
    """Fit a rectangle to each connected region, and expand it, because the network predicts shrunken regions."""
    mask = (probabilities > _PIXEL_THRESHOLD).astype(np.uint8)
    rectangles = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), (width, height), angle = cv2.minAreaRect(contour)
        width, height = width + 1, height + 1  # A contour joins pixel centers.
        if min(width, height) < _MIN_REGION_SIDE:
            continue
        left, top, column_count, row_count = cv2.boundingRect(contour)
        window = probabilities[top : top + row_count, left : left + column_count]
        if window[window > _PIXEL_THRESHOLD].mean() < _REGION_THRESHOLD:
            continue
        expansion = _UNCLIP_RATIO * width * height / (width + height)  # Twice the offset of equation 10.
        x, y, width, height = (value / scale for value in (x + 0.5, y + 0.5, width + expansion, height + expansion))
        rectangles.append(Rectangle(x, y, width, height, angle).rotate_axes(-round(angle / 90)))
    return rectangles
