"""Finds byte-identical images, and reads as little of the others as possible."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress

from cutline.media.images import EncodedImage, ImageSource, PictureError, try_compute_content_key
from cutline.media.remote.fetching import prefetch_images

_BLOCK_BYTES = 4096


def find_copies(indices: Sequence[int], get_image: Callable[[int], ImageSource]) -> list[list[int]]:
    """Group the `indices` whose images are equal. An image is hashed only if its size and middle block recur."""
    candidates = []
    for same_size in _group_indices(indices, (get_byte_count(get_image(index)) for index in indices)):
        if any(get_image(index).needs_prefetch for index in same_size):
            candidates += same_size
        else:  # The uncompressed files of one scanner all have the same size.
            blocks = (_hash_middle_block(get_image(index)) for index in same_size)
            candidates += [index for group in _group_indices(same_size, blocks) for index in group]
    # Errors compare by identity, so an unreadable image is in no group.
    return _group_indices(candidates, map(try_compute_content_key, prefetch_images(map(get_image, candidates))))


def get_byte_count(image: ImageSource) -> int:
    """Return the size of the encoded content: 0 for a missing or empty file, and 1 for a decoded image."""
    return (image.get_size() or 0) if image.is_encoded else 1


def _hash_middle_block(image: ImageSource) -> int | None:
    if isinstance(image, EncodedImage):
        with suppress(OSError, ValueError, PictureError), image.open_stream() as stream:
            stream.seek(stream.seek(0, os.SEEK_END) // 2)
            return hash(stream.read(_BLOCK_BYTES))
    return None


def _group_indices(indices: Sequence[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the groups of two or more `indices` that have equal `keys`, in order."""
    key_counts, groups = Counter(keys := list(keys)), defaultdict(list)
    for index, key in zip(indices, keys, strict=True):
        if key_counts[key] > 1:
            groups[key].append(index)
    return list(groups.values())
