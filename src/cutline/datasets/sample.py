"""`Sample`, an image with its annotations, and `Dataset`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from cutline.errors import Problem
from cutline.media.images import FileImage, ImageInput, ImageSource, to_image_source
from cutline.media.remote.files import File

type PackedImage = ImageInput | str
_NO_FIELDS: Mapping[str, str] = {}
_parse_path = lru_cache(1)(Path)  # The samples of a table are adjacent.


def pack_image(image: ImageInput) -> PackedImage:
    """Convert a `Path` to `str`, which takes a quarter of the memory and is faster to hash and to pickle."""
    if isinstance(image, FileImage):
        return image.path_string
    return str(image) if isinstance(image, Path) else image


def unpack_image(image: PackedImage) -> ImageSource:
    return FileImage(image) if isinstance(image, str) else to_image_source(image)


@dataclass(frozen=True, slots=True)
class Sample:
    id: int | str
    """The image's id in the annotation file, or else `name`. Unique within a dataset."""
    name: str
    """The path relative to the source directory, or the name in the annotation file. Unique within a dataset."""
    image: ImageSource
    texts: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    """The article or product. A group is never divided between generated splits."""
    fields: Mapping[str, str] = field(default_factory=lambda: _NO_FIELDS)
    text_file: File | None = None
    """The file that `texts` were read from."""
    drafts: tuple[str, ...] = ()
    """Generated texts, which `apply_corrections` moves here from `texts`."""
    accepted_caption: str | None = None
    """The caption that a user accepted in review. Set by `apply_corrections`."""
    annotations: Mapping[str, str] = field(default_factory=lambda: _NO_FIELDS)
    """The annotators' values as text, by field name. Set before generation if the caption depends on them."""


def _define_packed_property(field_name: str, restore: Callable[[Any], object]) -> None:
    descriptor = vars(Sample)[field_name]

    def set_value(sample: Sample, value: Any) -> None:
        descriptor.__set__(sample, pack_image(value))

    setattr(Sample, field_name, property(lambda sample: restore(descriptor.__get__(sample)), set_value))


# A dataset may have a million samples, so paths are stored as strings.
_define_packed_property("image", unpack_image)
_define_packed_property("text_file", lambda file: _parse_path(file) if isinstance(file, str) else file)


@dataclass(frozen=True, slots=True)
class Dataset:
    samples: tuple[Sample, ...]
    problems: tuple[Problem, ...] = ()
