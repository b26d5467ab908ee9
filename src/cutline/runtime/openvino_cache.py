"""Stores compiled OpenVINO models in the cache, and loads them without importing PyTorch."""

import io
import mmap
import tempfile
from collections.abc import Buffer, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import openvino as ov

from cutline.runtime.config import RuntimeConfig, get_openvino_core
from cutline.runtime.process_memory import trim_heap
from cutline.runtime.quantization import detect_max_int8_weight
from cutline.storage.cache import compute_cache_key, get_cache_directory, read_entry, write_entry


def get_blob_path(directory_name: str, key: str, runtime: RuntimeConfig) -> Path:
    """Return the entry for `key` on this processor and with this version of OpenVINO."""
    machine_key = (
        get_openvino_core().get_property("CPU", "FULL_DEVICE_NAME"),
        ov.get_version(),
        detect_max_int8_weight(),
    )
    return get_cache_directory(directory_name) / compute_cache_key(key, str(runtime), machine_key)


def write_blob(path: Path, compiled: ov.CompiledModel) -> Buffer:
    stream = io.BytesIO()
    compiled.export_model(stream)
    write_entry(path, stream.getbuffer())
    return stream.getbuffer()


def read_blob(path: Path) -> Buffer | None:
    """Return the cached compiled model, or None if it is missing or corrupt."""
    return read_entry(path, _map_private_copy)


def import_blob(blob: Buffer, properties: Mapping[str, object]) -> ov.CompiledModel:
    """The result points into `blob`, which must stay referenced."""
    tensor = ov.Tensor(np.frombuffer(blob, np.uint8), shared_memory=True)
    model: ov.CompiledModel = get_openvino_core().import_model(tensor, "CPU", dict(properties))
    drop_blob_pages(blob)
    return model


def is_mapped(blob: Buffer) -> bool:
    return isinstance(memoryview(blob).obj, mmap.mmap)


def drop_blob_pages(blob: Buffer) -> None:
    """Free the memory of the weights that OpenVINO has copied. It pages in the others again."""
    if isinstance(mapping := memoryview(blob).obj, mmap.mmap):
        mapping.madvise(mmap.MADV_DONTNEED)
    trim_heap()


def _map_private_copy(path: Path) -> Buffer:
    """Return a writable buffer, as OpenVINO requires, whose pages can be dropped and read again.

    It maps an unnamed copy, because later damage to the file itself would alter the weights.
    """
    if hasattr(mmap, "MADV_DONTNEED"):
        with (
            suppress(OSError, ValueError),  # The disk is full or read-only, or the file is empty.
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            tempfile.TemporaryFile(dir=path.parent) as copy,
        ):
            copy.write(content)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.fromfile(path, np.uint8).data
