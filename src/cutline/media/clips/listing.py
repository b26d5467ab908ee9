"""Which videos of a directory are items: not the clip of a Live Photo, and none without the extra `video`."""

import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cutline.media.images import is_video_name
from cutline.media.raw_pairs import CAMERA_SUFFIXES, get_stem
from cutline.media.remote.files import File, get_file_size

_LIVE_PHOTO_SUFFIXES = (".mov", ".mp4")
_MAX_LIVE_PHOTO_SECONDS = 6  # Most last 3 seconds. A phone extends one while photos are taken in quick succession.
_MAX_LIVE_PHOTO_BYTES = 16 * 1024**2
_MAX_BOXES = 64


def can_read_videos() -> bool:
    return find_spec("av") is not None


def find_live_photo_clips(names: Iterable[str], get_file: Callable[[str], File]) -> set[str]:
    """Return the short clips that have a photo of the same stem. A long one is a video with a poster image."""
    names = list(names)
    clips = [name for name in filter(is_video_name, names) if name.lower().endswith(_LIVE_PHOTO_SUFFIXES)]
    stems = {get_stem(name) for name in names if name.lower().endswith((*CAMERA_SUFFIXES, ".dng"))} if clips else ()
    return {name for name in clips if get_stem(name) in stems and _is_short_clip(get_file(name))}


def _is_short_clip(file: File) -> bool:
    """The size decides if the duration is unknown, or if reading it would need a download."""
    with suppress(OSError):
        if isinstance(file, Path) and file.is_file() and (duration := _read_movie_duration(file)):
            return duration <= _MAX_LIVE_PHOTO_SECONDS
        return get_file_size(file) <= _MAX_LIVE_PHOTO_BYTES
    return False


def _read_movie_duration(path: Path) -> float | None:
    """Read the box moov/mvhd of ISO/IEC 14496-12. Every listing does this, also where PyAV is not installed."""
    with suppress(struct.error, ValueError, OverflowError, ZeroDivisionError), path.open("rb", buffering=0) as file:
        for _ in range(_MAX_BOXES):
            size, box_type = struct.unpack(">I4s", file.read(8))
            content_size = struct.unpack(">Q", file.read(8))[0] - 16 if size == 1 else size - 8
            if box_type == b"mvhd":
                content = file.read(32)
                timescale, duration = struct.unpack_from(">20xIQ" if content[:1] == b"\1" else ">12xII", content)
                return float(duration / timescale)
            if content_size < 0:
                break
            if box_type != b"moov":
                file.seek(content_size, os.SEEK_CUR)
    return None
