"""Reads the frames of an animated GIF with Pillow, which needs no extra."""

from collections.abc import Iterator

from PIL import Image, ImageSequence

from cutline.media.clips.scenes import MIN_SAMPLE_INTERVAL_SECONDS, THUMBNAIL_SIDE, FrameSample
from cutline.media.decoding.color import to_srgb
from cutline.media.decoding.formats import MAX_PIXELS
from cutline.media.images import is_animated_gif

_MIN_DELAY_MS, _DEFAULT_DELAY_MS = 20, 100  # Browsers replace a shorter delay with the default.


class GifReader:
    """A `ClipReader`. Each frame is drawn over the previous one, so every call decodes from the start."""

    def __init__(self, image: Image.Image) -> None:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        self._image = image

    def sample_frames(self, start: float, max_count: int, spread: bool = False) -> tuple[list[FrameSample], float]:
        samples, next_time, end = list[FrameSample](), start, 0.0
        for time, end in self._seek_frames() if is_animated_gif(self._image) else ():
            if end > next_time and time >= start:
                next_time = time + MIN_SAMPLE_INTERVAL_SECONDS
                thumbnail = self._image.convert("RGBA").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
                samples.append(FrameSample(time, to_srgb(thumbnail).tobytes()))
        return samples, end

    def read_frame(self, timestamp: float) -> Image.Image:
        next((end for _, end in self._seek_frames() if end > timestamp), None)
        return self._image.copy()

    def _seek_frames(self) -> Iterator[tuple[float, float]]:
        """Seek to each frame in turn, and yield its start and end time."""
        start_ms = 0
        for frame in ImageSequence.Iterator(self._image):
            delay_ms = frame.info.get("duration", 0)
            end_ms = start_ms + (delay_ms if delay_ms >= _MIN_DELAY_MS else _DEFAULT_DELAY_MS)
            yield start_ms / 1000, end_ms / 1000
            start_ms = end_ms
