"""Optimization settings and the learning rate schedule."""

import math
from dataclasses import dataclass, replace
from typing import Self

_MIN_STEPS = 700


@dataclass(frozen=True)
class ScheduleConfig:
    epochs: int = 0
    """0 derives the value from the caption count."""
    batch: int = 0
    """Images per step. 0 derives the value from the image count."""
    learning_rate: float = 3e-3
    weight_decay: float = 0.5
    warmup: float = 0.05
    """The fraction of the steps used for warmup. The learning rate then decays linearly to zero."""
    label_smoothing: float = 0.1
    tailoring: float = 0.1
    """TaiLr's gamma: tokens with a lower probability get a lower loss weight. 0 is plain cross-entropy."""

    def __post_init__(self) -> None:
        if not (0 <= self.epochs <= 10_000 and 0 <= self.batch <= 4096):
            raise ValueError("epochs must be from 0 to 10000, and batch from 0 to 4096")
        if self.learning_rate <= 0 or self.weight_decay < 0:
            raise ValueError("learning_rate must be above 0, and weight_decay at least 0")
        if not (0 <= self.warmup < 1 and 0 <= self.label_smoothing < 1 and 0 <= self.tailoring < 1):
            raise ValueError("warmup, label_smoothing and tailoring must be at least 0 and below 1")

    def resolve_defaults(self, image_count: int, caption_count: int) -> Self:
        """Smaller data sets get smaller batches and more epochs."""
        batch_size = self.batch or min(32, max(8, 2 ** round(math.log2(0.8 * image_count**0.5))))
        min_epochs = min(100, math.ceil(_MIN_STEPS / math.ceil(image_count / batch_size)))
        default_epochs = min(20, max(4, round(7 * (30_000 / caption_count) ** 0.85)))
        return replace(self, batch=batch_size, epochs=self.epochs or max(min_epochs, default_epochs))

    def get_lr_multiplier(self, step: int, step_count: int) -> float:
        warmup, decay = (step + 1) / max(1, self.warmup * step_count), (1 - step / step_count) / (1 - self.warmup)
        return min(1, warmup, decay)
