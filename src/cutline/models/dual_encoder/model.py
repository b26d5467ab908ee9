"""`DualEncoder`: SigLIP's image and text encoders, with the optional projections that the recipe `match` trains."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from cutline.configs import parse_config
from cutline.errors import CutlineError, format_parameter
from cutline.models.dual_encoder.embedder import ImageTextEmbedder, l2_normalize
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import WEIGHTS_FILENAME
from cutline.runtime.model_directory import (
    MANIFEST_FILENAME,
    TUNED_ENCODER_PREFIX,
    ModelDirectory,
    check_pretrained_name,
    get_trained_task,
)
from cutline.runtime.session import Array
from cutline.storage.paths import parse_user_path
from cutline.vision.backbone import EncoderConfig

if TYPE_CHECKING:
    from torch import Tensor

MODALITIES = ("pictures", "texts")  # These strings are keys of stored weights.
_OFFSET_BATCH_SIZE = 2048


class ModalityProjection(NamedTuple):
    """The trained projection and hubness correction of one modality, images or texts."""

    matrix: Array  # (embedding_size, embedding_size)
    bank: Array  # (examples, embedding_size): projected training embeddings of the other modality
    inverse_temperature: float
    offset_weight: float
    offset_baseline: float

    def project(self, base_embeddings: Array) -> Array:
        return l2_normalize(l2_normalize(base_embeddings) @ self.matrix)

    def compute_offsets(self, embeddings: Array) -> Array:
        """Return each embedding's log-mean-exp similarity to `bank`, minus the baseline, times the weight.

        Subtracting it from scores corrects hubness, where embeddings close to everything rank first for every query
        (Bogolin et al. 2022).
        """
        offsets = np.zeros(len(embeddings), np.float32)
        for start in range(0, len(embeddings) if self.offset_weight else 0, _OFFSET_BATCH_SIZE):
            scores = embeddings[start : start + _OFFSET_BATCH_SIZE] @ self.bank.T
            max_scores = scores.max(1)
            log_mean_exp = (
                np.log(np.exp(self.inverse_temperature * (scores - max_scores[:, None])).mean(1))
                / self.inverse_temperature
            )
            offsets[start : start + _OFFSET_BATCH_SIZE] = self.offset_weight * (
                max_scores + log_mean_exp - self.offset_baseline
            )
        return offsets


def pack_adapter_weights(projections: Mapping[str, ModalityProjection], score_threshold: float) -> dict[str, Array]:
    """Return the stored weights, which `EmbeddingAdapter` reads."""
    weights = {"floor": np.array([score_threshold], np.float32)}
    for name, projection in projections.items():
        weights[f"{name}.matrix"], weights[f"{name}.bank"] = projection.matrix, projection.bank.astype(np.float16)
        weights[f"{name}.offsets"] = np.array(
            [projection.inverse_temperature, projection.offset_weight, projection.offset_baseline], np.float32
        )
    return weights


class EmbeddingAdapter:
    """Scores a pair by the cosine of its projected embeddings minus their offsets. Without weights, by the cosine."""

    def __init__(self, weights: Mapping[str, Array] | None = None, fingerprint: str = "") -> None:
        self.fingerprint = fingerprint if weights else ""
        self._projections = {
            name: ModalityProjection(
                weights[f"{name}.matrix"].astype(np.float32),
                weights[f"{name}.bank"].astype(np.float32),
                *weights[f"{name}.offsets"].tolist(),
            )
            for name in MODALITIES
            if weights
        }
        self.score_threshold = float(weights["floor"][0]) if weights else np.inf
        """The typical score of the collection's own image-text pairs."""
        self.training_image_embeddings = self._projections["texts"].bank if weights else None
        """The projected embeddings of a sample of the training images."""

    def project(self, modality: str, base_embeddings: Array) -> Array:
        """Return unit embeddings. `modality` is one of `MODALITIES`."""
        return (
            self._projections[modality].project(base_embeddings) if self._projections else l2_normalize(base_embeddings)
        )

    def compute_offsets(self, modality: str, embeddings: Array) -> Array:
        return (
            self._projections[modality].compute_offsets(embeddings)
            if self._projections
            else np.zeros(len(embeddings), np.float32)
        )

    def compute_scores(self, images: Array, texts: Array) -> Array:
        """Return the (images, texts) scores of base embeddings."""
        images, texts = self.project("pictures", images), self.project("texts", texts)
        scores: Array = images @ texts.T
        scores -= self.compute_offsets("pictures", images)[:, None]
        scores -= self.compute_offsets("texts", texts)
        return scores

    def fold_image_projection(self, query: Array) -> Array:
        """Fold the image projection into `query`, so that an index of base image embeddings can be searched.

        For a base unit embedding `image`, `gain * (image @ result)` equals `project(image) @ query`.
        """
        return np.asarray(self._projections["pictures"].matrix @ query if self._projections else query, np.float32)

    def compute_gains_and_offsets(self, images: Array) -> tuple[Array, Array]:
        """Return each base unit embedding's gain (the inverse norm of its projection) and its offset."""
        projection = self._projections["pictures"]
        projected = images @ projection.matrix
        gains = 1 / np.linalg.norm(projected, axis=1).clip(1e-12)
        return gains, projection.compute_offsets(projected * gains[:, None])


DEFAULT_DUAL_ENCODER = EncoderConfig.model
TASK = "match"
# SigLIP is trained with mostly negative pairs, so even matching pairs have negative logits.
_THRESHOLD_LOGITS = (-8.8, -5.5)


class SimilarityThresholds(NamedTuple):
    """Thresholds on the cosine similarity of base embeddings."""

    weak: float
    """Below this, image and text are unrelated. Attributes such as "organic" may score only slightly higher."""
    strong: float


class DualEncoder:
    def __init__(self, model: str | Path | None, runtime: RuntimeConfig) -> None:
        """Load a model directory from the recipe `match`, or a SigLIP model by directory or Hub id."""
        if not isinstance(model, str | os.PathLike | None):
            raise CutlineError(
                f"{format_parameter('model')} is a {type(model).__name__} object, not a dual encoder. "
                "Pass a model directory from the recipe `match` or a SigLIP model's name, or omit it."
            )
        self.name = name = DEFAULT_DUAL_ENCODER if model is None else os.fspath(model)
        self.adapter, config, directory = EmbeddingAdapter(), EncoderConfig(name), parse_user_path(name)
        self.training: Mapping[str, Any] = {}
        self.image_splits: Mapping[str, str] = {}
        """The split of each image that training used, by content key."""
        tuned_weights: dict[str, Tensor] = {}
        if (directory / MANIFEST_FILENAME).exists():
            if (task := get_trained_task(directory)) not in (TASK, None):
                raise CutlineError(
                    f"{name} holds a model for the task {task}. "
                    f"Train a dual encoder with {format_parameter('recipe', 'match')}."
                )
            model_directory = ModelDirectory.open(directory, safetensors.numpy.load)
            config = parse_config(EncoderConfig, model_directory.recipe["encoder"], str(directory / MANIFEST_FILENAME))
            weights = {key: np.asarray(value) for key, value in model_directory.weights.items()}
            self.adapter = EmbeddingAdapter(weights, model_directory.fingerprint)
            tuned_weights = _extract_tuned_weights(weights)
            self.training, self.image_splits = model_directory.training, model_directory.image_splits
            if model_directory.training.get("validation", {}).get("refitted"):
                self.image_splits = dict.fromkeys(model_directory.image_splits, "train")
        else:
            check_pretrained_name(name)
        self.embedder = ImageTextEmbedder(config, runtime, tuned_weights)

    def __repr__(self) -> str:
        return f"DualEncoder({self.name!r})"

    @cached_property
    def thresholds(self) -> SimilarityThresholds:
        """The thresholds for an image-text pair, derived from the model's logit scale and bias."""
        with safe_open(self.embedder.backbone.repository.fetch_file(WEIGHTS_FILENAME), "np") as file:
            scale, bias = (file.get_tensor(name).item() for name in ("logit_scale", "logit_bias"))
        return SimilarityThresholds(*(float((logit - bias) / np.exp(scale)) for logit in _THRESHOLD_LOGITS))


def is_dual_encoder(model: object) -> bool:
    """Whether `model` names a model directory from the recipe `match`."""
    return get_trained_task(model) == TASK


def _extract_tuned_weights(weights: Mapping[str, Array]) -> dict[str, Tensor]:
    if not (names := [name for name in weights if name.startswith(TUNED_ENCODER_PREFIX)]):
        return {}
    import torch  # Imported lazily, because search needs torch only for a fine-tuned encoder.

    return {name.removeprefix(TUNED_ENCODER_PREFIX): torch.from_numpy(weights[name]) for name in names}
