"""Feeding a PyTorch network, and finding its fastest settings."""

import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def map_batches(prepare, run, paths, batch_size):
    """Return the output of `run` for each image. The next batch is decoded while the network runs."""

    def load(start):
        return prepare([Image.open(path).convert("RGB") for path in paths[start : start + batch_size]])

    outputs = []
    with ThreadPoolExecutor(1) as pool, torch.inference_mode():
        next_batch = pool.submit(load, 0)
        for start in range(batch_size, len(paths) + batch_size, batch_size):
            inputs = next_batch.result()
            if start < len(paths):
                next_batch = pool.submit(load, start)
            outputs.extend(run(inputs))
    return outputs


def find_fastest_dtype():
    """Time one matrix multiplication, since a whole network takes minutes in bf16 where the processor lacks it."""

    def measure_seconds(name):
        x, weight = (torch.randn(rows, 768, dtype=getattr(torch, name)) for rows in (512, 768))
        return min(timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=1, repeat=5))

    return min(("bfloat16", "float32"), key=measure_seconds) if DEVICE == "cpu" else "float16"


def find_fastest_batch_size(function, items, batch_sizes):
    """Return the batch size that minimizes the time of `function(items, batch_size)`."""

    def measure_seconds(batch_size):
        start_time = time.perf_counter()
        function(items, batch_size)
        return time.perf_counter() - start_time

    function(items[:1], 1)
    return min(sorted({min(batch_size, len(items)) for batch_size in batch_sizes}), key=measure_seconds)
