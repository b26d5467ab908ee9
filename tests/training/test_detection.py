import json
import shutil

import numpy as np
import pytest

import cutline
from cutline.errors import CutlineError
from cutline.media.images import compute_content_key
from cutline.metrics.average_precision import compute_iou
from cutline.runtime.config import detect_runtime
from cutline.runtime.model_directory import ModelDirectory
from cutline.vision.backbone import EncoderConfig
from cutline.vision.detector import Detector
from cutline.vision.encoder import ImageEncoder
from cutline.vision.regions import RegionEncoder, RegionsConfig
from tests.tiny_detectors import create_coco_instances, save_detector


@pytest.fixture(scope="module")
def annotation_path(tmp_path_factory):
    """Images 0 to 5 are the test split, and 6 to 17 are val. Only these splits have the class `unseen`."""
    path = create_coco_instances(tmp_path_factory.mktemp("boxes"))
    annotations = json.loads(path.read_text())
    annotations["categories"].append({"id": 9, "name": "unseen"})
    annotations["annotations"] += [{"image_id": n % 18, "category_id": 9, "bbox": [0, 0, 5, 5]} for n in range(90)]
    path.write_text(json.dumps(annotations))
    for split, image_ids in (("test", range(6)), ("val", range(6, 18)), ("train", range(60))):
        (path.parent / f"{split}.txt").write_text("\n".join(map(str, image_ids)))
    return path


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    base_directory = save_detector("yolos", tmp_path_factory.mktemp("base"))
    return {
        "detector.model": str(base_directory),
        "detector.hidden": 64,
        "training.epochs": 40,
        "training.learning_rate": 0.01,
    }


@pytest.fixture(scope="module")
def trained_detector(private_cache, annotation_path, settings, tmp_path_factory):
    return cutline.train(annotation_path, tmp_path_factory.mktemp("tuned"), recipe="detector", set=settings)


def test_detector_learns_only_the_classes_of_the_training_split(trained_detector, annotation_path, tmp_path):
    saved, scores = ModelDirectory.open(tmp_path / trained_detector.name), trained_detector.training["validation"]
    assert sorted(saved.recipe["classes"]["names"]) == ["blue", "green", "red"]
    splits = [
        saved.image_splits.get(compute_content_key(annotation_path.parent / f"{image_id}.png"))
        for image_id in range(60)
    ]
    assert splits == [None] * 6 + ["val"] * 12 + ["train"] * 42
    assert scores["shared_classes"] == ["red"]
    assert scores["ap50"] > 90 and scores["ap50_shared"] == scores["classes"]["red"]


def test_saved_detector_detects_objects_in_unseen_images_and_supplies_regions(
    trained_detector, annotation_path, tiny_siglip
):
    images = [annotation_path.parent / f"{image_id}.png" for image_id in range(3)]
    detections = list(Detector(trained_detector.name).detect(images))
    assert [detection.labels for detection in detections] == [("red",), ("green",), ("blue",)]
    left, top = json.loads(annotation_path.read_text())["annotations"][0]["bbox"][:2]
    assert (
        compute_iou(detections[0].boxes, np.array([[left, top, left + 50, top + 40]]) / [80, 64, 80, 64]).item() > 0.6
    )
    grid_encoder = ImageEncoder(EncoderConfig(str(tiny_siglip), grid=2), detect_runtime())
    (regions,) = RegionEncoder(grid_encoder, RegionsConfig("boxes", trained_detector.name, grid=False)).encode(
        images[:1]
    )
    np.testing.assert_array_equal(regions.boxes, detections[0].boxes)


def test_changed_boxes_change_the_run_fingerprint(trained_detector, annotation_path, settings, tmp_path):
    copied_path = shutil.copytree(annotation_path.parent, tmp_path / "data") / annotation_path.name
    assert (
        cutline.train(copied_path, trained_detector.name, recipe="detector", set=settings).training
        == trained_detector.training
    )
    annotations = json.loads(copied_path.read_text())
    annotations["annotations"][30]["bbox"][0] += 1
    copied_path.write_text(json.dumps(annotations))
    with pytest.raises(CutlineError, match="other data"):
        cutline.train(copied_path, trained_detector.name, recipe="detector", set=settings)


def test_unknown_class_and_fine_tuned_base_are_rejected(trained_detector, annotation_path, settings, tmp_path):
    for overrides, message in (
        ({"classes.names": ["unseen"]}, "No training image"),
        ({"detector.model": trained_detector.name}, "tuned already"),
    ):
        with pytest.raises(CutlineError, match=message):
            cutline.train(annotation_path, tmp_path / "out", recipe="detector", set=settings | overrides)
