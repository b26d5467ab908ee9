"""Derives teacher forcing and the search state for a decoder that is defined by a single step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cutline.models.decoder import Forced, Packing
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.vision.features import FeatureBatch

type Tensors = tuple[Tensor, ...]


class Stepwise(nn.Module):
    """A recurrent decoder. An image's captions in training, or its beams in a search, share the image's memory."""

    end = EOS_TOKEN_ID

    def begin(self, features: FeatureBatch) -> tuple[Tensors, Tensors]:
        """Return the constant memory and the initial state. Every tensor has one row per image."""
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Tensor:
        """Embed a tensor of token ids of any shape."""
        raise NotImplementedError

    def advance(self, memory: Tensors, state: Tensors, words: Tensor) -> tuple[Tensors, Tensors]:
        """Return the next state and this step's outputs. They and the embedded `words` are (images, beams, ...)."""
        raise NotImplementedError

    def logits(self, *outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        return Forced(self.logits(*self.unroll(*self.begin(features), tokens)))

    def unroll(self, memory: Tensors, state: Tensors, tokens: Tensor) -> Tensors:
        """Run over packed (images, positions) `tokens`, and return each output as (images, positions, ...)."""
        packing, rows = Packing.of(tokens), torch.arange(len(tokens), device=tokens.device)[:, None]
        indices = (packing.position, rows, packing.caption)
        unpacked = tokens.new_full(
            (int(packing.position.max()) + 1, len(tokens), int(packing.caption.max()) + 1), EOS_TOKEN_ID
        )
        unpacked[indices] = tokens
        state, step_outputs = _expand_to_beams(state, unpacked.shape[2]), []
        for words in self.embed(unpacked).unbind():
            state, outputs = self.advance(memory, state, words)
            step_outputs.append(outputs)
        flat_indices = ((packing.position * len(tokens) + rows) * unpacked.shape[2] + packing.caption).flatten()
        # The gradient of `index_select` is fast and deterministic on the CPU, unlike that of other ways to gather.
        gathered = (
            torch.stack(output).flatten(0, 2).index_select(0, flat_indices)
            for output in zip(*step_outputs, strict=True)
        )
        return tuple(output.unflatten(0, tokens.shape) for output in gathered)

    def start(self, features: FeatureBatch, beams: int, steps: int) -> _State:
        device = next(self.parameters()).device
        memory, state = self.begin(features.to(device))
        return _State(
            self,
            memory,
            _expand_to_beams(state, beams),
            torch.full((len(features.mask), beams), EOS_TOKEN_ID, device=device),
        )


def _expand_to_beams(state: Tensors, beams: int) -> Tensors:
    return tuple(tensor[:, None].expand(len(tensor), beams, *tensor.shape[1:]) for tensor in state)


@dataclass
class _State:
    decoder: Stepwise
    memory: Tensors
    state: Tensors
    start_tokens: Tensor

    def step(self, tokens: Tensor | None) -> Tensor:
        words = self.decoder.embed(self.start_tokens if tokens is None else tokens)
        self.state, outputs = self.decoder.advance(self.memory, self.state, words)
        return self.decoder.logits(*outputs)

    def reorder(self, parents: Tensor) -> None:
        rows = torch.arange(len(parents), device=parents.device)[:, None]
        self.state = tuple(tensor[rows, parents] for tensor in self.state)

    def keep(self, images: Tensor) -> None:
        self.memory, self.state = (tuple(tensor[images] for tensor in tensors) for tensors in (self.memory, self.state))
