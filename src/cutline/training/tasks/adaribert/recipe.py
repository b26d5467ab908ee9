"""The settings of the recipe `adaribert`."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from cutline.models.adaribert.config import BertConfig
from cutline.training.schedule import ScheduleConfig
from cutline.training.sentence_filter import SentenceFilterConfig
from cutline.vision.backbone import EncoderConfig
from cutline.vision.patches import PatchesConfig

_MIN_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 200, 3, 40


@dataclass(frozen=True)
class MaskingConfig:
    """Masking probabilities. A loss is skipped in a batch where none of its inputs is masked."""

    adjectives: float = 0.5
    other_words: float = 0.15
    patches: float = 0.1

    def __post_init__(self) -> None:
        if not (0 <= self.adjectives <= 1 and 0 <= self.other_words < 1 and 0 <= self.patches < 1):
            raise ValueError("adjectives must be from 0 to 1, and other_words and patches at least 0 and below 1")


@dataclass(frozen=True)
class TasksConfig:
    adaptive: bool = True
    """Whether the three task weights adapt to their losses. Otherwise they are equal."""
    image_only_every: int = 100
    """The interval between steps that predict the masked inputs from the patches only. 0 disables them."""
    contrast: bool = True
    """Whether to add a contrastive loss before the joint layers. Its cosine then contributes to a pair's score."""

    def __post_init__(self) -> None:
        if self.image_only_every < 0 or self.image_only_every == 1:
            raise ValueError("image_only_every must be 0, or at least 2")


@dataclass(frozen=True)
class AdariBertSchedule(ScheduleConfig):
    batch: int = 32
    learning_rate: float = 2e-4
    """For the pretrained BERT weights."""
    new_learning_rate: float = 2e-3
    """For the newly initialized weights."""
    weight_decay: float = 0.01
    label_smoothing: float = 0.0
    tailoring: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing or self.tailoring or self.batch < 2 or self.new_learning_rate <= 0:
            raise ValueError("batch must be at least 2, new_learning_rate above 0, and label_smoothing and tailoring 0")


@dataclass(frozen=True)
class AdariBertRecipe:
    task: Literal["adaribert"] = "adaribert"
    bert: BertConfig = field(default_factory=BertConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    patches: PatchesConfig = field(default_factory=PatchesConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    tasks: TasksConfig = field(default_factory=TasksConfig)
    sentence_filter: SentenceFilterConfig = field(default_factory=SentenceFilterConfig)
    training: AdariBertSchedule = field(default_factory=AdariBertSchedule)

    def resolve_schedule(self, image_count: int) -> AdariBertSchedule:
        epochs = math.ceil(_MIN_STEPS / math.ceil(image_count / self.training.batch))
        return replace(self.training, epochs=self.training.epochs or min(_MAX_EPOCHS, max(_MIN_EPOCHS, epochs)))
