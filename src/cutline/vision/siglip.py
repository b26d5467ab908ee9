"""SigLIP's vision transformer (Zhai et al. 2023), alone and as SmolVLM's encoder, loaded from transformers' weights.

The names of parameters, buffers and submodules are keys in stored weights, and select the layers that run in int8.
"""

from collections.abc import Mapping
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.runtime.blocks import SiglipBlock, build_linear, load_fused_linear, load_layer_norm


class SiglipTrunk(nn.Module):
    """Maps uint8 pixels of shape (images, height, width, 3) to features (images, rows, columns, hidden_size)."""

    def __init__(
        self, weights: Mapping[str, Tensor], config: Mapping[str, Any], preprocessor_config: Mapping[str, Any]
    ) -> None:
        super().__init__()
        kernel = weights["embeddings.patch_embedding.weight"]  # (hidden_size, 3, patch_size, patch_size)
        self.patch_size = kernel.shape[-1]
        self.embed = build_linear(kernel.permute(0, 2, 3, 1).flatten(1), weights["embeddings.patch_embedding.bias"])
        self.positions = nn.Buffer(weights["embeddings.position_embedding.weight"])
        self.mean = nn.Buffer(torch.tensor(preprocessor_config["image_mean"]).repeat(self.patch_size**2) * 255)
        self.deviation = nn.Buffer(torch.tensor(preprocessor_config["image_std"]).repeat(self.patch_size**2) * 255)
        layer_count = config.get("num_hidden_layers", 12)
        self.blocks = nn.Sequential(
            *(SiglipBlock(weights, f"encoder.layers.{index}", config) for index in range(layer_count))
        )
        self.norm = load_layer_norm(weights, "post_layernorm", config)

    def forward(self, pixels: Tensor) -> Tensor:
        grid_size = pixels.shape[1] // self.patch_size
        x = pixels[:, : grid_size * self.patch_size, : grid_size * self.patch_size].to(self.mean.dtype)
        x = (
            x.reshape(-1, grid_size, self.patch_size, grid_size, self.patch_size * 3)
            .transpose(2, 3)
            .flatten(3)
            .flatten(1, 2)
        )
        x = self.embed((x - self.mean) / self.deviation) + self.positions
        grid: Tensor = self.norm(self.blocks(x)).unflatten(1, (grid_size, grid_size))
        return grid


class SiglipVisionModel(nn.Module):
    """Returns the feature map, average-pooled to `grid_size`² tokens, and the attention-pooled image embedding."""

    def __init__(
        self, trunk: SiglipTrunk, weights: Mapping[str, Tensor], config: Mapping[str, Any], grid_size: int
    ) -> None:
        super().__init__()
        self.trunk = trunk
        # Average with a matmul: after a pooling layer, OpenVINO would keep the whole residual stream in fp32.
        cell_count = len(trunk.positions)
        self.average = nn.Buffer(
            F.adaptive_avg_pool2d(torch.eye(cell_count).view(cell_count, isqrt(cell_count), -1), grid_size).flatten(1).T
        )
        head_count = config.get("num_attention_heads", 12)
        q, k, v = weights["head.attention.in_proj_weight"].float().chunk(3)
        q_bias, _, v_bias = weights["head.attention.in_proj_bias"].float().chunk(3)
        # The head's single query is constant, so it folds into the keys, and values are projected after averaging.
        query = (q @ weights["head.probe"].float().flatten() + q_bias).view(head_count, 1, -1)
        self.scores = build_linear((query @ k.unflatten(0, (head_count, -1)))[:, 0] * query.shape[-1] ** -0.5)
        # (heads, hidden_size, head_size)
        self.values = nn.Buffer(v.unflatten(0, (head_count, -1)).transpose(1, 2).contiguous())
        self.value_bias = nn.Buffer(v_bias)
        self.out = load_fused_linear(weights, "head.attention.out_proj")
        self.norm = load_layer_norm(weights, "head.layernorm", config)
        self.up, self.down = load_fused_linear(weights, "head.mlp.fc1"), load_fused_linear(weights, "head.mlp.fc2")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        x = self.trunk(pixels).flatten(1, 2)
        # OpenVINO multiplies a single row with another kernel, which rounds differently. With at least two rows, an
        # image's embedding does not depend on the batch size.
        pooled = self.pool(torch.cat([x, x]))[: x.shape[0]] if torch.compiler.is_exporting() else self.pool(x)
        return self.average @ x, pooled

    def pool(self, x: Tensor) -> Tensor:
        """Attention-pool `x` of shape (images, tokens, hidden_size), with any number of tokens, to image embeddings."""
        averages = self.scores(x).transpose(1, 2).softmax(-1) @ x  # (images, heads, hidden_size)
        pooled = self.out((averages.transpose(0, 1) @ self.values).transpose(0, 1).flatten(1) + self.value_bias)
        return torch.add(pooled, self.down(F.gelu(self.up(self.norm(pooled)), approximate="tanh")))


class SmolVLMVisionModel(nn.Module):
    """Returns SmolVLM's image tokens, each a pixel shuffle of `scale_factor`² patches, and their mean."""

    def __init__(self, trunk: SiglipTrunk, projection: Tensor, scale_factor: int) -> None:
        super().__init__()
        self.trunk, self.project, self.scale_factor = trunk, build_linear(projection), scale_factor

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.trunk(pixels)
        grid_size = grid.shape[1] // self.scale_factor
        shuffled = (
            grid.reshape(grid.shape[0], grid_size, self.scale_factor, grid_size, -1)
            .transpose(2, 3)
            .flatten(3)
            .flatten(1, 2)
        )
        tokens = self.project(shuffled)
        return tokens, tokens.mean(1)
