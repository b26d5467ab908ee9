"""Splits a long image, such as a panorama or the screenshot of a whole page, into nearly square tiles."""

import numpy as np
from PIL import Image

from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import require_success
from cutline.media.images import EncodedImage, ImageSource, MemoryImage, PictureError, open_header

_MIN_ASPECT_RATIO = 2.5  # Above a phone's screen and a cinema frame, which a model reads well when they are squashed.


def count_tiles(image: ImageSource, max_tiles: int) -> int:
    """Return 1 for an image that needs no tiles. Only its header is read."""
    if max_tiles == 1 or not isinstance(image, EncodedImage | MemoryImage):
        return 1
    try:
        with open_header(image) as header:
            aspect_ratio = max(header.size) / min(header.size)
    except PictureError:
        return 1
    return min(max_tiles, round(aspect_ratio)) if aspect_ratio >= _MIN_ASPECT_RATIO else 1


def split_image(image: ImageSource, tile_count: int, tile_size: int) -> tuple[list[Image.Image], bool]:
    """Return the tiles in reading order, and whether they form a column."""
    (result,) = load_pixels([image], 2 * tile_count * tile_size, Image.Resampling.BICUBIC, keep_aspect_ratio=True)
    pixels = require_success(result)
    is_vertical = pixels.shape[0] > pixels.shape[1]
    return list(map(Image.fromarray, np.array_split(pixels, tile_count, axis=0 if is_vertical else 1))), is_vertical
