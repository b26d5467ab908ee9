"""Detecting whether an image has changed since its draft was generated."""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

from cutline.annotations.database import compute_short_hash
from cutline.media.images import (
    ImageInput,
    PictureError,
    compute_content_key,
    is_animated_gif,
    load_image,
    open_header,
    to_image_source,
)
from cutline.media.remote.fetching import map_with_prefetch
from cutline.progress import track_progress
from cutline.storage.cache import get_cache_directory
from cutline.storage.fingerprint import TIMESTAMP_RESOLUTION_SECONDS, FileFingerprint

_PIXEL_KEY_PREFIX = "pixels:"

type KeyedImage = tuple[ImageInput, str]


def hash_pixels(image: ImageInput) -> str:
    """The hash is stored, so for an animated GIF it is of the first frame, whichever frame is captioned."""
    from cutline.media.clips.frames import select_frame  # It imports NumPy, which reading a dataset does not need.

    if not (source := to_image_source(image)).is_video:
        with open_header(source) as header:
            image = select_frame(source, 0 if is_animated_gif(header) else None)
    return compute_short_hash(load_image(image, 32).resize((32, 32)).tobytes()).hex()


def compute_pixel_key(image: ImageInput) -> str:
    """A key that, unlike the content key, survives a change of the image's metadata. Empty if `image` is unreadable."""
    try:
        return _PIXEL_KEY_PREFIX + hash_pixels(image)
    except PictureError:
        return ""


def find_changed_images(images: Sequence[KeyedImage]) -> list[bool]:
    """For each image, whether it no longer has its key. An unreadable image, or an empty key, counts as unchanged.

    A file is read only if its fingerprint has changed since it was last seen with that key.
    """
    start_time = time.time()
    digests = [_hash_fingerprint(image, key, start_time) if key else None for image, key in images]
    verified_digests = _execute_on_cache("SELECT digest FROM verified WHERE digest = ?", digests)
    indices = [index for index, digest in enumerate(digests) if digest not in verified_digests and images[index][1]]
    keys = map_with_prefetch(
        lambda i: _compute_key(*images[i]), indices, lambda i: to_image_source(images[i][0]).needs_prefetch
    )
    current_keys = {}
    with track_progress("Checking images", len(indices)) as advance:
        for index, key in zip(indices, keys, strict=True):
            current_keys[index] = key
            advance(1)
    cache_image_keys((images[index] for index, key in current_keys.items() if key == images[index][1]), start_time)
    return [(current_keys.get(index) or key) != key for index, (_, key) in enumerate(images)]


def cache_image_keys(images: Iterable[KeyedImage], start_time: float) -> None:
    """Cache keys that were computed after `start_time`, so that `find_changed_images` need not read these images."""
    _execute_on_cache("INSERT OR IGNORE INTO verified VALUES (?)", [_hash_fingerprint(*i, start_time) for i in images])


def _compute_key(image: ImageInput, expected_key: str) -> str:
    with suppress(PictureError):
        return compute_pixel_key(image) if expected_key.startswith(_PIXEL_KEY_PREFIX) else compute_content_key(image)
    return ""


def _hash_fingerprint(image: ImageInput, key: str, start_time: float) -> bytes | None:
    """None if `image` has no fingerprint, or may have changed after `start_time`."""
    image = to_image_source(image)
    fingerprint = image.get_fingerprint()
    if (
        isinstance(fingerprint, FileFingerprint)
        and fingerprint.ctime_ns / 1e9 >= start_time - TIMESTAMP_RESOLUTION_SECONDS
    ):
        return None
    return compute_short_hash(ascii((image.file, fingerprint, key)).encode()) if fingerprint else None


def _execute_on_cache(statement: str, digests: Sequence[bytes | None]) -> set[bytes]:
    """Run `statement` for each digest, and return those that it selects. An unusable cache acts as an empty one."""
    if any(digests):
        with (
            suppress(OSError, sqlite3.Error),
            closing(sqlite3.connect(get_cache_directory() / "image-keys.sqlite", autocommit=False)) as connection,
            connection,
        ):
            connection.execute("CREATE TABLE IF NOT EXISTS verified (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            return {row[0] for digest in filter(None, digests) for row in connection.execute(statement, [digest])}
    return set()
