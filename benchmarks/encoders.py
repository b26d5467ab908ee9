"""The image encoders' fraction of this machine's peak matrix multiplication rate.

    python benchmarks/encoders.py

The peak is the best rate of several matrix multiplications, in OpenVINO or PyTorch, on all cores. An encoder's fraction
is the time that its multiplications would take at the peak rate of their dtype, divided by its measured time.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from cutline.runtime.blocks import SiglipBlock
from cutline.runtime.config import detect_runtime
from cutline.runtime.loading import load_session
from cutline.runtime.session import ModelSpec
from cutline.runtime.torch_session import DTYPES
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL, Backbone, EncoderConfig

SHAPES = ((512, 768), (1024, 1536), (2048, 2048))  # Rows, and the width of a square layer.
LAYER_COUNT, INPUT_COUNT = 8, 4 * os.cpu_count()


def measure_seconds(run):
    times = []
    for _ in range(6):
        start_time = time.perf_counter()
        run()
        times.append(time.perf_counter() - start_time)
    return min(times)


class LinearStack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(LAYER_COUNT)))

    def forward(self, x):
        return (self.layers(x)[:, :1],)


def measure_rates(runtime):
    """Yield operations per second."""
    for row_count, width in SHAPES:
        inputs = [np.random.default_rng(0).random((row_count, width), np.float32)] * INPUT_COUNT
        spec = ModelSpec("products", f"{row_count} {width}", partial(LinearStack, width), inputs.copy, lambda _: True)
        yield (
            2
            * row_count
            * width**2
            * LAYER_COUNT
            * INPUT_COUNT
            / measure_seconds(partial(load_session(spec, runtime), inputs))
        )
        dtype, product = (torch.int8, torch._int_mm) if runtime.int8 else (DTYPES[runtime.dtype], torch.mm)
        left, right = (torch.randint(60, shape).to(dtype) for shape in ((4 * row_count, width), (width, width)))
        yield 8 * row_count * width**2 / measure_seconds(partial(product, left, right))


def count_operations(backbone):
    """Return the operations per image, keyed by whether they can run in int8."""
    network, counts = backbone.build_network().float(), {True: 0, False: 0}

    def count_module(name, module, inputs, _):
        if isinstance(module, nn.Linear):
            counts[backbone.spec.is_quantizable(f"{name}.weight")] += 2 * inputs[0].numel() * module.out_features
        elif isinstance(module, SiglipBlock):  # Attention's two products.
            counts[False] += 4 * inputs[0].numel() * inputs[0].shape[1]

    for name, module in network.named_modules():
        module.register_forward_hook(partial(count_module, name))
    network(torch.zeros(1, backbone.image_size, backbone.image_size, 3, dtype=torch.uint8))
    return counts


@torch.no_grad()
def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    runtime = detect_runtime()
    backbones = [Backbone(config) for config in (EncoderConfig(), EncoderConfig(DEFAULT_CAPTION_MODEL))]
    sessions = [load_session(backbone.spec, runtime) for backbone in backbones]
    with tempfile.TemporaryDirectory() as os.environ["CUTLINE_CACHE"]:
        peak = {int8: max(measure_rates(replace(runtime, int8=int8 and runtime.int8))) for int8 in (True, False)}
    print(f"Peak on {runtime}: {peak[True] / 1e9:.0f} billion operations a second, {peak[False] / 1e9:.0f} in floats")
    for backbone, session in zip(backbones, sessions, strict=True):
        images = [backbone.spec.load_examples()[0]] * INPUT_COUNT * backbone.spec.micro_batch_size
        actual_seconds = measure_seconds(partial(session, images)) / len(images)
        ideal_seconds = sum(count / peak[int8] for int8, count in count_operations(backbone).items())
        fraction = ideal_seconds / actual_seconds
        print(f"{backbone.repository.name}: {actual_seconds * 1e3:.1f} ms per image, {fraction:.0%} of the peak")


if __name__ == "__main__":
    main()
