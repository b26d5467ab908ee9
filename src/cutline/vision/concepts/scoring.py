"""`ConceptScorer`: the probability of each concept in an image, from SigLIP's features and no further encoder pass.

A similarity alone does not show whether a concept is present. The concepts of a facet therefore compete in a softmax.
Objects compete in each cell of the feature grid too, which finds those that are not the image's subject.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cutline.runtime.session import Array
from cutline.vision.backbone import Backbone
from cutline.vision.concepts.embeddings import EMBEDDINGS_PATH, LOGIT_SCALE, load_embeddings
from cutline.vision.concepts.vocabulary import Concept
from cutline.vision.store import ImageFeatures

if TYPE_CHECKING:
    from cutline.vision.siglip import SiglipVisionModel

# An image need not show any concept of these facets, so "none" competes with them at a fixed similarity.
_OPTIONAL_FACETS, _NONE_SIMILARITY = ("scene", "condition", "activity"), 0.093


class ConceptScores(NamedTuple):
    """Each array has one entry per concept. A concept's probability includes those of its kinds."""

    probabilities: Array
    """In the whole image or, for an object, in at least two cells."""
    peak_probabilities: Array
    """In the whole image or, for an object, in its best cell."""


class ConceptScorer:
    def __init__(self, concepts: Sequence[Concept], backbone: Backbone) -> None:
        """`concepts` are from the built-in vocabulary, and `backbone` is the default SigLIP model."""
        self._backbone, self._concept_count = backbone, len(concepts)
        self._embeddings = load_embeddings(EMBEDDINGS_PATH, [phrase for item in concepts for phrase in item.phrases])
        self._concept_indices = np.repeat(np.arange(len(concepts)), [len(concept.phrases) for concept in concepts])
        facets = np.array([concept.facet for concept in concepts])
        self._is_object = facets == "object"
        self._phrase_masks = {facet: facets[self._concept_indices] == facet for facet in set(facets.tolist())}
        indices = {(concept.facet, concept.name): index for index, concept in enumerate(concepts)}
        self._child_indices = [index for index, concept in enumerate(concepts) if concept.parent]
        self._parent_indices = [indices[concept.facet, concept.parent] for concept in concepts if concept.parent]

    def score_features(self, features: ImageFeatures) -> ConceptScores:
        import torch

        with torch.inference_mode():
            cells = self._pooling_head.pool(torch.tensor(features.tokens, dtype=torch.float32)[:, None]).numpy()
        return self.score_embeddings(features.pooled, cells)

    def score_embeddings(self, pooled: Array, cells: Array) -> ConceptScores:
        """`pooled` is the image's embedding, and `cells` has one row per grid cell."""
        regions = np.vstack([pooled, cells], dtype=np.float32)
        logits = LOGIT_SCALE * self._embeddings @ (regions.T / np.linalg.norm(regions, axis=1))  # (phrases, regions)
        for facet, mask in self._phrase_masks.items():
            none_logit = LOGIT_SCALE * _NONE_SIMILARITY if facet in _OPTIONAL_FACETS else -np.inf
            logits[mask] -= np.logaddexp.reduce(logits[mask], initial=none_logit)
        probabilities = np.zeros((self._concept_count, len(regions)), np.float32)
        np.add.at(probabilities, self._concept_indices, np.exp(logits))
        np.add.at(probabilities, self._parent_indices, probabilities[self._child_indices])
        top_two_cells = np.sort(probabilities[:, 1:])[:, -2:] * self._is_object[:, None]
        return ConceptScores(*np.maximum(probabilities[:, 0], top_two_cells.T))

    @cached_property
    def _pooling_head(self) -> SiglipVisionModel:
        return self._backbone.build_pooling_head()
