"""Resolves the image names in an annotation file to files, tolerating paths from other machines and platforms."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePath, PureWindowsPath

from cutline.media.images import is_image_name
from cutline.media.remote.files import File, list_directory
from cutline.media.urls import get_url_path, is_http_url


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _split_path(name: str) -> list[str]:
    name = get_url_path(name) if is_http_url(name) else name
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")] or ["."]


def is_foreign_share(name: str, base: PurePath) -> bool:
    """Whether, on Windows, `name` is on a network share or device other than that of `base`.

    Even a `stat` of such a path sends the user's credentials to its host.
    """
    if not isinstance(base, PureWindowsPath):
        return False
    path = PureWindowsPath(name)
    return str(path).startswith(("\\\\", "\\??\\")) and (path.drive.lower() or None) != base.drive.lower()


class ImageLocator:
    """Searches several directories in order. Each is listed once, which avoids a `stat` or a request per file.

    Args:
        base: The directory that `search_directories` are relative to.
        search_directories: The directories to search.
        names: All names that will be looked up. Iterated at most once.
        is_relocated: Whether leading components may also be dropped from relative paths and URLs.
    """

    def __init__(
        self, base: File, search_directories: Sequence[str], names: Iterable[str], is_relocated: bool = False
    ) -> None:
        self._indexes: dict[File, _DirectoryIndex] = {}
        self._subdirectories: dict[tuple[File, str], File | None] = {}
        self._base, self._names, self._is_relocated = base, names, is_relocated
        self._roots = [
            root for directory in search_directories if (root := self._resolve_directory(base, _split_path(directory)))
        ]

    def find_image(self, name: str) -> File | None:
        is_absolute = name.startswith(("/", "\\")) or name[1:3] in (":\\", ":/")
        # Path.is_file raises on some invalid names.
        if is_absolute and self._is_safe_local_path(name) and os.path.isfile(name):  # noqa: PTH113
            return Path(name)
        if "://" in name and not (self._is_relocated and is_http_url(name) and is_image_name(get_url_path(name))):
            return None
        parts = _split_path(name)
        for start in range(len(parts) if is_absolute or self._is_relocated else 1):
            if start and self._suffix_counts[_normalize_name("/".join(parts[start:]))] > 1:
                break
            if parents := [
                parent for root in self._roots if (parent := self._resolve_directory(root, parts[start:-1]))
            ]:
                return next(
                    (file for parent in parents if (file := self._get_index(parent).find_entry(parts[-1]))), None
                )
        return None

    def get_expected_path(self, name: str) -> File:
        """The path to report for a missing image."""
        name = name.replace("\\", "/")
        return self._base / (name if self._is_safe_local_path(name) else name.lstrip("/"))

    def _is_safe_local_path(self, name: str) -> bool:
        return isinstance(self._base, Path) and not is_foreign_share(name, self._base)

    @cached_property
    def _suffix_counts(self) -> Counter[str]:
        """The number of distinct paths that end with each sequence of components."""
        paths = {tuple(map(_normalize_name, _split_path(name))) for name in self._names}
        return Counter("/".join(path[start:]) for path in paths for start in range(len(path)))

    def _get_index(self, path: File) -> _DirectoryIndex:
        return self._indexes.get(path) or self._indexes.setdefault(path, _DirectoryIndex(path))

    def _resolve_directory(self, path: File, parts: list[str]) -> File | None:
        for part in parts:
            if (path, part) not in self._subdirectories:
                child = (
                    path / part if part in (".", "..") else self._get_index(path).find_entry(part, is_directory=True)
                )
                self._subdirectories[path, part] = child
            if (subdirectory := self._subdirectories[path, part]) is None:
                return None
            path = subdirectory
        return path


class _DirectoryIndex:
    def __init__(self, path: File) -> None:
        self._path = path
        try:
            self._is_directory = list_directory(path)
        except OSError:
            self._is_directory = {}

    def find_entry(self, name: str, is_directory: bool = False) -> File | None:
        if self._is_directory.get(name) is is_directory:
            return self._path / name
        matches = [
            entry
            for entry in self._entries_by_normalized_name.get(_normalize_name(name), ())
            if self._is_directory[entry] is is_directory
        ]
        return self._path / matches[0] if len(matches) == 1 else None

    @cached_property
    def _entries_by_normalized_name(self) -> dict[str, list[str]]:
        """Images are also indexed without their extension."""
        entries = defaultdict(list)
        for name in self._is_directory:
            entries[_normalize_name(name)].append(name)
            if is_image_name(name):
                entries[_normalize_name(name.rpartition(".")[0])].append(name)
        return entries
