"""Wraps any transformers or timm image model as an encoder backbone."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.runtime.auto_models import load_auto_model
from cutline.runtime.hub import ModelRepository
from cutline.vision.clip_resnet import ClipResNet


def load_image_network(repository: ModelRepository) -> nn.Module:
    """Build the model with transformers, and return its image encoder."""
    model = load_auto_model(repository, "AutoModel")
    if missing_weights := [name for name in model.missing_weights if "pooler" not in name]:
        raise CutlineError(f"{repository.name} lacks some of its network's weights, such as {missing_weights[0]}.")
    network: nn.Module = getattr(model, "vision_model", model)
    return network


class AutoBackbone(nn.Module):
    """Returns the last feature map, average-pooled to at most `grid_size`² tokens, and its global mean."""

    def __init__(self, network: nn.Module, preprocessor_config: Mapping[str, Any], grid_size: int) -> None:
        super().__init__()
        self.network, self.grid_size = network, grid_size
        do_normalize = preprocessor_config.get("do_normalize", True) and "image_mean" in preprocessor_config
        mean, std = (
            (preprocessor_config["image_mean"], preprocessor_config["image_std"]) if do_normalize else (0.0, 1.0)
        )
        self.mean, self.deviation = nn.Buffer(torch.tensor(mean) * 255), nn.Buffer(torch.tensor(std) * 255)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        normalized = ((pixels.to(self.mean.dtype) - self.mean) / self.deviation).permute(0, 3, 1, 2)
        network = self.network
        is_native = isinstance(network, ClipResNet)
        grid = network(normalized) if is_native else network(pixel_values=normalized).last_hidden_state
        if grid.ndim == 3:  # A token sequence, in which any class and register tokens precede the patch tokens.
            patches_per_side = isqrt(int(grid.shape[1]))
            grid = grid[:, -(patches_per_side**2) :].unflatten(1, (patches_per_side, patches_per_side))
        if grid.shape[2] != grid.shape[3]:
            grid = grid.permute(0, 3, 1, 2)  # (images, hidden_size, rows, columns)
        tokens = F.adaptive_avg_pool2d(grid, self.grid_size) if grid.shape[3] > self.grid_size else grid
        return tokens.flatten(2).transpose(1, 2), grid.mean((2, 3))
