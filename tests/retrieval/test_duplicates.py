import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cutline.media.images import BytesImage
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.retrieval import duplicates, neighbors

EXAMPLES = Path(__file__).parents[2] / "examples"


def load_photo(name):
    return Image.open(EXAMPLES / f"{name}.jpg").convert("RGB")


def encode_image(image, quality=90):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return BytesImage(buffer.getvalue())


def crop_image(image, *fractions):
    return image.crop([round(value * side) for value, side in zip(fractions, image.size * 2, strict=True)])


def find_groups(images, problems=None):
    """All embeddings are equal, so the pixels alone decide."""
    sources = {name: encode_image(image) if isinstance(image, Image.Image) else image for name, image in images.items()}
    keys = [source.compute_content_key() for source in sources.values()]
    report_problem = pytest.fail if problems is None else problems.append
    groups = duplicates.group_duplicates([*sources], keys, np.ones((len(keys), 4)), sources.get, report_problem)
    return [[member.name for member in group] for group in groups]


def test_versions_and_crops_are_grouped_behind_the_largest_uncropped_one():
    photo, problems = load_photo("astronaut"), []
    images = {
        "enlarged crop": crop_image(photo, 0.1, 0.03, 0.93, 0.8).resize((2 * photo.width, 2 * photo.height)),
        "cat copy": load_photo("cat"),
        "small crop": crop_image(photo, 0.31, 0.05, 0.9, 0.62),
        "resized": photo.resize((photo.width // 2, photo.height // 2)),
        "recompressed": encode_image(photo, 20),
        "original": photo,
        "coffee": load_photo("coffee"),
        "cat": load_photo("cat"),
        "damaged": BytesImage(b"no image"),
    }
    expected = [["original", "recompressed", "resized", "enlarged crop", "small crop"], ["cat", "cat copy"]]
    assert find_groups(images, problems) == expected and [problem.where for problem in problems] == ["damaged"]


def test_colors_of_a_product_stay_apart_even_if_they_share_a_crop():
    def draw_product(color, box=(0, 176, 256, 256)):
        image = load_photo("coffee").resize((256, 256))
        ImageDraw.Draw(image).rectangle(box, color)
        return image

    images = {color: draw_product(color) for color in ("white", "linen", "#fffffa", "navy", "black")}
    images["small part"] = draw_product("white")
    ImageDraw.Draw(images["small part"]).rectangle((100, 200, 116, 216), "red")
    assert find_groups(images) == []
    ((_, crop),) = find_groups(images | {"shared": crop_image(images["white"], 0.2, 0, 0.9, 0.62)})
    assert crop == "shared"


def test_pages_with_other_text_and_plain_images_are_not_grouped():
    def draw_page(seed):
        page, rng = Image.new("RGB", (600, 800), "white"), np.random.default_rng(seed)
        lines = (
            " ".join("".join(rng.choice([*"etaoinshrdlu"], size)) for size in rng.integers(2, 9, 15)) for _ in range(30)
        )
        ImageDraw.Draw(page).text((40, 40), "\n".join(line[:66] for line in lines), "black", font_size=16, spacing=8)
        return page

    images = {"first": draw_page(0), "second": draw_page(1), "first, small": draw_page(0).reduce(2)}
    images |= {"white": Image.new("RGB", (99, 99), "white"), "gray": Image.new("RGB", (99, 99), "gainsboro")}
    assert find_groups(images) == [["first", "first, small"]]


@pytest.mark.parametrize("cluster_size", [10_000, 20])
def test_neighbors_agree_with_an_exact_search(monkeypatch, cluster_size):
    monkeypatch.setattr(neighbors, "_MIN_CLUSTER_SIZE", cluster_size)
    monkeypatch.setattr(neighbors, "_BLOCK_ROWS", 64)
    rng = np.random.default_rng(0)
    vectors = l2_normalize(np.tile(rng.standard_normal((100, 32)), (5, 1)) + 0.2 * rng.standard_normal((500, 32)))
    expected = np.sort(np.argsort(-vectors @ vectors.T, 1)[:, 1:4])
    assert (np.sort(neighbors.find_neighbors(vectors, 3, 0.5)[0]) == expected).all()
