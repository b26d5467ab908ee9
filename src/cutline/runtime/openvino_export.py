"""Converts a PyTorch module to an OpenVINO graph."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from torch import Tensor, nn


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """If the cache was cleared, a conversion runs inside a training or search step, and must not share its state."""
    with (
        warnings.catch_warnings(action="ignore"),  # Export warns about the internals of third-party networks.
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        yield


def export_network(network: nn.Module, examples: Sequence[Tensor], dynamic_shapes: Any) -> ov.Model:
    """`dynamic_shapes` is the argument of `torch.export.export`."""
    return ov.convert_model(torch.export.export(network, tuple(examples), dynamic_shapes=dynamic_shapes))


def rewrite_gelu(model: ov.Model) -> None:
    """Express GELU's tanh form as x * sigmoid(2 * u), which is equal. With AVX2, that takes a third of the time."""
    linear, cubic = (np.float32(2 * np.sqrt(2 / np.pi) * factor) for factor in (1, 0.044715))
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Gelu" and node.get_attributes()["approximation_mode"] == "TANH":
            x = node.input_value(0)
            logit = ops.multiply(x, ops.add(ops.multiply(ops.multiply(x, x), cubic), linear))
            node.output(0).replace(ops.multiply(x, ops.sigmoid(logit)).output(0))
