"""The stored form of a transformers model's LoRA adapters, which uses PEFT's key names."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cutline.errors import CutlineError

DOWN_WEIGHT_SUFFIX, UP_WEIGHT_SUFFIX = ".lora_A.weight", ".lora_B.weight"
"""With a module's name, these form the keys of the stored weights."""


def merge_adapters(network: nn.Module, adapters: Mapping[str, Tensor]) -> None:
    """Add the adapters to the weights in place, so that they cost nothing at inference."""
    try:
        for name in [key.removesuffix(UP_WEIGHT_SUFFIX) for key in adapters if key.endswith(UP_WEIGHT_SUFFIX)]:
            weight = network.get_parameter(f"{name}.weight")
            delta = adapters[name + UP_WEIGHT_SUFFIX] @ adapters[name + DOWN_WEIGHT_SUFFIX]
            is_transposed = not isinstance(network.get_submodule(name), nn.Linear)  # GPT-2's Conv1D
            weight.data = torch.add(weight, (delta.T if is_transposed else delta).to(weight.device)).to(weight.dtype)
    except (KeyError, AttributeError, RuntimeError) as error:
        raise CutlineError("The adapter does not fit its base model. Restore its cutline.json.") from error
