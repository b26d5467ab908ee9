"""The file system of a user-supplied URL. This is the only module that calls fsspec."""

import errno
import hashlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from cutline.errors import CutlineError
from cutline.storage.paths import redact_secrets

# Each driver uses different keys for a checksum, a version or the modification time. The creation time is
# not among them, because it can stay the same when a file is overwritten.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "crc32c", "CRC", "sha", "blob_id", "generation"),
    *("mtime", "LastModified", "last_modified", "modify", "modificationTime"),
)


class StorageEntry(NamedTuple):
    """A file or a directory, as the storage lists it."""

    is_directory: bool
    size: int | None
    fingerprint: int | None
    """A 64-bit hash that changes with the content. None if the driver reports neither a checksum nor a time."""


@dataclass(frozen=True)
class Storage:
    """Paths are relative to the root of the bucket, host or archive, and every failure is an `OSError`."""

    url: str = field(repr=False)
    """May contain credentials."""
    root: str
    """The prefix that the driver expects before a path."""
    display_affixes: tuple[str, str] = field(compare=False)
    """The prefix and the suffix with which a path is displayed."""
    session_id: bytes = field(default_factory=lambda: os.urandom(8), compare=False)
    """Unique to each `open_storage` call, because an archive may change between calls."""
    listings: dict[str, dict[str, StorageEntry]] = field(default_factory=dict, compare=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_storage, (self.url, self.root, self.display_affixes, self.session_id)

    def get_entry(self, path: str) -> StorageEntry:
        directory, _, name = path.rpartition("/")
        if name and directory in self.listings:
            if name not in self.listings[directory]:
                raise FileNotFoundError(errno.ENOENT, "no such file")
            return self.listings[directory][name]
        with self._connect() as file_system:
            return _parse_entry(file_system.info(self._get_full_path(path)))

    def list_entries(self, directory: str) -> dict[str, StorageEntry]:
        if directory not in self.listings:
            with self._connect() as file_system:
                listing = file_system.ls(self._get_full_path(directory), detail=True)
            prefix = f"{self._get_full_path(directory).strip('/')}/".lstrip("/")
            names = ((info["name"].strip("/"), info) for info in listing)
            # A bucket may list a directory's own marker among its files, and a web page may link to anything.
            self.listings[directory] = {
                name: _parse_entry(info)
                for path, info in names
                if path.startswith(prefix) and (name := path.removeprefix(prefix)) and "/" not in name
            }
        return self.listings[directory]

    def read_bytes(self, path: str, size: int | None, max_bytes: int) -> bytes:
        if (size or 0) <= max_bytes:
            with self._connect() as file_system:
                if size is not None:
                    return bytes(file_system.cat_file(self._get_full_path(path)))
                with file_system.open(self._get_full_path(path)) as file:
                    if len(content := file.read(max_bytes + 1)) <= max_bytes:
                        return bytes(content)
        raise OSError(errno.EFBIG, f"over the limit of {max_bytes >> 20:,} MiB for a file behind a URL")

    def _get_full_path(self, path: str) -> str:
        return self.root + path if path else self.root.rstrip("/") or self.root

    @cached_property
    def _file_system(self) -> Any:
        return _open_file_system(self.url)[0]

    @contextmanager
    def _connect(self) -> Iterator[Any]:
        """fsspec caches one connection per thread. An archive is not cacheable, so threads share it under a lock."""
        with _translate_errors():
            with self._lock:
                if not self._file_system.cachable:
                    yield self._file_system
                    return
            yield _open_file_system(self.url)[0]


def open_storage(url: str) -> tuple[Storage, str]:
    """Return the storage of `url` and the path within it."""
    from fsspec.archive import AbstractArchiveFileSystem  # type: ignore[import-untyped]

    display_url = redact_secrets(url)
    try:
        with _translate_errors():
            file_system, full_path = _open_file_system(url)
            file_system.invalidate_cache()
    except OSError as error:
        advice = " An archive is named as zip://::photos.zip." * (url.startswith("zip://") and "::" not in url)
        raise CutlineError(f"{display_url}: cannot be opened ({error.strerror}).{advice}") from None
    if isinstance(file_system, AbstractArchiveFileSystem):
        # `tar cf a.tar .` puts ./ before every name.
        has_dot_prefix = [name.rstrip("/") for name in file_system.ls("", detail=False)] == ["."]
        root, path = "./" * has_dot_prefix, full_path.strip("/")
        path = path.removeprefix(root)
    else:
        host, path = re.split(r"(?<![:/])/(?!/)|^/|$", full_path, maxsplit=1)
        root, path = f"{host}/", path.strip("/")
    # In a chained URL, the path belongs to the first link that has one.
    end = (display_url + "::").index("::", display_url.index("://"))
    prefix = display_url[:end].removesuffix("/" * bool(path)).removesuffix(redact_secrets(f"://{path}")[3:])
    storage = Storage(url, root, (prefix if prefix.endswith("/") else f"{prefix}/", display_url[end:]))
    vars(storage)["_file_system"] = file_system
    return storage, path


def _open_file_system(url: str) -> tuple[Any, str]:
    from fsspec import url_to_fs  # type: ignore[import-untyped]

    try:
        file_system, path = url_to_fs(url)
    except ImportError as error:  # fsspec's message names the package.
        raise CutlineError(f"{redact_secrets(url)} needs a driver that is not installed. {error}") from None
    return file_system, path


@lru_cache(maxsize=8)
def _unpickle_storage(url: str, root: str, display_affixes: tuple[str, str], session_id: bytes) -> Storage:
    """Cached, so that a worker opens an archive once rather than for each image."""
    return Storage(url, root, display_affixes, session_id)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert driver-specific exceptions to `OSError`, and redact the URL in their messages."""
    try:
        yield
    except CutlineError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "no such file") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise OSError(errno.EIO, redact_secrets(reason)) from None


def _parse_entry(info: Mapping[str, Any]) -> StorageEntry:
    fingerprint = None
    if versions := [info[key] for key in _VERSION_KEYS if info.get(key)]:
        digest = hashlib.blake2b(ascii((info.get("size"), versions)).encode(), digest_size=8).digest()
        fingerprint = int.from_bytes(digest)
    return StorageEntry(info.get("type") == "directory", info.get("size"), fingerprint)
