"""Batch sizes that fit a GPU's memory: a default from its free memory, and halving after an out-of-memory error."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf

from cutline.errors import CutlineError, format_parameter
from cutline.progress import log_info

_BYTES_PER_CPU_BATCH = 1 << 30  # About four times the working memory of a decoder's default batch on the CPU.
_MAX_BATCH_SCALE = 16  # Results arrive a batch at a time, and an interrupted run loses the current one.


def get_free_memory(device: str) -> int:
    """Return the bytes that PyTorch can still allocate on a CUDA `device`, including its unused cache, or else 0."""
    if not device.startswith("cuda"):
        return 0
    from torch import cuda

    return cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)


def scale_batch_size(cpu_batch_size: int, device: str) -> int:
    """Multiply by a power of two, so that small changes in free memory change neither the batches nor the rounding."""
    scale = min(_MAX_BATCH_SCALE, max(1, get_free_memory(device) // _BYTES_PER_CPU_BATCH))
    return cpu_batch_size << (scale.bit_length() - 1)


def is_out_of_memory(error: Exception) -> bool:
    """MPS raises a plain `RuntimeError`, so the message is the only marker that all of PyTorch's GPU backends share."""
    return isinstance(error, RuntimeError) and "out of memory" in str(error)


@dataclass
class BatchSplitter:
    """Halves a batch whenever the GPU runs out of memory, and keeps that limit for later batches."""

    max_size: float = inf

    def map_batch[T, R](self, process: Callable[[Sequence[T]], Iterable[R]], batch: Sequence[T]) -> list[R]:
        """Return the concatenated results of `process` for consecutive slices of `batch`."""
        results: list[R] = []
        while batch:
            size = int(min(self.max_size, len(batch)))
            try:
                results += list(process(batch[:size]))
                batch = batch[size:]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise CutlineError(
                        "The GPU is out of memory at batch size 1. Close other programs that use it, "
                        f"or pass {format_parameter('device', 'cpu')}."
                    ) from error
                self.max_size = (size + 1) // 2
                log_info(f"The GPU is out of memory at batch size {size}. Continuing at {self.max_size}.")
        return results
