"""The recipe `match`: train linear projections on cached embeddings, then optionally fine-tune the image encoder."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from cutline.media.failures import track_successes
from cutline.media.images import PictureError
from cutline.metrics.retrieval import build_relevance_matrix, compute_reciprocal_ranks, compute_retrieval_metrics
from cutline.models.dual_encoder.embedder import ImageTextEmbedder, l2_normalize, normalize_text
from cutline.models.dual_encoder.model import MODALITIES, EmbeddingAdapter, ModalityProjection, pack_adapter_weights
from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.model_directory import TUNED_ENCODER_PREFIX
from cutline.runtime.session import Array
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import get_current_group
from cutline.training.encoder_tuning import TrainableEncoder
from cutline.training.job import Example, TrainingJob, TrainingResult
from cutline.training.loop import Phase
from cutline.training.sentence_filter import filter_sentences, get_filter_fingerprint
from cutline.training.tasks.dual_encoder.projections import ContrastiveBatch, ProjectionPair
from cutline.training.tasks.dual_encoder.recipe import DualEncoderRecipe

_OFFSET_WEIGHTS = (0.5, 0.25, 0.0)  # The default comes first.
_OFFSET_SCALE_FACTOR = 1.6  # The offsets' inverse temperature, relative to that of the loss.
_THRESHOLD_PERCENTILE = 25
_MAX_VALIDATIONS = 5
_EXTRA_NEGATIVES = 512  # Cached text embeddings are cheap, and compensate for the small batches of encoder fine-tuning.
_REPORTED_METRICS = ("i2t_r1", "t2i_r1", "i2t_r10", "t2i_r10")


class DualEncoderJob(TrainingJob):
    recipe_class = DualEncoderRecipe
    title = "Dual encoder for one collection"
    description = "It matches images with that collection's texts by projecting the base dual encoder's embeddings."
    usage = 'cutline search DIRECTORY "some words" --model THIS_DIRECTORY'

    def __init__(self, recipe: DualEncoderRecipe, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, runtime)
        self._embedder = ImageTextEmbedder(recipe.encoder, runtime)
        self.base = self._embedder.backbone.repository

    @property
    def fingerprint(self) -> object:
        return [self.base.revision, *get_filter_fingerprint(self.recipe.sentence_filter, self.runtime)]

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        return self._embedder.embed_images((example.sample.image for example in examples), executor)

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> DualEncoderTask:
        pooled = {example.key: self._load_pooled(example) for example in (*train, *val)}
        return DualEncoderTask(self.recipe, self._embedder, pooled, train, val)

    def _load_pooled(self, example: Example) -> Array:
        cached = self._embedder.store.get_pooled(example.key)
        return example.load_features(self._embedder).pooled if cached is None else cached


class DualEncoderTask:
    """With `refit`, a second `ProjectionPair` trains in lockstep with the first, on the validation images too.

    The first pair is used for validation and model selection. The second pair is saved.
    """

    score_name = "MRR"

    def __init__(
        self,
        recipe: DualEncoderRecipe,
        embedder: ImageTextEmbedder,
        pooled: Mapping[str, Array],
        train: Sequence[Example],
        val: Sequence[Example],
    ) -> None:
        schedule, config, tuning = recipe.resolve_schedule(len(train)), recipe.matching, recipe.tuning
        self._recipe = replace(recipe, encoder=embedder.config, training=schedule)
        self._refit, self._runtime = config.refit and not tuning.epochs, embedder.runtime
        examples = filter_sentences([*train, *val] if self._refit else train, recipe.sentence_filter, embedder.runtime)
        self._pairs = [saved_pair := ProjectionPair(examples, pooled, embedder, config.scale)]
        if self._refit:
            self._pairs.insert(0, ProjectionPair(examples[: len(train)], pooled, embedder, config.scale, saved_pair))
        self._val = _ValidationSet(val, embedder)
        self._val_embeddings = l2_normalize(np.array([pooled[example.key] for example in val]))
        self.network = nn.ModuleDict({"maps": nn.ModuleList(self._pairs)})
        projection_weights, batch_count = list(self.network.parameters()), math.ceil(len(train) / schedule.batch)
        groups = [(projection_weights, schedule.learning_rate)]
        create_batches = partial(self._create_batches, batch_count, 0)
        self.phases = [Phase(schedule, groups, create_batches, self._compute_losses, self._validate, _MAX_VALIDATIONS)]
        self._encoder = TrainableEncoder(embedder, tuning) if tuning.epochs else None
        if self._encoder:
            self.network["encoder"] = encoder_weights = nn.ParameterList(self._encoder.weights.values())
            self.phases.append(
                Phase(
                    replace(schedule, epochs=tuning.epochs),
                    [(projection_weights, tuning.decoder_learning_rate), (list(encoder_weights), tuning.learning_rate)],
                    partial(self._create_batches, math.ceil(len(train) / config.tuning_batch), _EXTRA_NEGATIVES),
                    partial(self._compute_encoder_losses, self._encoder),
                    partial(self._validate_encoder, self._encoder),
                    _MAX_VALIDATIONS,
                )
            )

    def build_result(self, state: TrainerState) -> TrainingResult:
        pair, val, bank_size = self._pairs[0], self._val, self._recipe.matching.bank
        encoder_weights, val_embeddings, bank = {}, self._val_embeddings, pair.image_embeddings[:bank_size]
        if self._encoder and state.best_epoch.number > self._recipe.training.epochs:
            encoder_weights = {name: weight.detach().cpu() for name, weight in self._encoder.weights.items()}
            # Use the same inference session and feature cache as search will.
            embedder = ImageTextEmbedder(self._recipe.encoder, self._runtime, encoder_weights)
            val_embeddings = _embed_images(embedder, val.examples)
            bank = _embed_images(embedder, pair.examples[:bank_size])
        projections = val.calibrate_offsets(val_embeddings, self._export_projections(pair, bank))
        base_scores = EmbeddingAdapter().compute_scores(self._val_embeddings, val.text_embeddings)
        adapter = EmbeddingAdapter(pack_adapter_weights(projections, 0))
        adapted_scores = adapter.compute_scores(val_embeddings, val.text_embeddings)
        if not (is_improved := val.is_improvement(adapted_scores, base_scores)):
            log_info("Validation shows no significant improvement, so the model equals the base dual encoder.")
        metrics = compute_retrieval_metrics(adapted_scores if is_improved else base_scores, val.relevance)
        base_metrics = compute_retrieval_metrics(base_scores, val.relevance)
        report = {name: metrics[name] for name in _REPORTED_METRICS}
        report |= {f"general_{name}": base_metrics[name] for name in _REPORTED_METRICS[:2]}
        if self._refit:
            refitted = self._export_projections(self._pairs[1], self._pairs[1].image_embeddings[:bank_size])
            projections = {
                name: projection._replace(matrix=refitted[name].matrix, bank=refitted[name].bank)
                for name, projection in projections.items()
            }
        threshold = float(np.percentile(adapted_scores[val.relevance], _THRESHOLD_PERCENTILE))
        arrays = pack_adapter_weights(projections, threshold)
        weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
        weights |= {TUNED_ENCODER_PREFIX + name: weight for name, weight in encoder_weights.items()}
        flags = {
            "adapted": is_improved,
            "refitted": is_improved and self._refit,
            "tuned": is_improved and bool(encoder_weights),
        }
        return TrainingResult(self._recipe, weights if is_improved else {}, report | flags)

    def _create_batches(
        self, batch_count: int, negative_count: int, rng: np.random.Generator
    ) -> list[tuple[ContrastiveBatch, ...]]:
        return list(zip(*(pair.create_batches(batch_count, rng, negative_count) for pair in self._pairs), strict=True))

    def _compute_losses(self, batches: tuple[ContrastiveBatch, ...]) -> dict[str, Tensor]:
        pair_losses = [pair.compute_losses(batch) for pair, batch in zip(self._pairs, batches, strict=True)]
        return {name: torch.stack([losses[name] for losses in pair_losses]).mean() for name in pair_losses[0]}

    def _compute_encoder_losses(
        self, encoder: TrainableEncoder, batches: tuple[ContrastiveBatch, ...]
    ) -> dict[str, Tensor]:
        (pair,), (batch,) = self._pairs, batches
        _, pooled = encoder([pair.examples[index] for index in batch.indices], get_current_group())
        return pair.compute_losses(batch, pooled)

    def _validate(self) -> float:
        return self._val.compute_mrr(self._val_embeddings, self._pairs[0].get_matrices())

    @torch.no_grad()
    def _validate_encoder(self, encoder: TrainableEncoder) -> float:
        batches = batched(self._val.examples, self._recipe.matching.tuning_batch, strict=False)
        pooled = torch.cat([encoder(batch, get_current_group())[1] for batch in batches])
        return self._val.compute_mrr(pooled.cpu().numpy(), self._pairs[0].get_matrices())

    def _export_projections(self, pair: ProjectionPair, image_embeddings: Array) -> dict[str, ModalityProjection]:
        """The examples are shuffled, so a prefix of their embeddings is an unbiased sample for the reference bank."""
        config, matrices = self._recipe.matching, pair.get_matrices()
        banks = (
            l2_normalize(pair.text_embeddings[: config.bank] @ matrices["texts"]),
            l2_normalize(image_embeddings @ matrices["pictures"]),
        )
        return {
            name: ModalityProjection(matrix, bank, _OFFSET_SCALE_FACTOR * config.scale, 0, 0)
            for (name, matrix), bank in zip(matrices.items(), banks, strict=True)
        }


class _ValidationSet:
    def __init__(self, examples: Sequence[Example], embedder: ImageTextEmbedder) -> None:
        texts, self.relevance = build_relevance_matrix([map(normalize_text, e.sample.texts) for e in examples])
        self.examples, self.text_embeddings = examples, embedder.embed_texts(texts)

    def compute_mrr(self, image_embeddings: Array, matrices: Mapping[str, Array]) -> float:
        """Return the mean reciprocal rank of both retrieval directions, in percent and without offsets."""
        images = l2_normalize(image_embeddings @ matrices["pictures"])
        texts = l2_normalize(self.text_embeddings @ matrices["texts"])
        return 50 * sum(float(ranks.mean()) for ranks in self._compute_ranks(images @ texts.T))

    def is_improvement(self, scores: Array, baseline: Array) -> bool:
        """Whether the reciprocal ranks improve by more than one standard error. Smaller gains are selection noise."""
        gains = np.concatenate(self._compute_ranks(scores)) - np.concatenate(self._compute_ranks(baseline))
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))

    def calibrate_offsets(
        self, image_embeddings: Array, projections: Mapping[str, ModalityProjection]
    ) -> dict[str, ModalityProjection]:
        """Give each modality's hubness offsets the default weight, unless a lower weight is an improvement."""
        embeddings = image_embeddings, self.text_embeddings
        projected = [projections[name].project(rows) for name, rows in zip(MODALITIES, embeddings, strict=True)]
        scores, calibrated = projected[0] @ projected[1].T, {}  # (images, texts)
        for axis, name in enumerate(MODALITIES):
            unweighted = projections[name]._replace(offset_weight=1, offset_baseline=0)
            offsets = np.expand_dims(unweighted.compute_offsets(projected[axis]), 1 - axis)
            weight, *lower_weights = _OFFSET_WEIGHTS
            for candidate in lower_weights:
                if self.is_improvement(scores - candidate * offsets, scores - weight * offsets):
                    weight = candidate
            calibrated[name] = projections[name]._replace(offset_weight=weight, offset_baseline=float(offsets.mean()))
        return calibrated

    def _compute_ranks(self, scores: Array) -> tuple[Array, Array]:
        return compute_reciprocal_ranks(scores, self.relevance), compute_reciprocal_ranks(scores.T, self.relevance.T)


def _embed_images(embedder: ImageTextEmbedder, examples: Sequence[Example]) -> Array:
    def raise_changed_error(example: Example, _: PictureError) -> None:
        raise example.create_changed_error()

    results = embedder.embed_images(example.sample.image for example in examples)
    successes = track_successes("Encoding with the fine-tuned encoder", examples, results, raise_changed_error)
    return np.array([l2_normalize(features.pooled) for _, features in successes])
