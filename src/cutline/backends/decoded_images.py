"""Reduced RGB images, for the backends whose models do their own preprocessing."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cutline.media.decoding.blank import Color, detect_solid_color
from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_each_success, zip_results
from cutline.media.images import ImageSource, PictureError, try_compute_content_key

MAX_IMAGE_SIZE = 1024


class DecodedImage(NamedTuple):
    key: str
    image: Image.Image
    solid_color: Color | None


def decode_images(images: Iterable[ImageSource]) -> Generator[DecodedImage | PictureError]:
    images = list(images)
    with closing(load_pixels(images, MAX_IMAGE_SIZE, Image.Resampling.BICUBIC, keep_aspect_ratio=True)) as arrays:
        yield from map_each_success(_create_decoded_image, zip_results(arrays, map(try_compute_content_key, images)))


def _create_decoded_image(values: tuple[NDArray[np.uint8], str]) -> DecodedImage:
    pixels, key = values
    return DecodedImage(key, Image.fromarray(pixels), detect_solid_color(pixels))
