"""The decoder interface for search and training, and the attention and KV cache that transformer decoders share."""

import copy
import threading
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.vision.features import FeatureBatch

_sdpa_backend_lock = threading.Lock()  # `sdpa_kernel` saves and restores process-wide flags.


class State(Protocol):
    """The decoding state of a batch of images, each with the same number of beams."""

    def step(self, tokens: Tensor | None) -> Tensor:
        """Append (images, beams) `tokens`, which are None at first. Return (images, beams, vocab_size) logits."""

    def reorder(self, parents: Tensor) -> None:
        """Replace each beam's state with that of its parent. `parents` holds (images, beams) beam indices."""

    def keep(self, images: Tensor) -> None:
        """Keep only the images at these batch indices."""


class Decoder(Protocol):
    @property
    def end(self) -> int:
        """The EOS token id."""

    def start(self, features: FeatureBatch, beams: int, steps: int) -> State: ...


@dataclass(frozen=True)
class Forced:
    """The result of a teacher-forced pass."""

    logits: Tensor  # (images, positions, vocab_size)
    attention: Tensor | None = None  # (images, layers, heads, positions, attended), if requested
    attended: Tensor | None = None  # (images, attended), false for padding
    maps: Tensor | None = None  # (images, attended, image tokens), if the decoder attends to channels
    losses: dict[str, Tensor] = field(default_factory=dict)

    @property
    def image_attention(self) -> Tensor | None:
        """The attention over the image tokens. For channel attention, the weighted sum of the channels' maps."""
        if self.attention is None or self.maps is None:
            return self.attention
        return self.attention @ self.maps[:, None, None]


class Trainable(nn.Module):
    """A trainable decoder. Its optional method `prepare(features, counts)` is called once before training."""

    end: int

    def forward(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        """Teacher forcing. Each row of `tokens` holds the captions of one image, as `Packing` describes."""
        raise NotImplementedError

    def start(self, features: FeatureBatch, beams: int, steps: int) -> State:
        raise NotImplementedError


class Packing(NamedTuple):
    """The layout of packed captions. All fields are (images, positions).

    A row concatenates the captions of one image. Each begins with the EOS token, which is also the padding token.
    """

    targets: Tensor
    mask: Tensor
    caption: Tensor
    """The caption's index in the row. Padding counts as position 0 of caption 0."""
    position: Tensor
    """The token's index in its caption."""

    @classmethod
    def of(cls, tokens: Tensor) -> Packing:
        targets = F.pad(tokens[:, 1:], (0, 1), value=EOS_TOKEN_ID)
        index = torch.arange(tokens.shape[1], device=tokens.device)
        is_start = tokens == EOS_TOKEN_ID
        mask = ~is_start | (targets != EOS_TOKEN_ID)
        position = index - torch.where(is_start, index, 0).cummax(1).values
        return cls(targets, mask, ((is_start & mask).cumsum(1) - 1) * mask, position)


def apply_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (images, heads, positions, head_size) output and the attention weights.

    On a CPU and at the length of a caption, this is twice as fast as the fused kernel.
    """
    weights = ((q * q.shape[-1] ** -0.5) @ k.mT).add_(torch.where(mask, 0.0, -torch.inf).to(q.dtype)).softmax(-1)
    return weights @ v, weights


def apply_fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """`apply_attention` without the weights. It excludes cuDNN, which builds an execution plan for each input shape."""
    with _sdpa_backend_lock, sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, mask)


class BeamMask:
    """Assigns the slots of a KV cache that the beams of an image share.

    Each step appends one slot per beam, and a mask records which slots are the ancestors of each beam. Reordering beams
    therefore copies no keys, and a prompt is stored only once.
    """

    def __init__(self, like: Tensor, image_count: int, beam_size: int, max_steps: int, prefix_length: int) -> None:
        slot_count = prefix_length + beam_size * max_steps
        self._ancestor_mask = like.new_zeros(image_count, beam_size, slot_count, dtype=torch.bool)
        self._ancestor_mask[..., :prefix_length] = True
        self._current_slots = slice(0, prefix_length)

    def restrict_prefix(self, is_visible: Tensor) -> None:
        """Let each beam attend only to some slots of the prefix. `is_visible` is (images, beams, prefix_length)."""
        self._ancestor_mask[..., : is_visible.shape[-1]] = is_visible

    def advance(self) -> Tensor:
        """Allocate one slot per beam, and return the (images, 1, beams, slots) attention mask."""
        beam_size = self._ancestor_mask.shape[1]
        self._current_slots = slice(self._current_slots.stop, self._current_slots.stop + beam_size)
        self._ancestor_mask[..., self._current_slots].diagonal(dim1=1, dim2=2).fill_(True)
        return self._ancestor_mask[:, None, :, : self._current_slots.stop]

    def reorder(self, parents: Tensor) -> None:
        self._ancestor_mask = self._ancestor_mask.take_along_dim(parents[..., None], 1)

    def keep(self, images: Tensor) -> None:
        self._ancestor_mask = self._ancestor_mask[images]


class BeamKVCache(BeamMask):
    """Holds the keys and values of those slots in one preallocated tensor."""

    def __init__(
        self, like: Tensor, shape: tuple[int, int, int, int], beam_size: int, max_steps: int, prefix_length: int = 0
    ) -> None:
        layer_count, image_count, head_count, head_size = shape
        super().__init__(like, image_count, beam_size, max_steps, prefix_length)
        self._entries = like.new_empty(layer_count, 2, image_count, head_count, self._ancestor_mask.shape[2], head_size)

    def get_view(self, images: slice) -> BeamKVCache:
        """Return a view of the cache for `images`, through which their prefix is prefilled."""
        view = copy.copy(self)
        view._entries = self._entries[:, :, images]
        return view

    def extend(self, layer_index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write (images, heads, slots, head_size) keys and values to the current slots, and return all so far.

        Before the first `advance`, the current slots are the prefix.
        """
        entries = self._entries[layer_index, ..., : self._current_slots.stop, :]
        entries[0, :, :, self._current_slots], entries[1, :, :, self._current_slots] = keys, values
        return entries[0], entries[1]

    def keep(self, images: Tensor) -> None:
        super().keep(images)
        # In place and by layer, to limit peak memory.
        for entries in self._entries[..., : self._current_slots.stop, :]:
            entries[:, : len(images)] = entries[:, images]
        self._entries = self._entries[:, :, : len(images)]
