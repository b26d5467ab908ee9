"""Object detection with any transformers detection model, or with one tuned by the `detector` recipe."""

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cutline.media.failures import map_each_success
from cutline.media.images import ImageInput, PictureError
from cutline.runtime.config import RuntimeConfig, detect_runtime
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.detection.model import DetectionModel, is_tuned
from cutline.vision.store import ArrayCache

if TYPE_CHECKING:
    from torch import nn

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_THRESHOLD = 0.5


class Detections(NamedTuple):
    """One image's objects by descending score, or its segments by descending area."""

    labels: tuple[str, ...]
    scores: Array  # (objects,)
    boxes: Array  # (objects, 4): left, top, right and bottom, as fractions of the upright image's size
    masks: Array | None = None  # (objects, mask_size, mask_size) over the whole image, from a panoptic model

    @classmethod
    def from_records(cls, records: Array, class_names: tuple[str, ...], threshold: float) -> Detections:
        """Keep the `records` whose `score` exceeds `threshold` and whose `box` is not degenerate."""
        boxes, order = records["box"], np.argsort(-records["score"], kind="stable")
        kept_indices = order[((records["score"] > threshold) & (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(1))[order]]
        return cls(
            tuple(class_names[label] for label in records["label"][kept_indices]),
            records["score"][kept_indices],
            boxes[kept_indices],
        )


def read_class_names(repository: ModelRepository) -> tuple[str, ...]:
    # The fallback is transformers' default, which it omits from saved configs.
    id2label = repository.read_json("config.json").get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return tuple(id2label.get(str(index), f"LABEL_{index}") for index in range(len(id2label)))


class QueryExtractor(DetectionModel):
    """Computes each object query's prediction and last hidden state, which is the input of a `DetectionHead`."""

    kind, architectures = "detection", ("ForObjectDetection",)

    def __init__(self, repository: ModelRepository, size: int, runtime: RuntimeConfig) -> None:
        super().__init__(repository, size, runtime)
        self.class_names = read_class_names(repository)
        self.hidden_size: int = self.config.get("d_model") or self.config["hidden_size"]
        self._record_dtype = np.dtype(
            [("label", "<i4"), ("score", "<f4"), ("box", "<f4", 4), ("state", "<f2", self.hidden_size)]
        )
        self.cache = ArrayCache("tokens", self.key, self._record_dtype, max_rows=self.config.get("num_queries", 100))

    def _build_network(self) -> nn.Module:
        from cutline.vision.detection.networks import DetectionNetwork

        return DetectionNetwork(self.repository, self.preprocessor_config)

    def _build_records(self, *outputs: Array) -> Array:
        logits, boxes, states = outputs
        # DETR and YOLOS use a softmax with a no-object class. Later models use a sigmoid for each class.
        log_partition = np.logaddexp.reduce(logits, 1)[:, None] if logits.shape[1] > len(self.class_names) else None
        probabilities = np.exp(logits - (np.logaddexp(0, logits) if log_partition is None else log_partition))[
            :, : len(self.class_names)
        ]
        records = np.empty(len(logits), self._record_dtype)
        records["label"], records["score"], records["state"] = probabilities.argmax(1), probabilities.max(1), states
        records["box"] = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]).clip(0, 1)
        return records


class Detector:
    """Detects objects in images. The network is loaded only when an image's detections are not cached.

    Args:
        model: The hub id or directory of a transformers detection model, or the output of the `detector` recipe.
        revision: Pins the model's weights.
        size: Images are resized to `size` by `size` pixels. With 0, the model's fixed size, or else 384.
        threshold: The score that an object must exceed. By default a tuned detector's own, or else 0.5.
        device: cpu, cuda, cuda:N or mps. By default a GPU if there is one.
        batch_size: The number of images in one forward pass. By default 16.
    """

    def __init__(
        self,
        model: str = DEFAULT_DETECTOR,
        revision: str | None = None,
        *,
        size: int = 0,
        threshold: float | None = None,
        device: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        runtime = detect_runtime(device, batch_size)
        self.repository, self._head = ModelRepository.resolve(model, revision), None
        base_repository, default_threshold = self.repository, DEFAULT_THRESHOLD
        if is_tuned(self.repository):
            from cutline.vision.detection.head import load_detection_head

            self._head, detector_config = load_detection_head(Path(self.repository.name))
            base_repository = ModelRepository.resolve(detector_config["model"], detector_config["revision"])
            size, default_threshold = size or detector_config["size"], detector_config["threshold"]
        self._threshold = default_threshold if threshold is None else threshold
        self._query_extractor = QueryExtractor(base_repository, size, runtime)
        self.size = self._query_extractor.size
        self.class_names = self._head.class_names if self._head else self._query_extractor.class_names
        self.key = compute_cache_key(self.repository.revision, self._query_extractor.key, self._threshold)

    def detect(self, images: Iterable[ImageInput]) -> Generator[Detections | PictureError]:
        """Yield each image's objects, or its `PictureError`, in input order."""
        return map_each_success(self._select_detections, self._query_extractor.compute_records(images))

    def _select_detections(self, records: Array) -> Detections:
        return Detections.from_records(
            self._head.predict_objects(records) if self._head else records, self.class_names, self._threshold
        )
