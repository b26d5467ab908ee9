import copy

import pytest
import torch
from torch import nn

from cutline.runtime import weight_packing
from cutline.runtime.config import RuntimeConfig, detect_runtime
from cutline.runtime.weight_packing import pack_linear_weights, quantize_frozen_layers


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Sequential(nn.Linear(40, 7, bias=False))).eval()


@pytest.mark.skipif(detect_runtime().engine != "openvino", reason="layers are packed on x86-64 processors")
@pytest.mark.parametrize("shape", [(1, 24), (3, 5, 24), (700, 24)])
@torch.inference_mode()
def test_packed_layers_match_unpacked_layers(shape):
    packed = copy.deepcopy(unpacked := build_network())
    pack_linear_weights(packed, detect_runtime())
    assert not any(isinstance(module, nn.Linear) for module in packed.modules())
    x = torch.randn(*shape, 2)[..., 0]  # Not contiguous.
    torch.testing.assert_close(packed(x), unpacked(x))


@pytest.mark.skipif(detect_runtime().engine != "openvino", reason="layers are packed on x86-64 processors")
@pytest.mark.parametrize("has_vnni", [False, True])
@torch.inference_mode()
def test_int8_layers_are_accurate_despite_outliers_and_independent_of_the_batch(monkeypatch, has_vnni):
    monkeypatch.setattr(weight_packing, "_has_vnni", lambda: has_vnni)
    torch.manual_seed(0)
    quantized = copy.deepcopy(original := nn.Sequential(nn.Linear(576, 300)))
    pack_linear_weights(quantized, RuntimeConfig("openvino", "cpu", "fp32", int8=True), allows_int8=True)
    x = torch.randn(2, 3, 576) * torch.logspace(-3, 3, 3)[:, None]
    x[..., 7] *= 100
    errors = (quantized(x) - original(x)).norm(dim=-1) / original(x).norm(dim=-1)
    assert errors[:, 1:].min() > 0.001 and errors.max() < 0.03
    torch.testing.assert_close(quantized(x[1:, 2:]), quantized(x)[1:, 2:])


@pytest.mark.skipif(detect_runtime().engine != "openvino", reason="layers are packed on x86-64 processors")
def test_gradients_pass_through_quantized_frozen_layers():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(576, 640, bias=False), nn.SiLU(), nn.Linear(640, 8, bias=False))
    quantized = copy.deepcopy(original.requires_grad_(False))
    quantize_frozen_layers(quantized, RuntimeConfig("openvino", "cpu", "fp32", int8=True))
    x = torch.randn(5, 576, requires_grad=True)
    expected, actual = (torch.autograd.grad(network(x).square().sum(), x)[0] for network in (original, quantized))
    assert 0.001 < (actual - expected).norm() / expected.norm() < 0.05


def test_layers_are_not_packed_on_a_gpu():
    pack_linear_weights(unpacked := build_network(), RuntimeConfig("torch", "cuda", "fp16"))
    assert sum(isinstance(module, nn.Linear) for module in unpacked.modules()) == 2
