"""Random images to search, and a counter of image encoder inputs."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from cutline.vision.encoder import ImageEncoder

TRAINING_SETTINGS = {"training.learning_rate": 0.01, "training.epochs": 150, "matching.scale": 20}


def create_random_images(directory, count, seed=0):
    """Write `count` distinct images and return their file names."""
    rng, names = np.random.default_rng(seed), [f"{seed}-{index:03}.png" for index in range(count)]
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).resize((32, 32)).save(directory / name)
    return names


def copy_images(table, directory):
    """Copy the images without `table`, whose texts full-text search would find."""
    return shutil.copytree(table.parent, directory, ignore=shutil.ignore_patterns(table.name))


@contextmanager
def count_encodings():
    """Yield a list that gains an entry for each image that is encoded."""
    encoded_images, encode_pixels = [], ImageEncoder.encode_pixels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ImageEncoder,
            "encode_pixels",
            lambda self, pixels: encoded_images.extend(pixels) or encode_pixels(self, pixels),
        )
        yield encoded_images
