"""Sequence packing and length bucketing of training captions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from cutline.text.vocabulary import EOS_TOKEN_ID, MAX_CAPTION_TOKENS
from cutline.training.job import Example
from cutline.training.tasks.captioning.losses import IGNORE_INDEX

_BATCHES_PER_BUCKET = 48


@dataclass(frozen=True)
class PackedRow:
    """Concatenated captions of one image, with an EOS token before, between and after them."""

    example: Example
    tokens: np.ndarray
    """A truncated caption ends in `IGNORE_INDEX` instead of EOS, so that the model does not learn to stop there."""
    max_caption_length: int


def pack_captions(example: Example, captions: Iterable[list[int]], max_length: int) -> Iterator[PackedRow]:
    tokens, max_caption_length = [EOS_TOKEN_ID], 0
    for caption in captions:
        targets = [*caption, EOS_TOKEN_ID] if len(caption) < max_length else [*caption[: max_length - 1], IGNORE_INDEX]
        if len(tokens) - 1 + len(targets) > MAX_CAPTION_TOKENS:
            yield PackedRow(example, np.array(tokens, np.int32), max_caption_length)
            tokens, max_caption_length = [EOS_TOKEN_ID], 0
        tokens, max_caption_length = tokens + targets, max(max_caption_length, len(targets))
    yield PackedRow(example, np.array(tokens, np.int32), max_caption_length)


def create_row_batches(
    rows: Sequence[PackedRow], batch_size: int, is_stepwise: bool, rng: np.random.Generator
) -> list[list[PackedRow]]:
    """A stepwise decoder runs the captions of a row in parallel, so the longest one determines its padding."""

    def get_length(row: PackedRow) -> int:
        return row.max_caption_length if is_stepwise else len(row.tokens)

    shuffled = (rows[index] for index in rng.permutation(len(rows)))
    return bucket_by_length(shuffled, get_length, batch_size, _BATCHES_PER_BUCKET, rng)


def bucket_by_length[T](
    items: Iterable[T], key: Callable[[T], int], batch_size: int, batches_per_bucket: int, rng: np.random.Generator
) -> list[list[T]]:
    """Sort buckets of the shuffled `items` by length to reduce padding, and return their batches in random order."""
    buckets = (sorted(bucket, key=key) for bucket in batched(items, batch_size * batches_per_bucket, strict=False))
    batches = [list(batch) for bucket in buckets for batch in batched(bucket, batch_size, strict=False)]
    return [batches[index] for index in rng.permutation(len(batches))]


def collate_rows(batch: Sequence[PackedRow], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the padded inputs and targets, each (batch, length)."""
    # Round up to a multiple of 4, because CPU kernels are rebuilt for each distinct shape.
    length = -(-max(len(row.tokens) - 1 for row in batch) // 4) * 4
    padded = np.full((len(batch), length + 1), IGNORE_INDEX)
    for padded_row, row in zip(padded, batch, strict=True):
        padded_row[: len(row.tokens)] = row.tokens
    tokens = torch.from_numpy(padded).to(device)
    return tokens[:, :-1].clamp(min=EOS_TOKEN_ID), tokens[:, 1:]
