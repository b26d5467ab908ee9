"""`ImageSource`: where an image comes from, and the functions that open, decode and hash any source."""

import hashlib
import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, TypeIs

from PIL import ExifTags, Image

from cutline.errors import CutlineError
from cutline.media.decoding.color import array_to_image, to_srgb
from cutline.media.decoding.formats import MAX_PIXELS, FormatError, decode_image, identify_image
from cutline.media.remote.files import File, RemotePath
from cutline.storage.fingerprint import FileFingerprint, get_file_fingerprint

DECODING_VERSION = 2
"""Part of every cache key that depends on pixels. Increment it when decoding produces different pixels."""
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".jxl", *RAW_SUFFIXES),
)
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".m2ts", ".mpg", ".mpeg", ".wmv")
_VIDEO_KEY_BLOCK_COUNT, _VIDEO_KEY_BLOCK_BYTES = 32, 32 * 1024
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PixelBuffer(NamedTuple):
    shape: tuple[int, int, int]
    content: bytearray


class PictureError(Exception):
    """One image cannot be used. The message gives the reason; the caller adds the image's name."""


class PixelLimitError(PictureError):
    """Decoding would exceed the caller's `max_pixels`."""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_video_name(name: str) -> bool:
    """Camcorders write .MTS in upper case. In lower case it is a TypeScript module."""
    return name.lower().endswith(_VIDEO_SUFFIXES) or name.endswith(".MTS")


def is_clip_name(name: str) -> bool:
    """Whether the file may have scenes. A GIF has them only if it is animated."""
    return is_video_name(name) or name.lower().endswith(".gif")


def is_media_name(name: str) -> bool:
    return is_image_name(name) or is_video_name(name)


class ImageSource(ABC):
    """An image that can be opened repeatedly. A subclass implements `open` and `compute_content_key`.

    Callers use the functions `open_header`, `load_image` and `compute_content_key`, which convert failures to
    `PictureError`.
    """

    __slots__ = ()
    is_encoded: ClassVar[bool] = True
    """Whether opening it runs a decoder, which then happens in a worker process."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Image.Image]:
        """Open the image with its size and metadata. Its pixels may be decoded lazily."""

    @abstractmethod
    def compute_content_key(self) -> str:
        """Return 32 hex digits that depend on the content alone."""

    def get_fingerprint(self) -> Hashable:
        """Return a value that changes with the content, without reading the content. None if unavailable."""
        return None

    def get_size(self) -> int | None:
        """Return the size of the encoded content in bytes. None if it is missing or not encoded."""
        return None

    @property
    def file(self) -> File | None:
        """The file that contains only this image. Its sidecars are in the same directory."""
        return None

    @property
    def path(self) -> Path | None:
        """`file`, if it is on a local disk."""
        return None

    @property
    def file_name(self) -> str:
        """The name of `file`, or an empty string if there is none."""
        return file.name if (file := self.file) else ""

    @property
    def is_video(self) -> bool:
        return is_video_name(self.file_name)

    @property
    def needs_prefetch(self) -> bool:
        return False

    @property
    def prefetched_bytes(self) -> int:
        return 0

    def prefetch(self) -> ImageSource:
        """Return a source that can be read without a network request."""
        return self

    def to_portable(self) -> ImageSource:
        """Return a source that gives the same image when it is unpickled in another process."""
        return self

    def unwrap(self) -> File | bytes | Image.Image:
        """Return the image as a plain value, for users' plugins."""
        return self.file or load_image(self)


class EncodedImage(ImageSource):
    """The content of an image file, read from a binary stream. A clip opens as the key frame of its longest scene."""

    __slots__ = ()

    @abstractmethod
    def open_stream(self) -> BinaryIO: ...

    @contextmanager
    def open(self) -> Iterator[Image.Image]:
        if self.is_video:
            yield _read_main_frame(self)
            return
        with self.open_stream() as stream:
            yield identify_image(stream, os.path.splitext(self.file_name)[1].lower() in RAW_SUFFIXES)  # noqa: PTH122

    def compute_content_key(self) -> str:
        stream: Any
        with self.open_stream() as stream:
            digest = _hash_video(stream) if self.is_video else hashlib.file_digest(stream, "sha256")
        return digest.hexdigest()[:32]


def _hash_video(stream: BinaryIO) -> hashlib._Hash:
    """Hash the size and evenly spaced blocks, which include both ends. An edit changes the index at one of them."""
    digest = hashlib.sha256((size := stream.seek(0, os.SEEK_END)).to_bytes(8))
    for index in range(_VIDEO_KEY_BLOCK_COUNT):
        stream.seek(max(0, size - _VIDEO_KEY_BLOCK_BYTES) * index // (_VIDEO_KEY_BLOCK_COUNT - 1))
        digest.update(stream.read(_VIDEO_KEY_BLOCK_BYTES))
    return digest


def _read_main_frame(clip: ImageSource) -> Image.Image:
    from cutline.media.clips.frames import read_main_frame  # That module imports this one.

    return read_main_frame(clip)


@dataclass(frozen=True, slots=True, init=False)
class FileImage(EncodedImage):
    """A local file. Its path is kept as a string, because parsing a `Path` takes longer than a system call."""

    path_string: str

    def __init__(self, path: Path | str) -> None:
        object.__setattr__(self, "path_string", str(path))

    @property
    def path(self) -> Path:
        return Path(self.path_string)

    file = path

    @property
    def file_name(self) -> str:
        return os.path.basename(self.path_string)  # noqa: PTH119

    def open_stream(self) -> BinaryIO:
        # Reading a pipe or a device might never end.
        if not stat.S_ISREG(os.stat(self.path_string).st_mode):  # noqa: PTH116
            raise PictureError("not a regular file")
        return open(self.path_string, "rb")  # noqa: PTH123

    def get_fingerprint(self) -> FileFingerprint | None:
        return get_file_fingerprint(self.path_string)

    def get_size(self) -> int | None:
        return fingerprint.size if (fingerprint := self.get_fingerprint()) else None

    def to_portable(self) -> ImageSource:
        return self if os.path.isabs(self.path_string) else FileImage(self.path.absolute())  # noqa: PTH117


@dataclass(frozen=True, slots=True)
class RemoteImage(EncodedImage):
    """A file at an fsspec URL, such as an object in a bucket or a member of an archive."""

    _file: RemotePath

    @property
    def file(self) -> RemotePath:
        return self._file

    def open_stream(self) -> BinaryIO:
        return self._file.prefetch().open("rb")

    def get_fingerprint(self) -> int | None:
        return self._file.cached_entry.fingerprint if self._file.cached_entry else None

    def get_size(self) -> int | None:
        with suppress(OSError):
            return self._file.get_entry().size
        return None

    @property
    def needs_prefetch(self) -> bool:
        return self._file.content is None

    @property
    def prefetched_bytes(self) -> int:
        return len(content) if isinstance(content := self._file.content, bytes) else 0

    def prefetch(self) -> ImageSource:
        return RemoteImage(self._file.prefetch())


@dataclass(frozen=True, slots=True, repr=False)
class BytesImage(EncodedImage):
    content: bytes

    def open_stream(self) -> BinaryIO:
        return io.BytesIO(self.content)

    def get_size(self) -> int:
        return len(self.content)

    def unwrap(self) -> bytes:
        return self.content


@dataclass(frozen=True, slots=True, eq=False)
class MemoryImage(ImageSource):
    """A Pillow image, which belongs to the caller and is never changed."""

    image: Image.Image
    is_encoded = False

    def open(self) -> AbstractContextManager[Image.Image]:
        return nullcontext(self.image)

    def compute_content_key(self) -> str:
        image = load_image(self)
        return BytesImage(repr(image.size).encode() + image.tobytes()).compute_content_key()

    def to_portable(self) -> ImageSource:
        return MemoryImage(load_image(self))  # A pickle would lose the orientation and the color profile.

    def unwrap(self) -> Image.Image:
        return self.image


class ImageArray(Protocol):
    """A NumPy array or a torch tensor."""

    def __array__(self) -> Any: ...


type InMemoryImage = Image.Image | bytes | bytearray | memoryview | BinaryIO | ImageArray
type ImageInput = ImageSource | File | InMemoryImage


def is_in_memory_image(value: object) -> TypeIs[InMemoryImage]:
    """Distinguish one image from a path or a collection, such as an array of file names or a batch of images."""
    if isinstance(value, Image.Image | bytes | bytearray | memoryview) or _is_binary_stream(value):
        return True
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return hasattr(value, "dtype") and (len(shape) in (2, 3) or (len(shape) == 4 and shape[0] == 1))


def _is_binary_stream(value: object) -> TypeIs[BinaryIO]:
    return isinstance(value, io.IOBase) and not isinstance(value, io.TextIOBase)


def to_image_source(image: ImageInput) -> ImageSource:
    """Wrap `image` in its source class. An array or a stream is copied; an invalid one raises `CutlineError`."""
    match image:
        case ImageSource():
            return image
        case Path():
            return FileImage(image)
        case RemotePath():
            return RemoteImage(image)
        case bytes() | bytearray() | memoryview():
            return BytesImage(bytes(image))
        case Image.Image():
            return MemoryImage(image)
    if _is_binary_stream(image):
        if image.closed:
            raise CutlineError(f"The image's file object {image!r} is closed. Pass it inside its `with` block.")
        if image.seekable():  # After `Image.save(stream)`, the position is at the end.
            image.seek(0)
        return BytesImage(image.read())
    return MemoryImage(_convert_array(image))


def _convert_array(array: Any) -> Image.Image:
    import numpy as np

    if is_tensor := hasattr(array, "detach"):  # Duck typing avoids importing torch.
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    values, channel_counts = np.asarray(array), (1, 3, 4)
    values = values[0] if values.ndim == 4 and len(values) == 1 else values  # A batch of one image.
    shape = values.shape
    if len(shape) == 3 and shape[0] in channel_counts and (is_tensor or shape[2] not in channel_counts):
        values = values.transpose(1, 2, 0)  # (height, width, channels)
    if values.shape[2:] not in ((), (1,), (3,), (4,)) or len(shape) < 2 or values.dtype.kind not in "buif":
        raise CutlineError(
            f"An array of shape {shape} and dtype {values.dtype} is not an image. "
            "Expected numbers of shape (H, W), (H, W, C) or (C, H, W), where C is 1, 3 or 4."
        )
    if values.ndim == 3 and values.size and (minimum := values.min()) < -0.1 * max(1, values.max()):
        raise CutlineError(
            f"An image array has values down to {minimum:.3g}. Pass values from 0 to 1 or 255, before normalization."
        )
    return array_to_image(values)


@contextmanager
def open_header(image: ImageInput) -> Iterator[Image.Image]:
    """Yield the image with its header read and its pixels not yet decoded. Failures raise `PictureError`."""
    with translate_decoding_errors(), to_image_source(image).open() as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if 0 in opened.size:
            raise PictureError("has no pixels")
        yield opened


def load_image(image: ImageInput, min_side: int | None = None, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decode `image` to a new sRGB image with its EXIF orientation applied.

    With `min_side`, a large JPEG may be decoded at a reduced size whose sides are both at least that long. Decoding
    more than `max_pixels` raises `PixelLimitError`.
    """
    with _open_decoded(to_image_source(image), min_side, max_pixels) as decoded:
        transpose_method = None
        with suppress(Exception):  # Invalid EXIF data does not affect the pixels.
            transpose_method = _ORIENTATION_TRANSPOSES.get(decoded.getexif().get(ExifTags.Base.Orientation, 1))
        result = to_srgb(decoded)
    result.info = {}  # Otherwise loading the result would rotate and convert it again.
    return result if transpose_method is None else result.transpose(transpose_method)


def is_decodable(source: ImageSource, max_pixels: int) -> bool:
    """Whether `load_image` would succeed. This decodes a JPEG to its end, but in gray and at minimum size."""
    with suppress(PictureError), _open_decoded(source, 1, max_pixels, "L") as decoded:
        return decoded.mode in ("RGB", "L") or bool(to_srgb(decoded.crop((0, 0, 1, 1))))
    return False


def is_animated_gif(image: Image.Image) -> bool:
    return image.format == "GIF" and getattr(image, "is_animated", False)


@contextmanager
def _open_decoded(
    source: ImageSource, min_side: int | None, max_pixels: int, draft_mode: str | None = None
) -> Iterator[Image.Image]:
    with open_header(source) as image:
        if min_side and source.is_encoded:
            image.draft(draft_mode, (min_side, min_side))
        if image.width * image.height > max_pixels:
            raise PixelLimitError(f"more than {max_pixels:,} pixels to decode")
        if isinstance(source, EncodedImage) and is_animated_gif(image):
            image = _read_main_frame(source)
        elif source.is_encoded:
            image = decode_image(image, min_side)
        image.load()  # Pillow rotates a TIFF while loading it, and then drops the orientation tag.
        yield image


def compute_content_key(image: ImageInput) -> str:
    """Return 32 hex digits that depend only on the image's content."""
    with translate_decoding_errors():
        return to_image_source(image).compute_content_key()


def try_compute_content_key(image: ImageInput) -> str | PictureError:
    try:
        return compute_content_key(image)
    except PictureError as error:
        return error


@contextmanager
def translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except PictureError, CutlineError:
        raise
    except FormatError as error:
        raise PictureError(str(error)) from error
    except FileNotFoundError as error:
        raise PictureError("no such file") from error
    except Image.DecompressionBombError as error:
        raise PictureError(f"over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy") from error
    except Exception as error:  # Decoders raise nearly every exception type for corrupt files.
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise PictureError(f"cannot be read ({reason})") from error
