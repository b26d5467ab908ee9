"""Distinguishing RAW+JPEG pairs, which are one image, from different images that share a file stem."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from cutline.media.images import RAW_SUFFIXES, is_media_name, is_video_name

CAMERA_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif", ".hif")


def is_raw(name: str) -> bool:
    return name.lower().endswith(RAW_SUFFIXES)


def get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


class ImageNameIndex:
    """The image and video file names of one directory, indexed by stem."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for name in filter(is_media_name, names):
            self._by_stem[_normalize_name(get_stem(name))].append(name)

    def get_paired_files(self, name: str) -> list[str]:
        """Return the files of `name`'s image: at most one developed file, which is the primary, then the RAW files."""
        stem = get_stem(name)
        others = self._by_stem.get(_normalize_name(stem), ())
        group = sorted(other for other in others if get_stem(other) == stem and not is_video_name(other))
        raw_files = list(filter(is_raw, group))
        developed = sorted((n for n in group if not is_raw(n)), key=lambda n: not n.lower().endswith(CAMERA_SUFFIXES))
        paired_files = developed[:1] + raw_files
        return paired_files if name in paired_files else [name]

    def get_stem_conflicts(self, name: str) -> list[str]:
        """Return the other images that would match a sidecar named after `name`'s stem, ignoring case.

        An image has priority over a video, such as the clip of its Live Photo.
        """
        key, paired_files = _normalize_name(get_stem(name)), self.get_paired_files(name)
        # The sidecar a.jpg.xmp of a.jpg.png would also match a.jpg.
        full_name_matches = (other for other in self._by_stem.get(get_stem(key), ()) if _normalize_name(other) == key)
        conflicts = (other for other in (*self._by_stem.get(key, ()), *full_name_matches) if other not in paired_files)
        return sorted(other for other in conflicts if is_video_name(name) or not is_video_name(other))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
