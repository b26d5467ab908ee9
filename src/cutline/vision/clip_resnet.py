"""The convolutional layers of CLIP's ResNets (Radford et al. 2021), from timm's weights.

The recipes default to this encoder, so it must load without the optional timm and torchvision.
"""

from collections.abc import Mapping
from itertools import count, takewhile

from torch import Tensor, nn
from torch.nn import functional as F

_STAGE_COUNT = 4


class ClipResNet(nn.Sequential):
    """Maps normalized (images, 3, height, width) pixels to a feature map with a stride of 32."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        for index, stride in enumerate((2, 1, 1), 1):
            self.extend([_load_convolution(weights, f"stem.conv{index}", stride), nn.ReLU()])
        self.append(nn.AvgPool2d(2))
        for stage in range(_STAGE_COUNT):
            names = (f"stages.{stage}.{index}" for index in count())
            for index, name in enumerate(takewhile(lambda name: f"{name}.conv1_1x1.conv.weight" in weights, names)):
                self.append(_Bottleneck(weights, name, downsamples=stage > 0 and index == 0))
        self.eval().requires_grad_(False)


class _Bottleneck(nn.Module):
    """Unlike the original ResNet's block, it downsamples by average pooling instead of a strided convolution."""

    def __init__(self, weights: Mapping[str, Tensor], name: str, downsamples: bool) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(2, ceil_mode=True) if downsamples else nn.Identity()
        has_projection = f"{name}.shortcut.conv.conv.weight" in weights
        self.shortcut = _load_convolution(weights, f"{name}.shortcut.conv") if has_projection else nn.Identity()
        self.reduce, self.convolve, self.expand = (
            _load_convolution(weights, f"{name}.{part}") for part in ("conv1_1x1", "conv2_kxk", "conv3_1x1")
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.expand(self.pool(F.relu(self.convolve(F.relu(self.reduce(x))))))
        return F.relu(residual + self.shortcut(self.pool(x)))


def _load_convolution(weights: Mapping[str, Tensor], name: str, stride: int = 1) -> nn.Sequential:
    """Return a convolution and its batch normalization."""
    output_channels, input_channels, kernel_size, _ = weights[f"{name}.conv.weight"].shape
    layers = {
        "conv": nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False),
        "bn": nn.BatchNorm2d(output_channels),
    }
    for part, layer in layers.items():
        layer.load_state_dict({key: weights[f"{name}.{part}.{key}"] for key in layer.state_dict()})
    return nn.Sequential(*layers.values())
