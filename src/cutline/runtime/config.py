"""`RuntimeConfig`: the device, dtype and batch size. It is detected without importing torch if there is no GPU."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import sys
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from cutline.errors import CutlineError, format_parameter
from cutline.progress import log_info
from cutline.runtime.endpoint import Endpoint

PRECISIONS = ("int8", "bf16", "fp16", "fp32")
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class RuntimeConfig:
    """Where and how models run. A public function creates one with `detect_runtime` and passes it down."""

    engine: str
    """`openvino` or `torch`."""
    device: str
    """`cpu`, `cuda`, `cuda:N` or `mps`."""
    dtype: str
    """The type of everything that is not quantized: `bf16`, `fp16` or `fp32`."""
    int8: bool = False
    batch_size: int | None = None
    """The maximum number of inputs in one forward pass. With None, each model uses its own default."""
    endpoint: Endpoint | None = field(default=None, compare=False)
    """The server that runs the models named `openai:NAME`."""

    @property
    def device_type(self) -> str:
        """`device` without its index."""
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        """The settings that determine rounding. Cache keys, signatures and training records contain this string."""
        return f"{self.engine}-{self.device_type}-{'int8-' * self.int8}{self.dtype}"


def check_not_forked() -> None:
    """The inference libraries' threads do not survive a fork, so a forked child would deadlock."""
    if _get_initial_pid() != os.getpid():
        raise CutlineError(
            "This process was forked from one that had opened a model. Start workers with "
            'multiprocessing.get_context("spawn"), or open models only in the workers.'
        )


_get_initial_pid = functools.cache(os.getpid)


def detect_runtime(device: str | None = None, batch_size: int | None = None) -> RuntimeConfig:
    """Validate a user's `device` and `batch_size`, and select the fastest engine and dtype for that device.

    Without `device`, a GPU is used if there is one. The environment variable `CUTLINE_PRECISION` overrides the dtype.
    """
    check_not_forked()
    validate_runtime_options(device, batch_size)
    precision = os.environ.get("CUTLINE_PRECISION", "").lower() or None
    if precision not in (None, *PRECISIONS):
        raise CutlineError(f"CUTLINE_PRECISION is {precision!r}. Use one of {', '.join(PRECISIONS)}, or unset it.")
    if device is None:
        device = "cpu" if precision == "int8" else _select_default_device()
    device, batch_size = str(device), batch_size and int(batch_size)  # From a `torch.device` or a NumPy integer.
    native_dtype = _detect_openvino_dtype() if device == "cpu" else None
    if native_dtype and precision in (None, "int8"):
        return RuntimeConfig("openvino", device, native_dtype, True, batch_size)
    if precision == "int8":
        raise CutlineError("CUTLINE_PRECISION=int8 needs OpenVINO on an x86-64 processor, and device cpu. Unset it.")
    dtype = precision or ("fp32" if device == "cpu" else "fp16")
    engine = "openvino" if native_dtype and dtype in (native_dtype, "fp32") else "torch"
    return RuntimeConfig(engine, device, dtype, False, batch_size)


def validate_runtime_options(device: str | None, batch_size: int | None) -> None:
    """Raise `CutlineError` for an invalid value. PyTorch is imported only if `device` is a GPU."""
    is_integer = isinstance(batch_size, Integral) and not isinstance(batch_size, bool)
    if batch_size is not None and not (is_integer and 0 < batch_size <= MAX_BATCH_SIZE):
        raise CutlineError(
            f"{format_parameter('batch_size')} must be an integer from 1 to {MAX_BATCH_SIZE}, not {batch_size!r}."
        )
    if device is None:
        return
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", device := str(device)):
        raise CutlineError(f"{format_parameter('device')} must be cpu, cuda, cuda:N or mps, not {device!r}.")
    unavailable = f"{format_parameter('device', device)} is not available"
    device_type, _, index = device.partition(":")
    if device_type != "cpu" and device_type != _detect_accelerator():
        raise CutlineError(f"{unavailable}: PyTorch finds no such GPU. Use {_detect_accelerator() or 'cpu'}.")
    if index:
        import torch

        if int(index) >= (gpu_count := torch.cuda.device_count()):
            raise CutlineError(f"{unavailable}: the last GPU here is cuda:{gpu_count - 1}.")
    if device_type == "cuda" and (reason := _describe_unsupported_gpu(device)):
        raise CutlineError(f"{unavailable}: {reason}")


def _select_default_device() -> str:
    device = _detect_accelerator() or "cpu"
    if device == "cuda" and (reason := _describe_unsupported_gpu(device)):
        _log_once(f"Using the CPU: {reason}")
        return "cpu"
    return device


_log_once = functools.cache(log_info)


def _describe_unsupported_gpu(device: str) -> str | None:
    """Return why PyTorch has no kernels for `device`, or None if it has. `cuda.is_available` does not check this."""
    from torch import cuda

    if not (targets := re.findall(r"(sm|compute)_(\d+)", " ".join(cuda.get_arch_list()))):  # ROCm has other names.
        return None
    major, minor = cuda.get_device_capability(device)
    # Machine code (sm) runs on later GPUs of the same major version, and PTX (compute) on all later GPUs.
    if any(
        int(target) <= 10 * major + minor and (kind == "compute" or int(target) // 10 == major)
        for kind, target in targets
    ):
        return None
    gpu_name = f"{cuda.get_device_name(device)} (compute capability {major}.{minor})"
    return f"the installed PyTorch has no kernels for {gpu_name}. To use that GPU, install a build that supports it."


@functools.cache
def _detect_accelerator() -> str | None:
    if sys.platform != "darwin":
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return None
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@functools.cache
def _detect_openvino_dtype() -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64") or not importlib.util.find_spec("openvino"):
        return None
    return "bf16" if "BF16" in get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "fp32"


@functools.cache
def get_openvino_core() -> Any:
    """Return the process-wide OpenVINO core.

    Each core replaces its thread's alternate signal stack. If cores are freed out of order, that pointer dangles and
    Ctrl-C crashes the process.
    """
    if max_isa := os.environ.get("ONEDNN_MAX_CPU_ISA"):  # Otherwise OpenVINO selects kernels above this limit.
        os.environ.setdefault("OV_CPU_MAX_ISA", max_isa)
    import openvino as ov

    core = ov.Core()
    # Pinned threads cannot leave a busy core, and every process would pin its threads to the same cores.
    core.set_property("CPU", {"ENABLE_CPU_PINNING": False})
    return core
