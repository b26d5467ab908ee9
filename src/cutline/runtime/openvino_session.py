"""An inference session that OpenVINO compiles for this CPU. Compiled models are cached on disk."""

import threading
import time
import weakref
from collections.abc import Buffer, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import openvino as ov
from filelock import FileLock

from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig, check_not_forked, get_openvino_core
from cutline.runtime.openvino_cache import get_blob_path, import_blob, is_mapped, read_blob, write_blob
from cutline.runtime.quantization import detect_max_int8_weight, quantize_model
from cutline.runtime.session import Array, InferenceSession, ModelSpec

_MAX_SMALL_CALLS = 1  # The consecutive calls that the throughput variant runs before the low-latency one is loaded.
_MAX_LATENCY_MICRO_BATCHES = 2  # Up to this size, a call gains less from the throughput variant than loading it costs.


@dataclass
class _Variant:
    model: ov.CompiledModel
    blob: Buffer
    """`model` points into this buffer."""
    last_use_time: float = field(default_factory=time.monotonic)


class OpenVINOSession(InferenceSession):
    """Runs fixed-shape micro-batches, one per core, which is faster than parallelizing one large batch.

    If the inputs fit in one micro-batch, they run one at a time on a low-latency variant that uses all cores. Each
    variant has its own copy of the weights, so the last few inputs of a large job do not load the second one. If one
    input fills a micro-batch, loading a variant takes less time than it saves, and a separate small call replaces it.
    """

    def __init__(self, spec: ModelSpec, runtime: RuntimeConfig) -> None:
        self._spec, self._runtime = spec, runtime
        self.cache_path = get_blob_path("towers", spec.key, runtime)
        self._variants: dict[bool, _Variant] = {}  # By whether it is the low-latency one.
        # By batch size: the blobs that the cache could not store, and mapped ones, which hold no memory.
        self._retained_blobs: dict[int, Buffer] = {}
        self._lock, self._small_call_count = threading.RLock(), 0
        self._pending_calls = weakref.WeakSet[Callable[[], object]]()

    def compile(self) -> None:
        """Compile the model unless it is cached, so that a conversion error is raised here and not during inference."""
        if not (self._variants or self._get_blob_path(1).exists()):
            self._get_blob(1)

    def preload(self, low_latency: bool) -> None:
        """Load one variant from the cache, if its entry exists and is valid."""
        if blob := read_blob(self._get_blob_path(self._get_batch_size(low_latency))):
            self._import_variant(low_latency, blob)

    def unload(self) -> None:
        self.unload_variant(low_latency=False, timeout_seconds=0)

    def unload_variant(self, low_latency: bool, timeout_seconds: float) -> bool:
        """Free a variant that was last used at least `timeout_seconds` ago. Return whether there was one."""
        with self._lock:
            variant = self._variants.get(low_latency)
            if is_idle := variant is not None and time.monotonic() - variant.last_use_time >= timeout_seconds:
                del self._variants[low_latency]
        return is_idle

    def start_inference(self, inputs: Sequence[Array]) -> Callable[[], tuple[Array, ...]]:
        check_not_forked()
        variant = self._select_variant(len(inputs))
        batch_size, requests = variant.model.input().shape[0], list[ov.InferRequest]()

        def wait_for_outputs() -> tuple[Array, ...]:
            _wait_for_requests(requests, variant)
            return tuple(
                np.concatenate([request.get_tensor(port).data for request in requests])[: len(inputs)]
                for port in variant.model.outputs
            )

        self._pending_calls.add(wait_for_outputs)
        weakref.finalize(wait_for_outputs, _wait_for_requests, requests, variant)
        # No callbacks: OpenVINO may free a Python callback on its own thread, which aborts the process.
        for start in range(0, len(inputs), batch_size):
            requests.append(request := variant.model.create_infer_request())
            request.start_async([np.stack([inputs[min(start + row, len(inputs) - 1)] for row in range(batch_size)])])
        return wait_for_outputs

    def _select_variant(self, input_count: int) -> _Variant:
        with self._lock:
            micro_batch_count = _MAX_LATENCY_MICRO_BATCHES if self._variants.keys() == {True} else 1
            is_small = input_count <= micro_batch_count * self._spec.micro_batch_size
            self._small_call_count = self._small_call_count + 1 if is_small else 0
            has_only_throughput = self._variants.keys() == {False}
            replaces_variant = not is_small or (self._spec.micro_batch_size == 1 and not self._pending_calls)
            keeps_throughput = (
                has_only_throughput and not replaces_variant and self._small_call_count <= _MAX_SMALL_CALLS
            )
            low_latency = is_small and not keeps_throughput
            if low_latency not in self._variants:
                if replaces_variant:
                    self._variants.clear()
                self._import_variant(low_latency, self._get_blob(self._get_batch_size(low_latency)))
            self._variants[low_latency].last_use_time = time.monotonic()
            return self._variants[low_latency]

    def _import_variant(self, low_latency: bool, blob: Buffer) -> None:
        self._variants[low_latency] = _Variant(import_blob(blob, self._get_properties(low_latency)), blob)
        if is_mapped(blob):  # Reloading then writes no second copy.
            self._retained_blobs[self._get_batch_size(low_latency)] = blob

    def _get_blob(self, batch_size: int) -> Buffer:
        def find_blob() -> Buffer | None:
            return self._retained_blobs.get(batch_size) or read_blob(self._get_blob_path(batch_size))

        with self._lock, FileLock(self.cache_path.with_suffix(".lock")):
            if not (blob := find_blob()):
                blobs = self._compile_variants()
                self._retained_blobs |= {size: blobs[size] for size in blobs if not self._get_blob_path(size).exists()}
                blob = find_blob() or blobs[batch_size]
        return blob

    def _compile_variants(self) -> dict[int, Buffer]:
        log_info(f"Compiling {self._spec.name} for this machine ({self._runtime}). This happens once.")
        graph, blobs = _convert_model(self._spec, self._runtime), {}
        for batch_size in sorted({1, self._spec.micro_batch_size}):
            graph.reshape([batch_size, *list(graph.input().shape)[1:]])
            # Use the same settings for both variants. Otherwise operator fusion, and so rounding, depends on the core
            # count.
            compiled = get_openvino_core().compile_model(graph, "CPU", self._get_properties(low_latency=False))
            blobs[batch_size] = write_blob(self._get_blob_path(batch_size), compiled)
        return blobs

    def _get_batch_size(self, low_latency: bool) -> int:
        return 1 if low_latency else self._spec.micro_batch_size

    def _get_blob_path(self, batch_size: int) -> Path:
        return self.cache_path.with_suffix(f".{batch_size}")

    def _get_properties(self, low_latency: bool) -> dict[str, object]:
        return {
            "PERFORMANCE_HINT": "LATENCY" if low_latency else "THROUGHPUT",
            "INFERENCE_PRECISION_HINT": {"bf16": "bf16", "fp32": "f32"}[self._runtime.dtype],
        }


def _convert_model(spec: ModelSpec, runtime: RuntimeConfig) -> ov.Model:
    """Return the OpenVINO graph with batch size 1. It can be reshaped to `spec.micro_batch_size`."""
    import torch

    from cutline.runtime.openvino_export import export_network, isolate_torch_state, rewrite_gelu

    examples = spec.load_examples()
    example_batch = torch.from_numpy(np.stack([examples[0]] * spec.micro_batch_size))
    dynamic_shapes = None if spec.micro_batch_size == 1 else ({0: torch.export.Dim.DYNAMIC},)
    with isolate_torch_state():
        network = spec.build_network().float().eval()
        model = export_network(network, [example_batch], dynamic_shapes)
    model.reshape([1, *example_batch.shape[1:]])
    if detect_max_int8_weight() < 127:  # With VNNI, GELU is fused into the preceding product.
        rewrite_gelu(model)
    if not runtime.int8:
        return model
    # The exported graph has no parameter names, but its constants share memory with the parameters.
    weight_addresses = {weight.data_ptr() for name, weight in network.named_parameters() if spec.is_quantizable(name)}
    return quantize_model(model, examples, weight_addresses)


def _wait_for_requests(requests: Sequence[ov.InferRequest], variant: _Variant) -> None:
    """`variant` stays referenced until then, because a running request reads its buffer."""
    for request in requests:
        request.wait()
