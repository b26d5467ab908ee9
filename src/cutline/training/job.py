"""The interface between `train` and the tasks that a recipe can name."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tokenizers import Tokenizer
from torch import Tensor

from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import MAX_HELD_OUT_IMAGES
from cutline.errors import CutlineError
from cutline.media.images import ImageInput, PictureError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.hub import ModelRepository
from cutline.text.languages import Language
from cutline.training.checkpoint import TrainerState
from cutline.training.loop import Task


class _HasKey(Protocol):
    @property
    def key(self) -> str: ...


class _CachingEncoder[T: _HasKey](Protocol):
    def get_cached(self, key: str) -> T | None: ...

    def encode(self, images: Iterable[ImageInput], /) -> Iterable[T | PictureError]: ...


@dataclass(frozen=True)
class Example:
    sample: Sample
    key: str
    """The hash of the image's content."""
    is_pseudo_labeled: bool = False
    """Whether a teacher model wrote the sample's text."""
    source_text: str = ""
    """The image's caption by the job's `source_model`, if it has one."""

    def load_features[T: _HasKey](self, encoder: _CachingEncoder[T]) -> T:
        if cached := encoder.get_cached(self.key):
            return cached
        (features,) = encoder.encode([self.sample.image])  # The cache entry was deleted or corrupted during the run.
        if isinstance(features, PictureError) or features.key != self.key:
            raise self.create_changed_error()
        return features

    def create_changed_error(self) -> CutlineError:
        return CutlineError(f"{self.sample.name} changed during training. Restore it and run the same command again.")


@dataclass(frozen=True)
class ValidationPredictions:
    """Each field has one entry per validation image."""

    captions: Sequence[str]
    confidences: Sequence[float]
    """Empty for a model that keeps the confidence of a pretrained one."""
    neighbor_captions: Sequence[str]
    """The first caption of the nearest training image. Empty for a model that exposes no image embeddings."""


@dataclass(frozen=True)
class TrainingResult:
    recipe: Any
    """The recipe with data-dependent defaults resolved and all model revisions pinned."""
    weights: dict[str, Tensor]
    """The weights to save in the model directory."""
    validation: Mapping[str, Any]
    """Scores by name, optionally with `intervals` and a `signature`."""
    tokenizer: Tokenizer | None = None
    predictions: ValidationPredictions | None = None
    """A caption model's output, which `train` scores."""


class TrainableTask(Task, Protocol):
    def build_result(self, state: TrainerState) -> TrainingResult:
        """Called after the best epoch's weights have been restored."""


class TrainingJob:
    """Reads and preprocesses the data for a task. The constructor validates the recipe before any slow work starts."""

    recipe_class: ClassVar[type]
    """A frozen dataclass with a `task` field."""
    title: ClassVar[str]
    description: ClassVar[str]
    """A paragraph for the model card."""
    usage: ClassVar[str]
    """A command for the model card, in which THIS_DIRECTORY stands for the model."""
    max_validation_images: ClassVar[int] = MAX_HELD_OUT_IMAGES
    base: ModelRepository
    """The pretrained model that the trained model builds on."""
    target_language: Language | None = None
    """The language into which `base` translates, if it is a translator."""
    source_model: str | None = None
    """The caption model with which the caller must generate each example's `source_text`."""

    def __init__(self, recipe: Any, runtime: RuntimeConfig) -> None:
        self.recipe, self.runtime = recipe, runtime

    @classmethod
    def from_recipe(cls, recipe: Any, runtime: RuntimeConfig) -> TrainingJob:
        """A task with several implementations selects one here."""
        return cls(recipe, runtime)

    @property
    def fingerprint(self) -> object:
        """A JSON value that identifies all inputs other than the recipe, the samples and the seed."""
        return self.base.revision

    def read_dataset(self, sources: Sequence[Source], options: DataOptions) -> Dataset:
        """Samples without texts are excluded from training."""
        return read_dataset(sources, options)

    def pin_features(self, examples: Sequence[Example]) -> AbstractContextManager[None]:
        """Protect the cached features of `examples` from eviction."""
        return nullcontext()

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        """Fill the feature cache. Yield one value per example, which is a `PictureError` if its image failed."""
        yield from examples

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> TrainableTask:
        raise NotImplementedError
