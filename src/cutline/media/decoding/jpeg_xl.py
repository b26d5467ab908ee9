"""A Pillow plugin for JPEG XL, over the libjxl binding in imagecodecs."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs  # type: ignore[import-not-found, unused-ignore]
from PIL import ExifTags, Image, ImageFile

from cutline.media.decoding.color import array_to_image

_MAX_METADATA_BYTES = 16 * 1024**2


class JpegXlFile(ImageFile.ImageFile):
    """Opening reads the header and the metadata. `load` decodes the first frame, with the orientation applied."""

    format = "JXL"

    def _open(self) -> None:
        file: Any = self.fp
        self._content: bytes | None = file.read()
        header = imagecodecs.jpegxl_info(self._content, planar=False)
        height, width = header["shape"][header["frames"] > 1 :][:2]
        self._size, self._mode = (width, height), "RGBA"
        self._channel_count = 1 if header["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else 3
        self._channel_count += header["extrachannels"][:1] == (imagecodecs.JPEGXL.CHANNEL.ALPHA,)
        if imagecodecs.JPEGXL.CHANNEL.BLACK in header["extrachannels"]:
            raise ValueError("JPEG XL in CMYK is not supported")
        self.info = {"icc_profile": header["iccprofile"]}
        with suppress(Exception):  # Damaged metadata does not affect the pixels.
            for box_type, payload in _iter_metadata_boxes(self._content):
                if box_type == b"xml ":
                    self.info["xmp"] = payload
                else:  # The payload begins with the offset of the TIFF header.
                    self.info["exif"] = payload[4 + int.from_bytes(payload[:4]) :]
        with suppress(Exception):  # The codestream's orientation overrides that in EXIF and XMP.
            self.getexif()[ExifTags.Base.Orientation] = 1

    def load(self) -> Any:
        if content := self._content:
            self._content, values = None, imagecodecs.jpegxl_decode(content, 0, planar=False)
            image = array_to_image(values[..., : self._channel_count] if values.ndim == 3 else values)
            self._size, self._mode, self.im = image.size, image.mode, image.im
        return Image.Image.load(self)


def _iter_metadata_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the payload of each EXIF and XMP box in a container (ISO/IEC 18181-2)."""
    position = 0 if content[4:8] == b"JXL " else len(content)
    while position < len(content):
        (size, box_type), start = struct.unpack_from(">I4s", content, position), position + 8
        if size == 1:
            size, start = int.from_bytes(content[start : start + 8]), start + 8
        position = max(start, position + size) if size else len(content)
        if is_compressed := box_type == b"brob":
            box_type, start = content[start : start + 4], start + 4
        if box_type in (b"Exif", b"xml "):
            payload = content[start:position]
            yield (
                box_type,
                bytes(imagecodecs.brotli_decode(payload, out=_MAX_METADATA_BYTES)) if is_compressed else payload,
            )
