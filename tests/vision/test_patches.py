import numpy as np
import pytest
from PIL import Image, ImageDraw

from cutline.media.images import PictureError
from cutline.runtime.config import detect_runtime
from cutline.vision.backbone import EncoderConfig
from cutline.vision.detector import Detections, Detector
from cutline.vision.encoder import ImageEncoder
from cutline.vision.patches import PatchEncoder, PatchesConfig, sample_random_boxes, sample_salient_boxes
from tests.searching import count_encodings
from tests.tiny_detectors import save_detector


@pytest.fixture
def create_encoder(tiny_resnet, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp16")  # In PyTorch, so that nothing is compiled.
    return lambda **settings: PatchEncoder(
        ImageEncoder(EncoderConfig(str(tiny_resnet)), detect_runtime()), PatchesConfig(**settings)
    )


def create_square_image(color="red"):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).rectangle((160, 32, 223, 95), color)
    return image


def test_cropped_patches_are_independent_but_grid_cells_are_not(create_encoder):
    red, blue = create_encoder(source="equal", count=4).encode([create_square_image(), create_square_image("blue")])
    changed = (red.tokens != blue.tokens).any(1)
    assert red.boxes[changed].tolist() == [[0.5, 0, 1, 0.5]]
    red, blue = create_encoder().encode([create_square_image(), create_square_image("blue")])
    assert (red.tokens != blue.tokens).any(1).mean() > 0.5


def test_random_patches_are_deterministic_and_cached(create_encoder, tmp_path, monkeypatch):
    (tmp_path / "bad.png").write_bytes(b"not an image")
    first, error, other = create_encoder(source="random", count=5).encode(
        [create_square_image(), tmp_path / "bad.png", create_square_image("blue")]
    )
    assert isinstance(error, PictureError)
    assert not np.array_equal(first.boxes, other.boxes)
    for cache, expected_count in ((None, 0), (tmp_path, 5)):
        if cache:
            monkeypatch.setenv("CUTLINE_CACHE", str(cache))
        with count_encodings() as encodings:
            (second,) = create_encoder(source="random", count=5).encode([create_square_image()])
        assert len(encodings) == expected_count
        assert np.array_equal(second.boxes, first.boxes) and np.array_equal(second.tokens, first.tokens)


def test_random_patch_sizes_range_from_a_sixteenth_to_a_quarter():
    boxes = sample_random_boxes(2000, np.array([0, 0, 1, 1]), np.random.default_rng(0))
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    assert (box_sizes.min(), box_sizes.max(), boxes.min(), boxes.max()) == pytest.approx(
        (1 / 16, 1 / 4, 0, 1), abs=0.002
    )


def test_salient_patches_center_on_the_object_and_cover_a_blank_image():
    boxes = sample_salient_boxes(200, create_square_image(), np.random.default_rng(0)) * 256
    assert np.abs((boxes[:, :2] + boxes[:, 2:]) / 2 - (192, 64)).max() < 40
    boxes = sample_salient_boxes(200, Image.new("RGB", (9, 9)), np.random.default_rng(0))
    assert (boxes.min(), boxes.max()) == (0, 1)


def test_object_patches_use_the_top_detection_or_the_whole_image(create_encoder, tmp_path, monkeypatch):
    detections = Detections(("a", "b"), np.array([0.9, 0.6]), np.array([[0.5, 0.1, 0.9, 0.3], [0, 0, 1, 1]]))
    no_detections = Detections((), np.empty(0), np.empty((0, 4)))
    monkeypatch.setattr(Detector, "detect", lambda self, images: (result for result in (detections, no_detections)))
    encoder = create_encoder(source="objects", count=30, detector=str(save_detector("yolos", tmp_path)))
    inside, unconstrained = encoder.encode([create_square_image(), create_square_image("blue")])
    assert (inside.boxes[:, :2] >= (0.5, 0.1)).all() and (inside.boxes[:, 2:] <= (0.9, 0.3)).all()
    assert np.ptp(unconstrained.boxes, 0).min() > 0.5
    assert encoder.config.revision
