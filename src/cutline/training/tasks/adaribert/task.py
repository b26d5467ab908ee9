"""The AdariBert task: parameter groups, batches and validation."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cutline.errors import CutlineError, format_parameter
from cutline.metrics.retrieval import compute_alignment_accuracy
from cutline.models.adaribert.model import AdariBertRunner
from cutline.runtime.session import Array
from cutline.training.checkpoint import TrainerState
from cutline.training.job import Example, TrainingResult
from cutline.training.loop import Phase
from cutline.training.tasks.adaribert.evaluation import compute_mask_accuracies, fit_logit_weights
from cutline.training.tasks.adaribert.losses import compute_adaribert_losses
from cutline.training.tasks.adaribert.pairs import ItemIndex
from cutline.training.tasks.adaribert.recipe import AdariBertRecipe

_MAX_VALIDATIONS = 3
_GALLERY_SIZE = 6  # Validation pairs each image with the texts of about this many images.
_NEGATIVE_CHECK_IMAGES = 500
_REFERENCE_IMAGES = 32


class _Batch(NamedTuple):
    examples: list[Example]
    seed: int


class AdariBertTask:
    score_name = "accuracy"

    def __init__(
        self,
        recipe: AdariBertRecipe,
        runner: AdariBertRunner,
        pretrained_names: Collection[str],
        load_features: Callable[[Example], Array],
        train: Sequence[Example],
        val: Sequence[Example],
    ) -> None:
        """`pretrained_names` lists the network's weights that were loaded from BERT."""
        self._recipe, self._runner, self._load_features = recipe, runner, load_features
        self._train, self._val, self._items = train, val, ItemIndex([*train, *val])
        self._tokenize = cache(lambda text: runner.tokenizer.tokenize([text])[0])
        galleries = np.array_split(np.arange(len(val)), max(1, len(val) // _GALLERY_SIZE))
        self._galleries = [(ids, self._get_negative_mask([val[i] for i in ids.tolist()])) for ids in galleries]
        has_val_negatives = any(is_negative.any() for _, is_negative in self._galleries)
        if not has_val_negatives or not self._get_negative_mask(train[:_NEGATIVE_CHECK_IMAGES]).any():
            raise CutlineError(
                "All training images, or all validation images, share a text or a group, so there is no wrong pair to "
                f"use as a negative. Add images, or set another {format_parameter('text_column')} or "
                f"{format_parameter('group_column')}."
            )
        network, schedule = runner.network, recipe.training
        nn.ModuleList([network.norm, *network.layers[: network.first_joint_layer]]).requires_grad_(False)
        trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.network = nn.ParameterList(trainable.values())
        self._step_count = torch.tensor(0)
        self.network.register_buffer("steps", self._step_count)
        groups = [
            ([weight for name, weight in trainable.items() if (name in pretrained_names) == is_pretrained], rate)
            for is_pretrained, rate in ((True, schedule.learning_rate), (False, schedule.new_learning_rate))
        ]
        self.phases = [
            Phase(schedule, groups, self._create_batches, self._compute_losses, self._validate, _MAX_VALIDATIONS)
        ]

    def build_result(self, state: TrainerState) -> TrainingResult:
        """Include all of BERT's weights, so that loading the model needs neither the base model nor transformers."""
        scores, logit_weights = self._evaluate()
        weights = {name: (t.half() if t.ndim > 1 else t).cpu() for name, t in self._runner.network.state_dict().items()}
        reference_features = np.stack([self._load_features(example) for example in self._train[:_REFERENCE_IMAGES]])
        weights |= {"mix": torch.from_numpy(logit_weights), "examples": torch.from_numpy(reference_features)}
        return TrainingResult(self._recipe, weights, scores, self._runner.tokenizer.tokenizer)

    def _create_batches(self, rng: np.random.Generator) -> list[_Batch]:
        batch_count = math.ceil(len(self._train) / self._recipe.training.batch)
        batches = np.array_split(rng.permutation(len(self._train)), batch_count)
        return [_Batch([self._train[i] for i in indices.tolist()], int(rng.integers(2**63))) for indices in batches]

    def _compute_losses(self, batch: _Batch) -> dict[str, Tensor]:
        """Pair each image with one of its texts, chosen at random."""
        self._step_count += 1
        interval, rng = self._recipe.tasks.image_only_every, np.random.default_rng(batch.seed)
        texts = [example.sample.texts[rng.integers(len(example.sample.texts))] for example in batch.examples]
        return compute_adaribert_losses(
            self._runner.network,
            self._recipe,
            [self._load_features(example) for example in batch.examples],
            [self._tokenize(text) for text in texts],
            self._items.get_related_mask(batch.examples, texts),
            interval > 0 and int(self._step_count) % interval == 0,
            rng,
        )

    def _get_negative_mask(self, examples: Sequence[Example]) -> Array:
        """(examples, examples): whether the row's image and the column's first text are from different items."""
        return ~self._items.get_related_mask(examples, [example.sample.texts[0] for example in examples])

    def _validate(self) -> float:
        return fmean(self._evaluate()[0].values())

    def _evaluate(self) -> tuple[dict[str, float], Array]:
        """Return the validation scores, and the logit weights that were fitted to compute them."""
        images = [self._load_features(example) for example in self._val]
        texts = [self._tokenize(example.sample.texts[0]) for example in self._val]
        gallery_features, gallery_labels = [], []
        for indices, is_negative in self._galleries:
            is_positive = np.eye(len(indices), dtype=bool)
            features = self._runner.compute_pair_features([images[i] for i in indices], [texts[i] for i in indices])
            gallery_features.append(features[is_positive | is_negative])
            gallery_labels.append(is_positive[is_positive | is_negative])
        pair_features, labels = np.concatenate(gallery_features), np.concatenate(gallery_labels)
        logit_weights = fit_logit_weights(pair_features, labels, self._recipe.tasks.contrast)
        accuracies = compute_mask_accuracies(self._runner, images, texts)
        alignment = compute_alignment_accuracy(pair_features @ logit_weights, labels)
        return {"alignment": alignment, **accuracies}, logit_weights
