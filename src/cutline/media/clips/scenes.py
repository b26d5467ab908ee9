"""Divides a clip into scenes, and selects a key frame for each, from thumbnails of its frames."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

THUMBNAIL_SIDE = 32
MIN_SAMPLE_INTERVAL_SECONDS = 0.09
_BLACK_LEVEL = 24  # Of 255, for the brightest pixel of a thumbnail.
_MIN_SCENE_SECONDS = 0.8
_MIN_SCENE_FRACTION = 0.2  # Of the duration. It applies instead to a short clip, such as most GIFs.
_HISTOGRAM_BINS = 5  # Per channel.
_MIN_CUT_DIFFERENCE = 20  # Of 255, the mean over a thumbnail's pixels.
_CUT_RATIO, _COLOR_CUT_RATIO = 3.0, 1.3  # The second applies if the histogram changes by `_COLOR_CUT_DISTANCE`.
_COLOR_CUT_DISTANCE = 0.24
_CUT_WINDOW = 3  # The samples on each side that measure the motion around a cut.
_DRIFT_DISTANCE = 0.4


class FrameSample(NamedTuple):
    time: float
    thumbnail: bytes
    """RGB pixels of a square with `THUMBNAIL_SIDE`."""


class Scene(NamedTuple):
    """Times are in seconds."""

    start: float
    end: float
    key_time: float
    """The time of the key frame, which represents the scene."""


def detect_scenes(samples: Sequence[FrameSample], duration: float) -> list[Scene]:
    """Return at least one scene, in order. Black frames belong to none, unless the clip has no others."""
    times = [sample.time for sample in samples]
    times.append(max(duration, times[-1] + 0.001))
    pixels = np.frombuffer(b"".join(sample.thumbnail for sample in samples), np.uint8).reshape(len(samples), -1, 3)
    histograms = np.array([_compute_histogram(thumbnail) for thumbnail in pixels])
    is_cut = _find_cuts(pixels, histograms)
    min_seconds = min(_MIN_SCENE_SECONDS, _MIN_SCENE_FRACTION * duration)

    def split_range(start: int, end: int) -> Iterator[tuple[int, int]]:
        """A scene ends at a cut, or once its colors have drifted, as in a pan or a dissolve."""
        histogram_sum = histograms[start].copy()
        for index in range(start + 1, end):
            has_drifted = _compute_distances(histograms[index], histogram_sum / (index - start)) > _DRIFT_DISTANCE
            shorter_seconds = min(times[index] - times[start], times[end] - times[index])
            if (is_cut[index] or has_drifted) and shorter_seconds >= min_seconds:
                yield start, index
                start, histogram_sum = index, np.zeros_like(histogram_sum)
            histogram_sum += histograms[index]
        yield start, end

    def create_scene(start: int, end: int) -> Scene:
        """The key frame is the one nearest to the scene's mean colors, which excludes fades and flashes.

        It is in the first half, because playback starts there, and not at the very start, which may be blurred.
        """
        first, middle = start + (end - start) // 8, (start + end) // 2
        distances = _compute_distances(histograms[first : middle + 1], histograms[start:end].mean(0))
        return Scene(times[start], times[end], times[first + int(distances.argmin())])

    is_black = pixels.max((1, 2)) <= _BLACK_LEVEL
    runs = (list(indices) for black, indices in groupby(range(len(samples)), is_black.__getitem__) if not black)
    scenes = [create_scene(*bounds) for run in runs for bounds in split_range(run[0], run[-1] + 1)]
    long_scenes = [scene for scene in scenes if scene.end - scene.start >= min_seconds]
    return long_scenes or [select_main_scene(scenes or [create_scene(0, len(samples))])]


def select_main_scene(scenes: Sequence[Scene]) -> Scene:
    """Return the first of the longest scenes."""
    return max(scenes, key=lambda scene: round(scene.end - scene.start, 2))


def _find_cuts(pixels: NDArray[np.uint8], histograms: NDArray[np.float32]) -> list[bool]:
    """For each sample, whether it differs from the previous one by much more than its neighbors do."""
    differences = [float(np.abs(after.astype(np.int16) - before).mean()) for before, after in pairwise(pixels)]

    def is_cut(index: int) -> bool:
        neighbors = differences[max(0, index - _CUT_WINDOW) : index] + differences[index + 1 : index + 1 + _CUT_WINDOW]
        has_new_colors = _compute_distances(histograms[index], histograms[index + 1]) > _COLOR_CUT_DISTANCE
        ratio = _COLOR_CUT_RATIO if has_new_colors else _CUT_RATIO
        return differences[index] > ratio * float(np.median(neighbors or [0]))

    return [False, *(value > _MIN_CUT_DIFFERENCE and is_cut(index) for index, value in enumerate(differences))]


def _compute_histogram(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """A joint RGB histogram that sums to 1. Bins overlap, so that a change of exposure moves it gradually."""
    positions = pixels[..., None] * np.float32((_HISTOGRAM_BINS - 1) / 255)
    weights = (1 - np.abs(positions - np.arange(_HISTOGRAM_BINS, dtype=np.float32))).clip(0)  # (pixels, 3, bins)
    red_green = (weights[:, 0, :, None] * weights[:, 1, None]).reshape(len(pixels), -1)
    histogram: NDArray[np.float32] = (red_green.T @ weights[:, 2]).ravel() / len(pixels)
    return histogram


def _compute_distances(histograms: NDArray[np.float32], reference: NDArray[np.floating]) -> NDArray[np.floating]:
    """The total variation distance, from 0 to 1."""
    distances: NDArray[np.floating] = np.abs(histograms - reference).sum(-1) / 2
    return distances
