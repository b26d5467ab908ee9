"""LoRA (low-rank adaptation, Hu et al. 2021) for SmolVLM's language model."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.models.decoder import Forced, State, Trainable
from cutline.models.smolvlm.llama import Llama
from cutline.models.smolvlm.model import PromptedDecoder
from cutline.vision.features import FeatureBatch

_TARGET_MODULES = ("qkv", "out", "gate_up", "down")


class LoraWeights(nn.Module):
    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, in_features) * in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(out_features, rank))


class LoraLinear(nn.Module):
    def __init__(self, layer: nn.Linear, lora: LoraWeights) -> None:
        super().__init__()
        self.layer, self.lora = layer, lora

    def forward(self, x: Tensor) -> Tensor:
        rows, down, up = x.flatten(0, -2), self.lora.down.to(x.dtype), self.lora.up.to(x.dtype)
        return torch.addmm(self.layer(rows), F.linear(rows, down), up.T).view(*x.shape[:-1], -1)


class LoraDecoder(Trainable):
    """Injects LoRA adapters into the last `layer_count` layers of `base_decoder`. They are its only parameters."""

    def __init__(self, base_decoder: PromptedDecoder, rank: int, layer_count: int) -> None:
        super().__init__()
        self.base_decoder, self.end = base_decoder, base_decoder.end
        self.adapters = nn.ModuleDict()
        for index, layer in list(enumerate(cast(Llama, base_decoder.network).layers))[-layer_count:]:
            for name in _TARGET_MODULES:
                linear = getattr(layer, name)
                lora = LoraWeights(linear.in_features, linear.out_features, rank).to(base_decoder.network.gain.device)
                self.adapters[f"{index}-{name}"] = lora
                setattr(layer, name, LoraLinear(linear, lora))

    def forward(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        return self.base_decoder(features, tokens, attention)

    def start(self, features: FeatureBatch, beams: int, steps: int) -> State:
        return self.base_decoder.start(features, beams, steps)


def merge_lora_weights(network: Llama, adapters: Mapping[str, Tensor]) -> None:
    """Add the weights of a `LoraDecoder` to `network` in place, in fp32, so that they cost nothing later."""
    try:
        for key in {name.split(".")[1] for name in adapters}:
            index, name = key.split("-")
            weight = getattr(network.layers[int(index)], name).weight
            up, down = (adapters[f"adapters.{key}.{part}"].to(weight.device) for part in ("up", "down"))
            weight.data = torch.addmm(weight.float(), up, down)
    except (KeyError, IndexError, ValueError, AttributeError, RuntimeError) as error:
        raise CutlineError("The adapter does not fit its base model. Restore its cutline.json.") from error
