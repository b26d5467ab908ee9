"""An inference session in eager PyTorch, for GPUs and for CPUs that OpenVINO does not support."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cutline.runtime.config import RuntimeConfig
from cutline.runtime.memory import BatchSplitter
from cutline.runtime.session import Array, InferenceSession, ModelSpec

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class TorchSession(InferenceSession):
    def __init__(self, spec: ModelSpec, runtime: RuntimeConfig) -> None:
        self._device = runtime.device
        self._network = spec.build_network().to(runtime.device, DTYPES[runtime.dtype]).eval()
        self._output_dtype = torch.float16 if spec.allows_float16_outputs else torch.float32
        self._splitter = BatchSplitter()

    def start_inference(self, inputs: Sequence[Array]) -> Callable[[], tuple[Array, ...]]:
        outputs_by_slice = self._splitter.map_batch(lambda batch: [self._run_network(batch)], inputs)
        return lambda: tuple(
            np.concatenate([output.cpu().numpy() for output in slices])
            for slices in zip(*outputs_by_slice, strict=True)
        )

    @torch.inference_mode()
    def _run_network(self, inputs: Sequence[Array]) -> list[Tensor]:
        outputs = self._network(torch.from_numpy(np.stack(inputs)).to(self._device))
        return [output.to(self._output_dtype) for output in outputs]
