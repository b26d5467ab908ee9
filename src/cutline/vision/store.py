"""The feature cache: one immutable, checksummed, atomically written file per image.

The cache is disposable. A missing or corrupt file is a cache miss, and a failed write is ignored.
"""

import math
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from cutline.errors import CutlineError
from cutline.media.decoding.blank import Color
from cutline.runtime.session import Array
from cutline.storage.cache import get_cache_directory, read_entry, write_entry

DEFAULT_CAPACITY_GB = 10.0
_EVICTIONS_PER_CAPACITY = 20  # The expected number of eviction passes while one capacity's worth of bytes is written.


class ImageFeatures(NamedTuple):
    """One image's float16 features. If `boxes` is None, the tokens are a square grid's cells in row-major order."""

    key: str
    """The image's content key."""
    tokens: Array  # (tokens, hidden_size)
    pooled: Array  # (hidden_size,)
    boxes: Array | None = None  # (tokens, 4): left, top, right and bottom, as fractions of the upright image's size
    cell_weights: Array | None = None  # (tokens, cells): the fraction of each token's area in each grid cell
    solid_color: Color | None = None
    """The only color of a blank image."""
    thumbnail: bytes | None = None
    """A compressed thumbnail, if the image has just been decoded for a dual encoder."""


class ArrayCache:
    """A disk cache with one array per key. If `shape` starts with -1, the row count varies up to `max_rows`.

    All caches of the kind `tokens` share one capacity, with least-recently-used eviction. Other kinds are never
    evicted.
    """

    def __init__(
        self, kind: str, key: str, dtype: DTypeLike, shape: tuple[int, ...] = (-1,), max_rows: int = 1
    ) -> None:
        self._directory, self._dtype, self._shape = get_cache_directory(kind, key), np.dtype(dtype), shape
        self._entry_bytes = self._dtype.itemsize * math.prod(max_rows if length < 0 else length for length in shape)
        self._capacity = _read_capacity_bytes() if kind == "tokens" else None

    def get_path(self, key: str) -> Path:
        return self._directory / f"{key[:2]}/{key}"

    def has(self, key: str) -> bool:
        """Return whether `key` is cached, and mark it as recently used."""
        try:
            os.utime(self.get_path(key))
        except OSError:
            return False
        return True

    def get(self, key: str) -> Array | None:
        if (content := read_entry(self.get_path(key))) is not None:
            with suppress(ValueError):  # An entry of another shape is a miss.
                return np.frombuffer(content, self._dtype).reshape(self._shape)
        return None

    def put(self, key: str, values: Array) -> None:
        write_entry(self.get_path(key), np.asarray(values, self._dtype).tobytes())
        # Keys are uniformly distributed, so eviction runs at a steady rate without a counter shared by processes.
        if self._capacity and int(key[-8:], 16) < 16**8 * _EVICTIONS_PER_CAPACITY * self._entry_bytes / self._capacity:
            with suppress(OSError):
                _evict_tokens(self._capacity)

    @contextmanager
    def pin_features(self, keys: Collection[str]) -> Iterator[None]:
        """Protect `keys` from eviction in every token cache until the block exits or the process ends."""
        required_bytes = self._entry_bytes * sum(not self.has(key) for key in keys)
        pin_path = get_cache_directory("pins") / f"{uuid.uuid4().hex}.keys"
        if required_bytes > (free_bytes := shutil.disk_usage(pin_path.parent).free):
            raise CutlineError(
                f"The image features need {required_bytes / 1e9:.2f} GB in {pin_path.parents[1]}, where "
                f"{free_bytes / 1e9:.2f} GB is available. Free disk space, or "
                "set CUTLINE_CACHE to a directory on another disk."
            )
        try:
            with FileLock(pin_path.with_suffix(".lock")):
                pin_path.write_text("\n".join(keys))
                yield
        finally:
            _remove_pin(pin_path)


class FeatureStore:
    """The cached features of one encoder. Tokens can be evicted; pooled vectors cannot."""

    def __init__(self, encoder_key: str, token_count: int, hidden_size: int) -> None:
        self.key = encoder_key
        self.tokens = ArrayCache("tokens", encoder_key, "<f2", (token_count, hidden_size))
        self._pooled = ArrayCache("pooled", encoder_key, "<f2", (hidden_size,))
        self._solid_colors = ArrayCache("solid-colors", encoder_key, "u1", (3,))  # Has entries for blank images only.

    def get_pooled(self, key: str) -> Array | None:
        return self._pooled.get(key)

    def get(self, key: str) -> ImageFeatures | None:
        tokens = self.tokens.get(key)
        pooled = None if tokens is None else self.get_pooled(key)
        is_blank = self._solid_colors.get_path(key).exists()
        color = self._solid_colors.get(key) if is_blank else None
        if tokens is None or pooled is None or (is_blank and color is None):
            return None
        return ImageFeatures(key, tokens, pooled, solid_color=None if color is None else tuple(color.tolist()))

    def has(self, key: str) -> bool:
        """Return whether the image's features are cached, and mark its tokens as recently used."""
        return self.tokens.has(key) and self._pooled.get_path(key).exists()

    def put(self, features: ImageFeatures) -> None:
        if features.solid_color:
            self._solid_colors.put(features.key, np.array(features.solid_color))
        self._pooled.put(features.key, features.pooled)
        self.tokens.put(features.key, features.tokens)

    def pin_features(self, keys: Collection[str]) -> AbstractContextManager[None]:
        return self.tokens.pin_features(keys)


def _read_capacity_bytes() -> float:
    text = os.environ.get("CUTLINE_CACHE_GB") or DEFAULT_CAPACITY_GB
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise CutlineError(f"CUTLINE_CACHE_GB is {text!r}. Use a number of gigabytes above zero, or unset it.")


def _evict_tokens(capacity: float) -> None:
    """Delete the least recently used unpinned token files until the remaining unpinned ones fit in `capacity` bytes."""
    pinned_keys = _read_pinned_keys()
    # Scan twice, because a list of paths would take ten times the memory of the timestamps and sizes.
    file_stats: Array = np.fromiter(
        ((last_used, size) for _, last_used, size in _scan_token_files(pinned_keys)), np.dtype((np.int64, 2))
    )
    times, sizes = file_stats[np.argsort(-file_stats[:, 0])].T
    if len(excess_times := times[sizes.cumsum() > capacity]):
        for path, last_used, _ in _scan_token_files(pinned_keys):
            if last_used <= excess_times[0]:
                Path(path).unlink(missing_ok=True)


def _scan_token_files(pinned_keys: Collection[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the path, last use time in nanoseconds and size of each unpinned token file."""
    for directory in get_cache_directory("tokens").glob("*/*"):
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name not in pinned_keys:
                        yield entry.path, entry.stat().st_mtime_ns, entry.stat().st_size


def _read_pinned_keys() -> set[str]:
    keys: set[str] = set()
    for pin_path in get_cache_directory("pins").glob("*.keys"):
        try:
            with FileLock(pin_path.with_suffix(".lock"), timeout=0):
                pass
        except Timeout:
            keys.update(pin_path.read_text().split())
        else:
            _remove_pin(pin_path)
    return keys


def _remove_pin(pin_path: Path) -> None:
    with suppress(OSError):
        pin_path.unlink(missing_ok=True)
        pin_path.with_suffix(".lock").unlink(missing_ok=True)
