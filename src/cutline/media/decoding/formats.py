"""Image file formats: identifying one, and decoding the valid files that Pillow alone rejects or misreads."""

import hashlib
import io
import re
import warnings
from contextlib import suppress
from typing import IO, Any, BinaryIO

from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from cutline.extras import describe_missing_extra
from cutline.media.decoding.color import array_to_image, expand_bit_depth

MAX_PIXELS = 250_000_000
MAX_PNG_METADATA_BYTES = 128 * 1024**2
# Pillow supports many more formats, including EPS, for which it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "JPEG2000", "TIFF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_JPEG_END = b"\xff\xd9"
# Arbitrary scan data, also after each of the eight restart markers.
_JPEG_PADDING = b"".join(bytes(range(1, 255)) + bytes([0xFF, marker]) for marker in (*range(0xD0, 0xD8), 0xD0))

# Pillow's limits are global. By default they refuse 200-megapixel phone photos, and Photoshop's XMP edit history.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, MAX_PNG_METADATA_BYTES)
# Cutline reports oversize images itself, and ignores damaged EXIF data. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")


class FormatError(Exception):
    """No installed decoder reads the file. The message is for the user."""


def identify_image(file: BinaryIO, is_raw: bool) -> Image.Image:
    """Read the header of `file` and detect the format from its content. Only camera RAW is detected by extension."""
    # Most RAW formats are TIFF containers, in which Pillow would find only a thumbnail.
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS[:-1] if is_raw else _FORMATS)
    file.seek(0)
    signature = file.read(262)
    file.seek(0)
    if not signature:
        raise FormatError("the file is empty")
    if signature[8:12] in _HEIF_BRANDS:
        return _open_heif(file)
    if signature.startswith(_JPEG_XL_SIGNATURES):
        return _open_jpeg_xl(file)
    if _XML_START.match(signature):
        return _open_svg(file)
    if is_raw:
        return _open_raw_preview(file)
    if signature.startswith(_TIFF_SIGNATURES):
        return _HighBitDepthTiffFile(file)
    if signature.startswith((b"PK\3\4", b"\x1f\x8b")) or signature[257:] == b"ustar":
        scheme = "zip" if signature.startswith(b"PK") else "tar"
        raise FormatError(f"an archive, not an image; to read the images in it, put {scheme}://:: before its path")
    raise FormatError("not an image in a supported format, or its header is damaged")


def decode_image(image: Image.Image, min_side: int | None) -> Image.Image:
    """Decode the result of `identify_image`. `min_side` is the size that was passed to its `draft`."""
    file = getattr(image, "fp", None)
    has_16_bit_channels = any(re.match(r"\W*RGBA?;16", str(tile.args)) for tile in getattr(image, "tile", ()))
    try:
        image.load()
    except OSError:
        if not (file and image.format in ("JPEG", "MPO") and (content := _restore_jpeg_end(file))):
            raise
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        image.draft(None, (min_side, min_side) if min_side else None)
        image.load()
    return expand_bit_depth(image) if has_16_bit_channels else image


def _restore_jpeg_end(file: IO[bytes]) -> bytes | None:
    """Return the content with an end marker, or None if scan data is missing too.

    libjpeg fills in missing data silently. None is missing if padding before the marker changes no pixel.
    """

    def hash_pixels(content: bytes) -> bytes:
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        image.draft("L", None)
        return hashlib.sha256(image.tobytes()).digest()

    file.seek(0)
    content = file.read().removesuffix(b"\xff")
    with suppress(OSError):
        if hash_pixels(content + _JPEG_END) == hash_pixels(content + _JPEG_PADDING + _JPEG_END):
            return content + _JPEG_END
    return None


class _HighBitDepthTiffFile(ImageFile.ImageFile):
    """A TIFF with a sample format that Pillow has no mode for, such as floating-point RGB."""

    format = "TIFF"

    def _open(self) -> None:
        try:
            import tifffile  # type: ignore[import-not-found, unused-ignore]
        except ImportError as error:
            raise _create_missing_extra_error("tiff") from error
        file: Any = self.fp
        page = tifffile.TiffFile(file).pages.first
        if page.photometric not in (1, 2) or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise FormatError("a TIFF that is neither grayscale nor RGB")
        self._page: Any = page
        self._size, self._mode = (page.imagewidth, page.imagelength), "RGBA"
        self.info = {"icc_profile": page.iccprofile, "xmp": page.tags.valueof(700, b"")}
        self.getexif().update({tag: page.tags.valueof(tag) for tag in (270, 274) if tag in page.tags})

    def load(self) -> Any:
        if page := self._page:
            self._page, values = None, page.asarray()
            self.im = array_to_image(values.transpose(1, 2, 0) if page.axes == "SYX" else values).convert("RGBA").im
        return Image.Image.load(self)


def _create_missing_extra_error(extra: str) -> FormatError:
    """`require_extra` raises a fatal error, which would also stop the images in other formats."""
    return FormatError(describe_missing_extra(extra))


def _open_heif(file: BinaryIO) -> Image.Image:
    try:
        from pi_heif import HeifImageFile  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError as error:
        raise _create_missing_extra_error("heic") from error
    image: Image.Image = HeifImageFile(file)
    return image


def _open_jpeg_xl(file: BinaryIO) -> Image.Image:
    try:
        from cutline.media.decoding.jpeg_xl import JpegXlFile
    except ImportError as error:
        raise _create_missing_extra_error("jxl") from error
    return JpegXlFile(file)


def _open_svg(file: BinaryIO) -> Image.Image:
    from cutline.media.decoding.svg import SvgFile

    try:
        return SvgFile(file)
    except SyntaxError as error:
        raise FormatError("HTML, other markup or a damaged SVG, not an image") from error


def _open_raw_preview(file: BinaryIO) -> Image.Image:
    try:
        import rawpy  # type: ignore[import-not-found, unused-ignore]
    except ImportError as error:
        raise _create_missing_extra_error("raw") from error
    with rawpy.imread(file) as raw:
        try:
            data = raw.extract_thumb().data
        except rawpy.LibRawNoThumbnailError, rawpy.LibRawUnsupportedThumbnailError:
            return Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True))
        image = Image.open(io.BytesIO(data), formats=["JPEG"]) if isinstance(data, bytes) else Image.fromarray(data)
        # Map LibRaw's flip bits to EXIF orientation values.
        image.getexif()[ExifTags.Base.Orientation] = int("12435867"[raw.sizes.flip])
        return image
