"""Builds the OpenVINO graph of a `Llama`.

One layer is exported from PyTorch with its weights as inputs, and copied for the others, which is far faster than
exporting all of them. `CompiledLlama._run_graph` lists the graph's inputs and outputs.

Without VNNI, int8 is fast only in convolutions, and transposing around each would take a third of the time. Hidden
states therefore have the shape (1, features, 1, rows) in the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cutline.models.smolvlm.llama import ActiveRows, Llama, LlamaLayer, apply_rms_norm
from cutline.runtime.decoder_graph import CachedAttention, connect_inputs, get_inputs, get_outputs, set_weight
from cutline.runtime.openvino_export import export_network


class _ChannelsFirstMode(TorchFunctionMode):
    """Applies the operators that act on the last dimension to the second. Their weights have four dimensions too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match function, args:
            case F.linear, (x, weight, *_):
                return F.conv2d(x, weight)
            case F.rms_norm, (x, *_):
                return x * (x.square().mean(1, keepdim=True) + kwargs["eps"]).rsqrt() * kwargs["weight"]
            case Tensor.chunk, (x, count, -1):
                return x.chunk(count, 1)
        return function(*args, **(kwargs or {}))


class _ChannelsFirstRows(ActiveRows):
    def gather(self, x: Tensor) -> Tensor:
        return super().gather(x)[None, None].permute(0, 3, 1, 2)

    def scatter(self, rows: Tensor) -> Tensor:
        return super().scatter(rows.permute(0, 2, 3, 1).flatten(0, 2))


class _Function(nn.Module):
    """`torch.export` takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Tensor) -> Any:
        with _ChannelsFirstMode():
            return self._function(*inputs)


def build_graph(network: Llama) -> ov.Model:
    layers = cast(Sequence[LlamaLayer], network.layers)
    layer_graph, head_graph = _export_layer(layers[0]), _export_head(network)
    attention = CachedAttention(network.head_count, network.kv_head_count, network.head_size)
    inputs = [
        ops.parameter(value.get_partial_shape(), value.get_element_type()) for value in get_inputs(layer_graph)[:5]
    ]
    x, *shared_inputs = (parameter.output(0) for parameter in inputs)
    outputs, recorded_images = (ops.parameter([-1], np.int64) for _ in range(2))
    recorded = []
    for layer in layers:
        graph = layer_graph.clone()
        _set_weights(graph, list(layer.state_dict().values()))
        connect_inputs(get_inputs(graph)[:5], [x, *shared_inputs])
        x, q, k, v = get_outputs(graph)
        connect_inputs(get_inputs(graph)[5:6], [attention.build_layer(q, k, v)])
        recorded += [ops.gather(value, recorded_images, 0) for value in (q, k)]
    _set_weights(head_graph, [network.gain, network.head.weight])
    connect_inputs(get_inputs(head_graph)[:1], [ops.gather(x, outputs, 3).output(0)])
    parameters = [*inputs, attention.mask, attention.batch_indices, outputs, recorded_images]
    # Results are computed in order. Otherwise every layer's queries and keys would stay in memory until the end.
    results = [*recorded, *get_outputs(head_graph)]
    return ov.Model([ops.result(value) for value in results], attention.sinks, parameters)


def _export_layer(layer: LlamaLayer) -> ov.Model:
    """Attention is left out: its queries, keys and values are outputs, and its result is an input."""
    weights = layer.state_dict()

    def run_layer(*inputs: Tensor) -> list[Tensor]:
        (x, cos, sin, indices, sources, attended, *values), qkv = inputs, list[Tensor]()

        def attend(*arguments: Tensor) -> Tensor:
            qkv.extend(arguments)
            return attended

        arguments = x, cos, sin, attend, _ChannelsFirstRows(indices, sources)
        return [functional_call(layer, dict(zip(weights, values, strict=True)), arguments), *qkv]

    row_count, image_count, length = 5, 2, 3
    examples = [
        (torch.zeros(1, len(layer.attention_gain), 1, row_count), [3]),
        *((torch.zeros(image_count, 1, length, layer.head_size), [0, 2]) for _ in range(2)),
        (torch.arange(row_count), [0]),
        (torch.zeros(image_count, length, dtype=torch.long), [0, 1]),
        (torch.zeros(image_count, layer.head_count, length, layer.head_size), [0, 2]),
    ]
    return _export_function(
        run_layer, [*examples, *((_reshape_weight(weight).float(), []) for weight in weights.values())]
    )


def _export_head(network: Llama) -> ov.Model:
    def run_head(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
        return F.linear(apply_rms_norm(x, gain, network.epsilon), weight).permute(0, 2, 3, 1).flatten(0, 2)

    gain, weight = (torch.empty(_reshape_weight(tensor).shape) for tensor in (network.gain, network.head.weight))
    return _export_function(run_head, [(torch.zeros(1, len(network.gain), 1, 2), [3]), (gain, []), (weight, [])])


def _export_function(function: Callable[..., Any], examples: Sequence[tuple[Tensor, Sequence[int]]]) -> ov.Model:
    """Each example is an input and the dimensions whose size varies."""
    dynamic_shapes = tuple(dict.fromkeys(dimensions, torch.export.Dim.DYNAMIC) for _, dimensions in examples)
    graph = export_network(_Function(function), [tensor for tensor, _ in examples], (dynamic_shapes,))
    shapes = [[-1 if axis in axes else size for axis, size in enumerate(tensor.shape)] for tensor, axes in examples]
    graph.reshape(dict(enumerate(shapes)))
    return graph


def _set_weights(graph: ov.Model, weights: Sequence[Tensor]) -> None:
    """The weights are the last inputs of `graph`."""
    for placeholder, weight in zip(get_inputs(graph)[-len(weights) :], weights, strict=True):
        set_weight(placeholder, _reshape_weight(weight))


def _reshape_weight(weight: Tensor) -> Tensor:
    """Return a linear layer's weight as a 1x1 kernel, or a norm's gain with the dimensions of the hidden states."""
    return weight.detach().view(-1, weight.shape[-1], 1, 1)
