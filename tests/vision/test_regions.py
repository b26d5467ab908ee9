import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cutline.errors import CutlineError
from cutline.media.images import PictureError
from cutline.runtime.config import detect_runtime
from cutline.vision.backbone import EncoderConfig
from cutline.vision.detector import Detections
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.geometry import boxes_to_cell_weights, masks_to_boxes, masks_to_cell_weights
from cutline.vision.regions import RegionEncoder, RegionsConfig, cluster_cells
from tests.tiny_detectors import save_detector


@pytest.fixture(scope="module")
def grid_encoder(private_cache, tiny_siglip):
    return ImageEncoder(EncoderConfig(str(tiny_siglip), grid=4), detect_runtime())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = {"boxes": "yolos", "panoptic": "detr-panoptic"}
    return {source: str(save_detector(kind, tmp_path_factory.mktemp(kind))) for source, kind in kinds.items()}


@pytest.fixture
def images(squares_table):
    return sorted(squares_table.parent.glob("*.png"))[:3]


@pytest.mark.parametrize("features", ["pooled", "cropped"])
@pytest.mark.parametrize("source", ["boxes", "panoptic", "clusters"])
def test_region_tokens_follow_grid_tokens_and_are_cached(source, features, grid_encoder, models, images, tmp_path):
    encoder = RegionEncoder(
        grid_encoder, RegionsConfig(source, models.get(source), count=3, features=features, threshold=0)
    )
    (tmp_path / "bad.png").write_text("not an image")
    error, *results = encoder.encode([tmp_path / "bad.png", *images])
    assert isinstance(error, PictureError)
    for result, baseline in zip(results, grid_encoder.encode(images), strict=True):
        assert 16 < len(result.tokens) == len(result.boxes) <= encoder.max_tokens == 19
        np.testing.assert_array_equal(result.tokens[:16], baseline.tokens)
        np.testing.assert_array_equal(result.boxes[:16], FeatureBatch.from_features([baseline]).boxes[0])
        np.testing.assert_allclose(result.cell_weights.sum(1), 1, 1e-5)
        assert np.allclose(result.tokens, result.cell_weights @ baseline.tokens, atol=5e-3) == (features == "pooled")
        np.testing.assert_equal(tuple(encoder.get_cached(result.key)), tuple(result))


@pytest.mark.parametrize("features", ["pooled", "cropped"])
@pytest.mark.parametrize("source", ["boxes", "panoptic"])
def test_no_detections_fall_back_to_the_grid_or_the_whole_image(source, features, grid_encoder, models, images):
    for use_grid in (True, False):
        config = RegionsConfig(source, models[source], features=features, grid=use_grid, threshold=0.999999)
        encoder = RegionEncoder(grid_encoder, config)
        (result,) = encoder.encode(images[:1])
        assert len(result.tokens) == len(encoder.get_cached(result.key).tokens) == (16 if use_grid else 1)
    assert result.boxes.tolist() == [[0, 0, 1, 1]]


def test_cropped_region_ignores_pixels_outside_its_mask(grid_encoder, models):
    encoder = RegionEncoder(grid_encoder, RegionsConfig("panoptic", models["panoptic"], features="cropped", grid=False))
    masks = np.zeros((1, 8, 8), bool)
    masks[0, :6, :2] = masks[0, :2, :6] = True
    encoder._detector.detect = lambda images: (
        Detections(("a",), np.ones(1), masks_to_boxes(masks), masks) for _ in images
    )
    images = [Image.new("RGB", (80, 80), "red") for _ in range(4)]
    for image, patch in zip(images[1:], [(35, 35, 55, 55), (70, 0, 80, 80), (0, 30, 15, 55)], strict=True):
        image.paste("blue", patch)
    baseline, in_box, outside_box, in_mask = (result.tokens for result in encoder.encode(images))
    assert (baseline == in_box).all() and (baseline == outside_box).all() and (baseline != in_mask).any()


def test_a_corrupt_cache_entry_is_recomputed(grid_encoder, images):
    encoder = RegionEncoder(grid_encoder, RegionsConfig("clusters", count=5))
    (first,) = encoder.encode(images[:1])
    path = encoder._cache.get_path(first.key)
    path.write_bytes(path.read_bytes()[: -encoder._record_dtype.itemsize])
    assert encoder.get_cached(first.key) is None
    np.testing.assert_equal(tuple(next(encoder.encode(images[:1]))), tuple(first))


def test_source_none_returns_the_grid_features(grid_encoder, images):
    encoder = RegionEncoder(grid_encoder, RegionsConfig())
    (result,) = encoder.encode(images[:1])
    assert result.boxes is None and len(encoder.get_cached(result.key).tokens) == encoder.max_tokens == 16


def test_invalid_configs_are_rejected(grid_encoder, models, tiny_siglip):
    for config, message in (
        (RegionsConfig(grid=False), "no tokens"),
        (RegionsConfig("boxes", models["panoptic"]), "not a detection model"),
        (RegionsConfig("panoptic", models["boxes"]), "not a panoptic model"),
        (RegionsConfig("boxes", str(tiny_siglip)), "not a detection model"),
        (RegionsConfig("clusters", models["boxes"]), "not used"),
        (RegionsConfig("clusters", count=17), "16 cells"),
    ):
        with pytest.raises(CutlineError, match=message):
            RegionEncoder(grid_encoder, config)


def test_the_detector_revision_is_pinned(grid_encoder, models, tmp_path):
    directory = shutil.copytree(models["boxes"], tmp_path / "model")
    pinned_config = RegionEncoder(grid_encoder, RegionsConfig("boxes", str(directory))).config
    save_detector("detr", directory)
    with pytest.raises(CutlineError, match="not those"):
        RegionEncoder(grid_encoder, pinned_config)


def test_the_module_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, cutline.vision.regions; assert 'torch' not in sys.modules"], check=True
    )


def test_a_box_and_its_mask_have_the_same_cell_weights():
    masks = np.zeros((1, 8, 8), bool)
    masks[0, :2, 1:7] = True
    assert masks_to_boxes(masks).tolist() == [[1 / 8, 0, 7 / 8, 1 / 4]]
    for cell_weights in (masks_to_cell_weights(masks, 3), boxes_to_cell_weights(masks_to_boxes(masks), 3)):
        np.testing.assert_allclose(cell_weights, [[5 / 18, 8 / 18, 5 / 18, *[0] * 6]], atol=1e-6)


def test_clusters_match_a_naive_ward_implementation():
    grids = np.random.default_rng(0).normal(size=(5, 16, 6)).astype(np.float16)
    for tokens, masks in zip(grids.astype(float), cluster_cells(list(grids), 4), strict=True):
        tokens /= np.linalg.norm(tokens, axis=1, keepdims=True)
        segments = {(cell,) for cell in range(16)}
        while len(segments) > 4:
            _, a, b = min(
                (((tokens[[*a]].mean(0) - tokens[[*b]].mean(0)) ** 2).sum() / (1 / len(a) + 1 / len(b)), a, b)
                for a, b in itertools.combinations(segments, 2)
                if any(abs(i // 4 - j // 4) + abs(i % 4 - j % 4) == 1 for i in a for j in b)
            )
            segments = segments - {a, b} | {tuple(sorted(a + b))}
        assert {tuple(np.flatnonzero(mask)) for mask in masks} == segments


def test_clusters_cover_a_blank_image():
    (masks,) = cluster_cells([np.zeros((9, 4), np.float16)], 3)
    assert (masks.sum(0) == 1).all() and masks.any((1, 2)).all()
