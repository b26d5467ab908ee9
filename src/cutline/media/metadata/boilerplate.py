"""Detecting default descriptions written by cameras and programs. Any other text counts as human."""

import math
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import date
from functools import lru_cache
from pathlib import Path

from cutline.media.images import is_image_name
from cutline.media.metadata.embedded import Metadata, read_metadata
from cutline.media.metadata.xmp import ALT_TEXT, DESCRIPTION, REPLACED_DESCRIPTIONS

MAX_SAMPLED_IMAGES = 200
MIN_SHARED_IMAGES, MIN_SHARED_FRACTION, MIN_SHARED_DAYS = 10, 0.9, 21

PROGRAM_DATA = re.compile(r'\{\s*"[^"]*"\s*:.*\}|imagej=.*|<\?xml.*', re.IGNORECASE | re.DOTALL)
"""Scientific TIFF files store the layout of their pages in the description."""
# Photo managers copy the EXIF description to XMP, so these count in every field.
_UNAMBIGUOUS_DEFAULT = re.compile(
    r"([A-Z\d]+ )*DIGITAL (STILL |GAME )?CAMERA|[A-Z]{2,} Digital (Still )?Camera|SONY DSC|HELLOMOTO"
    r"|SAMSUNG( CSC| CAMERA PICTURES)?|<(?=[^<>]*\d)(Samsung|Digimax|KENOX|VLUU|SAMSUNG) [^<>]*>"
    r"|_cuva|bsh|cof|dav|mde|ptr|rpt|sdr|oplus_\d+"
    rf"|(?i:exif_jpeg\w*|dcim[\\/].*|\S+\.(jpe?g|dng)|(dsc|img)[_nf]?\d+|created with gimp|{PROGRAM_DATA.pattern})",
    re.DOTALL,
)
_AMBIGUOUS_DEFAULT = re.compile(r"smart|hdr|oz|[Dd]efault|My beautiful picture|Digital (Still )?Camera|[-_.*\s]+")
_NUMERIC_SETTING = re.compile(r"[A-Za-z][=:]-?\d")
_CAPTURE_MODE = re.compile(r"[a-z_]{2,6}")
_MAKES_WITH_CAPTURE_MODES = {"huawei", "honor"}
_DEVICE_WORDS = {"cam", "camera", "digital", "game", "image", "photo", "picture", "scouting", "still", "trail"}
_NATURAL_LANGUAGE = re.compile(r"\b[A-Z][a-z]+\b|[a-z] [a-z]|[^\x00-\x7f]")

type _Camera = tuple[str, ...]


def is_boilerplate(text: str, metadata: Metadata, image: object = None) -> bool:
    """Whether `text`, a description in `metadata`, is not human. If `image` is a `Path`, its directory is evidence."""
    get_values, camera = metadata.get_values, _get_camera(metadata)
    if text.startswith(tuple(get_values(ALT_TEXT))):  # No camera writes alt text.
        return False
    if text in camera or _UNAMBIGUOUS_DEFAULT.fullmatch(text):
        return True
    if text != metadata.exif_description:
        return False
    # Cameras write EXIF alone. Editors also write XMP or IPTC.
    is_exif_only = text not in (*get_values(DESCRIPTION), *metadata.descriptions)
    if _AMBIGUOUS_DEFAULT.fullmatch(text):
        return is_exif_only or bool(camera)
    return is_exif_only and (is_settings_list(text) or (bool(camera) and _is_camera_default(text, camera, image)))


def is_settings_list(text: str) -> bool:
    """Whether `text` is a list of camera settings, such as `CameraID=52.FrameCount=30.profileID=5`."""
    return len(_NUMERIC_SETTING.findall(text)) >= 3


def _is_camera_default(text: str, camera: _Camera, image: object) -> bool:
    words, camera_words = _split_words(text), _split_words(" ".join(camera))
    if words & camera_words and words <= camera_words | _DEVICE_WORDS:
        return True
    if camera_words & _MAKES_WITH_CAPTURE_MODES and _CAPTURE_MODE.fullmatch(text):
        return True
    if _NATURAL_LANGUAGE.search(text) or not isinstance(image, Path):
        return False
    return (camera, text) in _find_shared_descriptions(image.absolute().parent)


@lru_cache(maxsize=64)
def _find_shared_descriptions(directory: Path) -> set[tuple[_Camera, str]]:
    """Find EXIF descriptions shared by nearly all of a camera's images, over too many days to describe one event."""
    names: list[str] = []
    with suppress(OSError):
        names = sorted(filter(is_image_name, os.listdir(directory)))  # noqa: PTH208
    image_counts = Counter[_Camera]()
    capture_dates = defaultdict[tuple[_Camera, str], list[date]](list)
    for name in names[:: math.ceil(len(names) / MAX_SAMPLED_IMAGES) or 1]:
        metadata = read_metadata(directory / name)
        camera = _get_camera(metadata)
        image_counts[camera] += 1
        # The replaced text counts, so a resumed run classifies the remaining images as the first run did.
        text = (*metadata.get_values(REPLACED_DESCRIPTIONS), metadata.exif_description)[0]
        with suppress(IndexError, ValueError):
            capture_date = date.fromisoformat(metadata.get_values("exif:DateTimeOriginal")[0][:10].replace(":", "-"))
            capture_dates[camera, text].append(capture_date)
    return {
        (camera, text)
        for (camera, text), dates in capture_dates.items()
        if len(dates) >= max(MIN_SHARED_IMAGES, MIN_SHARED_FRACTION * image_counts[camera])
        and (max(dates) - min(dates)).days >= MIN_SHARED_DAYS
    }


def _get_camera(metadata: Metadata) -> _Camera:
    return (*metadata.get_values("tiff:Make")[:1], *metadata.get_values("tiff:Model")[:1])


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))
