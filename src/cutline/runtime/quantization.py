"""Static int8 quantization of the linear layers of an OpenVINO graph.

Each input channel has its own range, which is folded into the weights (after SmoothQuant, Xiao et al. 2023). The ranges
are fixed at compile time, so quantization fuses into the preceding layer and needs no extra pass over memory.
"""

import functools
from collections.abc import Collection, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from cutline.progress import log_info
from cutline.runtime.config import get_openvino_core
from cutline.runtime.session import Array

_HEADROOM = 1.3  # Real inputs exceed the calibration ranges, and clipping costs more than a coarser step.
_SMOOTHING = 0.8  # The fraction of a channel's range that migrates into the weights.
_MIN_COSINE_SIMILARITY = 0.95  # Quantization is skipped if the int8 and float outputs are less similar than this.
_GELU_LOWER_BOUND = -0.18
_FP32_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32"}


def quantize_model(model: ov.Model, examples: Sequence[Array], weight_addresses: Collection[int]) -> ov.Model:
    quantized_model = model.clone()
    layers = [node for node in quantized_model.get_ordered_ops() if _get_weight_address(node) in weight_addresses]
    if not layers:
        return model
    probes = [probe for layer in layers for probe in _build_statistics_outputs(layer)]
    outputs = [node.input_value(0) for node in quantized_model.get_results()]
    statistics = _run_examples(ov.Model([*outputs, *probes], quantized_model.get_parameters()), examples)
    for index, layer in enumerate(layers):
        low, high, mean = statistics[len(outputs) + 3 * index :][:3]
        _quantize_layer(layer, low.min(0), high.max(0), mean.mean(0))
    quantized_model.validate_nodes_and_infer_types()
    float_output, int8_output = statistics[0].ravel(), _run_examples(quantized_model, examples)[0].ravel()
    if float_output @ int8_output >= _MIN_COSINE_SIMILARITY * np.linalg.norm(float_output) * np.linalg.norm(
        int8_output
    ):
        return quantized_model
    log_info("int8 is not accurate enough for this network, so it runs in floating point.")
    return model


@functools.cache
def detect_max_int8_weight() -> int:
    """Return the largest safe int8 weight. Without VNNI, pairs of products are summed in 16 bits and can saturate."""
    inputs = ops.parameter([1, 16, 64], np.float32)
    bounds = np.zeros(64, np.float32), np.full(64, 255, np.float32)
    product = _build_int8_matmul(
        inputs.output(0), *bounds, np.full((64, 64), 127, np.int8), np.ones((64, 1), np.float32)
    )
    total = _run_examples(ov.Model([product], [inputs]), [np.full((16, 64), 255, np.float32)])[0]
    return 127 if total.min() > 0.99 * 64 * 255 * 127 else 63


def _run_examples(model: ov.Model, examples: Sequence[Array]) -> list[Array]:
    compiled = get_openvino_core().compile_model(model, "CPU", _FP32_PROPERTIES)
    results = [compiled([example[None]]).to_tuple() for example in examples]
    return [np.stack(output) for output in zip(*results, strict=True)]


def _get_weight_address(node: ov.Node) -> int | None:
    """The memory address of a linear layer's weight, or None for any other node."""
    if node.get_type_name() != "MatMul" or not node.get_attributes()["transpose_b"]:
        return None
    weight = node.input_value(1).get_node()
    return int(weight.data.ctypes.data) if weight.get_type_name() == "Constant" else None


def _build_statistics_outputs(layer: ov.Node) -> list[ov.Output]:
    inputs = layer.input_value(0)
    axes = np.arange(len(inputs.get_partial_shape()) - 1)
    return [reduce(inputs, axes).output(0) for reduce in (ops.reduce_min, ops.reduce_max, ops.reduce_mean)]


def _quantize_layer(layer: ov.Node, low: Array, high: Array, mean: Array) -> None:
    weight = layer.input_value(1).get_node().data  # (outputs, inputs)
    is_one_sided = low.min() > _GELU_LOWER_BOUND
    if is_one_sided:
        low = np.full_like(low, low.min())
    # A channel that was inactive in calibration may be active for another image, so ranges have a lower bound.
    observed_range = (
        np.maximum(high - low, max(np.quantile(high - low, 0.9 if is_one_sided else 0.7), 1e-6)) * _HEADROOM
    )
    weight_norms = np.linalg.norm(weight, axis=0)
    span = observed_range**_SMOOTHING / np.maximum(weight_norms, 0.1 * weight_norms.mean()) ** (1 - _SMOOTHING)
    span *= (observed_range / span).max()
    step = span / 255
    # Zero must be exactly representable, because most GELU outputs are zero.
    start = np.floor((low if is_one_sided else (low + high - span) / 2) / step + 0.5) * step
    folded_weight = weight * step
    scale = np.maximum(np.abs(folded_weight).max(1, keepdims=True), 1e-12) / detect_max_int8_weight()
    int_weight = np.round(folded_weight / scale)
    # This offset restores `start`, and cancels the weights' rounding error at the mean input.
    offset = weight @ mean - (int_weight * scale) @ ((mean - start) / step)
    # Without VNNI, OpenVINO's int8 matmul is no faster than fp32, but its 1x1 convolution is twice as fast.
    use_convolution = detect_max_int8_weight() < 127 and len(layer.input_value(0).get_partial_shape()) == 3
    product = _build_int8_matmul(
        layer.input_value(0), start, start + span, int_weight.astype(np.int8), scale, use_convolution
    )
    layer.output(0).replace(ops.add(product, offset.astype(np.float32)).output(0))


def _build_int8_matmul(
    inputs: ov.Output, low: Array, high: Array, int_weight: Array, scale: Array, use_convolution: bool = False
) -> ov.Node:
    # Scale before fake_quantize: OpenVINO fuses per-channel bounds into a preceding norm along the wrong axis.
    gain = (255 / (high - low)).astype(np.float32)
    scaled = ops.add(ops.multiply(inputs, gain), (-low * gain).astype(np.float32))
    codes = ops.fake_quantize(scaled, *np.array([0, 255, 0, 255], np.float32), 256)
    int_weight, scale = (part[..., None] if use_convolution else part for part in (int_weight, scale))
    weight = ops.multiply(ops.convert(ops.constant(int_weight), "f32"), scale.astype(np.float32))
    if not use_convolution:
        return ops.matmul(codes, weight, False, True)
    return ops.transpose(ops.convolution(ops.transpose(codes, [0, 2, 1]), weight, [1], [0], [0], [1]), [0, 2, 1])
