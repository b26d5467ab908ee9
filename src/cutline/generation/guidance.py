"""Classifier-free guidance (Kornblith et al. 2023), which favors the words that the image makes more likely."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

from cutline.models.decoder import Decoder, State
from cutline.vision.features import FeatureBatch

_MIN_RELATIVE_LOG_PROB = log(0.1)
"""Relative to the most likely token. Without this limit, guidance promotes tokens only because they are rare."""
_IMPLAUSIBLE_PENALTY = 30.0  # Finite, so that these tokens keep their order if a processor suppresses all others.


@dataclass(frozen=True)
class GuidedDecoder:
    decoder: Decoder
    """Its beams are those of the search, followed by one without the image for each beam whose scale is not 1."""
    scales: Sequence[float]
    """For each beam. Scales may differ only in a search whose beams do not replace each other."""

    @property
    def end(self) -> int:
        return self.decoder.end

    def start(self, features: FeatureBatch, beams: int, steps: int) -> State:
        guided_count = sum(scale != 1 for scale in self.scales)
        state = self.decoder.start(features, beams + guided_count, steps)
        return _GuidedState(state, torch.tensor(self.scales).expand(len(features.tokens), -1))


@dataclass
class _GuidedState:
    state: State
    scales: Tensor
    """(images, beams)"""

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            tokens = torch.cat([tokens, self._select_guided(tokens)], 1)
        logits, beam_count = self.state.step(tokens), self.scales.shape[1]
        self.scales = self.scales.to(logits.device)
        result, unconditional = logits[:, :beam_count].clone(), logits[:, beam_count:].log_softmax(-1, torch.float32)
        conditional = self._select_guided(result).log_softmax(-1, torch.float32)
        guided = torch.lerp(unconditional, conditional, self._select_guided(self.scales)[..., None].float())
        is_implausible = conditional < conditional.amax(-1, keepdim=True) + _MIN_RELATIVE_LOG_PROB
        guided = guided.where(~is_implausible, conditional - _IMPLAUSIBLE_PENALTY)
        result[self.scales != 1] = guided.flatten(0, 1).to(result)
        return result

    def reorder(self, parents: Tensor) -> None:
        unconditional_beams = self.scales.shape[1] + (self.scales != 1).cumsum(1) - 1
        self.scales = self.scales.gather(1, parents)
        self.state.reorder(torch.cat([parents, unconditional_beams.gather(1, self._select_guided(parents))], 1))

    def keep(self, images: Tensor) -> None:
        self.state.keep(images)
        self.scales = self.scales[images]

    def _select_guided(self, values: Tensor) -> Tensor:
        """Reduce (images, beams, ...) `values` to the guided beams."""
        return values[self.scales != 1].view(len(values), -1, *values.shape[2:])
