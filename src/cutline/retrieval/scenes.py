"""The index rows of a listing: one for each file, followed by one for each scene of the clips that have several."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np

from cutline.media.clips.frames import find_scenes
from cutline.media.clips.scenes import Scene
from cutline.media.decoding.pool import WORKER_COUNT
from cutline.media.images import ImageSource, PictureError
from cutline.progress import track_progress
from cutline.runtime.session import Array


class IndexRows:
    """A file's own row has its index in the listing. For a clip, that row is of its main frame."""

    def __init__(self, file_fingerprints: Array, scenes: Mapping[int, Sequence[Scene]]) -> None:
        """`scenes` are keyed by listing index."""
        self.file_count, self._scenes = len(file_fingerprints), dict(scenes)
        rows = [(index, scene.key_time) for index in scenes if len(scenes[index]) > 1 for scene in scenes[index]]
        self._key_times = [key_time for _, key_time in rows]
        clip_indices = np.array([index for index, _ in rows], np.intp)
        self.listing_indices: Array = np.concatenate([np.arange(self.file_count), clip_indices])
        # A file's fingerprint is a uniform hash, so an offset from it is as unlikely to collide.
        offsets = np.array([1 + round(1000 * key_time) for key_time in self._key_times], np.uint64)
        self.fingerprints: Array = np.concatenate([file_fingerprints, file_fingerprints[clip_indices] + offsets])

    def get_frame_time(self, row: int) -> float | None:
        """Return the time of a scene's key frame, or None for a file's own row."""
        return self._key_times[row - self.file_count] if row >= self.file_count else None

    def get_timestamp(self, row: int) -> float | None:
        """Return the time of the key frame of the scene that `row` shows, or None if that scene is unknown."""
        scenes = self._scenes.get(row, ())
        return scenes[0].key_time if len(scenes) == 1 else self.get_frame_time(row)

    def has_scenes(self, listing_index: int) -> bool:
        return bool(self._scenes.get(listing_index))

    def find_superseded_rows(self, unindexed_rows: Array) -> set[int]:
        """Return the own rows of the clips whose scene rows are all indexed. A search must ignore them.

        A large video's main frame is selected from fewer samples than its scenes, so it may be in any scene.
        """
        clip_indices = self.listing_indices[self.file_count :]
        return set(clip_indices[~np.isin(clip_indices, self.listing_indices[unindexed_rows])].tolist())


def find_all_scenes(
    fingerprints: Mapping[int, int], get_clip: Callable[[int], ImageSource]
) -> Iterator[tuple[int, list[Scene] | PictureError]]:
    """Yield the scenes for each listing index in `fingerprints`. No clip is decoded while the caller pauses."""

    def find_clip_scenes(index: int) -> list[Scene] | PictureError:
        try:
            return find_scenes(get_clip(index), fingerprints[index])
        except PictureError as error:
            return error

    with ThreadPoolExecutor(WORKER_COUNT) as pool, track_progress("Finding scenes", len(fingerprints)) as advance:
        for indices in batched(fingerprints, 2 * WORKER_COUNT, strict=False):
            results = list(pool.map(find_clip_scenes, indices))
            advance(len(indices))
            yield from zip(indices, results, strict=True)
