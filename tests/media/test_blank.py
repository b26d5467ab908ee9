import numpy as np
import pytest
from PIL import Image

from cutline.media.decoding.blank import describe_solid_color, detect_solid_color


@pytest.mark.parametrize(
    "name",
    ["white", "black", "gray", "red", "orange", "yellow", "green", "turquoise", "blue", "purple", "pink", "beige"],
)
@pytest.mark.parametrize("size", [(1, 1), (40, 30)])
def test_css_colors_are_described_by_their_names(name, size):
    color = detect_solid_color(np.asarray(Image.new("RGB", size, name)))
    assert describe_solid_color(color) == f"A blank {name} image."


def test_noise_is_blank_but_one_faint_mark_is_not():
    pixels = np.random.default_rng(0).integers(252, 256, (224, 224, 3), dtype=np.uint8)
    assert describe_solid_color(detect_solid_color(pixels)) == "A blank white image."
    pixels[101, 37] = 235
    assert detect_solid_color(pixels) is None
