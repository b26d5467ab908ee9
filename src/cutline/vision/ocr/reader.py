"""`TextReader`: the visible text of images, in reading order. Results are cached by image content."""

from collections.abc import Generator, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from cutline.media.decoding.loading import load_pixels
from cutline.media.failures import map_each_success
from cutline.media.images import DECODING_VERSION, ImageInput, ImageSource, PictureError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import IN_PROCESS, BatchJob, Executor
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.vision.encoder import map_with_cache
from cutline.vision.ocr.geometry import rotate_points
from cutline.vision.ocr.layout import LineBox, sort_into_rows
from cutline.vision.ocr.networks import DETECTION_FILENAME, RECOGNITION_FILENAME, check_ocr_installed
from cutline.vision.store import ArrayCache

if TYPE_CHECKING:  # These import OpenCV, which belongs to the extra `ocr`.
    from cutline.vision.ocr.detection import TextDetector
    from cutline.vision.ocr.recognition import TextRecognizer, Transcription

MAX_LINE_COUNT = 5000
_VERSION = 5  # Increment when the same image gives other lines.
_MAX_SHORT_SIDE = 2160
_MAX_LONG_SIDE = 32_000
_MIN_CONFIDENCE = 0.7
_MIN_ANCHOR_CONFIDENCE = 0.85
_MIN_ANCHOR_LENGTH = 3
_MIN_ISOLATED_CONFIDENCE = 0.99
_MIN_ISOLATED_HEIGHT = 0.02
_DISTRIBUTED_BATCH_SIZE = 8


class TextLine(NamedTuple):
    """A run of text without a wide gap: a line, or one cell of a table's row."""

    text: str
    confidence: float
    """The mean probability of the characters."""
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, as fractions of the upright image's size."""
    height: float
    """The line's extent across its direction, as a fraction of the image's short side. It measures the font size."""
    row_index: int
    """Consecutive lines with the same index stand side by side, as an item and its price do."""


def join_lines(lines: Iterable[TextLine]) -> str:
    """Return the text with one row on each line."""
    rows = groupby(lines, lambda line: line.row_index)
    return "\n".join(" ".join(line.text for line in row) for _, row in rows)


class TextReader:
    """Reads text on the CPU. The networks, and the extra `ocr`, are needed only for images that are not cached."""

    def __init__(self) -> None:
        self.key = compute_cache_key(DETECTION_FILENAME, RECOGNITION_FILENAME, DECODING_VERSION, _VERSION)
        self._cache = ArrayCache("text", self.key, np.uint8)

    def read_lines(
        self, images: Iterable[ImageInput], executor: Executor = IN_PROCESS
    ) -> Generator[list[TextLine] | PictureError]:
        """Yield each image's lines in reading order (none if it has no text), or its `PictureError`, in input order."""

        def compute(sources: dict[str, ImageSource]) -> Generator[list[TextLine] | PictureError]:
            job = BatchJob(_read_images, None, _load_no_model, None, _DISTRIBUTED_BATCH_SIZE)
            return executor.map_batches(job, sources.values(), len(sources))

        return map_with_cache(images, self._cache.has, self.get_cached, self._put_cached, compute, executor)

    def get_cached(self, key: str) -> list[TextLine] | None:
        """Return the lines of the image with this content key, or None if it has not been read."""
        content = self._cache.get(key)
        return None if content is None else msgspec.json.decode(content.tobytes(), type=list[TextLine])

    def list_cached_keys(self) -> set[str]:
        return {path.name for path in get_cache_directory("text", self.key).glob("*/*") if not path.suffix}

    def _put_cached(self, key: str, lines: list[TextLine]) -> None:
        self._cache.put(key, np.frombuffer(msgspec.json.encode(lines), np.uint8))


def _load_no_model(runtime: RuntimeConfig) -> None:
    """Each process loads the networks on first use, whatever its runtime."""


@cache
def _load_detector() -> TextDetector:
    check_ocr_installed()
    from cutline.vision.ocr.detection import TextDetector

    return TextDetector()


@cache
def _load_recognizer() -> TextRecognizer:
    from cutline.vision.ocr.recognition import TextRecognizer

    return TextRecognizer()


def _read_images(model: None, images: list[ImageSource]) -> Generator[list[TextLine] | PictureError]:
    decoded_images = load_pixels(
        images, _MAX_SHORT_SIDE, Image.Resampling.BICUBIC, keep_aspect_ratio=True, max_long_side=_MAX_LONG_SIDE
    )
    return map_each_success(_read_pixels, decoded_images)


def _read_pixels(pixels: Array) -> list[TextLine] | PictureError:
    if not (rectangles := _load_detector().detect_lines(pixels)):
        return []
    if len(rectangles) > MAX_LINE_COUNT:
        return PictureError(f"has more than {MAX_LINE_COUNT:,} lines of text; split the image")
    height, width = pixels.shape[:2]
    transcriptions = _select_legible(_load_recognizer().transcribe_lines(pixels, rectangles), min(width, height))
    lines = []
    for row_index, row in enumerate(sort_into_rows(_deskew_lines(transcriptions))):
        for text, confidence, rectangle in (transcriptions[box.line_index] for box in row):
            corners = (rectangle.compute_corners() / (width, height)).clip(0, 1).round(5)
            box = *corners.min(0).tolist(), *corners.max(0).tolist()
            line_height = round(rectangle.height / min(width, height), 5)
            lines.append(TextLine(text, round(confidence, 3), box, line_height, row_index))
    return lines


def _select_legible(transcriptions: Sequence[Transcription], short_side: int) -> list[Transcription]:
    """Drop doubtful lines. People and objects often read as one or two characters, so short lines need more evidence.

    An anchor is a confident line that is not short. Other lines need an anchor of at least half their height, or must
    be large and nearly certain. One character whose rectangle exceeds `short_side` is the outline of a photo's subject.
    """
    lines = [
        line
        for line in transcriptions
        if line.confidence >= _MIN_CONFIDENCE
        and any(map(str.isalnum, line.text))
        and (len(line.text) > 1 or max(line.rectangle.width, line.rectangle.height) <= short_side)
    ]
    anchor_heights = [
        line.rectangle.height
        for line in lines
        if len(line.text.replace(" ", "")) >= _MIN_ANCHOR_LENGTH and line.confidence >= _MIN_ANCHOR_CONFIDENCE
    ]
    max_height = 2 * max(anchor_heights, default=0)
    return [
        line
        for line in lines
        if line.rectangle.height <= max_height
        or (line.confidence >= _MIN_ISOLATED_CONFIDENCE and line.rectangle.height >= _MIN_ISOLATED_HEIGHT * short_side)
    ]


def _deskew_lines(lines: Sequence[Transcription]) -> list[LineBox]:
    """Return the lines' positions after the page is rotated so that most characters are upright."""
    from cutline.vision.ocr.recognition import compute_page_angle

    page_angle, boxes = compute_page_angle(lines), []
    for index, line in enumerate(lines):
        corners = rotate_points(line.rectangle.compute_corners(), -page_angle)
        (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
        boxes.append(LineBox(index, left, right, (top + bottom) / 2, line.rectangle.height))
    return boxes
