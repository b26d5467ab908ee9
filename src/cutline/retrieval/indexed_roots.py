"""Records which encoder indexed a directory, so that its cached embeddings can be found without loading a model."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cutline.media.remote.files import File
from cutline.storage.cache import compute_cache_key, get_cache_directory, read_entry, write_entry


class IndexEncoder(NamedTuple):
    store_key: str
    embedding_size: int


def record_index_encoder(root: File, encoder: IndexEncoder) -> None:
    write_entry(_get_entry_path(root.resolve()), json.dumps(encoder).encode())


def find_index_encoder(paths: Iterable[File]) -> IndexEncoder | None:
    """Return the encoder that last indexed one of `paths` or a directory above it."""
    visited: set[File] = set()
    for path in (path.resolve() for path in paths):
        while path not in visited:
            if content := read_entry(_get_entry_path(path)):
                return IndexEncoder(*json.loads(bytes(content)))
            visited.add(path)
            path = path.parent
    return None


def _get_entry_path(root: File) -> Path:
    return get_cache_directory("indexed-roots") / compute_cache_key(str(root))
