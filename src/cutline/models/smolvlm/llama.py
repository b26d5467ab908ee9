"""SmolVLM's Llama language model, loaded from weights in transformers' naming scheme."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.models.decoder import BeamKVCache, BeamMask, apply_attention, apply_fused_attention
from cutline.runtime.blocks import build_linear, concatenate_weights

_FUSED_ATTENTION_DEVICE_TYPE = "cuda"
_CPU_PREFILL_TOKENS = 700  # Per prefill chunk, so that the hidden states fit in the CPU cache.

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (images, heads, positions, head_size) queries, keys and values to a tensor with the queries' shape."""


class ActiveRows(NamedTuple):
    """The (images, positions) entries that are computed. Linear layers get only those, and attention gets all."""

    indices: Tensor | None = None
    """Those entries, as indices into the flattened two dimensions. None selects every entry."""
    sources: Tensor | None = None
    """For each entry, the item of `indices` whose result it receives."""

    @classmethod
    def from_mask(cls, is_active: Tensor) -> ActiveRows:
        """An inactive entry receives the result at its position in the first image, if that one is active."""
        sources = (is_active.flatten().cumsum(0) - 1).clamp_(min=0).view(is_active.shape)
        return cls(is_active.flatten().nonzero()[:, 0], sources.where(is_active, sources[0]))

    def gather(self, x: Tensor) -> Tensor:
        return x if self.indices is None else x.flatten(0, 1).index_select(0, self.indices)

    def scatter(self, rows: Tensor) -> Tensor:
        return rows if self.sources is None else F.embedding(self.sources, rows)


ALL_ROWS = ActiveRows()


class LlamaLayer(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], index: int, head_size: int, epsilon: float) -> None:
        super().__init__()

        def load_weight(*names: str) -> Tensor:
            return concatenate_weights(weights, *(f"layers.{index}.{name}.weight" for name in names))

        self.head_size, self.epsilon = head_size, epsilon
        self.attention_gain = nn.Buffer(load_weight("input_layernorm"))
        self.qkv = build_linear(load_weight(*(f"self_attn.{part}_proj" for part in "qkv")))
        self.out = build_linear(load_weight("self_attn.o_proj"))
        self.mlp_gain = nn.Buffer(load_weight("post_attention_layernorm"))
        self.gate_up = build_linear(load_weight("mlp.gate_proj", "mlp.up_proj"))
        self.down = build_linear(load_weight("mlp.down_proj"))
        self.head_count = self.out.in_features // head_size
        self.kv_head_count = (self.qkv.out_features // head_size - self.head_count) // 2

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, rows: ActiveRows) -> Tensor:
        qkv = self.qkv(apply_rms_norm(x, self.attention_gain, self.epsilon))
        qkv = rows.scatter(qkv).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        # (images, heads, positions, head_size)
        qk, v = qkv.split([self.head_count + self.kv_head_count, self.kv_head_count], 1)
        q, k = torch.addcmul(qk * cos, qk.roll(self.head_size // 2, -1), sin).split(
            [self.head_count, self.kv_head_count], 1
        )
        x = x + self.out(rows.gather(attend(q, k, v).transpose(1, 2).flatten(2)))
        gate, up = self.gate_up(apply_rms_norm(x, self.mlp_gain, self.epsilon)).chunk(2, -1)
        return torch.add(x, self.down(F.silu(gate) * up))


class BaseLlama[Cache: BeamMask](nn.Module, ABC):
    """The token embeddings and rotary positions, and the interface through which a search runs the layers."""

    def __init__(self, weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        super().__init__()
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if config.get("model_type") != "llama" or rope.get("rope_type", "default") != "default":
            raise CutlineError("This model's language model is not a plain Llama, as SmolVLM's is.")
        self.head_count = config["num_attention_heads"]
        self.kv_head_count = config.get("num_key_value_heads") or self.head_count
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.head_count
        self.rope_theta = rope.get("rope_theta") or config.get("rope_theta", 10_000)
        self.epsilon = config.get("rms_norm_eps", 1e-6)
        # Not a buffer, so that on the CPU it stays memory-mapped in its stored dtype. In fp32 it would take 190 MB.
        self._embeddings = weights["embed_tokens.weight"]
        self.gain = nn.Buffer(weights["norm.weight"])

    def embed(self, token_ids: Tensor | list[int]) -> Tensor:
        """Return the tokens' embeddings on the network's device and in its dtype."""
        if self._embeddings.device != self.gain.device:
            self._embeddings = self._embeddings.to(self.gain)
        return self._embeddings[token_ids].to(self.gain)

    def compute_rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the arguments `cos` and `sin` of a layer."""
        frequencies = self.rope_theta ** -(torch.arange(0, self.head_size, 2, device=positions.device) / self.head_size)
        angles = positions[..., None] * frequencies
        cos, sin = angles.cos().to(self.gain), angles.sin().to(self.gain)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    @abstractmethod
    def force_tokens(
        self, x: Tensor, positions: Tensor, mask: Tensor, start: int, attentions: list[Tensor] | None
    ) -> Tensor:
        """Teacher forcing. Return the logits of the (images, positions, hidden_size) embeddings from `start` on.

        Each layer's (images, heads, positions, positions) attention weights are appended to `attentions`.
        """

    @abstractmethod
    def create_cache(self, image_count: int, beam_size: int, max_steps: int, prefix_length: int) -> Cache: ...

    def split_prefill(self, cache: Cache, image_count: int, prefix_length: int) -> Iterator[tuple[slice, Cache]]:
        """Yield each group of images to prefill at once, and its part of `cache`."""
        yield slice(image_count), cache

    @abstractmethod
    def compute_logits(
        self, x: Tensor, positions: Tensor, cache: Cache, mask: Tensor, rows: ActiveRows, outputs: Tensor | None = None
    ) -> Tensor:
        """Append the embeddings `x`, which hold only `rows`, to `cache`.

        Return the logits of the items of `x`, or of those whose flattened indices are in `outputs`.
        """


class Llama(BaseLlama[BeamKVCache]):
    def __init__(self, weights: Mapping[str, Tensor], head: Tensor | None, config: Mapping[str, Any]) -> None:
        super().__init__(weights, config)
        layers = [
            LlamaLayer(weights, index, self.head_size, self.epsilon) for index in range(config["num_hidden_layers"])
        ]
        self.layers = nn.ModuleList(layers)
        self.head = build_linear(self._embeddings if head is None else head)

    def force_tokens(
        self, x: Tensor, positions: Tensor, mask: Tensor, start: int, attentions: list[Tensor] | None
    ) -> Tensor:
        logits: Tensor = self.head(self(x, positions, None, mask, attentions)[:, start:])
        return logits

    def create_cache(self, image_count: int, beam_size: int, max_steps: int, prefix_length: int) -> BeamKVCache:
        shape = len(self.layers), image_count, self.kv_head_count, self.head_size
        return BeamKVCache(self.gain, shape, beam_size, max_steps, prefix_length)

    def split_prefill(
        self, cache: BeamKVCache, image_count: int, prefix_length: int
    ) -> Iterator[tuple[slice, BeamKVCache]]:
        chunk_size = max(1, _CPU_PREFILL_TOKENS // prefix_length) if self.gain.is_cpu else image_count
        for start in range(0, image_count, chunk_size):
            yield (images := slice(start, start + chunk_size)), cache.get_view(images)

    def compute_logits(
        self,
        x: Tensor,
        positions: Tensor,
        cache: BeamKVCache,
        mask: Tensor,
        rows: ActiveRows,
        outputs: Tensor | None = None,
    ) -> Tensor:
        states = self(x, positions, cache, mask, rows=rows)
        logits: Tensor = self.head(states if outputs is None else states.flatten(0, -2)[outputs])
        return logits

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        cache: BeamKVCache | None,
        mask: Tensor,
        attentions: list[Tensor] | None = None,
        rows: ActiveRows = ALL_ROWS,
    ) -> Tensor:
        """Map embeddings to final hidden states, for a whole sequence or for one position of every beam.

        With `attentions`, `cache` must be None. `x` and the result hold only `rows`.
        """
        cos, sin = self.compute_rotation(positions)
        mask = mask.repeat(1, 1, self.head_count // self.kv_head_count, 1)

        def attend(layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = cache.extend(layer_index, k, v) if cache else (k, v)
            # Grouped-query attention: heads that share keys become extra queries, so that the cache is read once.
            queries = q.reshape(len(q), self.kv_head_count, -1, self.head_size)
            if cache and q.device.type == _FUSED_ATTENTION_DEVICE_TYPE:
                return apply_fused_attention(queries, k, v, mask).reshape(q.shape)
            attended, attention = apply_attention(queries, k, v, mask)
            if attentions is not None:
                attentions.append(attention.view(*q.shape[:3], -1))
            return attended.reshape(q.shape)

        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, partial(attend, index), rows)
        return apply_rms_norm(x, self.gain, self.epsilon)


def apply_rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)
