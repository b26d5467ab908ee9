"""The captioning task: training on cached features, then optional encoder fine-tuning and self-critical training."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.generation.captioner import Captioner
from cutline.generation.ood import MAX_REFERENCE_IMAGES, OutOfDistributionScorer
from cutline.metrics.cider import compute_corpus_cider
from cutline.models.decoder import Trainable
from cutline.models.smolvlm.lora import LoraDecoder
from cutline.models.stepwise import Stepwise
from cutline.models.transformer import TransformerDecoder
from cutline.runtime.memory import get_free_memory
from cutline.runtime.model_directory import TUNED_ENCODER_PREFIX
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.training.batching import PackedRow, collate_rows, create_row_batches
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import SINGLE_PROCESS, BatchShard, ProcessGroup, get_current_group
from cutline.training.encoder_tuning import TrainableEncoder
from cutline.training.job import Example, TrainingResult, ValidationPredictions
from cutline.training.loop import Phase
from cutline.training.tasks.captioning.losses import compute_coverage_loss, cross_entropy
from cutline.training.tasks.captioning.recipe import CaptionRecipe, LoraRecipe
from cutline.training.tasks.captioning.self_critical import SelfCriticalObjective
from cutline.vision.features import FeatureBatch, pad_arrays
from cutline.vision.store import ImageFeatures

_MAX_VALIDATION_CAPTIONS = 3000  # Generated per phase.
_MIN_SELECTION_IMAGES = 30  # With fewer validation images, the choice of the best epoch is mostly noise.
_NEIGHBOR_CHUNK_SIZE = 4096
_TRANSFER_CHUNK_SIZE = 512
_MAX_FEATURE_MEMORY_FRACTION = 0.25  # Of a GPU's free memory. Concatenating the chunks briefly takes twice that.


class ShardedTransformerDecoder(TransformerDecoder):
    """A view of a decoder that computes one shard, with the same noise that its rows would get in the global batch.

    It takes the global batch's features, because blending mixes rows, and the shard's tokens. The three overridden
    methods draw all of the decoder's random numbers, and they run before its first matrix multiplication.
    """

    def __init__(self, decoder: TransformerDecoder, shard: BatchShard) -> None:
        vars(self).update(vars(decoder))
        self._shard = shard

    def augment_features(self, features: FeatureBatch, min_tokens: int = 1) -> tuple[FeatureBatch, Tensor]:
        augmented, indices = super().augment_features(features, min_tokens)
        return augmented.select_images(self._shard.rows), indices.expand(self._shard.batch_size, -1)[self._shard.rows]

    def standardize_features(self, values: Tensor) -> Tensor:
        return super().standardize_features(self._shard.pad_to_batch(values))[self._shard.rows]

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(self._shard.pad_to_batch(tokens))[self._shard.rows]


class CaptioningTask:
    """Methods with an `encoder` parameter use cached features if it is None, and otherwise encode the images."""

    score_name = "CIDEr"

    def __init__(
        self,
        recipe: CaptionRecipe | LoraRecipe,
        load_features: Callable[[Example], ImageFeatures],
        captioner: Captioner,
        rows: Sequence[PackedRow],
        val: Sequence[Example],
        encoder: TrainableEncoder | None = None,
    ) -> None:
        self.recipe, self._load_features, self._captioner = recipe, load_features, captioner
        self._val, self._encoder = val, encoder
        self.decoder = decoder = cast(Trainable, captioner.decoder)
        self._device = next(decoder.parameters()).device
        self._train = list({id(row.example): row.example for row in rows}.values())
        self._last_predictions: list[tuple[str, float]] = []  # From the last validation in this process.
        self._mean_row_length = sum(len(row.tokens) - 1 for row in rows) / len(rows)
        schedule, self_critical = recipe.training, recipe.self_critical
        decoder_weights = [weight for weight in decoder.parameters() if weight.requires_grad]
        phase = Phase(
            schedule,
            [(decoder_weights, schedule.learning_rate)],
            partial(create_row_batches, rows, schedule.batch, isinstance(decoder, Stepwise)),
            partial(self._compute_losses, None),
            partial(self._validate, None),
            get_max_validations(len(val), isinstance(recipe, LoraRecipe)),
        )
        self.network, self.phases = nn.ModuleDict({"decoder": decoder}), [phase]
        if encoder:
            self.network["encoder"] = encoder_weights = nn.ParameterList(encoder.weights.values())
            phase = replace(phase, validate=partial(self._validate, encoder))
            tuning = encoder.config
            groups = [(decoder_weights, tuning.decoder_learning_rate), (list(encoder_weights), tuning.learning_rate)]
            self.phases.append(
                replace(
                    phase,
                    schedule=replace(schedule, epochs=tuning.epochs),
                    parameter_groups=groups,
                    compute_losses=partial(self._compute_losses, encoder),
                )
            )
        if self_critical.epochs:
            # Pseudo-labels are never used as references.
            human_rows = [row for row in rows if not row.example.is_pseudo_labeled]
            references = [example.sample.texts for example in self._train if not example.is_pseudo_labeled]
            objective = SelfCriticalObjective(captioner, self_critical, references)
            self.phases.append(
                replace(
                    phase,
                    schedule=replace(schedule, epochs=self_critical.epochs, weight_decay=0.0),
                    parameter_groups=[(decoder_weights, self_critical.learning_rate)],
                    create_batches=partial(create_row_batches, human_rows, schedule.batch, False),
                    compute_losses=partial(self._compute_self_critical_losses, objective),
                )
            )

    def build_result(self, state: TrainerState) -> TrainingResult:
        encoder = self._encoder if state.best_epoch.number > self.recipe.training.epochs else None
        weights = dict(self.decoder.state_dict())
        if encoder:
            weights |= {TUNED_ENCODER_PREFIX + name: weight for name, weight in encoder.weights.items()}
        can_reuse = self._last_predictions and state.best_epoch == state.epochs[-1]
        results = self._last_predictions if can_reuse else self.generate_captions(encoder)
        val_pooled = self._stack_pooled(encoder, self._val)
        reference_examples = self._train[:: -(-len(self._train) // MAX_REFERENCE_IMAGES)]
        ood_scorer = OutOfDistributionScorer.fit(self._stack_pooled(encoder, reference_examples), val_pooled)
        confidences = [score * factor for (_, score), factor in zip(results, ood_scorer(val_pooled), strict=True)]
        predictions = ValidationPredictions([text for text, _ in results], confidences, self._find_neighbor_captions())
        tokenizer = self._captioner.tokenizer if isinstance(self.recipe, CaptionRecipe) else None
        return TrainingResult(self.recipe, weights | ood_scorer.to_weights(), {}, tokenizer, predictions)

    def generate_captions(
        self, encoder: TrainableEncoder | None, group: ProcessGroup = SINGLE_PROCESS
    ) -> list[tuple[str, float]]:
        """Caption the validation images with beam search, because greedy decoding ranks late epochs differently."""

        def caption_shard(examples: Sequence[Example]) -> Generator[tuple[str, float]]:
            yield from self._captioner(self._iter_features(encoder, examples))

        return list(group.map_sharded(self._val, caption_shard))

    def _compute_losses(self, encoder: TrainableEncoder | None, batch: list[PackedRow]) -> dict[str, Tensor]:
        schedule, decoder = self.recipe.training, self.decoder
        # Other decoders draw noise at every step or keep batch statistics, so each process computes the whole batch.
        group = get_current_group() if isinstance(decoder, TransformerDecoder | LoraDecoder) else SINGLE_PROCESS
        shard = group.get_shard(len(batch))
        inputs, targets = (tokens[shard.rows] for tokens in collate_rows(batch, self._device))
        features = self._collate_features(encoder, [row.example for row in batch], get_current_group())
        if isinstance(decoder, TransformerDecoder) and shard.loss_weight > 1:
            output = ShardedTransformerDecoder(decoder, shard)(features, inputs, bool(schedule.alpha))
        else:
            output = decoder(features.select_images(shard.rows), inputs, bool(schedule.alpha))
        logits = output.logits.flatten(0, 1)  # (rows * length, vocab_size)
        targets = targets.where(targets != EOS_TOKEN_ID, self.decoder.end).flatten()
        loss_sum = cross_entropy(logits, targets, schedule.label_smoothing, schedule.tailoring) * shard.loss_weight
        # Dividing by the mean token count gives a token the same weight in long and short batches.
        losses = {"words": loss_sum / (schedule.batch * self._mean_row_length), **output.losses}
        if schedule.alpha:
            losses["alpha"] = schedule.alpha * compute_coverage_loss(output, inputs, group)
        return losses

    def _compute_self_critical_losses(
        self, objective: SelfCriticalObjective, batch: list[PackedRow]
    ) -> dict[str, Tensor]:
        group, seeds = get_current_group(), torch.randint(2**62, (len(batch),)).tolist()
        rows = group.get_shard(len(batch)).rows
        examples = [row.example for row in batch[rows]]
        with torch.no_grad():
            features = self._collate_features(self._encoder, examples)
        references = [example.sample.texts for example in examples]
        return {"self-critical": objective.compute_loss(features, references, seeds[rows], group)}

    def _validate(self, encoder: TrainableEncoder | None) -> float:
        self._last_predictions = self.generate_captions(encoder, get_current_group())
        return compute_corpus_cider([text for text, _ in self._last_predictions], [e.sample.texts for e in self._val])

    def _find_neighbor_captions(self) -> list[str]:
        """For each validation image, return the first caption of the training image with the nearest pooled vector."""
        candidates = [example for example in self._train if not example.is_pseudo_labeled]
        val = F.normalize(self._stack_pooled(None, self._val).float(), dim=-1)
        best_cosines, best_indices = torch.full((len(val),), -torch.inf), torch.zeros(len(val), dtype=torch.long)
        for start in range(0, len(candidates), _NEIGHBOR_CHUNK_SIZE):
            chunk = self._stack_pooled(None, candidates[start : start + _NEIGHBOR_CHUNK_SIZE])
            cosines, indices = (val @ F.normalize(chunk.float(), dim=-1).T).max(1)
            best_indices = torch.where(cosines > best_cosines, start + indices, best_indices)
            best_cosines = best_cosines.maximum(cosines)
        return [candidates[index].sample.texts[0] for index in best_indices.tolist()]

    def _stack_pooled(self, encoder: TrainableEncoder | None, examples: Sequence[Example]) -> Tensor:
        return torch.from_numpy(np.stack([features.pooled for features in self._iter_features(encoder, examples)]))

    def _iter_features(self, encoder: TrainableEncoder | None, examples: Sequence[Example]) -> Iterator[ImageFeatures]:
        for batch in batched(examples, self.recipe.training.batch, strict=False):
            features = list(map(self._load_features, batch))
            if encoder:
                with torch.no_grad():
                    encoded = self._collate_features(encoder, batch).to("cpu")
                rows = zip(features, encoded.tokens.numpy(), encoded.pooled.numpy(), strict=True)
                features = [f._replace(tokens=tokens[: len(f.tokens)], pooled=pooled) for f, tokens, pooled in rows]
            yield from features

    @cached_property
    def _resident_features(self) -> tuple[dict[str, int], FeatureBatch] | None:
        """The row index of each training image by content key, and the features of all of them on the GPU.

        None if their token counts vary, if they do not fit, or if tuning the encoder will need the memory.
        """
        if self._encoder or not (free_bytes := get_free_memory(str(self._device))):
            return None
        sample = self._load_features(self._train[0])
        required_bytes = (sample.tokens.nbytes + sample.pooled.nbytes) * len(self._train)
        if sample.boxes is not None or required_bytes > _MAX_FEATURE_MEMORY_FRACTION * free_bytes:
            return None
        chunks = [
            FeatureBatch.from_features(chunk).to(self._device)
            for chunk in batched(map(self._load_features, self._train), _TRANSFER_CHUNK_SIZE, strict=False)
        ]
        row_indices = {example.key: index for index, example in enumerate(self._train)}
        return row_indices, FeatureBatch(*map(torch.cat, zip(*chunks, strict=True)))

    def _collate_features(
        self, encoder: TrainableEncoder | None, examples: Sequence[Example], group: ProcessGroup = SINGLE_PROCESS
    ) -> FeatureBatch:
        if self._resident_features:
            row_indices, features = self._resident_features
            return features.select_images(torch.tensor([row_indices[e.key] for e in examples], device=self._device))
        cached = list(map(self._load_features, examples))
        batch = FeatureBatch.from_features(cached).to(self._device)
        if not encoder:
            return batch
        tokens, pooled = encoder(examples, group)
        if cell_weights := [features.cell_weights for features in cached if features.cell_weights is not None]:
            tokens = pad_arrays(cell_weights).to(tokens) @ tokens  # Pool the new grid over the cached regions.
        return batch._replace(tokens=tokens, pooled=pooled)


def get_max_validations(image_count: int, is_lora: bool) -> int:
    """With few validation images, use the last epoch. LoRA still validates earlier ones, because it can overfit."""
    if image_count >= _MIN_SELECTION_IMAGES:
        return min(10, _MAX_VALIDATION_CAPTIONS // image_count)
    return max(1, image_count // 7) if is_lora else 1
