"""The recipe `translator`: LoRA fine-tuning of a translator, from an image's English caption to its human captions.

A hundred examples are too few for a captioner to learn a language, but a translator learns their wording and length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from cutline.backends.registry import resolve_model
from cutline.backends.translated import CaptionerConfig
from cutline.errors import CutlineError, format_parameter
from cutline.generation.presets import load_preset
from cutline.metrics.cider import compute_corpus_cider
from cutline.models.smolvlm.lora import LoraWeights
from cutline.runtime.adapters import DOWN_WEIGHT_SUFFIX, UP_WEIGHT_SUFFIX
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.text.translation.translator import Translator, TranslatorConfig
from cutline.text.vocabulary import create_normalizer
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import get_current_group
from cutline.training.job import Example, TrainingJob, TrainingResult, ValidationPredictions
from cutline.training.loop import Phase
from cutline.training.tasks.captioning.job import BaseCaptionJob
from cutline.training.tasks.captioning.losses import IGNORE_INDEX, cross_entropy
from cutline.training.tasks.captioning.recipe import ComparisonConfig, LoraConfig, LoraSchedule
from cutline.training.tasks.captioning.task import get_max_validations
from cutline.training.tasks.lora import LoraJob

type _EncodedExample = tuple[str, list[list[int]]]
"""An image's English caption, and the target tokens of each of its human captions."""


@dataclass(frozen=True)
class TranslatorRecipe:
    task: Literal["translator"] = "translator"
    captioner: CaptionerConfig = field(default_factory=CaptionerConfig)
    translator: TranslatorConfig = field(default_factory=TranslatorConfig)
    adapter: LoraConfig = field(default_factory=LoraConfig)
    training: LoraSchedule = field(default_factory=LoraSchedule)
    comparison: ComparisonConfig = field(default_factory=ComparisonConfig)

    def __post_init__(self) -> None:
        if self.adapter.layers:
            raise ValueError("adapter.layers must be 0, because every layer of a translator's decoder gets adapters")


class TranslatorJob(TrainingJob):
    recipe_class, max_validation_images = TranslatorRecipe, LoraJob.max_validation_images
    title, description, usage = BaseCaptionJob.title, BaseCaptionJob.description, BaseCaptionJob.usage
    recipe: TranslatorRecipe

    def __init__(self, recipe: TranslatorRecipe, runtime: RuntimeConfig) -> None:
        self._translator = recipe.translator.load_translator(runtime.device)
        self.base, self.target_language = self._translator.repository, self._translator.language
        captioner = resolve_model(recipe.captioner.model or load_preset(None).model)
        if captioner.scheme != "smolvlm":
            raise CutlineError(
                f"captioner.model must be a pretrained SmolVLM model, and {captioner.name} is not. "
                f"You can use it as a {format_parameter('teacher')} instead."
            )
        self.source_model = ModelRepository.resolve(captioner.name).name
        captioner_config = CaptionerConfig(self.source_model)
        translator_config = replace(recipe.translator, model=self.base.name, revision=self.base.revision)
        super().__init__(replace(recipe, captioner=captioner_config, translator=translator_config), runtime)

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> TranslatorTask:
        schedule = self.recipe.training.resolve_defaults(len(train), sum(len(e.sample.texts) for e in train))
        return TranslatorTask(replace(self.recipe, training=schedule), self._translator, train, val)


class TranslatorTask:
    score_name = "CIDEr"

    def __init__(
        self, recipe: TranslatorRecipe, translator: Translator, train: Sequence[Example], val: Sequence[Example]
    ) -> None:
        self._recipe, self._translator, self._val = recipe, translator, val
        normalize, schedule = create_normalizer().normalize_str, recipe.training
        examples = [
            (e.source_text, translator.model.encode_targets(list(map(normalize, e.sample.texts)))) for e in train
        ]
        self._mean_token_count = sum(len(target) for _, targets in examples for target in targets) / len(examples)
        self._adapters = _attach_adapters(translator.model.network, recipe.adapter.rank)
        self.network = nn.ModuleList(self._adapters.values())
        self.phases = [
            Phase(
                schedule,
                [(list(self.network.parameters()), schedule.learning_rate)],
                partial(_create_batches, examples, schedule.batch),
                self._compute_losses,
                lambda: compute_corpus_cider(self._translate_validation_captions(), [e.sample.texts for e in val]),
                get_max_validations(len(val), is_lora=False),
            )
        ]

    def build_result(self, state: TrainerState) -> TrainingResult:
        weights: dict[str, Tensor] = {}
        for name, adapter in self._adapters.items():
            weights |= {name + DOWN_WEIGHT_SUFFIX: adapter.down, name + UP_WEIGHT_SUFFIX: adapter.up}
        predictions = ValidationPredictions(self._translate_validation_captions(), (), ())
        return TrainingResult(self._recipe, weights, {}, None, predictions)

    def _compute_losses(self, batch: Sequence[_EncodedExample]) -> dict[str, Tensor]:
        """TaiLr's weights discount the details of a human caption that the English caption lacks."""
        schedule, shard = self._recipe.training, get_current_group().get_shard(len(batch))
        sources, target_groups = zip(*batch[shard.rows], strict=True)
        logits, targets = self._translator.model.compute_logits(sources, target_groups, IGNORE_INDEX)
        loss = cross_entropy(logits.flatten(0, 1), targets.flatten(), schedule.label_smoothing, schedule.tailoring)
        return {"words": loss * shard.loss_weight / (schedule.batch * self._mean_token_count)}

    def _translate_validation_captions(self) -> list[str]:
        self._translator.clear_cache()
        return self._translator.translate_texts([example.source_text for example in self._val])


def _create_batches(
    examples: Sequence[_EncodedExample], batch_size: int, rng: np.random.Generator
) -> list[Sequence[_EncodedExample]]:
    return list(batched((examples[index] for index in rng.permutation(len(examples))), batch_size))


def _attach_adapters(network: nn.Module, rank: int) -> dict[str, LoraWeights]:
    """Add an adapter's output to that of each linear module in the decoder, and return the adapters by module name."""

    def add_output(adapter: LoraWeights, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return torch.add(output, inputs[0] @ adapter.down.T @ adapter.up.T)

    adapters = {}
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear) and "decoder." in name:
            adapters[name] = LoraWeights(module.in_features, module.out_features, rank).to(module.weight.device)
            module.register_forward_hook(partial(add_output, adapters[name]))
    return adapters
