"""Panoptic segmentation into non-overlapping object and background masks, with any transformers panoptic model."""

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING

import numpy as np

from cutline.media.failures import map_each_success
from cutline.media.images import ImageInput, PictureError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.detection.model import DetectionModel
from cutline.vision.detector import DEFAULT_THRESHOLD, Detections, read_class_names
from cutline.vision.geometry import masks_to_boxes
from cutline.vision.store import ArrayCache

if TYPE_CHECKING:
    from torch import nn

DEFAULT_SEGMENTER = "facebook/detr-resnet-50-panoptic"
MASK_SIZE = 112
_MIN_VISIBLE_FRACTION = 0.8  # A query that keeps less of its mask is a duplicate (Cheng et al. 2021).
_RECORD_DTYPE = np.dtype([("label", "<i4"), ("score", "<f4"), ("mask", "u1", (MASK_SIZE, MASK_SIZE // 8))])


class Segmenter(DetectionModel):
    kind, architectures = "panoptic", ("ForSegmentation", "ForInstanceSegmentation", "ForUniversalSegmentation")

    def __init__(
        self, model: str, revision: str | None, runtime: RuntimeConfig, *, size: int, threshold: float | None
    ) -> None:
        super().__init__(ModelRepository.resolve(model, revision), size, runtime)
        self.class_names = read_class_names(self.repository)
        self._threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        self.key = compute_cache_key(self.key, self._threshold)
        self.cache = ArrayCache("tokens", self.key, _RECORD_DTYPE, max_rows=20)

    def detect(self, images: Iterable[ImageInput]) -> Generator[Detections | PictureError]:
        """Yield each image's segments (largest first), or its `PictureError`, in input order."""
        return map_each_success(self._unpack_segments, self.compute_records(images))

    def _unpack_segments(self, records: Array) -> Detections:
        masks = np.unpackbits(records["mask"], -1).astype(bool)
        labels = tuple(self.class_names[label] for label in records["label"])
        return Detections(labels, records["score"], masks_to_boxes(masks), masks)

    def _build_network(self) -> nn.Module:
        from cutline.vision.detection.networks import SegmentationNetwork

        return SegmentationNetwork(self.repository, self.preprocessor_config, MASK_SIZE)

    def _build_records(self, *outputs: Array) -> Array:
        probabilities, masks = outputs
        labels, scores = probabilities.argmax(1), probabilities.max(1)
        (confident,) = np.nonzero((labels < probabilities.shape[1] - 1) & (scores > self._threshold))
        if not len(confident):
            return np.empty(0, _RECORD_DTYPE)
        assigned_masks = (masks[confident] * scores[confident, None, None]).argmax(0) == np.arange(len(confident))[
            :, None, None
        ]
        areas, original_areas = assigned_masks.sum((1, 2)), (masks[confident] >= 0.5).sum((1, 2))
        order = np.argsort(-areas, kind="stable")
        kept_indices = order[((original_areas > 0) & (areas > _MIN_VISIBLE_FRACTION * original_areas))[order]]
        records = np.empty(len(kept_indices), _RECORD_DTYPE)
        records["label"], records["score"] = labels[confident[kept_indices]], scores[confident[kept_indices]]
        records["mask"] = np.packbits(assigned_masks[kept_indices], -1)
        return records
