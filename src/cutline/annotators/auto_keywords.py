"""`caption --auto-keywords`: tags each image with concepts from the built-in vocabulary."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import repeat
from typing import Self

import numpy as np

from cutline.annotators.base import AnnotationOptions, Annotator
from cutline.annotators.keywords import KeywordAnnotator
from cutline.datasets.sample import Sample
from cutline.media.failures import map_each_success, zip_results
from cutline.media.images import PictureError
from cutline.outputs.fields import KEYWORDS, FieldValue, list_items
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.storage.cache import compute_cache_key
from cutline.vision.backbone import EncoderConfig
from cutline.vision.concepts.scoring import ConceptScorer, ConceptScores
from cutline.vision.concepts.vocabulary import Concept, load_vocabulary
from cutline.vision.detector import Detections, Detector
from cutline.vision.encoder import ImageEncoder
from cutline.vision.store import ImageFeatures

MAX_KEYWORD_COUNT = 20
MIN_PROBABILITY = 0.6
# The detector finds small objects, but names one of its 80 classes for any object: a lamp is an umbrella to it.
# A detection therefore counts only if SigLIP gives it some probability too.
_MIN_DETECTION_SCORE, _MIN_DETECTED_PROBABILITY = 0.7, 0.1
CONCEPTS_BY_DETECTOR_CLASS = {
    "hair drier": "hair dryer",
    "mouse": "computer mouse",
    "remote": "remote control",
    "sports ball": "ball",
    "tv": "TV",
}
"""The other classes have the names of their concepts."""
_VERSION = 1  # Increment when a change to the scores or the thresholds alters the keywords.


class AutoKeywordAnnotator(Annotator):
    """Selects keywords for each image independently of the other images in the run."""

    fields = (KEYWORDS,)

    def __init__(
        self, runtime: RuntimeConfig, list_annotator: KeywordAnnotator | None = None, *, uses_detector: bool = True
    ) -> None:
        """The keywords of `list_annotator` precede the built-in ones."""
        self._concepts, self._list_annotator = load_vocabulary(), list_annotator
        self.words = list_annotator.words if list_annotator else []
        """The user's own keywords."""
        self._encoder = ImageEncoder(EncoderConfig(), runtime)
        self._scorer = ConceptScorer(self._concepts, self._encoder.backbone)
        self._detector = (
            Detector(threshold=_MIN_DETECTION_SCORE, device=runtime.device, batch_size=runtime.batch_size)
            if uses_detector
            else None
        )
        self.fingerprint = compute_cache_key(
            self._concepts,
            self._encoder.store.key,
            self._detector and self._detector.key,
            list_annotator and list_annotator.fingerprint,
            _VERSION,
        )

    @classmethod
    def from_options(cls, options: AnnotationOptions, model: str | None, runtime: RuntimeConfig) -> Self | None:
        if not options.auto_keywords:
            return None
        return cls(runtime, KeywordAnnotator.from_options(replace(options, auto_keywords=False), model, runtime))

    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Sequence[FieldValue] | PictureError]:
        images = [sample.image for sample in samples]
        with ExitStack() as stack:
            # Ray workers run one job at a time, so this stage ends before the next starts.
            listed_rows = (
                list(self._list_annotator.annotate(samples, executor)) if self._list_annotator else repeat([()])
            )
            features = stack.enter_context(closing(self._encoder.encode(images, executor)))
            detections = stack.enter_context(closing(self._detector.detect(images))) if self._detector else repeat(None)
            yield from map_each_success(
                lambda values: self._build_values(*values), zip_results(listed_rows, features, detections)
            )

    def _build_values(
        self, listed_row: Sequence[FieldValue], features: ImageFeatures, detections: Detections | None
    ) -> Sequence[FieldValue]:
        keywords = {keyword.casefold(): keyword for keyword in list_items(listed_row[0])}
        if not features.solid_color:
            scores = self._scorer.score_features(features)
            for keyword in select_keywords(self._concepts, scores, detections.labels if detections else ()):
                keywords.setdefault(keyword.casefold(), keyword)
        return [tuple(keywords.values())]


def select_keywords(concepts: Sequence[Concept], scores: ConceptScores, detected_classes: Sequence[str]) -> list[str]:
    """Return the names of the concepts that are present, most probable first."""
    detected_names = {CONCEPTS_BY_DETECTOR_CLASS.get(name, name) for name in detected_classes}
    is_detected = np.array([concept.facet == "object" and concept.name in detected_names for concept in concepts])
    is_present = (scores.probabilities >= MIN_PROBABILITY) | (
        is_detected & (scores.peak_probabilities >= _MIN_DETECTED_PROBABILITY)
    )
    ranking = [index for index in np.argsort(-scores.probabilities, kind="stable").tolist() if is_present[index]]
    return [concepts[index].name for index in ranking if not concepts[index].is_background][:MAX_KEYWORD_COUNT]
