"""Small square copies of indexed images, so that duplicates can be compared without decoding the images again."""

import io
from collections.abc import Generator, Mapping

import numpy as np
from PIL import Image

from cutline.media.decoding.loading import load_pixels
from cutline.media.images import DECODING_VERSION, ImageSource, PictureError
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.store import ArrayCache

THUMBNAIL_SIZE = 112
_JPEG_QUALITY = 85  # Most thumbnails then fit in one disk block of 4 kB.


def compress_thumbnail(pixels: Array) -> bytes:
    thumbnail = Image.fromarray(pixels).resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX, reducing_gap=1)
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()


def decompress_thumbnail(content: bytes, mode: str = "RGB") -> Image.Image:
    thumbnail = Image.open(io.BytesIO(content), formats=["JPEG"])
    thumbnail.draft(mode, None)
    return thumbnail


class ThumbnailCache:
    """Compressed thumbnails by content key."""

    def __init__(self) -> None:
        self._cache = ArrayCache("squares", compute_cache_key(THUMBNAIL_SIZE, _JPEG_QUALITY, DECODING_VERSION), "u1")

    def get(self, key: str) -> bytes | None:
        return None if (content := self._cache.get(key)) is None else content.tobytes()

    def put(self, key: str, content: bytes) -> None:
        self._cache.put(key, np.frombuffer(content, np.uint8))

    def create_thumbnails(self, images: Mapping[str, ImageSource]) -> Generator[bytes | PictureError]:
        """Decode `images`, which are indexed by content key, and yield and cache their thumbnails."""
        results = load_pixels(images.values(), 2 * THUMBNAIL_SIZE, Image.Resampling.BILINEAR)
        for key, pixels in zip(images, results, strict=True):
            if isinstance(pixels, PictureError):
                yield pixels
            else:
                self.put(key, content := compress_thumbnail(pixels))
                yield content
