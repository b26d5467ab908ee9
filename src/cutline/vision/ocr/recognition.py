"""Text recognition: from a line's rectangle to its characters, by greedy CTC decoding."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median_low
from typing import NamedTuple

import cv2
import numpy as np

from cutline.runtime.session import Array
from cutline.vision.ocr.geometry import Rectangle
from cutline.vision.ocr.networks import RECOGNITION_FILENAME, Network

_INPUT_HEIGHT = 48
_MAX_INPUT_WIDTH = 200 * _INPUT_HEIGHT  # About 500 characters. Attention is quadratic in the width.
_WIDTH_MULTIPLE = 32  # OpenVINO prepares its kernels once for each input shape.
_VERTICAL_ASPECT_RATIO = 2  # A taller rectangle is more probably a rotated line than one character.
_SUFFICIENT_CONFIDENCE = 0.95
_ROTATION_PENALTY = 0.8


class Transcription(NamedTuple):
    text: str
    confidence: float
    """The mean probability of the characters."""
    rectangle: Rectangle
    """Its angle is the direction in which the text runs."""

    @property
    def score(self) -> float:
        """Ranks readings of one rectangle. A wrong direction loses characters, so each confident one counts."""
        return len(self.text) * max(0, self.confidence - 0.5)


def compute_page_angle(lines: Sequence[Transcription]) -> float:
    """Return the median direction of the characters, from -45 to 315 degrees."""
    return median_low([line.rectangle.angle for line in lines for _ in line.text] or [0])


class TextRecognizer:
    def __init__(self) -> None:
        self._network = Network(RECOGNITION_FILENAME, "THROUGHPUT", mean=[0.5] * 3, std=[0.5] * 3)
        characters = self._network.graph.get_rt_info(["framework", "character"]).astype(str)
        self._alphabet = ["", *characters.rstrip("\n").split("\n"), " "]  # Index 0 is CTC's blank.

    def transcribe_lines(self, pixels: Array, rectangles: Sequence[Rectangle]) -> list[Transcription]:
        with ThreadPoolExecutor(self._network.stream_count) as thread_pool:
            lines = list(thread_pool.map(partial(self._transcribe_any_direction, pixels), rectangles))
            # A short line can be legible in the wrong direction, such as "66", so a rotated page is read again.
            if abs(page_angle := compute_page_angle(lines)) > 45:
                lines = list(thread_pool.map(partial(self._prefer_direction, pixels, page_angle), lines))
        return lines

    def _transcribe_any_direction(self, pixels: Array, rectangle: Rectangle) -> Transcription:
        """Try the probable directions in turn, until one gives a confident result."""
        is_vertical = rectangle.height > _VERTICAL_ASPECT_RATIO * rectangle.width
        turns = (1, 3, 0) if is_vertical else (0, 2, 1, 3) if rectangle.height > rectangle.width else (0, 2)
        candidates = []
        for quarter_turns in turns:
            line = self._transcribe_line(pixels, rectangle.rotate_axes(quarter_turns))
            # An upright "1" or "I" is a confident dash when it is rotated, so the upright reading wins a tie.
            candidates.append((line.score * (_ROTATION_PENALTY if quarter_turns else 1), line))
            if line.confidence >= _SUFFICIENT_CONFIDENCE and (len(line.text) > 1 or not is_vertical):
                break
        return max(candidates)[1]

    def _prefer_direction(self, pixels: Array, angle: float, line: Transcription) -> Transcription:
        if not (quarter_turns := round((angle - line.rectangle.angle) / 90)):
            return line
        candidate = self._transcribe_line(pixels, line.rectangle.rotate_axes(quarter_turns))
        return candidate if candidate.score >= _ROTATION_PENALTY * line.score else line

    def _transcribe_line(self, pixels: Array, rectangle: Rectangle) -> Transcription:
        probabilities = self._network(_crop_line(pixels, rectangle))  # (steps, alphabet)
        indices = probabilities.argmax(1)
        steps = np.flatnonzero((indices != 0) & (np.diff(indices, prepend=0) != 0))
        text = " ".join("".join(self._alphabet[index] for index in indices[steps]).split())
        return Transcription(text, float(probabilities[steps, indices[steps]].mean()) if text else 0.0, rectangle)


def _crop_line(pixels: Array, rectangle: Rectangle) -> Array:
    """Return the content of `rectangle`, upright and at the network's input height."""
    width, height = max(1, round(rectangle.width)), max(1, round(rectangle.height))
    corners = rectangle.compute_corners() - 0.5  # OpenCV's coordinates are those of pixel centers.
    # `warpAffine` rejects an image with a side over 32,767 pixels, so it receives only the surroundings.
    (left, top), (right, bottom) = np.maximum(corners.min(0) - 2, 0).astype(int), (corners.max(0) + 3).astype(int)
    targets = np.array([(0, 0), (width, 0), (width, height)], np.float32) - 0.5
    transform = cv2.getAffineTransform((corners[:3] - (left, top)).astype(np.float32), targets)
    line = cv2.warpAffine(
        pixels[top:bottom, left:right],
        transform,
        (width, height),
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )
    input_width = min(_MAX_INPUT_WIDTH, max(1, round(_INPUT_HEIGHT * width / height)))
    interpolation = cv2.INTER_AREA if height > _INPUT_HEIGHT else cv2.INTER_LINEAR
    line = cv2.resize(line, (input_width, _INPUT_HEIGHT), interpolation=interpolation)
    return np.pad(line, ((0, 0), (0, -input_width % _WIDTH_MULTIPLE + _WIDTH_MULTIPLE), (0, 0)), constant_values=128)
