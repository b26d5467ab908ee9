import numpy as np
import pytest
import torch

from cutline import CutlineError
from cutline.runtime import config
from cutline.runtime.config import RuntimeConfig, detect_runtime


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(config, "_detect_accelerator", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)


def test_a_gpu_is_the_default_and_another_device_can_be_selected(two_gpus):
    assert detect_runtime() == RuntimeConfig("torch", "cuda", "fp16")
    assert detect_runtime("cpu").device == "cpu"
    assert detect_runtime(torch.device("cuda", 1), np.int64(4)) == RuntimeConfig("torch", "cuda:1", "fp16", False, 4)


def test_the_gpu_index_and_the_batch_size_do_not_change_cache_keys(two_gpus):
    assert str(detect_runtime("cuda:1", 4)) == str(detect_runtime()) == "torch-cuda-fp16"


@pytest.mark.parametrize("device", ["gpu", "", "CPU", "cuda:", "cuda:-1", "cuda:01", "cpu:0", 0])
def test_an_unknown_device_is_rejected(device):
    with pytest.raises(CutlineError, match=r"device.* must be cpu, cuda, cuda:N or mps"):
        detect_runtime(device)


@pytest.mark.parametrize(("device", "expected_hint"), [("mps", "Use cuda"), ("cuda:2", "last GPU here is cuda:1")])
def test_an_unavailable_device_is_rejected(two_gpus, device, expected_hint):
    with pytest.raises(CutlineError, match=f"{device}.* is not available.*{expected_hint}"):
        detect_runtime(device)


@pytest.fixture
def set_capabilities(two_gpus, monkeypatch):
    def set_capabilities(targets, *capabilities):
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda device: capabilities[torch.device(device).index or 0]
        )
        config._log_once.cache_clear()

    return set_capabilities


@pytest.mark.parametrize(
    ("targets", "capability", "expected_device"),
    [
        ("sm_75 sm_80 sm_120 compute_120", (6, 1), "cpu"),
        ("sm_75 sm_80 sm_120 compute_120", (7, 0), "cpu"),
        ("sm_75 sm_80 sm_120 compute_120", (7, 5), "cuda"),
        ("sm_75 sm_80 sm_120 compute_120", (8, 9), "cuda"),
        ("sm_75 sm_80 sm_120 compute_120", (13, 0), "cuda"),
        ("sm_50 sm_90", (12, 0), "cpu"),
        ("gfx90a gfx1100", (11, 0), "cuda"),
    ],
)
def test_a_gpu_without_kernels_falls_back_to_the_cpu_with_one_message(
    set_capabilities, capsys, targets, capability, expected_device
):
    set_capabilities(targets, capability)
    assert [detect_runtime().device, detect_runtime().device] == [expected_device] * 2
    assert capsys.readouterr().err.count("Using the CPU") == (expected_device == "cpu")


def test_requesting_a_gpu_without_kernels_is_an_error(set_capabilities):
    set_capabilities("sm_75", (6, 1), (7, 5))
    assert detect_runtime("cuda:1").device == "cuda:1"
    with pytest.raises(CutlineError, match=r"not available.*Test GPU \(compute capability 6\.1\)"):
        detect_runtime("cuda")


def test_int8_on_a_gpu_is_rejected(two_gpus, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "int8")
    with pytest.raises(CutlineError, match="int8 needs OpenVINO"):
        detect_runtime("cuda")


@pytest.mark.parametrize("batch_size", [0, -1, 4097, 2.0, "8", True])
def test_an_invalid_batch_size_is_rejected(batch_size):
    with pytest.raises(CutlineError, match=r"batch_size.* must be an integer from 1 to 4096"):
        detect_runtime(batch_size=batch_size)
