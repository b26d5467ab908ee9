"""Average precision of a detector at IoU 0.5 (AP50), as in the COCO evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_IOU_THRESHOLD = 0.5
_MAX_DETECTIONS_PER_CLASS = 100
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class PredictedBoxes(NamedTuple):
    labels: Sequence[str]
    scores: NDArray[Any]
    boxes: NDArray[Any]  # (objects, 4): left, top, right and bottom


class GroundTruth(NamedTuple):
    labels: Sequence[str]
    boxes: NDArray[Any]
    is_crowd: NDArray[Any]
    """True for a crowd box. Missing it is not a false negative, and a detection inside it is not a false positive."""


def compute_iou(boxes: NDArray[Any], other_boxes: NDArray[Any], is_crowd: NDArray[Any] | bool = False) -> NDArray[Any]:
    """Return the IoU matrix, (boxes, other_boxes). For a crowd box, the denominator is the first box's area."""
    left, top, right, bottom = boxes.T[:, :, None]
    widths = np.minimum(right, other_boxes[:, 2]) - np.maximum(left, other_boxes[:, 0])
    intersection = widths.clip(0) * (np.minimum(bottom, other_boxes[:, 3]) - np.maximum(top, other_boxes[:, 1])).clip(0)
    areas, other_areas = (right - left) * (bottom - top), (other_boxes[:, 2:] - other_boxes[:, :2]).prod(1)
    return np.asarray(intersection / np.where(is_crowd, areas, areas + other_areas - intersection).clip(1e-12))


def compute_average_precisions(images: Iterable[tuple[PredictedBoxes, GroundTruth]]) -> dict[str, float]:
    """Return AP50 in percent for each class in the ground truth. The mean over classes is mAP."""
    detections: defaultdict[str, list[tuple[float, bool]]] = defaultdict(list)
    object_counts: Counter[str] = Counter()
    for predictions, ground_truth in images:
        object_counts.update(
            label for label, is_crowd in zip(ground_truth.labels, ground_truth.is_crowd, strict=True) if not is_crowd
        )
        ious, scores = (
            compute_iou(predictions.boxes, ground_truth.boxes, ground_truth.is_crowd).tolist(),
            predictions.scores.tolist(),
        )
        unmatched = {
            label: [i for i, other_label in enumerate(ground_truth.labels) if other_label == label]
            for label in ground_truth.labels
        }
        detection_counts: Counter[str] = Counter()
        for index in np.argsort(-predictions.scores, kind="stable").tolist():
            label, row = predictions.labels[index], ious[index]
            detection_counts[label] += 1
            if detection_counts[label] > _MAX_DETECTIONS_PER_CLASS:
                continue
            matches = [
                (not ground_truth.is_crowd[i], row[i], i) for i in unmatched.get(label, ()) if row[i] >= _IOU_THRESHOLD
            ]
            is_true_positive, _, best_index = max(matches, default=(False, 0, 0))
            if is_true_positive:
                unmatched[label].remove(best_index)
            if is_true_positive or not matches:
                detections[label].append((scores[index], is_true_positive))
    return {label: _integrate_precision(detections[label], count) for label, count in sorted(object_counts.items())}


def _integrate_precision(detections: list[tuple[float, bool]], object_count: int) -> float:
    true_positives = np.cumsum(
        [is_true_positive for _, is_true_positive in sorted(detections, key=lambda detection: -detection[0])]
    )
    precisions = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    return 100 * float(
        interpolated_precisions[np.searchsorted(true_positives / object_count, _RECALL_THRESHOLDS)].mean()
    )
