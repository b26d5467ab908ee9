"""The settings of the recipe `match`."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from cutline.training.encoder_tuning import TuningConfig
from cutline.training.schedule import ScheduleConfig
from cutline.training.sentence_filter import SentenceFilterConfig
from cutline.vision.backbone import EncoderConfig

_TARGET_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 75, 4, 15


@dataclass(frozen=True)
class MatchingConfig:
    scale: float = 50.0
    """The logit scale (inverse temperature) of the contrastive loss."""
    bank: int = 8192
    """The maximum number of training images, and of texts, that are stored for hubness correction."""
    refit: bool = True
    """Whether the saved projections also train on the validation images. Ignored if the encoder is fine-tuned."""
    tuning_batch: int = 32
    """Images per step during encoder fine-tuning."""

    def __post_init__(self) -> None:
        if not (0 < self.scale <= 1000 and 1 <= self.bank <= 65536):
            raise ValueError("scale must be above 0 and at most 1000, and bank from 1 to 65536")
        if not 2 <= self.tuning_batch <= 4096:
            raise ValueError("tuning_batch must be from 2 to 4096")


@dataclass(frozen=True)
class DualEncoderRecipe:
    task: Literal["match"] = "match"
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    matching: MatchingConfig = field(default_factory=MatchingConfig)
    training: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(learning_rate=1.2e-4, weight_decay=0.1))
    tuning: TuningConfig = field(default_factory=lambda: TuningConfig(learning_rate=1e-5, decoder_learning_rate=1e-5))
    sentence_filter: SentenceFilterConfig = field(default_factory=SentenceFilterConfig)

    def resolve_schedule(self, image_count: int) -> ScheduleConfig:
        """Batches are large, because the loss uses in-batch negatives."""
        batch_size = self.training.batch or (256 if image_count < 4096 else 512)
        epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_TARGET_STEPS / math.ceil(image_count / batch_size))))
        return replace(self.training, batch=batch_size, epochs=self.training.epochs or epochs)
