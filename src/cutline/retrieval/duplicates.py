"""Groups copies, resized and recompressed versions, and crops. Embeddings propose pairs, and pixels decide."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from cutline.errors import Problem
from cutline.media.failures import track_successes
from cutline.media.images import ImageSource, PictureError, open_header
from cutline.media.remote.fetching import map_with_prefetch
from cutline.progress import track_progress
from cutline.retrieval.alignment import SKETCH_SIZE, Overlap, Window, create_sketch, locate_windows, verify_window
from cutline.retrieval.neighbors import find_neighbors
from cutline.runtime.session import Array
from cutline.vision.thumbnails import ThumbnailCache, decompress_thumbnail

_NEIGHBOR_COUNT = 12
_MIN_SIMILARITY, _LIKELY_SIMILARITY, _LIKELY_MARGIN = 0.72, 0.95, 0.08
_MAX_UNLIKELY_PAIRS = 10_000
_MAX_COARSE_ERROR = 0.42
_DECODED_THUMBNAIL_COUNT = 256


class Duplicate(NamedTuple):
    name: str
    width: int
    height: int
    """The upright size in pixels. Zero if the image can no longer be read."""
    file_size: int
    is_crop: bool

    def describe(self) -> str:
        return f"{self.width} \u00d7 {self.height}, {math.ceil(self.file_size / 1000):,} kB" + ", crop" * self.is_crop


def group_duplicates(
    names: Sequence[str],
    keys: Sequence[str],
    embeddings: Array,
    get_named_image: Callable[[str], ImageSource],
    report_problem: Callable[[Problem], object],
) -> list[list[Duplicate]]:
    """Group images, each given by its name, content key and embedding. The largest groups come first.

    Within a group, uncropped images come first, then those with more pixels, then larger files.
    """

    def get_image(row: int) -> ImageSource:
        return get_named_image(names[row])

    def report_failure(row: int, error: PictureError) -> None:
        report_problem(Problem("unreadable-picture", names[row], str(error)))

    first_rows: dict[str, int] = {}
    parents = [first_rows.setdefault(key, row) for row, key in enumerate(keys)]
    if not (rows := list(first_rows.values())):
        return []
    pairs = np.array(rows)[_propose_pairs(embeddings[rows])]
    thumbnails = _load_thumbnails(np.unique(pairs).tolist(), keys, get_image, report_failure)
    crops = []
    for image_row, crop_row, (window, difference, tint) in _find_overlaps(pairs, thumbnails, parents):
        if tint and all(tint > _read_chroma_step(get_image(row)) for row in (image_row, crop_row)):
            continue
        if window.is_whole_image:
            parents[_find_root(parents, crop_row)] = _find_root(parents, image_row)
        else:
            crops.append((difference, image_row, crop_row))
    # A crop joins only its closest source. A detail that two colors of a product share would otherwise link them.
    versions = [_find_root(parents, row) for row in range(len(keys))]
    cropped_versions = set()
    for _, image_row, crop_row in sorted(crops):
        if versions[crop_row] not in cropped_versions and versions[crop_row] != _find_root(parents, image_row):
            cropped_versions.add(versions[crop_row])
            parents[versions[crop_row]] = versions[image_row]
    groups = defaultdict(list)
    for row in range(len(keys)):
        groups[_find_root(parents, row)].append(row)
    row_groups = sorted((group for group in groups.values() if len(group) > 1), key=len, reverse=True)
    images = (get_image(row) for group in row_groups for row in group)
    sizes = map_with_prefetch(_read_size, images, lambda image: image.needs_prefetch)

    def sort_group(group: list[int]) -> list[Duplicate]:
        members = [Duplicate(names[row], *next(sizes), versions[row] in cropped_versions) for row in group]
        return sorted(members, key=lambda m: (m.is_crop, -m.width * m.height, -m.file_size, len(m.name)))

    return list(map(sort_group, row_groups))


def _propose_pairs(embeddings: Array) -> Array:
    """Return distinct pairs of rows, (pairs, 2), that are near neighbors.

    In a large collection every image has similar ones. A likely pair is nearly identical, or stands out from the
    image's other neighbors by a margin. Of the other pairs, only those with the largest margins are kept.
    """
    neighbors, cosines = find_neighbors(embeddings, _NEIGHBOR_COUNT, _MIN_SIMILARITY)
    rows, columns = np.nonzero(cosines >= _MIN_SIMILARITY)
    similarities = cosines[rows, columns]
    margins = similarities - cosines.min(1).clip(_MIN_SIMILARITY)[rows]
    is_selected = (similarities >= _LIKELY_SIMILARITY) | (margins >= _LIKELY_MARGIN)
    is_selected[np.argsort(np.where(is_selected, np.inf, -margins))[:_MAX_UNLIKELY_PAIRS]] = True
    return np.unique(np.sort(np.stack([rows, neighbors[rows, columns]], 1)[is_selected]), axis=0)


def _load_thumbnails(
    rows: Sequence[int],
    keys: Sequence[str],
    get_image: Callable[[int], ImageSource],
    report_failure: Callable[[int, PictureError], object],
) -> dict[int, bytes]:
    """Indexing caches a thumbnail of each image that it decodes. The others are decoded now."""
    cache = ThumbnailCache()
    thumbnails = {row: content for row in rows if (content := cache.get(keys[row]))}
    missing_rows = [row for row in rows if row not in thumbnails]
    results = cache.create_thumbnails({keys[row]: get_image(row) for row in missing_rows})
    return thumbnails | dict(track_successes("Decoding similar images", missing_rows, results, report_failure))


def _find_overlaps(
    pairs: Array, thumbnails: dict[int, bytes], parents: list[int]
) -> Iterator[tuple[int, int, Overlap]]:
    """Yield the rows of an image and of a version of it, and their overlap.

    Pairs that the caller has meanwhile joined in `parents` are skipped.
    """

    @lru_cache(_DECODED_THUMBNAIL_COUNT)
    def load_thumbnail(row: int) -> Image.Image:
        return decompress_thumbnail(thumbnails[row])

    sketches = np.zeros((len(parents), SKETCH_SIZE, SKETCH_SIZE), np.uint8)
    for row, content in thumbnails.items():
        sketches[row] = create_sketch(decompress_thumbnail(content, "L"))
    neighbors = defaultdict(list)
    for first, second in pairs.tolist():
        if first in thumbnails and second in thumbnails:
            neighbors[first].append(second)
            neighbors[second].append(first)
    with track_progress("Comparing images", len(neighbors)) as advance:
        for row, other_rows in neighbors.items():
            windows, errors = locate_windows(sketches[row], sketches[other_rows])
            for other_row, start, error in zip(other_rows, windows.tolist(), errors.tolist(), strict=True):
                if error > _MAX_COARSE_ERROR or _find_root(parents, row) == _find_root(parents, other_row):
                    continue
                if overlap := verify_window(load_thumbnail(row), load_thumbnail(other_row), Window(*start)):
                    yield row, other_row, overlap
            advance(1)


def _find_root(parents: list[int], row: int) -> int:
    """Find with path halving, in a disjoint-set forest."""
    while parents[row] != row:
        parents[row] = row = parents[parents[row]]
    return row


def _read_chroma_step(image: ImageSource) -> float:
    """Return the step, in 8-bit levels, to which a JPEG file rounds a block's mean color. Zero for other formats."""
    with suppress(PictureError), open_header(image) as header:
        return max((table[0] / 8 for table in getattr(header, "quantization", {}).values()), default=0.0)
    return 0.0


def _read_size(image: ImageSource) -> tuple[int, int, int]:
    """Return the upright width and height, and the file's size."""
    width = height = 0
    with suppress(PictureError), open_header(image) as header:
        width, height = header.size
        with suppress(Exception):  # Invalid EXIF data does not affect the pixels.
            if Image.Image.getexif(header).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                width, height = height, width
    return width, height, image.get_size() or 0
