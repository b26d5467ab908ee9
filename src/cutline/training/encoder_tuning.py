"""Fine-tuning of an image encoder's last layers, which bypasses the feature cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cutline.media.decoding.loading import buffer_to_array
from cutline.media.decoding.worker import resize_image
from cutline.media.images import PictureError
from cutline.training.distributed import SINGLE_PROCESS, ProcessGroup
from cutline.training.job import Example
from cutline.vision.encoder import ImageEncoder


@dataclass(frozen=True)
class TuningConfig:
    epochs: int = 0
    """Fine-tuning epochs, which follow the epochs with a frozen encoder."""
    share: float = 0.2
    """The fraction of the encoder's weight tensors to train, counted from the last layer."""
    learning_rate: float = 1e-4
    decoder_learning_rate: float = 3e-4

    def __post_init__(self) -> None:
        if not (0 <= self.epochs <= 1000 and 0 < self.share <= 1):
            raise ValueError("epochs must be from 0 to 1000, and share above 0 and at most 1")
        if min(self.learning_rate, self.decoder_learning_rate) <= 0:
            raise ValueError("learning_rate and decoder_learning_rate must be above 0")


class TrainableEncoder:
    """Not an `nn.Module`, so that it stays in eval mode and batch normalization remains frozen."""

    def __init__(self, encoder: ImageEncoder, config: TuningConfig) -> None:
        self.config, self._backbone, self._device = config, encoder.backbone, encoder.runtime.device
        self._network = encoder.backbone.build_network().to(self._device, torch.float32).eval().requires_grad_(False)
        weights = [
            (f"{module_name}.{name}", weight)
            for module_name, module in self._network.named_modules()
            if "BatchNorm" not in type(module).__name__ and "pooler" not in module_name
            for name, weight in module.named_parameters(recurse=False)
        ]
        self.weights: dict[str, nn.Parameter] = dict(weights[-max(1, round(config.share * len(weights))) :])
        for weight in self.weights.values():
            weight.data = weight.data.clone()  # The original may be memory-mapped from the checkpoint file.
            weight.requires_grad_(True)

    def __call__(self, examples: Sequence[Example], group: ProcessGroup = SINGLE_PROCESS) -> tuple[Tensor, Tensor]:
        """Return the grid tokens and pooled vectors of all `examples`. Each process in `group` encodes one shard."""
        shard = group.get_shard(len(examples))
        pixels = np.stack([self._load_pixels(example) for example in examples[shard.rows]])
        tokens, pooled = self._network(torch.from_numpy(pixels).to(self._device))
        return group.gather_rows(shard, tokens), group.gather_rows(shard, pooled)

    def _load_pixels(self, example: Example) -> np.ndarray:
        size = self._backbone.image_size
        if isinstance(pixels := resize_image(example.sample.image, size, self._backbone.resample), PictureError):
            raise example.create_changed_error()
        return buffer_to_array(pixels)
