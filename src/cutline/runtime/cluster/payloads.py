"""Serializes values for Ray workers, and transfers the files that they refer to if a worker cannot read them."""

import io
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from cutline.media.images import FileImage
from cutline.storage.atomic import write_atomically
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.storage.fingerprint import FileFingerprint, get_file_fingerprint

MAX_CONCURRENT_FETCHES = 4
_CHUNK_BYTES = 16 << 20

type Fingerprints = dict[str, FileFingerprint]
"""Fingerprints by file path. A directory has an entry for each of its files, and a missing path has none."""


class TaskPayload(NamedTuple):
    """A pickle, and the paths that it refers to by persistent id."""

    content: bytes
    paths: list[str]


def serialize_payload(value: object) -> TaskPayload:
    content, paths = io.BytesIO(), dict[str, int]()

    class PathPickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            if not isinstance(obj, Path):
                return None
            return paths.setdefault(str(obj.absolute()), len(paths))  # The frames of a clip share one copy of it.

        def reducer_override(self, obj: object) -> Any:
            """A `FileImage` stores its path as a string, which `persistent_id` would miss."""
            return (FileImage, (obj.path,)) if isinstance(obj, FileImage) else NotImplemented

    PathPickler(content).dump(value)
    return TaskPayload(content.getvalue(), list(paths))


def deserialize_payload(payload: TaskPayload, file_server: Any, temporary_directory: Path) -> Any:
    """Unpickle `payload`, replacing each path with a local one that has the same content as on the driver.

    `file_server` is a `FileServerActor` handle. Single files are copied to `temporary_directory`.
    """
    import ray

    def get_local_path(index: int, fingerprints: Fingerprints) -> Path:
        path = payload.paths[index]
        if fingerprints and fingerprints == _collect_fingerprints(path):  # Same machine or shared file system.
            return Path(path)
        if fingerprints and path not in fingerprints:
            return _fetch_directory(fingerprints, file_server)
        local_path = temporary_directory / f"{index}{Path(path).suffix}"
        with suppress(_UnreadableFileError):  # The copy is then missing, and only this item fails.
            if fingerprints:
                _fetch_file(path, local_path, file_server)
        return local_path

    with ThreadPoolExecutor(MAX_CONCURRENT_FETCHES) as pool:
        driver_fingerprints = ray.get(file_server.get_fingerprints.remote(payload.paths))
        paths = list(pool.map(get_local_path, range(len(driver_fingerprints)), driver_fingerprints))

    class PathUnpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Path:
            return paths[index]

    return PathUnpickler(io.BytesIO(payload.content)).load()


class FileServerActor:
    """A Ray actor that serves files from the driver's machine."""

    def get_fingerprints(self, paths: Sequence[str]) -> list[Fingerprints]:
        return list(map(_collect_fingerprints, paths))

    def read_chunk(self, path: str, offset: int) -> bytes | None:
        with suppress(OSError), Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)
        return None


class _UnreadableFileError(OSError):
    pass


def _collect_fingerprints(path: str) -> Fingerprints:
    fingerprints = {}
    with suppress(OSError, ValueError):
        for file in sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]:
            if file.is_file() and (fingerprint := get_file_fingerprint(file)):
                fingerprints[str(file)] = fingerprint
    return fingerprints


def _fetch_directory(fingerprints: Fingerprints, file_server: Any) -> Path:
    """Copy a model directory to the cache, where this node's other workers and later runs reuse it."""
    directory = get_cache_directory("shipped", compute_cache_key(fingerprints))
    with FileLock(directory.with_suffix(".lock")):
        for path, (size, *_) in fingerprints.items():
            if not ((local_path := directory / Path(path).name).exists() and local_path.stat().st_size == size):
                _fetch_file(path, local_path, file_server)
    return directory


def _fetch_file(path: str, local_path: Path, file_server: Any) -> None:
    import ray

    with write_atomically(local_path) as temporary_path, temporary_path.open("wb") as file:
        while True:
            if (chunk := ray.get(file_server.read_chunk.remote(path, file.tell()))) is None:
                raise _UnreadableFileError(f"Ray cannot read {path}")
            if file.write(chunk) < _CHUNK_BYTES:
                break
