"""Atomic file replacement and exclusive write locks."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cutline.errors import CutlineError

_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4  # From macOS <copyfile.h>.
_IGNORE_MERGE_ERRORS = 2  # For ReplaceFileW, on volumes without ACLs or alternate data streams.


@contextmanager
def write_atomically(path: Path, keep_attributes: bool = False) -> Iterator[Path]:
    """Yield a temporary path next to `path`. If the block succeeds, fsync that file and rename it to `path`.

    With `keep_attributes`, `path` must exist. It keeps its owner, permissions, ACL, extended attributes and, except on
    Linux, its creation time. Its modification time is that of the temporary file.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if keep_attributes:
            temporary_path.touch(0o600)  # The content of a private file must not be readable while it is written.
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if keep_attributes:
            _replace_with_attributes(temporary_path, path)
        else:
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


if sys.platform == "win32":

    def _replace_with_attributes(source: Path, target: Path) -> None:
        # Without a backup name, a failed ReplaceFileW can leave no file at `target`.
        backup = source.with_suffix(".old")
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        if not kernel32.ReplaceFileW(str(target), str(source), str(backup), _IGNORE_MERGE_ERRORS, None, None):
            error = ctypes.WinError(ctypes.get_last_error())
            if backup.exists():
                backup.replace(target)
            raise error
        backup.unlink()

else:

    def _replace_with_attributes(source: Path, target: Path) -> None:
        source_status, target_status = source.stat(), target.stat()
        for owner in ((-1, target_status.st_gid), (target_status.st_uid, -1)):
            with suppress(OSError):  # Only root may change the owner.
                os.chown(source, *owner)
        if sys.platform == "darwin":
            # `copystat` copies ACLs and extended attributes on Linux only. A volume without them returns an error.
            ctypes.CDLL(None).copyfile(bytes(target), bytes(source), None, _COPYFILE_ACL | _COPYFILE_XATTR)
            # A modification time before the creation time also sets the creation time.
            os.utime(source, (target_status.st_atime, target_status.st_birthtime))
        shutil.copystat(target, source)
        os.utime(source, ns=(source_status.st_atime_ns, source_status.st_mtime_ns))
        source.replace(target)


@contextmanager
def acquire_write_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold the lock file `lock_path` for the block, then delete it. If it is already held, raise `error_message`."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_path, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise CutlineError(error_message) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file; there, releasing the lock deletes it.
                lock_path.unlink()
