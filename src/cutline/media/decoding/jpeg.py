"""Reduces an image and compresses it again, in a decoder's worker process, so that its pixels need no transfer."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from cutline.media.decoding.blank import Color, detect_solid_color
from cutline.media.decoding.formats import MAX_PIXELS
from cutline.media.decoding.worker import load_resized_image
from cutline.media.images import ImageSource, PictureError

_SAMPLE_SIZE = 32, 32


class JpegImage(NamedTuple):
    content: bytes
    solid_color: Color | None


def compress_image(source: ImageSource, max_size: int, max_pixels: int = MAX_PIXELS) -> JpegImage | PictureError:
    """Downscale to fit a square of `max_size` pixels."""
    try:
        image = load_resized_image(source, max_size, Image.Resampling.BICUBIC, True, None, max_pixels)
    except PictureError as error:
        return error
    # The sample rules out nearly every image, and saves copying its pixels to an array.
    may_be_blank = detect_solid_color(np.asarray(image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST)))
    return JpegImage(encode_jpeg(image), may_be_blank and detect_solid_color(np.asarray(image)))


def encode_jpeg(image: Image.Image) -> bytes:
    """An image from `load_image` has no metadata, so the JPEG has none."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()
