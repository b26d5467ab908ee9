"""A pre-norm transformer decoder with cross-attention to an image's grid cells, regions or channels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.models.base import BaseCaptionDecoder
from cutline.models.config import TransformerConfig
from cutline.models.decoder import BeamKVCache, Forced, Packing, apply_attention
from cutline.runtime.blocks import build_linear
from cutline.text.vocabulary import EOS_TOKEN_ID, MAX_CAPTION_TOKENS
from cutline.vision.features import FeatureBatch

_POSITION_SCALE = 14  # Sinusoidal positions are measured in cells of a grid of this size, for any kind of token.


class EncoderMemory(NamedTuple):
    """The decoder's representation of a batch of images, shared by all their captions and beams."""

    keys_values: list[Tensor]  # Per layer, (2, images, heads, 1 + tokens, head_size). Token 0 is the pooled features.
    mask: Tensor  # (images, 1, 1, 1 + tokens)
    pooled_input: Tensor  # (images, 1, width)
    biases: Tensor  # (images, 1 or 2, vocab_size): the word-matching bias, if enabled, then the constant bias


class TransformerLayer(nn.Module):
    def __init__(self, config: TransformerConfig, has_cross_attention: bool = True) -> None:
        super().__init__()
        encoder_width, unbiased_linear = config.encoder_width or config.width, partial(nn.Linear, bias=False)
        width = config.width if has_cross_attention else encoder_width
        self.heads = config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + has_cross_attention))
        self.qkv, self.text_out = unbiased_linear(width, 3 * width), unbiased_linear(width, width)
        if has_cross_attention:
            self.query = unbiased_linear(width, width)
            self.kv = unbiased_linear(encoder_width, 2 * width)
            self.picture_out = unbiased_linear(width, width)
        self.up, self.down = unbiased_linear(width, config.hidden), unbiased_linear(config.hidden, width)
        # Without `gist`, only cross-attention carries the image, and a zero projection would delay learning from it.
        for projection in (
            self.text_out,
            self.down,
            *([self.picture_out] if has_cross_attention and config.gist else []),
        ):
            nn.init.zeros_(projection.weight)  # Each layer starts as the identity, which allows a high learning rate.

    def split_heads(self, x: Tensor, parts: int) -> Tensor:
        """(images, positions, parts * width) to (parts, images, heads, positions, head_size)."""
        return x.view(*x.shape[:2], parts, self.heads, -1).permute(2, 0, 3, 1, 4)

    def forward(
        self,
        x: Tensor,
        mask: Tensor,
        image_memory: tuple[Tensor, Tensor] | None = None,
        extend_cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`image_memory` holds the cross-attention's stacked keys and values, and their mask."""
        q, k, v = self.split_heads(self.qkv(self.norms[0](x)), 3).unbind()
        attended, attention = apply_attention(q, *(extend_cache(k, v) if extend_cache else (k, v)), mask)
        x = x + self.text_out(attended.transpose(1, 2).flatten(2))
        if image_memory:
            k, v = image_memory[0].unbind()
            attended_image, attention = apply_attention(
                self.split_heads(self.query(self.norms[1](x)), 1).squeeze(0), k, v, image_memory[1]
            )
            x = x + self.picture_out(attended_image.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.norms[-1](x)))), attention


class TransformerDecoder(BaseCaptionDecoder):
    def __init__(self, config: TransformerConfig, vocab_size: int, image_token_count: int, feature_size: int) -> None:
        super().__init__(config, vocab_size, config.width, feature_size)
        self.config, width, encoder_width = config, config.width, config.encoder_width or config.width
        self.positions = nn.Parameter(torch.randn(MAX_CAPTION_TOKENS, width) * 0.3)
        if config.positions == "learned":
            self.cells = nn.Parameter(torch.randn(config.channels or image_token_count, encoder_width) * 0.1)
        self.read_tokens = nn.Linear(feature_size, config.channels or encoder_width)  # A 1 by 1 convolution.
        self.read_pooled = nn.Linear(feature_size, width)
        if config.channels:
            self.read_channels = nn.Linear(image_token_count, encoder_width)
        if config.channel_embeddings:
            # The scale makes the variance of the mean embedding independent of the channel count.
            self.channel_embeddings = nn.Parameter(
                torch.randn(config.channels, encoder_width) * config.channels**0.5 / 2
            )
        # Normalizing each token would remove the activation that scales its channel embedding, so all tokens of an
        # image are normalized together. Without any normalization, cross-attention saturates.
        norm_shape = [1 + config.channels, encoder_width] if config.channel_embeddings else [encoder_width]
        self.picture_norm = nn.LayerNorm(norm_shape, elementwise_affine=not config.channel_embeddings)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.layers))
        self.picture_layers = nn.ModuleList(
            TransformerLayer(config, has_cross_attention=False) for _ in range(config.encoder_layers)
        )
        if config.word_matching:
            self.gate, self.word_gain = nn.Linear(width, 1), nn.Parameter(torch.ones(vocab_size))
            nn.init.zeros_(self.gate.weight)
            nn.init.constant_(self.gate.bias, 0.5)
            self.usual = nn.Buffer(torch.zeros(feature_size))
            self.meanings = nn.Buffer(torch.zeros(vocab_size, feature_size))
        self.head: nn.Module | None = None

    def untie_output_layer(self) -> None:
        """After training, give the output projection its own layer, so that its weights can be packed."""
        self.head = build_linear(self.words.detach())

    @torch.no_grad()
    def init_word_matching(self, features: FeatureBatch, word_embeddings: Tensor) -> None:
        """Store each token's text embedding, scaled so that its similarity to `features` has unit variance.

        `word_embeddings` is zero for tokens that have no embedding.
        """
        image_embeddings = F.normalize(features.pooled.float(), dim=-1)
        self.usual[:] = image_embeddings.mean(0)
        if (has_embedding := word_embeddings.any(1)).any():
            centered = F.normalize(word_embeddings[has_embedding], dim=-1)
            centered -= centered.mean(0)
            self.meanings[has_embedding] = centered / ((image_embeddings - self.usual) @ centered.T).std(
                correction=0
            ).clamp(min=1e-3)

    def encode_memory(self, features: FeatureBatch) -> tuple[EncoderMemory, Tensor | None]:
        """Return the memory and, with channel attention, the (images, channels, cells) activation maps."""
        config, channel_maps = self.config, None
        (tokens, mask, pooled, boxes), kept_indices = self.augment_features(
            features, features.mask.shape[1] if config.channels else 1
        )
        pooled_input = self.read_pooled(self.standardize_features(pooled))[:, None] * config.gist
        image_states = self.read_tokens(self.standardize_features(tokens)) * config.token_scale
        if config.channels:
            channel_maps = image_states.relu().mT
            image_states, mask = self.read_channels(channel_maps), mask.new_ones(channel_maps.shape[:2])
            if config.channel_embeddings:
                image_states = image_states + self.channel_embeddings * channel_maps.mean(-1, keepdim=True)
        if config.positions == "learned":
            image_states = image_states + (self.cells if config.channels else F.embedding(kept_indices, self.cells))
        elif config.positions == "sinusoidal":
            image_states = image_states + _compute_sinusoidal_positions(boxes, image_states.shape[-1])
        first_token = pooled_input if config.gist else torch.zeros_like(image_states[:, :1])
        image_states = torch.cat([first_token, image_states], 1)
        mask = F.pad(mask, (1, 0), value=config.gist or config.null_token)[:, None, None]
        for layer in self.picture_layers:
            image_states, _ = layer(image_states.to(pooled_input.dtype), mask)
        image_states = self.picture_norm(image_states)
        biases = self.word_bias.expand(len(pooled_input), 1, -1)
        if config.word_matching:
            match_bias = F.relu(F.linear(F.normalize(pooled, dim=-1) - self.usual, self.meanings)) * self.word_gain
            biases = torch.cat([match_bias[:, None], biases], 1)
        keys_values = [layer.split_heads(layer.kv(image_states), 2).contiguous() for layer in self._typed_layers]
        return EncoderMemory(keys_values, mask, pooled_input, biases), channel_maps

    def forward(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        position, index = Packing.of(tokens).position, torch.arange(tokens.shape[1], device=tokens.device)
        mask = (index >= (index - position)[..., None]) & (index <= index[:, None])  # (images, positions, positions)
        memory, channel_maps = self.encode_memory(features)
        logits, weights = self.decode_tokens(memory, tokens, position, mask[:, None])
        return Forced(
            logits, torch.stack(weights, 1)[..., 1:] if attention else None, memory.mask[:, 0, 0, 1:], channel_maps
        )

    def start(self, features: FeatureBatch, beams: int, steps: int) -> _State:
        memory, config = self.encode_memory(features)[0], self.config
        shape = (config.layers, len(memory.pooled_input), config.heads, config.width // config.heads)
        return _State(self, memory, BeamKVCache(memory.pooled_input, shape, beams, steps), beams)

    def decode_tokens(
        self, memory: EncoderMemory, tokens: Tensor, positions: Tensor, mask: Tensor, cache: BeamKVCache | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits and each layer's cross-attention weights."""
        x = (self.embed(tokens) + F.embedding(positions, self.positions) + memory.pooled_input).to(
            memory.pooled_input.dtype
        )
        attentions = []
        for index, (layer, keys_values) in enumerate(zip(self.layers, memory.keys_values, strict=True)):
            x, attention = layer(x, mask, (keys_values, memory.mask), partial(cache.extend, index) if cache else None)
            attentions.append(attention)
        x = self.norm(x)
        if not self.config.word_matching:
            return F.linear(x, self.words, self.word_bias), attentions
        logits = self.head(x) if self.head else F.linear(x, self.words)
        # The gate scales the word-matching bias at each position.
        return torch.baddbmm(logits, F.pad(self.gate(x), (0, 1), value=1), memory.biases), attentions

    @property
    def _typed_layers(self) -> list[TransformerLayer]:
        return [layer for layer in self.layers if isinstance(layer, TransformerLayer)]


@dataclass
class _State:
    decoder: TransformerDecoder
    memory: EncoderMemory
    cache: BeamKVCache
    beams: int
    position: int = -1

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            tokens = self.memory.pooled_input.new_full(
                (len(self.memory.pooled_input), self.beams), EOS_TOKEN_ID, dtype=torch.long
            )
        self.position += 1
        positions = tokens.new_full((1, 1), self.position)
        return self.decoder.decode_tokens(self.memory, tokens, positions, self.cache.advance(), self.cache)[0]

    def reorder(self, parents: Tensor) -> None:
        self.cache.reorder(parents)

    def keep(self, images: Tensor) -> None:
        self.cache.keep(images)
        keys_values, *other_tensors = self.memory
        self.memory = EncoderMemory(
            [layer[:, images] for layer in keys_values], *(tensor[images] for tensor in other_tensors)
        )


def _compute_sinusoidal_positions(boxes: Tensor, width: int) -> Tensor:
    """Encode each box's center as in Vaswani et al. 2017, with half of `width` for x and half for y."""
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2 * _POSITION_SCALE
    angles = centers[..., None] * 10_000 ** -(torch.arange(width // 4, device=boxes.device) / (width // 4))
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)
