"""Detecting that a file changed, without reading it."""

import os
from typing import NamedTuple

TIMESTAMP_RESOLUTION_SECONDS = 2
"""FAT's resolution, which is the coarsest. A file that changed more recently can change and keep its fingerprint."""


class FileFingerprint(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    """Detects an edit that restored the modification time."""


def get_file_fingerprint(path: str | os.PathLike[str]) -> FileFingerprint | None:
    """Return None if `path` is missing or inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116 (building a Path would triple the time)
    except OSError, ValueError:
        return None
    return FileFingerprint(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
