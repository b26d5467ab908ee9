"""Logits processors, which constrain the search by editing the next token's log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor


@dataclass(frozen=True)
class NoRepeatNGram:
    """Prevents any n-gram of `size` tokens from occurring twice."""

    size: int

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        if tokens.shape[-1] >= self.size:
            ngrams = tokens.unfold(-1, self.size, 1)  # (images, beams, ngrams, size)
            has_same_prefix = (ngrams[..., :-1] == ngrams[..., -1:, 1:]).all(-1)
            log_probs.scatter_add_(-1, ngrams[..., -1], torch.where(has_same_prefix, -inf, 0.0))


@dataclass(frozen=True)
class SuppressTokens:
    """Suppresses `token_ids` at every step or, with `first_step_only`, at the first step."""

    token_ids: Sequence[int]
    first_step_only: bool = False

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        if not (self.first_step_only and tokens.shape[-1]):
            log_probs[..., list(self.token_ids)] = -inf


@dataclass(frozen=True)
class RestrictFirstToken:
    """Suppresses all but `token_ids` at the first step."""

    token_ids: Sequence[int]

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        if not tokens.shape[-1]:
            allowed_log_probs = log_probs[..., list(self.token_ids)]
            log_probs.fill_(-inf)[..., list(self.token_ids)] = allowed_log_probs


@dataclass(frozen=True)
class SuppressBigrams:
    """Suppresses `second_ids` directly after any of `first_ids`."""

    first_ids: Sequence[int]
    second_ids: Sequence[int]

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        follows_first = torch.isin(tokens[..., -1:], tokens.new_tensor(self.first_ids)).any(-1, keepdim=True)
        log_probs[..., list(self.second_ids)] += torch.where(follows_first, -inf, 0.0)
