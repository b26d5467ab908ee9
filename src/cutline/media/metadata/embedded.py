"""The XMP, IPTC and EXIF metadata inside an image, read without decoding it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image, IptcImagePlugin

from cutline.media.images import EncodedImage, ImageInput, PictureError, open_header, to_image_source
from cutline.media.metadata.xmp import DESCRIPTION, SUBJECT, XmpPacket, sanitize_xml_text
from cutline.media.raw_pairs import is_raw
from cutline.media.remote.files import File
from cutline.media.text_files import decode_text

_IPTC_PROPERTIES = {
    120: DESCRIPTION,
    5: "dc:title",
    25: SUBJECT,
    55: "photoshop:DateCreated",
    80: "dc:creator",
    90: "photoshop:City",
    92: "Iptc4xmpCore:Location",
    95: "photoshop:State",
    101: "photoshop:Country",
    105: "photoshop:Headline",
    110: "photoshop:Credit",
    115: "photoshop:Source",
    116: "dc:rights",
}
_EXIF_DESCRIPTION = "ImageDescription"
_EXIF_PROPERTIES = {
    0x010E: _EXIF_DESCRIPTION,
    0x010F: "tiff:Make",
    0x0110: "tiff:Model",
    0x013B: "dc:creator",
    0x8298: "dc:rights",
    0x9003: "exif:DateTimeOriginal",
}
_XMP_TAG, _EXIF_IFD = 0x02BC, 0x8769
_XMP_SEARCH_BYTES = 1024**2


class Metadata(NamedTuple):
    packet: XmpPacket
    """The XMP packet, plus the IPTC and EXIF values that it lacks, under their XMP names."""
    descriptions: Sequence[str] = ()
    """The IPTC and PNG descriptions."""
    exif_description: str = ""

    def get_values(self, name: str) -> list[str]:
        return list(filter(None, map(sanitize_xml_text, self.packet.get_values(name))))


def read_metadata(image_input: ImageInput) -> Metadata:
    """Errors are suppressed, because decoding reports them. A corrupt metadata block does not affect the others."""
    source = to_image_source(image_input).prefetch()
    if (file := source.file) and source.is_video:
        return _merge_metadata(lambda: _search_xmp_packet(file) if file.is_file() else b"")
    is_raw_file = source.file is not None and is_raw(source.file.name)
    if is_raw_file and isinstance(source, EncodedImage):
        # Most RAW files have a TIFF header, with metadata that their preview lacks.
        with suppress(Exception), source.open_stream() as stream:
            tags = Image.Exif()
            tags.load_from_fp(stream)
            return _merge_metadata(lambda: tags.get(_XMP_TAG, b""), lambda: _read_exif(tags))
    with suppress(PictureError), open_header(source) as image:
        needs_search = is_raw_file or image.format in ("GIF", "JPEG2000", "PNG")
        return _merge_metadata(
            lambda: image.info.get("xmp") or (_search_xmp_packet(source.file) if needs_search and source.file else b""),
            lambda: _read_iptc(image),
            lambda: _read_exif(Image.Image.getexif(image)),  # PNG's override would decode the whole image.
            lambda: iter([(DESCRIPTION, [str(image.info.get("Description", ""))])]),
        )
    return Metadata(XmpPacket())


def _merge_metadata(
    read_xmp: Callable[[], bytes], *legacy_readers: Callable[[], Iterator[tuple[str, list[str]]]]
) -> Metadata:
    packet, descriptions, exif_description = XmpPacket(), [], ""
    with suppress(Exception):
        packet = XmpPacket(read_xmp().rstrip(b"\0"))
    for read_block in legacy_readers:
        with suppress(Exception):
            for name, values in read_block():
                texts = list(filter(None, (sanitize_xml_text(value.partition("\0")[0]) for value in values)))
                if name == DESCRIPTION:
                    descriptions += texts
                elif name == _EXIF_DESCRIPTION:
                    exif_description = "".join(texts)
                elif not packet.get_values(name):
                    packet.put_values(name, texts)
    return Metadata(packet, descriptions, exif_description)


def _read_iptc(image: Any) -> Iterator[tuple[str, list[str]]]:
    for (record, number), value in (IptcImagePlugin.getiptcinfo(image) or {}).items():
        if record == 2 and number in _IPTC_PROPERTIES and value:
            texts = [decode_text(item) for item in (value if isinstance(value, list) else [value])]
            if number == 55:  # IPTC dates are YYYYMMDD.
                texts = [re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", texts[0])]
            yield _IPTC_PROPERTIES[number], texts


def _read_exif(tags: Image.Exif) -> Iterator[tuple[str, list[str]]]:
    for number, name in _EXIF_PROPERTIES.items():
        if isinstance(value := (tags.get_ifd(_EXIF_IFD) if name.startswith("exif") else tags).get(number), str):
            yield name, [decode_text(value.encode("latin-1"))]  # Pillow decodes the bytes as Latin-1.


def _search_xmp_packet(path: File) -> bytes:
    """Search both ends of the file for an XMP packet, for formats in which Pillow may miss it."""
    with path.open("rb") as file:
        content = file.read(_XMP_SEARCH_BYTES)
        file.seek(max(file.tell(), file.seek(0, os.SEEK_END) - _XMP_SEARCH_BYTES))
        content += file.read()
    _, start, rest = content.partition(b"<x:xmpmeta")
    return start + b"".join(rest.partition(b"</x:xmpmeta>")[:2])
