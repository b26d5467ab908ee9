"""Reading an image's descriptions from its sidecar files and its embedded metadata."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from cutline.media.metadata.boilerplate import is_boilerplate
from cutline.media.metadata.embedded import Metadata, read_metadata
from cutline.media.metadata.provenance import mark_drafts
from cutline.media.metadata.xmp import CAPTION_PROPERTIES, DESCRIPTION, PROVENANCE, XmpPacket
from cutline.media.remote.files import MAX_IMAGE_BYTES, File, RemotePath, get_file_size
from cutline.media.text_files import decode_text, extract_texts

MAX_SIDECAR_BYTES = 16 * 1024**2
SIDECAR_SUFFIXES = (".caption", ".txt", ".xmp")


def find_description(image: File, sidecars: Mapping[str, str]) -> tuple[tuple[str, ...], File]:
    """Return the texts of the first file that has any, and that file.

    `sidecars` maps `normalize_sidecar_name` of each file name in the image's directory to that name. An invalid sidecar
    raises `OSError` or `ValueError`.
    """
    for suffix in SIDECAR_SUFFIXES:
        for stem in (image.name, image.stem):
            if (name := sidecars.get(stem + suffix)) and (texts := _read_sidecar(image.with_name(name), image)):
                return texts, image.with_name(name)
    if isinstance(image, RemotePath):  # A failed request must raise, not look like an image without a text.
        return read_embedded_texts(replace(image, content=image.read_bytes(MAX_IMAGE_BYTES)))[:1], image
    return read_embedded_texts(image)[:1], image


def iter_descriptions(image: File) -> Iterator[tuple[tuple[str, ...], File]]:
    """Yield the texts of each file that `find_description` considers, and that file. Invalid sidecars are skipped."""
    for file in (file for suffix in SIDECAR_SUFFIXES for file in find_sidecars(image, suffix)):
        with suppress(OSError, ValueError):
            is_xmp = file.suffix.lower() == ".xmp"
            yield read_sidecar_texts(read_sidecar_packet(file), [image]) if is_xmp else _read_sidecar(file, image), file
    yield read_embedded_texts(image), image


def normalize_sidecar_name(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{suffix.lower()}"


def find_sidecars[AnyFile: File](image: AnyFile, suffix: str) -> list[AnyFile]:
    """Return whichever of `a.jpg.xmp` and `a.xmp` exist, in order of precedence."""
    stems = dict.fromkeys((image.name, image.stem))
    return [cast(AnyFile, file) for stem in stems if (file := find_existing_sidecar(image.with_name(stem + suffix)))]


def find_existing_sidecar[AnyFile: File](sidecar: AnyFile) -> AnyFile | None:
    """Return `sidecar` with its extension in lower, upper or title case, whichever exists."""
    stem, _, suffix = sidecar.name.rpartition(".")
    spellings = (sidecar.with_name(f"{stem}.{case(suffix)}") for case in (str.lower, str.upper, str.title))
    matches = (file for file in spellings if (os.path.lexists(file) if isinstance(file, Path) else file.exists()))
    return cast("AnyFile | None", next(matches, None))


def read_sidecar_bytes(path: File) -> bytes:
    if not path.is_file() or get_file_size(path) > MAX_SIDECAR_BYTES:
        raise ValueError(f"{path.name} is not a file of at most {MAX_SIDECAR_BYTES >> 20} MiB")
    return path.read_bytes()


def read_sidecar_packet(path: File) -> XmpPacket:
    content = read_sidecar_bytes(path)
    try:
        return XmpPacket(content)
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid XMP ({error})") from error


def split_sidecar_lines(text: str, path: File) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError(f"{path.name} is not a text file; save it as UTF-8")
    return tuple(filter(None, extract_texts(text.splitlines())))


def read_embedded_texts(image: File) -> tuple[str, ...]:
    return extract_descriptions(read_metadata(image), image)


def extract_descriptions(metadata: Metadata, image: File | None = None) -> tuple[str, ...]:
    """The distinct descriptions that are not boilerplate: one for each XMP property, then IPTC, PNG and EXIF."""
    other_texts = filter(None, (*metadata.descriptions, metadata.exif_description))
    fields = (*map(metadata.get_values, CAPTION_PROPERTIES), *([text] for text in other_texts))
    texts = [next((text for text in field if not is_boilerplate(text, metadata, image)), "") for field in fields]
    description = texts[CAPTION_PROPERTIES.index(DESCRIPTION)]
    return mark_drafts(filter(None, texts), metadata.get_values(PROVENANCE), description)


def read_sidecar_texts(packet: XmpPacket, images: Iterable[File]) -> tuple[str, ...]:
    """The descriptions in `packet`. A manager may copy a draft there from one of `images` without its provenance."""
    texts = extract_descriptions(Metadata(packet))
    if not texts or packet.get_values(PROVENANCE):
        return texts
    local_images = (image for image in images if isinstance(image, Path))
    return mark_drafts(texts, (v for image in local_images for v in read_metadata(image).get_values(PROVENANCE)))


def _read_sidecar(path: File, image: File) -> tuple[str, ...]:
    if path.suffix.lower() == ".xmp":
        return read_sidecar_texts(read_sidecar_packet(path), [image])[:1]
    return split_sidecar_lines(decode_text(read_sidecar_bytes(path), path), path)
