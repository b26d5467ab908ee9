"""The recipe `language-model`: fine-tune the last layers of a causal or masked language model on the captions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import exp

import numpy as np
import torch
from torch import Tensor, nn

from cutline.errors import CutlineError
from cutline.runtime.config import RuntimeConfig
from cutline.text.language_model import LanguageModel, PredictionExample
from cutline.text.language_model_files import LANGUAGE_MODEL_TASK, LanguageModelFiles
from cutline.training.batching import bucket_by_length
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import get_current_group
from cutline.training.job import Example, TrainingJob, TrainingResult
from cutline.training.loop import Phase
from cutline.training.schedule import ScheduleConfig

_BATCHES_PER_BUCKET = 16
_MAX_VALIDATION_CAPTIONS = 500
_MIN_STEPS = 60


@dataclass(frozen=True)
class BaseLanguageModelConfig:
    model: str = "openai-community/gpt2"
    """Any causal or masked language model in transformers."""
    revision: str | None = None
    layers: int = 2
    """The number of final layers to train."""
    masking: float = 0.25
    """For a masked language model, the fraction of a caption's tokens to mask."""

    def __post_init__(self) -> None:
        if self.layers < 1 or not 0 < self.masking < 1:
            raise ValueError("layers must be at least 1, and masking between 0 and 1")


@dataclass(frozen=True)
class LanguageModelSchedule(ScheduleConfig):
    """`batch` counts captions. The loss is plain cross-entropy, because rescoring needs calibrated probabilities."""

    batch: int = 48
    learning_rate: float = 5e-4
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    tailoring: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing or self.tailoring or not self.batch:
            raise ValueError("batch must be at least 1 for a language model, and label_smoothing and tailoring 0")


@dataclass(frozen=True)
class LanguageModelRecipe:
    task: str = LANGUAGE_MODEL_TASK
    base: BaseLanguageModelConfig = field(default_factory=BaseLanguageModelConfig)
    training: LanguageModelSchedule = field(default_factory=LanguageModelSchedule)


class LanguageModelJob(TrainingJob):
    recipe_class = LanguageModelRecipe
    title = "Language model"
    description = (
        "It rescores captions by their similarity in style to its training captions. It can reproduce those verbatim, "
        "so share it only with people who may read them. Pass it as gpt2.model if causal, or bert.model if masked."
    )
    usage = "cutline caption IMAGES --rescore gpt2.model=THIS_DIRECTORY"

    def __init__(self, recipe: LanguageModelRecipe, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, runtime)
        self._files = LanguageModelFiles.from_name(recipe.base.model, recipe.base.revision)
        if self._files.tuned_weights:
            raise CutlineError(f"{recipe.base.model} is already fine-tuned. Set base.model to {self._files.base.name}.")
        self.base = self._files.base

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> LanguageModelTask:
        texts = ([text for example in examples for text in example.sample.texts] for examples in (train, val))
        return LanguageModelTask(self.recipe, LanguageModel(self._files, self.runtime), *texts)


class LanguageModelTask:
    score_name = "token probability (%)"

    def __init__(self, recipe: LanguageModelRecipe, model: LanguageModel, train: list[str], val: list[str]) -> None:
        self._model, self._mask_fraction, self._batch_size = model, recipe.base.masking, recipe.training.batch
        self._trainable_weights = _get_last_layer_weights(model, recipe.base.layers)
        self.network = nn.ParameterList(self._trainable_weights.values()).requires_grad_(True)
        model.cast_weights(list(self.network))
        self._train = [example for example in model.encode(train) if example.labels]
        val_examples = [example for example in model.encode(val[:_MAX_VALIDATION_CAPTIONS]) if example.labels]
        if not (self._train and val_examples):
            raise CutlineError(f"{model.files.base.name} finds no tokens in these captions. Set another base.model.")
        rng = np.random.default_rng(0)
        self._val = [self._mask_tokens(example, rng) for example in val_examples]
        self._initial_score = self._validate()
        steps_per_epoch = -(-len(self._train) // self._batch_size)
        schedule = replace(recipe.training, epochs=recipe.training.epochs or min(6, -(-_MIN_STEPS // steps_per_epoch)))
        base = replace(recipe.base, model=model.files.base.name, revision=model.files.base.revision)
        self._recipe = replace(recipe, base=base, training=schedule)
        groups = [(list(self.network), schedule.learning_rate)]
        self.phases = [
            Phase(schedule, groups, self._create_batches, self._compute_losses, self._validate, max_validations=6)
        ]

    def build_result(self, state: TrainerState) -> TrainingResult:
        scores = {"perplexity": 100 / (state.best_epoch.score or 0), "untuned_perplexity": 100 / self._initial_score}
        weights = {name: weight.detach().cpu() for name, weight in self._trainable_weights.items()}
        return TrainingResult(self._recipe, weights, scores)

    def _create_batches(self, rng: np.random.Generator) -> list[list[PredictionExample]]:
        examples = (self._mask_tokens(self._train[index], rng) for index in rng.permutation(len(self._train)))
        return bucket_by_length(examples, lambda e: len(e.tokens), self._batch_size, _BATCHES_PER_BUCKET, rng)

    def _compute_losses(self, batch: list[PredictionExample]) -> dict[str, Tensor]:
        shard = get_current_group().get_shard(len(batch))
        loss_sum = self._model.compute_token_losses(batch[shard.rows]).sum() * shard.loss_weight
        return {"words": loss_sum / sum(len(example.labels) for example in batch)}

    def _validate(self) -> float:
        """Return 100 / perplexity: the geometric mean of the target tokens' probabilities, in percent."""
        runtime = self._model.runtime
        # Autocast's cache is disabled because casts cached without gradients would be reused in training.
        with torch.autocast(runtime.device_type, torch.bfloat16, enabled=runtime.dtype == "bf16", cache_enabled=False):
            log_prob = self._model.compute_log_probs(self._val).sum()
        return 100 * exp(log_prob / sum(len(example.labels) for example in self._val))

    def _mask_tokens(self, example: PredictionExample, rng: np.random.Generator) -> PredictionExample:
        if not self._model.is_masked:
            return example
        mask_count = max(1, round(self._mask_fraction * len(example.positions)))
        return self._model.mask_positions(example, rng.choice(example.positions, mask_count, replace=False).tolist())


def _get_last_layer_weights(model: LanguageModel, layer_count: int) -> dict[str, nn.Parameter]:
    """Return the parameters of the last `layer_count` layers and all later ones, except the output embeddings."""
    network, model_name = model.network, model.files.base.name
    depth = network.config.num_hidden_layers
    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList) and len(module) == depth]
    if not stacks:
        raise CutlineError(f"{model_name} has no separate layers to fine-tune. Set another base.model.")
    if layer_count > depth:
        raise CutlineError(f"base.layers is {layer_count}, but {model_name} has {depth} layers.")
    first_weight, embeddings = next(stacks[0][-layer_count].parameters()), network.get_output_embeddings().weight
    parameters = list(network.named_parameters())
    start = next(index for index, (_, weight) in enumerate(parameters) if weight is first_weight)
    return {name: weight for name, weight in parameters[start:] if weight is not embeddings}
