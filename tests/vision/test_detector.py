import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from cutline.errors import CutlineError
from cutline.media.images import PictureError
from cutline.metrics.average_precision import GroundTruth, PredictedBoxes, compute_average_precisions
from cutline.runtime.config import detect_runtime
from cutline.vision.detection.panoptic import MASK_SIZE, Segmenter
from cutline.vision.detector import Detector
from tests.tiny_detectors import PIXELS, save_detector


@pytest.fixture
def images(squares_table):
    return sorted(squares_table.parent.glob("*.png"))[:4]


def run_reference_model(directory, auto_class, images):
    pixels = np.stack([Image.open(path).resize((64, 64), Image.Resampling.BILINEAR) for path in images]) / 255
    pixels = torch.tensor((pixels - PIXELS["image_mean"]) / PIXELS["image_std"]).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        return auto_class.from_pretrained(directory).eval()(pixel_values=pixels)


@pytest.mark.parametrize(
    ("kind", "processor"), [("detr", "Detr"), ("yolos", "Yolos"), ("conditional", "ConditionalDetr")]
)
def test_detections_match_transformers(kind, processor, images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    detector = Detector(str(save_detector(kind, tmp_path)), threshold=0)
    outputs = run_reference_model(tmp_path, transformers.AutoModelForObjectDetection, images)
    processor = getattr(transformers, f"{processor}ImageProcessorPil")()
    expected = processor.post_process_object_detection(outputs, 0, [(1, 1)] * len(images))
    for actual, reference in zip(detector.detect(images), expected, strict=True):
        best = reference["scores"].argmax()
        assert actual.labels[0] == detector.class_names[reference["labels"][best]]
        assert actual.scores[0] == pytest.approx(reference["scores"][best].item(), abs=1e-3)
        assert abs(actual.boxes - reference["boxes"][best].clamp(0, 1).numpy()).max(1).min() < 1e-3
        assert actual.scores.tolist() == sorted(actual.scores.tolist(), reverse=True)


def test_detections_are_cached_across_file_names_and_thresholds(images, tmp_path):
    model = str(save_detector("yolos", tmp_path / "model"))
    (tmp_path / "bad.png").write_text("not an image")
    error, first = Detector(model, threshold=0).detect([tmp_path / "bad.png", images[0]])
    strict_detector = Detector(model, threshold=float(first.scores[2]))
    strict_detector._query_extractor._session = None
    (second,) = strict_detector.detect([tmp_path / shutil.copy(images[0], tmp_path)])
    assert isinstance(error, PictureError)
    assert second.labels == first.labels[:2] and (second.boxes == first.boxes[:2]).all()


def test_a_checkpoint_with_missing_weights_is_rejected(images, tmp_path):
    config = json.loads((save_detector("yolos", tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 2, "use_mid_position_embeddings": False})
    )
    with pytest.raises(CutlineError, match="lacks"):
        list(Detector(str(tmp_path)).detect(images))


@pytest.mark.parametrize("kind", ["detr-panoptic", "maskformer", "mask2former"])
def test_panoptic_masks_do_not_overlap(kind, images, tmp_path):
    if "former" in kind:
        pytest.importorskip("scipy")
    detections = list(
        Segmenter(str(save_detector(kind, tmp_path)), None, detect_runtime(), size=0, threshold=0).detect(images)
    )
    assert any(segments.labels for segments in detections)
    for segments in detections:
        assert segments.masks.shape == (len(segments.labels), MASK_SIZE, MASK_SIZE) and segments.masks.sum(0).max() <= 1


def test_segments_match_transformers(tmp_path):
    torch.manual_seed(0)
    segmenter = Segmenter(str(save_detector("detr-panoptic", tmp_path)), None, detect_runtime(), size=0, threshold=0.6)
    classes = 3 * torch.randn(1, 16, 4)
    masks = torch.nn.functional.interpolate(6 * torch.randn(1, 16, 5, 5) - 5, (MASK_SIZE, MASK_SIZE), mode="bilinear")
    masks += 3 * (masks > 0)  # Sharp edges: transformers weights a mask by its score before it measures the area.
    outputs = transformers.utils.ModelOutput(class_queries_logits=classes, masks_queries_logits=masks)
    (expected,) = transformers.MaskFormerImageProcessorPil().post_process_panoptic_segmentation(
        outputs, 0.6, label_ids_to_fuse=set()
    )
    actual = segmenter._build_records(classes[0].softmax(-1).numpy(), masks[0].sigmoid().numpy())
    segments = {
        (segment["label_id"], np.packbits(expected["segmentation"] == segment["id"]).tobytes())
        for segment in expected["segments_info"]
    }
    assert len(actual) > 2 and {(segment["label"], segment["mask"].tobytes()) for segment in actual} == segments


def test_the_default_detector_finds_real_objects_without_timm(public_data, monkeypatch):
    monkeypatch.setattr("cutline.vision.detection.model._OPENVINO_ARCHITECTURES", ())  # Skips compilation.
    instances = json.loads((public_data / "coco/instances_val2017.json").read_text())
    names, images, ground_truths = (
        {entry["id"]: entry["name"] for entry in instances["categories"]},
        instances["images"][:5],
        [],
    )
    for image in images:
        objects = [entry for entry in instances["annotations"] if entry["image_id"] == image["id"]]
        boxes = np.array([entry["bbox"] for entry in objects]) / ([image["width"], image["height"]] * 2)
        boxes[:, 2:] += boxes[:, :2]
        ground_truths.append(
            GroundTruth([names[entry["category_id"]] for entry in objects], boxes, np.zeros(len(boxes), bool))
        )
    detections = Detector().detect(public_data / "coco/val2017" / image["file_name"] for image in images)
    precisions = compute_average_precisions(
        (PredictedBoxes(*entry[:3]), ground_truth)
        for entry, ground_truth in zip(detections, ground_truths, strict=True)
    )
    assert np.mean(list(precisions.values())) > 30
