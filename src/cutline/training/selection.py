"""Deterministic selection of the training and validation samples."""

import hashlib
from collections.abc import Sequence

from cutline.datasets.sample import Sample
from cutline.datasets.splits import MAX_HELD_OUT_IMAGES
from cutline.errors import CutlineError, format_parameter

_VALIDATION_FRACTION = 0.15


def select_samples(
    samples: Sequence[Sample], limit: int | None, seed: int, max_validation_images: int = MAX_HELD_OUT_IMAGES
) -> list[Sample]:
    """Return at most `limit` labeled samples of `train` and `val`, in an order that is independent of the input's."""
    if limit is not None and limit < 2:
        raise CutlineError(
            f"{format_parameter('limit')} must be at least 2: one image for training and one for validation."
        )
    train, val = (
        shuffle_samples([sample for sample in samples if sample.texts and sample.split == split], seed)
        for split in ("train", "val")
    )
    val = val[:max_validation_images]
    if limit is not None and limit < len(train) + len(val):
        val = val[: max(1, round(limit * _VALIDATION_FRACTION), limit - len(train))]
        train = train[: limit - len(val)]
    return train + val


def shuffle_samples(samples: Sequence[Sample], seed: int) -> list[Sample]:
    return sorted(samples, key=lambda sample: hashlib.sha256(ascii(("order", seed, sample.name)).encode()).digest())
