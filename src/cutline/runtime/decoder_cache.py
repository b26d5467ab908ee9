"""Compiled decoder graphs and their cache. Loading one does not import PyTorch."""

import gc
import threading
from collections.abc import Buffer, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import openvino as ov
from filelock import FileLock

from cutline.runtime.config import RuntimeConfig, get_openvino_core
from cutline.runtime.hub import ModelRepository
from cutline.runtime.openvino_cache import drop_blob_pages, get_blob_path, import_blob, read_blob, write_blob
from cutline.runtime.process_memory import trim_heap
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key

_VERSION = 1  # Increment when the graph changes.
_MAX_CACHE_BYTES = 2 * 1024**3  # Each adapter has its own graph, so repeated training would fill the disk.
_MAX_RETAINED_ROWS = 256  # OpenVINO keeps the buffers of its largest call, which take about 130 kB per row.
_PROPERTIES = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}


class CompiledDecoder:
    """A graph whose KV cache is in the infer request. The last dimension of its first input is the number of rows."""

    def __init__(self, blob: Buffer) -> None:
        self._blob, self._lock = blob, threading.Lock()  # `model` points into the blob.
        self.model = import_blob(blob, _PROPERTIES)
        self.release_cache()  # With dynamic shapes, OpenVINO copies the weights only in the first call.
        drop_blob_pages(blob)

    def infer(self, request: ov.InferRequest, inputs: Sequence[Array]) -> tuple[Array, ...]:
        with self._lock:  # `release_memory` fails while any request is running.
            outputs: tuple[Array, ...] = request.infer(inputs).to_tuple()
            if inputs[0].shape[-1] > _MAX_RETAINED_ROWS:
                self._release_buffers()
        return outputs

    def release_cache(self) -> None:
        """The graph retains the KV cache of its last request, so this decodes one token in a new one.

        It does nothing while a request is running, and is therefore safe in a finalizer.
        """
        if self._lock.acquire(blocking=False):
            try:
                self.model.create_infer_request().infer(list(map(_create_smallest_input, self.model.inputs)))
                self._release_buffers()
            finally:
                self._lock.release()

    def _release_buffers(self) -> None:
        self.model.release_memory()
        trim_heap()


_preloaded_decoders: dict[Path, Future[CompiledDecoder | None]] = {}


def get_decoder_path(repository: ModelRepository, runtime: RuntimeConfig, adapter_hash: str = "") -> Path:
    key = compute_cache_key(repository.revision, repository.read_json("config.json"), adapter_hash, _VERSION)
    return get_blob_path("decoders", key, runtime)


def preload_decoder(path: Path) -> None:
    """Start loading the entry at `path`, for the next call of `load_decoder`."""
    thread_pool = ThreadPoolExecutor(1)
    _preloaded_decoders[path] = thread_pool.submit(_read_decoder, path)
    thread_pool.shutdown(wait=False)


def load_decoder(path: Path, build_graph: Callable[[], ov.Model]) -> CompiledDecoder:
    """Compile the graph if `path` has no valid entry."""
    future = _preloaded_decoders.pop(path, None)
    if decoder := future.result() if future else _read_decoder(path):
        return decoder
    with FileLock(path.with_suffix(".lock")):
        if decoder := _read_decoder(path):  # Another process held the lock.
            return decoder
        graph = build_graph()
        gc.collect()  # The exported network has reference cycles.
        blob = write_blob(path, get_openvino_core().compile_model(graph, "CPU", _PROPERTIES))
        del graph
        _evict_entries(path.parent)
    blob = read_blob(path) or blob  # Unlike the exported bytes, the mapped entry holds no memory.
    return CompiledDecoder(blob)


def _read_decoder(path: Path) -> CompiledDecoder | None:
    if not (blob := read_blob(path)):
        return None
    with suppress(OSError):
        path.touch()
    return CompiledDecoder(blob)


def _create_smallest_input(port: ov.ConstOutput) -> Array:
    shape = [size.get_length() if size.is_static else 1 for size in port.partial_shape]
    return np.zeros(shape, port.element_type.to_dtype())


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `_MAX_CACHE_BYTES`, but never the latest."""
    with suppress(OSError):
        entries = [(path.stat(), path) for path in directory.iterdir() if not path.suffix]
        total_bytes = 0
        for index, (status, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime_ns)):
            total_bytes += status.st_size
            if index and total_bytes > _MAX_CACHE_BYTES:
                path.unlink()
