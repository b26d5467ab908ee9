"""A read-only, `Path`-like interface to a file or directory at an fsspec URL."""

import io
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from cutline.media.remote.storage import Storage, StorageEntry, open_storage
from cutline.storage.paths import is_url, parse_user_path, redact_secrets

MAX_FILE_BYTES = 2 * 1024**3
MAX_IMAGE_BYTES = 100 * 1024**2


@dataclass(frozen=True, slots=True, repr=False)
class RemotePath:
    """A picklable path that prints without credentials. Joining a name to it cannot escape its storage root."""

    storage: Storage
    path: str
    cached_entry: StorageEntry | None = field(default=None, compare=False)
    """The entry from the parent directory's listing, which saves a request."""
    content: bytes | OSError | None = field(default=None, compare=False)
    """Set by `prefetch`."""

    def __repr__(self) -> str:
        prefix, suffix = self.storage.display_affixes
        return redact_secrets(prefix + self.path + suffix)

    def __truediv__(self, name: str) -> RemotePath:
        path = posixpath.normpath(f"/./{self.path}/{name}")[1:]
        directory, _, name = path.rpartition("/")
        return RemotePath(self.storage, path, self.storage.listings.get(directory, {}).get(name))

    @property
    def name(self) -> str:
        path = self.path.partition("?")[0] if "://" in self.storage.root else self.path
        return path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> RemotePath:
        return self / ".."

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def resolve(self) -> RemotePath:
        return self

    def get_entry(self) -> StorageEntry:
        return self.cached_entry or self.storage.get_entry(self.path)

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.get_entry())
        return False

    def is_dir(self) -> bool:
        return self.exists() and self.get_entry().is_directory

    def is_file(self) -> bool:
        return self.exists() and not self.get_entry().is_directory

    def read_bytes(self, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        if isinstance(self.content, OSError):
            raise self.content
        if self.content is not None:
            return self.content
        return self.storage.read_bytes(self.path, self.get_entry().size, max_bytes)

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BytesIO(self.read_bytes())

    def prefetch(self) -> RemotePath:
        """Return a copy that holds this image's content, or the error that reading it will raise."""
        try:
            return replace(self, content=self.read_bytes(MAX_IMAGE_BYTES))
        except OSError as error:
            return replace(self, content=error)


File = Path | RemotePath  # Not a `type` statement, which isinstance() rejects.


def parse_user_file(name: str | os.PathLike[str]) -> File:
    """Parse a user-supplied path or URL. Never pass a table cell, which is untrusted."""
    return RemotePath(*open_storage(os.fspath(name))) if is_url(name) else parse_user_path(name)


def get_file_size(file: File) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.get_entry().size or 0


def list_directory(directory: File) -> dict[str, bool]:
    """Map each name in `directory` to whether it is a subdirectory."""
    if isinstance(directory, RemotePath):
        return {name: entry.is_directory for name, entry in directory.storage.list_entries(directory.path).items()}
    with os.scandir(directory) as entries:
        return {entry.name: _is_directory(entry) for entry in entries}


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link loop
        return False
