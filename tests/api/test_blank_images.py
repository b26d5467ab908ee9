import pytest
from PIL import Image

import cutline
from tests.tiny_transformers import build_blip, save_model


@pytest.fixture(params=["trained_directory", "tiny_smolvlm", "transformers"])
def model(request, tmp_path):
    return (
        save_model(build_blip, tmp_path) if request.param == "transformers" else request.getfixturevalue(request.param)
    )


def test_every_model_captions_a_blank_image_as_blank_also_from_cached_features(model, squares_table, tmp_path):
    Image.new("RGB", (300, 200), "white").save(white := tmp_path / "white.jpg")
    Image.new("RGB", (1, 1), "red").save(red := tmp_path / "red.png")
    for _ in range(2):
        first, square, last = cutline.caption([white, squares_table.parent / "001.png", red], model=model, beam=1)
        assert (first.caption, first.doubt, first.confidence) == ("A blank white image.", "blank", 0)
        assert (last.caption, last.doubt) == ("A blank red image.", "blank")
        assert square.doubt != "blank"
