import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cutline.metrics.average_precision import GroundTruth, PredictedBoxes, compute_average_precisions


def build_coco_rows(image_id, labels, boxes, **columns):
    for index, (label, (left, top, right, bottom)) in enumerate(zip(labels, boxes.tolist(), strict=True)):
        row = {
            "image_id": image_id,
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
            "area": 1,
        }
        yield row | {name: values[index].item() for name, values in columns.items()}


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_per_class_matches_pycocotools(seed):
    rng, images, annotations, results = np.random.default_rng(seed), [], [], []
    for image_id in range(20):
        object_count, prediction_count = rng.integers(1, 7), 500 if image_id == 3 else rng.integers(0, 15)
        corners = rng.uniform(0, 30, (object_count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(20, 50, (object_count, 2))])
        ground_truth = GroundTruth(
            rng.choice(list("0123"), object_count).tolist(), boxes, rng.random(object_count) < 0.2
        )
        predicted_boxes = boxes[rng.integers(0, object_count, prediction_count)] + rng.uniform(
            -9, 9, (prediction_count, 4)
        )
        predictions = PredictedBoxes(
            rng.choice(list("0124"), prediction_count).tolist(), rng.random(prediction_count).round(1), predicted_boxes
        )
        images.append((predictions, ground_truth))
        annotations += build_coco_rows(image_id, ground_truth.labels, boxes, iscrowd=ground_truth.is_crowd)
        results += build_coco_rows(image_id, predictions.labels, predicted_boxes, score=predictions.scores)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(20)],
        "categories": [{"id": label} for label in range(5)],
        "annotations": [row | {"id": annotation_id} for annotation_id, row in enumerate(annotations, 1)],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    expected = {str(label): 100 * evaluator.eval["precision"][0, :, label, 0, -1].mean() for label in range(4)}
    assert compute_average_precisions(images) == pytest.approx(expected)
    assert expected["3"] == 0 < expected["0"]
