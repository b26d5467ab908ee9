"""Product photos on a white backdrop, with texts whose content words refer to the product."""

import csv
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cutline.explaining.words import find_word_spans

_FUNCTION_WORDS = {"a", "and", "for", "in", "of", "on", "w", "with"}
_CELL_PIXELS, _MIN_WHITE_LEVEL, _MIN_WHITE_FRACTION = 16, 245, 0.98


class ProductImage(NamedTuple):
    image: Path
    texts: list[str]

    @property
    def content_word_indices(self):
        """Indices into the words of all `texts`. Function words and numbers are excluded."""
        words = [text[start:end].lower() for text in self.texts for start, end in find_word_spans(text)]
        return [index for index, word in enumerate(words) if word not in _FUNCTION_WORDS and word[0].isalpha()]

    def find_blank_cells(self, grid_size):
        """Return a flat mask of the grid cells that show only the white backdrop."""
        pixels = np.asarray(Image.open(self.image).convert("RGB").resize((grid_size * _CELL_PIXELS,) * 2))
        is_white = (pixels.min(-1) >= _MIN_WHITE_LEVEL).reshape(grid_size, _CELL_PIXELS, grid_size, _CELL_PIXELS)
        return (is_white.mean((1, 3)) >= _MIN_WHITE_FRACTION).ravel()


def load_product_images(directory, split, count=None):
    """Return the first `count` images of `split` in a fixed random order. A table without splits is used whole."""
    with (directory / "products.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row.get("split", split) == split]
    random.Random(0).shuffle(rows)
    return [ProductImage(directory / row["image"], _create_texts(row)) for row in rows[:count]]


def _create_texts(row):
    """Return the product's title, such as "Mug, white", and the same as a sentence."""
    title = row.get("title") or f"{row['category'].capitalize()}, {row['color']}"
    category, _, color = title.partition(", ")
    return [title, " ".join(f"A {color} {category.lower()}.".split())]
