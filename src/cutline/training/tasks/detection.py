"""The recipe `detector`: train a new detection head on the cached object queries of a frozen detector."""

from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import batched
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cutline.datasets.boxes import BoxAnnotations, read_boxes
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source
from cutline.datasets.sample import Dataset
from cutline.errors import CutlineError
from cutline.metrics.average_precision import GroundTruth, PredictedBoxes, compute_average_precisions, compute_iou
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.training.checkpoint import TrainerState
from cutline.training.job import Example, TrainingJob, TrainingResult
from cutline.training.loop import Phase
from cutline.training.schedule import ScheduleConfig
from cutline.vision.detection.head import DetectionHead
from cutline.vision.detection.model import validate_input_size
from cutline.vision.detector import DEFAULT_DETECTOR, Detections, QueryExtractor

_POSITIVE_IOU = 0.5
# An object's best query is a positive from this lower IoU, because the frozen model rarely localizes unknown classes.
_BEST_QUERY_MIN_IOU = 0.2
_IGNORE_INDEX = -100
_MAX_VALIDATIONS = 5


@dataclass(frozen=True)
class DetectorConfig:
    model: str = DEFAULT_DETECTOR
    revision: str | None = None
    size: int = 0
    """The input's side length in pixels. 0 uses the model's input size, if it has one."""
    hidden: int = 512
    dropout: float = 0.1
    threshold: float = 0.2
    """The score that a detection must exceed at inference. It is low because similar classes split the probability."""

    def __post_init__(self) -> None:
        if not (1 <= self.hidden <= 16384 and 0 <= self.dropout < 1 and 0 <= self.threshold < 1):
            raise ValueError("hidden must be from 1 to 16384, and dropout and threshold at least 0 and below 1")
        validate_input_size(self.size)


@dataclass(frozen=True)
class ClassesConfig:
    most: int = 100
    """The maximum class count. The classes with the most boxes in the training split are used."""
    names: tuple[str, ...] = ()
    """The classes to use, in lower case. Overrides `most`."""

    def __post_init__(self) -> None:
        if self.most < 1 or len(set(self.names)) < len(self.names):
            raise ValueError("most must be at least 1, and names must be unique")


@dataclass(frozen=True)
class DetectorRecipe:
    task: Literal["detector"] = "detector"
    protect_flickr8k: bool = True
    """Reject Flickr30k Entities unless the lists of Flickr8k's validation and test images are present."""
    detector: DetectorConfig = field(default_factory=DetectorConfig)
    classes: ClassesConfig = field(default_factory=ClassesConfig)
    training: ScheduleConfig = field(default_factory=ScheduleConfig)


class DetectorJob(TrainingJob):
    recipe_class = DetectorRecipe
    title = "Fine-tuned detector"
    description = "It detects the classes listed below, using a new detection head on a frozen detector."
    usage = "cutline train DATA --out MODEL --set regions.source=boxes regions.model=THIS_DIRECTORY"

    def __init__(self, recipe: DetectorRecipe, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, runtime)
        self.base = ModelRepository.resolve(recipe.detector.model, recipe.detector.revision)
        self._extractor = QueryExtractor(self.base, recipe.detector.size, runtime)
        self._annotations: dict[str, BoxAnnotations] = {}

    @property
    def fingerprint(self) -> object:
        boxes = [(name, a.boxes.tolist(), a.is_crowd.tolist()) for name, a in sorted(self._annotations.items())]
        return self.base.revision, self._extractor.size, compute_cache_key(boxes)

    def read_dataset(self, sources: Sequence[Source], options: DataOptions) -> Dataset:
        dataset, self._annotations = read_boxes(sources, options, self.recipe.protect_flickr8k)
        return dataset

    def pin_features(self, examples: Sequence[Example]) -> AbstractContextManager[None]:
        return self._extractor.cache.pin_features({example.key for example in examples})

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        return self._extractor.compute_records((example.sample.image for example in examples), executor)

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> DetectionTask:
        return DetectionTask(self.recipe, self._extractor, self._annotations, train, val, self.runtime.device)


class DetectionTask:
    score_name = "AP50"

    def __init__(
        self,
        recipe: DetectorRecipe,
        extractor: QueryExtractor,
        annotations: Mapping[str, BoxAnnotations],
        train: Sequence[Example],
        val: Sequence[Example],
        device: str,
    ) -> None:
        counts = Counter(label for example in train for label in example.sample.texts)
        names = recipe.classes.names or tuple(sorted(sorted(counts), key=lambda n: -counts[n])[: recipe.classes.most])
        if unknown_names := [name for name in names if name not in counts]:
            raise CutlineError(f"No training image has a box of the class {unknown_names[0]!r}. Change classes.names.")
        if not any(label in names for example in val for label in example.sample.texts):
            raise CutlineError("No validation image has a box of a trained class. Use more images.")
        repository, schedule = extractor.repository, recipe.training.resolve_defaults(len(train), counts.total())
        detector = replace(recipe.detector, model=repository.name, revision=repository.revision, size=extractor.size)
        self._recipe = replace(
            recipe, detector=detector, classes=replace(recipe.classes, names=names), training=schedule
        )
        self._extractor, self._train, self._val = extractor, train, val
        self._truths = {e.sample.name: _filter_classes(annotations[e.sample.name], set(names)) for e in (*train, *val)}
        self._class_ids = {name: class_id for class_id, name in enumerate(names)}
        self.network = DetectionHead(names, extractor.hidden_size, detector.hidden, detector.dropout).to(device)
        groups = [(list(self.network.parameters()), schedule.learning_rate)]
        self.phases = [
            Phase(schedule, groups, self._create_batches, self._compute_losses, self._validate, _MAX_VALIDATIONS)
        ]

    def build_result(self, state: TrainerState) -> TrainingResult:
        tuned_ap, base_ap = self._compute_class_ap(use_head=True), self._compute_class_ap(use_head=False)
        scores: dict[str, object] = {"ap50": fmean(tuned_ap.values()), "classes": tuned_ap}
        if shared_classes := sorted(set(tuned_ap) & {name.lower() for name in self._extractor.class_names}):
            scores["ap50_shared"] = fmean(tuned_ap[name] for name in shared_classes)
            scores["ap50_shared_untuned"] = fmean(base_ap[name] for name in shared_classes)
            scores["shared_classes"] = shared_classes
        return TrainingResult(self._recipe, self.network.state_dict(), scores)

    def _load_queries(self, example: Example) -> Array:
        cached = self._extractor.cache.get(example.key)
        if cached is None:
            (result,) = self._extractor.compute_records([example.sample.image])
            if isinstance(result, Exception):
                raise CutlineError(f"{example.sample.name}: {result}. Run the same command to continue without it.")
            return result
        return cached

    def _create_batches(self, rng: np.random.Generator) -> list[list[Example]]:
        shuffled = (self._train[index] for index in rng.permutation(len(self._train)))
        return list(map(list, batched(shuffled, self._recipe.training.batch, strict=False)))

    def _compute_losses(self, batch: list[Example]) -> dict[str, Tensor]:
        queries = [self._load_queries(example) for example in batch]
        assignments = [
            self._assign_targets(records["box"], self._truths[example.sample.name])
            for records, example in zip(queries, batch, strict=True)
        ]
        logits, boxes = self.network(*self.network.prepare_inputs(np.concatenate(queries)))
        labels, targets = (
            torch.from_numpy(np.concatenate(arrays)).to(logits.device) for arrays in zip(*assignments, strict=True)
        )
        is_matched = (labels >= 0) & (labels < len(self._class_ids))
        # L1 distance relative to the target's width and height.
        errors = ((boxes - targets)[is_matched] / (targets[is_matched, 2:] - targets[is_matched, :2]).tile(2)).abs()
        return {"class": F.cross_entropy(logits, labels, ignore_index=_IGNORE_INDEX), "box": errors.sum() / len(labels)}

    def _assign_targets(self, boxes: Array, truth: GroundTruth) -> tuple[Array, Array]:
        """Return each query's class ID and target box. Queries that match only a crowd region are ignored."""
        labels, targets = np.full(len(boxes), len(self._class_ids), np.int64), boxes.copy()
        iou = compute_iou(boxes, truth.boxes, truth.is_crowd)  # (queries, objects)
        labels[(iou[:, truth.is_crowd] >= _POSITIVE_IOU).any(1)] = _IGNORE_INDEX
        iou[:, truth.is_crowd] = 0
        iou[(iou < _POSITIVE_IOU) & (iou < iou.max(0).clip(_BEST_QUERY_MIN_IOU))] = 0
        if (is_matched := iou.any(1)).any():
            object_indices = iou[is_matched].argmax(1)
            labels[is_matched] = [self._class_ids[truth.labels[index]] for index in object_indices]
            targets[is_matched] = truth.boxes[object_indices]
        return labels, targets

    def _validate(self) -> float:
        return fmean(self._compute_class_ap(use_head=True).values() or [0])

    def _compute_class_ap(self, use_head: bool) -> dict[str, float]:
        """Return the validation AP50 per class, for the new head or for the base model."""
        names = self.network.class_names if use_head else tuple(name.lower() for name in self._extractor.class_names)

        def predict_boxes(example: Example) -> PredictedBoxes:
            queries = self._load_queries(example)
            records = self.network.predict_objects(queries) if use_head else queries
            return PredictedBoxes(*Detections.from_records(records, names, 0)[:3])

        return compute_average_precisions((predict_boxes(e), self._truths[e.sample.name]) for e in self._val)


def _filter_classes(objects: BoxAnnotations, class_names: Collection[str]) -> GroundTruth:
    indices = [index for index, label in enumerate(objects.labels) if label in class_names]
    return GroundTruth([objects.labels[index] for index in indices], objects.boxes[indices], objects.is_crowd[indices])
