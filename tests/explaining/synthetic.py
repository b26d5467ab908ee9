"""Synthetic explanations with known maps, for testing the renderers."""

import numpy as np
from PIL import Image

from cutline.explaining.explanation import Explanation, Word
from cutline.explaining.maps import compute_footprints
from cutline.explaining.words import find_word_spans

GRID_SIZE = 4
CELL_BOXES = (
    np.array([(x, y, x + 1, y + 1) for y in range(GRID_SIZE) for x in range(GRID_SIZE)], np.float32) / GRID_SIZE
)


def create_explanation(text, cells, size=(300, 150), **fields):
    """Explain a white image. All of each word's weight is in the grid cell that `cells` gives for it."""
    spans = find_word_spans(text)
    words = [Word(text[a:b], a, b, np.eye(GRID_SIZE**2)[cell]) for (a, b), cell in zip(spans, cells, strict=True)]
    defaults = {
        "image": "a.jpg",
        "model": "model",
        "method": "attention",
        "load_image": Image.new("RGB", size, "white").copy,
    }
    return Explanation(
        text=text, words=words, boxes=CELL_BOXES, footprints=compute_footprints(CELL_BOXES), **defaults | fields
    )
