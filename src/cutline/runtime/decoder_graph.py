"""The parts of an autoregressive decoder's OpenVINO graph: int8 linear layers, and attention with a KV cache."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo
from torch import Tensor

from cutline.runtime.weight_packing import (
    MAX_ACTIVATION,
    ZERO_POINT,
    get_hadamard_matrix,
    is_wide_enough,
    quantize_weight,
)


def get_inputs(graph: ov.Model) -> list[ov.Output]:
    return [parameter.output(0) for parameter in graph.get_parameters()]


def get_outputs(graph: ov.Model) -> list[ov.Output]:
    return [result.input_value(0) for result in graph.get_results()]


def connect_inputs(inputs: Sequence[ov.Output], sources: Sequence[ov.Output]) -> None:
    """Make the consumers of each of `inputs` read the corresponding source."""
    for value, source in zip(inputs, sources, strict=True):
        for consumer in value.get_target_inputs():
            consumer.replace_source_output(source)


def set_weight(placeholder: ov.Output, weight: Tensor) -> None:
    """Replace `placeholder` with a constant. A wide 1x1 convolution is quantized as in `pack_linear_weights`."""
    (layer,) = (consumer.get_node() for consumer in placeholder.get_target_inputs())
    if layer.get_type_name() == "Convolution" and is_wide_enough(weight.shape[1]):
        connect_inputs(layer.outputs(), [_build_int8_convolution(layer.input_value(0), weight.flatten(1))])
    else:
        connect_inputs([placeholder], [ops.constant(weight.float().numpy()).output(0)])


def _build_int8_convolution(x: ov.Output, weight: Tensor) -> ov.Output:
    geometry = [1, 1], [0, 0], [0, 0], [1, 1]
    rotated = ops.group_convolution(x, _get_rotation_kernel(weight.shape[1]), *geometry)
    row_maxima = ops.maximum(ops.reduce_max(ops.absolute(rotated), [1], True), np.float32(1e-12))
    bounds = np.array([-ZERO_POINT / MAX_ACTIVATION, 1, 0, 255], np.float32)
    quantized = ops.fake_quantize(ops.divide(rotated, row_maxima), *bounds, 256)
    codes, scales = (tensor.numpy() for tensor in quantize_weight(weight))
    scales = scales[:, None, None, None] / MAX_ACTIVATION
    kernel = ops.multiply(ops.convert(ops.constant(codes[..., None, None]), "f32"), scales)
    # OpenVINO could subtract the zero point, but it would then sum the codes on every load.
    offsets = -ZERO_POINT * scales.reshape(1, -1, 1, 1) * codes.sum(1, np.int32)[:, None, None].astype(np.float32)
    return ops.multiply(ops.add(ops.convolution(quantized, kernel, *geometry), offsets), row_maxima).output(0)


@cache
def _get_rotation_kernel(feature_count: int) -> ov.Node:
    """Layers share this constant, because their copies would be an eighth of the graph."""
    hadamard = get_hadamard_matrix().numpy()
    return ops.constant(np.tile(hadamard[..., None, None], (feature_count // len(hadamard), 1, 1, 1, 1)))


class CachedAttention:
    """Builds attention layers in the pattern that OpenVINO fuses with a KV cache, which an infer request then holds."""

    def __init__(self, head_count: int, kv_head_count: int, head_size: int) -> None:
        self._head_count, self._kv_head_count, self._head_size = head_count, kv_head_count, head_size
        self.mask = ops.parameter([-1, 1, -1, -1], np.float32)
        """Added to the scores. Its shape is (batch, 1, new slots, all slots)."""
        self.batch_indices = ops.parameter([-1], np.int32)
        """For each item of the batch, its index in the previous call."""
        self.sinks: list[ov.Node] = []
        shape = ops.concat([ops.shape_of(self.batch_indices), np.array([kv_head_count, 0, head_size])], 0)
        self._empty_cache = ops.broadcast(np.float32(0), shape)

    def build_layer(self, q: ov.Output, k: ov.Output, v: ov.Output) -> ov.Output:
        """Each argument and the result are (batch, heads, new slots, head_size)."""
        return ops.scaled_dot_product_attention(q, self._extend_cache(k), self._extend_cache(v), self.mask).output(0)

    def _extend_cache(self, values: ov.Output) -> ov.Node:
        info = VariableInfo()
        info.variable_id, info.data_type = str(len(self.sinks)), ov.Type.f32
        info.data_shape = ov.PartialShape([-1, self._kv_head_count, -1, self._head_size])
        variable = Variable(info)
        extended = ops.concat(
            [ops.gather(ops.read_value(self._empty_cache, variable), self.batch_indices, 0), values], 2
        )
        self.sinks.append(ops.assign(extended, variable))
        group_shape = [1, 1, self._head_count // self._kv_head_count, 1, 1]
        repeated = ops.broadcast(ops.unsqueeze(extended, [2]), group_shape, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, [0, self._head_count, -1, self._head_size], True)
