"""A clip's frames as images, and its scenes, which are cached."""

import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from PIL import Image

from cutline.extras import describe_missing_extra
from cutline.media.clips.gif import GifReader
from cutline.media.clips.scenes import FrameSample, Scene, detect_scenes, select_main_scene
from cutline.media.decoding.formats import FormatError, identify_image
from cutline.media.decoding.pool import acquire_worker
from cutline.media.failures import require_success
from cutline.media.images import (
    BytesImage,
    EncodedImage,
    ImageSource,
    PictureError,
    compute_content_key,
    load_image,
    translate_decoding_errors,
)
from cutline.media.remote.files import File
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute, read_entry, write_entry

_VERSION = 1
_SAMPLES_PER_REQUEST = 100  # Keeps a request for 4K frames well within a worker's timeout.
_MAIN_FRAME_SAMPLES = 24


class ClipReader(Protocol):
    def sample_frames(self, start: float, max_count: int, spread: bool = False) -> tuple[list[FrameSample], float]:
        """Return thumbnails from the time `start` on, and the clip's duration. A still image has none.

        A reader that can seek stops after exactly `max_count`, and with `spread` distributes them over the duration.
        """

    def read_frame(self, timestamp: float) -> Image.Image: ...


@contextmanager
def _open_reader(clip: ImageSource) -> Iterator[ClipReader]:
    assert isinstance(clip, EncodedImage)
    with clip.open_stream() as stream:
        if not clip.is_video:
            yield GifReader(identify_image(stream, is_raw=False))
            return
        try:
            from cutline.media.clips.video import VideoReader
        except ImportError as error:
            raise FormatError(describe_missing_extra("video")) from error
        yield VideoReader(stream)


@dataclass(frozen=True, slots=True)
class ClipFrame(ImageSource):
    """The frame of `clip` at `timestamp` seconds."""

    clip: ImageSource
    timestamp: float

    @contextmanager
    def open(self) -> Iterator[Image.Image]:
        with _open_reader(self.clip) as reader:
            yield reader.read_frame(self.timestamp)

    def compute_content_key(self) -> str:
        return BytesImage(f"{self.clip.compute_content_key()} {self.timestamp}".encode()).compute_content_key()

    def get_fingerprint(self) -> Hashable:
        return self.clip.get_fingerprint()

    @property
    def file(self) -> File | None:
        return self.clip.file

    @property
    def needs_prefetch(self) -> bool:
        return self.clip.needs_prefetch

    @property
    def prefetched_bytes(self) -> int:
        return self.clip.prefetched_bytes

    def prefetch(self) -> ImageSource:
        return replace(self, clip=self.clip.prefetch())

    def to_portable(self) -> ImageSource:
        return replace(self, clip=self.clip.to_portable())

    def unwrap(self) -> Image.Image:
        return load_image(self)


def select_frame(image: ImageSource, timestamp: float | None) -> ImageSource:
    """Return the frame at `timestamp`, or `image` itself if that is None."""
    return image if timestamp is None or not isinstance(image, EncodedImage) else ClipFrame(image, timestamp)


def read_main_frame(clip: ImageSource) -> Image.Image:
    """Decode the key frame of the longest scene in this process. The time is bounded, whatever a video's duration."""
    with _open_reader(clip) as reader:

        def find_key_time() -> bytes:
            scenes = detect_scenes(*reader.sample_frames(0, _MAIN_FRAME_SAMPLES, spread=True))
            return repr(select_main_scene(scenes).key_time).encode()

        key_time = get_or_compute(_get_cache_path("main-frame", clip.compute_content_key()), find_key_time)
        return reader.read_frame(float(key_time))


def find_scenes(clip: ImageSource, fingerprint: int | None = None) -> list[Scene]:
    """Return the scenes of `clip`, or none if it is a still GIF. A worker decodes it; failures raise `PictureError`.

    With a `fingerprint` of the file, `get_cached_scenes` returns them afterwards without reading the file.
    """
    clip = clip.prefetch()
    content_key, file_fingerprint = compute_content_key(clip), clip.get_fingerprint()
    if (scenes := get_cached_scenes(content_key)) is None:
        samples, batch = list[FrameSample](), None
        with acquire_worker() as decoder:
            while batch is None or len(batch) == _SAMPLES_PER_REQUEST:
                decoder.submit_call(_sample_frames, clip.to_portable(), samples[-1].time + 0.05 if samples else 0)
                batch, duration = require_success(decoder.receive_result())
                samples += batch
        if clip.get_fingerprint() != file_fingerprint:
            raise PictureError("changed while it was being read")
        scenes = detect_scenes(samples, duration) if samples else []
        write_entry(_get_cache_path("scenes", content_key), json.dumps(scenes).encode())
    if fingerprint is not None:
        write_entry(_get_cache_path("scenes", fingerprint), json.dumps(scenes).encode())
    return scenes


def get_cached_scenes(key: str | int) -> list[Scene] | None:
    content = read_entry(_get_cache_path("scenes", key))
    return None if content is None else [Scene(*times) for times in json.loads(bytes(content))]


def _sample_frames(clip: ImageSource, start: float) -> tuple[list[FrameSample], float] | PictureError:
    try:
        with translate_decoding_errors(), _open_reader(clip) as reader:
            return reader.sample_frames(start, _SAMPLES_PER_REQUEST)
    except PictureError as error:
        return error


def _get_cache_path(kind: str, key: str | int) -> Path:
    name = compute_cache_key(kind, key, _VERSION)
    return get_cache_directory("clips") / name[:2] / name
