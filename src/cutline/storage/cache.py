"""The cache of what Cutline can rebuild: its directories, its keys and its one file format.

An entry is its content followed by a CRC-32 of its file name and that content. It is renamed into place but not
flushed to disk: a damaged entry is a miss, and an entry that cannot be written is skipped.
"""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Buffer, Callable
from contextlib import suppress
from pathlib import Path

import platformdirs


def get_cache_directory(*parts: str) -> Path:
    """Return a directory under `CUTLINE_CACHE`, creating it if needed. The root is private to the user."""
    root = Path(os.environ.get("CUTLINE_CACHE") or platformdirs.user_cache_path("cutline", False)).expanduser()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = root.joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def read_entry(path: Path, read_file: Callable[[Path], Buffer] = Path.read_bytes) -> memoryview | None:
    """Return the content as a view of the buffer from `read_file`, or None if the entry is missing or damaged."""
    try:
        entry = memoryview(read_file(path))
    except OSError:
        return None
    content, checksum = entry[:-4], entry[-4:]
    return content if checksum == _compute_checksum(path, content) else None


def write_entry(path: Path, content: Buffer) -> None:
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.part")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.writelines([content, _compute_checksum(path, content)])
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def get_or_compute(path: Path, compute: Callable[[], bytes]) -> memoryview:
    """Return the entry at `path`, which `compute` creates after a miss."""
    if (content := read_entry(path)) is None:
        write_entry(path, content := memoryview(compute()))
    return content


def _compute_checksum(path: Path, content: Buffer) -> bytes:
    return zlib.crc32(content, zlib.crc32(os.fsencode(path.name))).to_bytes(4)


def compute_cache_key(*parts: object) -> str:
    """Return a short hash of `parts`, which must be JSON-serializable."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
