"""Batched greedy search, beam search and sampling, in one loop that works with any decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from cutline.generation.config import DecodingConfig
from cutline.models.decoder import Decoder
from cutline.vision.features import FeatureBatch

type LogitsProcessor = Callable[[Tensor, Tensor], None]
"""Takes the (images, beams, step) tokens so far, and edits the (images, beams, vocab_size) log-probs in place."""

_SUPPRESSED_LOG_PROB = -1e4  # Finite, so that a caption results even if every token is suppressed.


@runtime_checkable
class PerImageLogitsProcessor(Protocol):
    """A logits processor with per-image state, which must be told when finished images leave the batch."""

    def keep(self, images: Tensor) -> None:
        """Keep only the images at these batch indices."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """Excludes the EOS token."""
    is_finished: bool
    """False if the hypothesis was truncated at `max_tokens`."""
    score: float
    """The ranking score: the processed log-probability with the length penalty applied."""
    token_log_probs: list[float]
    """Before logits processors. Includes the EOS token."""
    origin: int = 0
    """The index of the initial beam that the hypothesis descends from."""
    is_allowed: bool = True
    """False if it contains a suppressed token, which happens only if too few other tokens remain."""

    @property
    def log_probability(self) -> float:
        """The mean per token."""
        return fmean(self.token_log_probs)


@torch.inference_mode()
def run_beam_search(
    decoder: Decoder,
    features: FeatureBatch,
    config: DecodingConfig,
    logits_processors: Sequence[LogitsProcessor] = (),
    seeds: Sequence[int] = (),
    independent: bool = False,
) -> list[list[Hypothesis]]:
    """Return each image's hypotheses, best first.

    Sampling requires one seed per image, so that a result does not depend on its batch. With `independent`, each beam
    is decoded greedily and none replaces another, which suits beams that have different prompts.
    """
    beam_size, max_steps = config.beam, config.max_tokens
    state = decoder.start(features, beam_size, max_steps)
    logits = state.step(None)
    device, image_count = logits.device, len(logits)
    random_draws = [
        np.random.default_rng([config.seed, seed]).random((max_steps, beam_size), np.float32) for seed in seeds
    ]
    uniform = torch.from_numpy(np.stack(random_draws)).to(device) if config.temperature else None

    image_indices = torch.arange(image_count, device=device)  # The images that are still in the batch.
    tokens = image_indices.new_zeros(image_count, beam_size, 0)
    is_finished = torch.zeros(image_count, beam_size, dtype=torch.bool, device=device)
    # `total` sums the processed log-probabilities, and `raw_log_probs` holds the model's own.
    total, length = torch.zeros(2, image_count, beam_size, device=device)
    raw_log_probs = total.new_zeros(image_count, beam_size, 0)
    origins = torch.arange(beam_size, device=device).expand(image_count, -1)
    candidate_count = 1 if independent else min(beam_size, logits.shape[-1])
    if uniform is None and not independent:
        total[:, 1:] = -inf  # The beams are identical at first, so only one is expanded.
    results: list[list[Hypothesis]] = [[] for _ in range(image_count)]

    for step in range(max_steps):
        log_probs = logits.log_softmax(-1, torch.float32)  # (images, beams, vocab_size)
        # Recovers the raw log-probabilities of the selected tokens without copying the whole tensor.
        log_normalizer = logits.amax(-1, keepdim=True) - log_probs.amax(-1, keepdim=True)
        for processor in logits_processors:
            processor(tokens, log_probs)
        log_probs.clamp_(min=_SUPPRESSED_LOG_PROB)
        if uniform is None:
            candidate_ids = log_probs.topk(candidate_count).indices  # (images, beams, candidates)
        else:
            candidate_ids = _sample_tokens(log_probs / config.temperature, uniform[image_indices, step])
        candidate_ids = candidate_ids.masked_fill(is_finished[..., None], decoder.end)
        step_log_probs = log_probs.gather(-1, candidate_ids).masked_fill(is_finished[..., None], 0)
        step_log_probs[..., 1:].masked_fill_(
            is_finished[..., None], -inf
        )  # A finished beam yields exactly one candidate.
        totals = total[..., None] + step_log_probs
        raw_step_log_probs = logits.gather(-1, candidate_ids) - log_normalizer
        length = length + ~is_finished
        scores = (totals / length[..., None] ** config.length_penalty).flatten(1)

        # A stable sort breaks ties the same way on every device.
        top_indices = scores.argsort(dim=1, descending=True, stable=True)[:, :beam_size]
        parents = top_indices // candidate_ids.shape[-1]
        next_tokens, total, next_log_probs, score = (
            tensor.flatten(1).gather(1, top_indices) for tensor in (candidate_ids, totals, raw_step_log_probs, scores)
        )
        length, origins = length.gather(1, parents), origins.gather(1, parents)
        tokens, raw_log_probs = (
            torch.cat([history.take_along_dim(parents[..., None], 1), latest[..., None]], -1)
            for history, latest in ((tokens, next_tokens), (raw_log_probs, next_log_probs))
        )
        is_finished = (next_tokens == decoder.end) | total.isinf()

        # Compacting the KV cache is costly, so finished images are removed only once they are a quarter of the batch.
        is_done = is_finished.all(1) | (step == max_steps - 1)
        should_compact = 4 * int(is_done.sum()) >= len(image_indices)
        if should_compact:
            rows = (
                tensor[is_done].tolist()
                for tensor in (image_indices, tokens, is_finished, length, score, raw_log_probs, origins, total)
            )
            for image_index, *beam_values in zip(*rows, strict=True):
                results[image_index] = _build_hypotheses(*beam_values)
            if is_done.all():
                break
        state.reorder(parents)
        if should_compact:
            remaining = (~is_done).nonzero()[:, 0]
            state.keep(remaining)
            for processor in logits_processors:
                if isinstance(processor, PerImageLogitsProcessor):
                    processor.keep(remaining)
            image_indices, tokens, is_finished, total, raw_log_probs, length, origins = (
                tensor[remaining]
                for tensor in (image_indices, tokens, is_finished, total, raw_log_probs, length, origins)
            )
        logits = state.step(tokens[..., -1])
    return results


def _sample_tokens(logits: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, (1 - uniform[..., None]) * cumulative[..., -1:])


def _build_hypotheses(*beam_values: list) -> list[Hypothesis]:  # type: ignore[type-arg]
    hypotheses = [
        Hypothesis(
            tokens[: int(length) - is_finished],
            is_finished,
            score,
            raw_log_probs[: int(length)],
            origin,
            total > _SUPPRESSED_LOG_PROB / 2,
        )
        for tokens, is_finished, length, score, raw_log_probs, origin, total in zip(*beam_values, strict=True)
        if score > -inf
    ]
    return sorted(hypotheses, key=lambda hypothesis: not hypothesis.is_finished)
