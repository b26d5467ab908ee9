"""Prepacks the weights of frozen linear layers for oneDNN, which otherwise reorders them on every call."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn

from cutline.runtime.config import RuntimeConfig
from cutline.runtime.process_memory import trim_heap
from cutline.runtime.torch_session import DTYPES

_BATCH_SIZE_HINT = 96  # The batch size that the weight layout is optimized for. Other sizes also work.
_ROTATION_SIZE = 64
_QUANTIZATION_ROWS = 256  # At once. Two fp32 copies of a whole output layer would take 400 MB.
_MIN_INT8_FEATURES = 512  # In a narrower layer, quantizing the input costs what the multiplication saves.
_MAX_WEIGHT = 63  # Without VNNI, the sum of two products of 8-bit values can saturate 16 bits.
ZERO_POINT, MAX_ACTIVATION = 128, 127
_FLOAT_OUTPUT: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")  # Scale, zero point, dtype, and no post-op

type _Int8Kernel = Callable[[Tensor], Tensor]
"""Maps uint8 (rows, input features) with `ZERO_POINT` to float32 (rows, output features)."""


class _PackedLinear(nn.Module):
    """Uses the operators that `torch.compile` emits for frozen weights."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, thread_pool: Executor) -> None:
        super().__init__()
        self._weight = thread_pool.submit(
            lambda: torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), _BATCH_SIZE_HINT)
        )
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight.result(), self._bias, "none", [], "")
        return result


class _Int8Linear(nn.Module):
    """Multiplies in int8, with one scale for each input row and each output feature, and so needs no calibration.

    A Hadamard rotation of both operands spreads their outliers, as in QuaRot (Ashkboos et al. 2024).
    """

    def __init__(self, weight: Tensor, thread_pool: Executor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._bias = None if bias is None else bias.detach().float()
        pack = _pack_matmul if _has_vnni() else _pack_convolution
        self._kernel_future = thread_pool.submit(lambda: pack(*quantize_weight(weight.detach())))

    def forward(self, x: Tensor) -> Tensor:
        rotated, scales = _rotate_and_scale(x.flatten(0, -2), MAX_ACTIVATION)
        quantized = rotated.add_(ZERO_POINT + 0.5).to(torch.uint8)  # The conversion truncates.
        products = self._kernel_future.result()(quantized).mul_(scales).view(*x.shape[:-1], -1)
        return products if self._bias is None else products.add_(self._bias)


class _DifferentiableInt8Linear(nn.Module):
    """A frozen layer whose input gradient is an int8 product too, with the transposed weight."""

    def __init__(self, layer: nn.Linear, thread_pool: Executor) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.multiply, self.multiply_transposed = (_Int8Linear(w, thread_pool) for w in (layer.weight, layer.weight.T))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = _Int8Product.apply(x, self)
        return result


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: _DifferentiableInt8Linear) -> Any:
        context.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.multiply_transposed(gradient), None


def _has_vnni() -> bool:
    from cutline.runtime.quantization import detect_max_int8_weight  # OpenVINO is installed only on x86-64.

    return detect_max_int8_weight() > _MAX_WEIGHT


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 codes of the rotated weight, and the scale of each output feature."""
    codes, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for start in range(0, len(weight), _QUANTIZATION_ROWS):
        rows = slice(start, start + _QUANTIZATION_ROWS)
        rotated, scales[rows] = _rotate_and_scale(weight[rows].float(), _MAX_WEIGHT)
        codes[rows] = rotated.round_()
    return codes, scales[:, 0]


def _pack_matmul(codes: Tensor, scales: Tensor) -> _Int8Kernel:
    packed = torch.ops.onednn.qlinear_prepack(codes, [_BATCH_SIZE_HINT, codes.shape[1]])
    parameters = packed, scales, torch.zeros(len(codes), dtype=torch.int64), None
    return lambda rows: torch.ops.onednn.qlinear_pointwise(rows, 1.0, ZERO_POINT, *parameters, *_FLOAT_OUTPUT)


def _pack_convolution(codes: Tensor, scales: Tensor) -> _Int8Kernel:
    """Without VNNI, oneDNN's matmul reorders the weight in every call, but its 1x1 convolution does not."""
    geometry, input_shape = ([1, 1], [0, 0], [1, 1], 1), [1, codes.shape[1], 1, _BATCH_SIZE_HINT]
    packed = torch.ops.onednn.qconv_prepack(codes[..., None, None], torch.ones(1), 1.0, 0, *geometry, input_shape)
    code_sums = torch.from_numpy(codes.numpy().sum(1, dtype="int32"))  # Eight times as fast as in PyTorch.
    offsets = -ZERO_POINT * scales * code_sums  # The bias subtracts the inputs' zero point.
    parameters = packed, scales, torch.zeros(len(codes), dtype=torch.int64), offsets

    def multiply(rows: Tensor) -> Tensor:
        image = rows[None, None].permute(0, 3, 1, 2)  # (1, input features, 1, rows), with channels last
        products: Tensor = torch.ops.onednn.qconv_pointwise(image, 1.0, 0, *parameters, *geometry, *_FLOAT_OUTPUT)
        return products[0, :, 0].T

    return multiply


def _rotate_and_scale(rows: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    """Return the rotated rows, each divided by its scale so that it reaches `max_value`, and the (rows, 1) scales."""
    rotated = (rows.reshape(-1, _ROTATION_SIZE) @ get_hadamard_matrix()).view(rows.shape)
    scales = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True)).clamp_(min=1e-12) / max_value
    return rotated.mul_(scales.reciprocal()), scales


@cache
@torch.inference_mode(False)
def get_hadamard_matrix() -> Tensor:
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (_ROTATION_SIZE.bit_length() - 1)
    return reduce(torch.kron, factors) / float(_ROTATION_SIZE**0.5)


def pack_linear_weights(network: nn.Module, runtime: RuntimeConfig, allows_int8: bool = False) -> None:
    """On x86-64, replace the linear layers in place. `network` can then no longer be trained, saved or moved.

    With `allows_int8`, wide layers are quantized if the runtime uses int8 and the processor has no bf16.
    """

    def create_layer(layer: nn.Linear, thread_pool: Executor) -> nn.Module:
        if allows_int8 and _is_quantizable(runtime, layer.in_features):
            return _Int8Linear(layer.weight, thread_pool, layer.bias)
        return _PackedLinear(layer, DTYPES[runtime.dtype], thread_pool)

    _replace_linear_layers(network, runtime, create_layer)


def quantize_frozen_layers(network: nn.Module, runtime: RuntimeConfig) -> None:
    """Quantize the layers that `pack_linear_weights` would, but let gradients pass through them, as in QLoRA."""

    def create_layer(layer: nn.Linear, thread_pool: Executor) -> nn.Module:
        is_quantizable = all(_is_quantizable(runtime, size) for size in layer.weight.shape)
        return _DifferentiableInt8Linear(layer, thread_pool) if is_quantizable and layer.bias is None else layer

    _replace_linear_layers(network, runtime, create_layer)


def is_wide_enough(input_size: int) -> bool:
    """Whether a linear layer with this many input features gains from int8."""
    return input_size >= _MIN_INT8_FEATURES and not input_size % _ROTATION_SIZE


def _is_quantizable(runtime: RuntimeConfig, input_size: int) -> bool:
    return runtime.int8 and runtime.dtype == "fp32" and is_wide_enough(input_size)


def _replace_linear_layers(
    network: nn.Module, runtime: RuntimeConfig, create_layer: Callable[[nn.Linear, Executor], nn.Module]
) -> None:
    if runtime.engine != "openvino" or not torch.backends.mkldnn.is_available():
        return
    thread_pool = ThreadPoolExecutor(1)  # Packing overlaps with decoding the first images and loading the encoder.
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            network.set_submodule(name, create_layer(layer, thread_pool))
    thread_pool.submit(trim_heap)  # The original weights are freed by then.
    thread_pool.shutdown(wait=False)
