"""`InferenceSession`: runs a frozen PyTorch-defined network on NumPy arrays, with the runtime's engine."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import nn

type Array = NDArray[Any]


class InferenceSession:
    def start_inference(self, inputs: Sequence[Array]) -> Callable[[], tuple[Array, ...]]:
        """Start inference asynchronously. Return a function that blocks until the outputs are ready."""
        raise NotImplementedError

    def unload(self) -> None:
        """Free the memory for large batches, if the session can quickly load it again for the next one."""

    def __call__(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """Return each output with one row per input, in float32 or as the spec allows. The inputs have one shape."""
        return self.start_inference(inputs)()


@dataclass(frozen=True)
class ModelSpec:
    """Describes a network for `load_session`. No callback is called if the compiled model is cached."""

    name: str
    key: str
    """A cache key that covers the weights, the architecture and the settings."""
    build_network: Callable[[], nn.Module]
    """The network takes one batched tensor and returns a tuple of batched tensors."""
    load_examples: Callable[[], Sequence[Array]]
    """Diverse inputs that determine the input shape and calibrate int8. They are never user data."""
    is_quantizable: Callable[[str], bool]
    """Whether the linear layer with this weight, such as `blocks.3.up.weight`, may run in int8."""
    micro_batch_size: int = 1
    """The number of inputs that one core processes at once. About 400 tokens in total saturate its matrix units."""
    allows_float16_outputs: bool = False
    """Whether a session may round its outputs to float16, which a GPU does much faster than NumPy."""


def is_quantizable_block_weight(weight_name: str) -> bool:
    """Skip a transformer's first block, except for qkv: its quantization error exceeds that of all others combined."""
    return re.match(r"(trunk\.)?blocks\.([1-9]|0\.qkv)", weight_name) is not None
